//! `--check` in a tree three levels deep, with more communicators and channels than a reply can list.

use rankrun_protocol::check::{Mistake, MistakeKind};

use super::*;
use crate::records::{CULPRIT, Slip, Usage};

fn checked(each: u32, steps: u64, slip: Option<Slip>) -> Scenario {
    let mut scenario = small(1, "");
    scenario.options = format!("-hosts n[1-{NODES}]:{each} --fanout 3 --check");
    scenario.program.usage = Usage { steps, slip };
    scenario
}

fn only_mistake(record: &Record) -> &Mistake {
    let [mistake] = record.mistakes()[..] else { panic!("{:?}", record.mistakes()) };
    assert_eq!(outcome(record).status, 1);
    mistake
}

#[test]
fn a_correct_job_costs_the_launcher_the_same_with_more_ranks_or_calls() {
    let bytes = |each, steps| {
        let record = run(&checked(each, steps, None));
        assert_eq!((outcome(&record).status, record.mistakes().len()), (0, 0));
        assert!(!record.events.iter().any(|(_, event)| matches!(event, Event::Note(_))));
        record.answers.bytes
    };
    let usual = bytes(30, 1000);
    assert!(bytes(90, 1000) < usual * 5 / 4 && bytes(30, 1_000_000_000) < usual * 5 / 4);
}

#[test]
fn one_ranks_mistake_is_found_among_all_that_agrees() {
    for (slip, kind) in [(Slip::Operator, MistakeKind::DifferentOperators), (Slip::Unreceived, MistakeKind::Unreceived)]
    {
        let record = run(&checked(30, 1000, Some(slip)));
        let mistake = only_mistake(&record);
        assert_eq!((mistake.kind, mistake.is_partial), (kind, false));
        assert_eq!(mistake.calls[0].ranks.to_string(), CULPRIT.to_string());
    }
}

#[test]
fn a_deadlock_of_every_rank_is_one_line_and_ends_the_job() {
    let mut scenario = checked(30, 1000, Some(Slip::Deadlock));
    scenario.program.compute = Duration::from_secs(3600);
    let record = run(&scenario);
    let mistake = only_mistake(&record);
    assert_eq!(
        (mistake.kind, mistake.calls.len(), mistake.ranks().len()),
        (MistakeKind::Deadlock, 1, NODES as usize * 30)
    );
    assert!(!mistake.near_misses.is_empty());
    assert_eq!(outcome(&record).cause, Some(Cause::Deadlock));
    assert!(outcome(&record).elapsed < Duration::from_secs(5));
}

#[test]
fn a_lost_host_is_called_unchecked_and_causes_no_finding() {
    for seed in 0..12 {
        let (mut scenario, random) = (small(seed, "--check"), &mut Rng::with_seed(seed));
        scenario.program.usage.steps = 10;
        let whole = outcome(&run(&scenario)).elapsed;
        // Half the hosts are lost while the last questions are being asked.
        let at = if random.bool() {
            while_computing(&scenario, random)
        } else {
            Instant::at(whole - between(random, millis(0)..millis(8)))
        };
        let record = with(&scenario, [(at, Fault::Kill(Some(NodeId(random.u32(..NODES)))))]);
        assert_eq!(record.mistakes(), [] as [&Mistake; 0]);
        let is_told = record.events.iter().any(|(_, event)| matches!(event, Event::Note(_)));
        assert_eq!(is_told, outcome(&record).cause.is_some());
        assert!(outcome(&record).elapsed < whole + Duration::from_secs(2));
    }
}

//! The rules of how a job ends, over generated programs and orders of exits, aborts and signals. Each seed also draws
//! the network's delays, and so the order of the messages.

use super::*;
use crate::program::OnSignal;

const FEW_RANKS: u32 = 8;
/// Far longer than any timer that bears on an ending.
const LONG: Duration = Duration::from_secs(100);

fn any_job(seed: u64, random: &mut Rng) -> Scenario {
    let program = Program {
        compute: if random.bool() { LONG } else { COMPUTE },
        waits_in_library: random.bool(),
        ends_alone: random.bool(),
        on_signal: random.choice([OnSignal::Die, OnSignal::Handle, OnSignal::Ignore]).unwrap(),
        script: random.choice([None, None, Some(millis(5)), Some(LONG)]).unwrap(),
        ..Program::default()
    };
    let costs = Costs { latency: random.choice([millis(1) / 10, millis(20)]).unwrap(), ..Costs::default() };
    Scenario { seed, options: "-hosts n[1-4]:2 --fanout 2".into(), program, costs, ..Scenario::default() }
}

/// Faults that come while every rank computes. No kind of signal comes twice, since that would kill the job.
fn any_faults(scenario: &Scenario, random: &mut Rng) -> Vec<(Instant, Fault)> {
    let first = run(scenario).started().unwrap() + COMPUTE / 2;
    let (spread, mut signals) = (millis(random.u64(1..800)), vec![Signal::SIGUSR1, Signal::SIGQUIT, Signal::SIGTERM]);
    let mut faults = Vec::new();
    for _ in 0..random.usize(1..4) {
        let rank = Rank(random.u32(..FEW_RANKS));
        let fault = match random.u32(..8) {
            0..=2 => Fault::End(rank, Exit::Code(0)),
            3 => Fault::End(rank, random.choice([Exit::Code(3), SEGV]).unwrap()),
            4 => Fault::Abort(rank, random.choice([3, 256]).unwrap()),
            _ => Fault::Signal(signals.swap_remove(random.usize(..signals.len()))),
        };
        faults.push((first + between(random, Duration::ZERO..spread), fault));
    }
    faults.sort_by_key(|(at, _)| *at);
    faults
}

#[test]
fn a_job_is_ended_when_a_rank_has_failed_or_is_waited_for_and_never_otherwise() {
    for seed in 0..600 {
        let random = &mut Rng::with_seed(seed);
        let mut scenario = any_job(seed, random);
        scenario.faults = any_faults(&scenario, random);
        let (record, program) = (run(&scenario), scenario.program);
        let outcome = outcome(&record);

        let (mut failed, mut left, mut is_signalled) = (RankSet::new(), RankSet::new(), false);
        for ((_, fault), _) in scenario.faults.iter().zip(&record.struck).filter(|(_, struck)| **struck) {
            match *fault {
                Fault::End(rank, Exit::Code(0)) => left.insert(rank),
                Fault::End(rank, _) | Fault::Abort(rank, _) => failed.insert(rank),
                _ => is_signalled = true,
            }
        }
        let is_killed_by_signal = is_signalled && program.on_signal == OnSignal::Die;
        let is_waited_for = !left.is_empty() && !program.ends_alone;
        let context = format!("{scenario:?}\n{outcome:?}");

        if failed.is_empty() && !is_waited_for {
            assert_eq!(ended(&record, |fate| fate.by == Agent::Rankrun), RankSet::new(), "{context}");
            assert_eq!(outcome.status != 0, is_killed_by_signal, "{context}");
            continue;
        }
        // A program that answers SIGTERM with an exit code is like one that has left, and its script may forgive it.
        let got_term = |(_, fault): &(Instant, Fault)| matches!(fault, Fault::Signal(Signal::SIGTERM));
        let may_have_answered = program.on_signal == OnSignal::Handle && scenario.faults.iter().any(got_term);
        if !(may_have_answered && program.ends_alone && program.script.is_some()) {
            assert_ne!(outcome.status, 0, "{context}");
        }
        if !failed.is_empty() && !may_have_answered {
            assert!(outcome.elapsed < 3 * COMPUTE, "a failure ends the job at once: {context}");
        }
        match outcome.cause.as_ref().and_then(Cause::failure).or(outcome.first_failure.as_deref()) {
            Some(Failure { process, pid, .. }) => {
                assert!(failed.contains(process.rank) || left.contains(process.rank), "{context}");
                assert_ne!(pid.as_raw(), 0, "{context}");
            }
            None => assert!(outcome.status == 0 || (is_killed_by_signal && outcome.cause.is_some()), "{context}"),
        }
    }
}

#[test]
fn a_rank_that_leaves_during_mpi_init_is_found_though_no_barrier_shows_the_wait() {
    for_seeds("", |scenario, random| {
        let rank = Rank(random.u32(..RANKS));
        let program = Program { waits_in_library: true, never_initializes: Some(rank), ..scenario.program };
        let record = run(&Scenario { program, ..scenario });
        assert!(matches!(outcome(&record).cause, Some(Cause::Deserted { waiting: Some(_), .. })));
        assert_eq!((blamed(&record), outcome(&record).status), (Some(rank), 1));
        assert!(outcome(&record).elapsed < millis(2500));
    });
}

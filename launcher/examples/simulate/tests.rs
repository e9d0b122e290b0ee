//! Faults in a tree three levels deep, each at many seeded moments. Every run also checks that the
//! job ends and that no proxy is left.

mod check;
mod endings;

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use nix::sys::signal::Signal;
use rankrun_launcher::analysis::slowness::Slowness;
use rankrun_launcher::job::event::{Cause, Event, Loss, Outcome};
use rankrun_pmi::{NodeId, NodeSet, Rank, RankSet};
use rankrun_protocol::Instant;
use rankrun_protocol::report::{Agent, Exit, Failure, Fate, Stage};

use crate::cluster::Cluster;
use crate::costs::Costs;
use crate::program::Program;
use crate::scenario::{Fault, Record, Scenario};

/// With a fan-out of 3, the launcher's children are 0, 13 and 26, and each has 3 children with 3 of their own.
const NODES: u32 = 39;
const EACH: u32 = 2;
const RANKS: u32 = NODES * EACH;
const COMPUTE: Duration = Duration::from_secs(2);
const SEEDS: u64 = 39;
const SEGV: Exit = Exit::Signal { number: libc::SIGSEGV, core_dumped: false };

fn small(seed: u64, options: &str) -> Scenario {
    let options = format!("-hosts n[1-{NODES}]:{EACH} --fanout 3 {options}");
    Scenario { seed, options, program: Program { compute: COMPUTE, ..Program::default() }, ..Scenario::default() }
}

fn for_seeds(options: &str, check: impl Fn(Scenario, &mut Rng)) {
    for seed in 0..SEEDS {
        // Shown if the test fails, where the last is the one to look at.
        println!("seed {seed}");
        check(small(seed, options), &mut Rng::with_seed(seed));
    }
}

fn run(scenario: &Scenario) -> Record {
    Cluster::run(scenario).unwrap()
}

fn with(scenario: &Scenario, faults: impl Into<Vec<(Instant, Fault)>>) -> Record {
    run(&Scenario { faults: faults.into(), ..scenario.clone() })
}

fn outcome(record: &Record) -> &Outcome {
    record.outcome().unwrap()
}

fn between(random: &mut Rng, times: Range<Duration>) -> Duration {
    times.start + (times.end - times.start).mul_f64(random.f64())
}

fn while_starting(scenario: &Scenario, random: &mut Rng) -> Instant {
    Instant::at(between(random, Duration::ZERO..run(scenario).started().unwrap().since_start()))
}

fn while_computing(scenario: &Scenario, random: &mut Rng) -> Instant {
    run(scenario).started().unwrap() + between(random, COMPUTE / 4..COMPUTE / 2)
}

fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

fn ended(record: &Record, wanted: impl Fn(Fate) -> bool) -> RankSet {
    let ends = outcome(record).ended.iter().filter(|ended| wanted(ended.fate));
    ends.flat_map(|ended| ended.ranks.iter()).collect()
}

fn all_but(ranks: impl IntoIterator<Item = Rank>) -> RankSet {
    RankSet::from_range(0..RANKS).difference(&ranks.into_iter().collect())
}

fn blamed(record: &Record) -> Option<Rank> {
    Some(outcome(record).cause.as_ref()?.failure()?.process.rank)
}

fn count(record: &Record, wanted: impl Fn(&Event) -> bool) -> usize {
    record.events.iter().filter(|(_, event)| wanted(event)).count()
}

#[track_caller]
fn assert_success(record: &Record) {
    assert_eq!((outcome(record).status, &outcome(record).cause), (0, &None));
    let healthy = Fate { exit: Exit::Code(0), stage: Stage::Finalized, by: Agent::Itself };
    assert_eq!(ended(record, |fate| fate == healthy), RankSet::from_range(0..record.ranks_started as u32));
}

/// The nodes that are reached through `node`.
fn below(NodeId(node): NodeId) -> NodeSet {
    let count = match node % 13 {
        0 => 12,
        place if place % 4 == 1 => 3,
        _ => 0,
    };
    NodeSet::from_range(node + 1..node + 1 + count)
}

#[test]
fn a_healthy_job_succeeds_and_a_seed_replays_it() {
    let record = run(&small(1, ""));
    assert_success(&record);
    assert_eq!((record.ranks_started, record.launcher_links), (RANKS as usize, 3));
    assert_eq!(run(&small(1, "")).events, record.events);
    assert_ne!(run(&small(2, "")).events, record.events);
}

#[test]
fn a_lost_node_is_named_with_those_below_it_and_the_rest_are_stopped() {
    for_seeds("", |scenario, random| {
        let (node, at) = (NodeId(scenario.seed as u32 % NODES), while_computing(&scenario, random));
        let record = with(&scenario, [(at, Fault::Kill(Some(node)))]);
        assert_eq!(outcome(&record).cause, Some(Cause::ProxyLost { node, below: below(node), how: Loss::Closed }));
        let lost = (node.0 * EACH..(node.0 + 1 + below(node).len() as u32) * EACH).map(Rank);
        assert_eq!(ended(&record, |fate| fate.by == Agent::Rankrun), all_but(lost));
        assert!(outcome(&record).status == 255 && record.all_gone < at + millis(20));
    });
}

#[test]
fn a_node_lost_during_the_start_is_named() {
    for_seeds("", |scenario, random| {
        let (node, at) = (NodeId(13 * random.u32(..3) + random.u32(..2)), while_starting(&scenario, random));
        let record = with(&scenario, [(at, Fault::Kill(Some(node)))]);
        match record.struck[0] {
            true => {
                assert!(matches!(outcome(&record).cause, Some(Cause::ProxyLost { node: lost, .. }) if lost == node))
            }
            false => assert_success(&record),
        }
    });
}

#[test]
fn a_killed_launcher_takes_every_proxy_with_it() {
    for_seeds("", |scenario, random| {
        let at = if random.bool() { while_starting(&scenario, random) } else { while_computing(&scenario, random) };
        let record = with(&scenario, [(at, Fault::Kill(None))]);
        assert!(record.outcome().is_none() && record.all_gone < at + millis(50));
    });
}

#[test]
fn a_short_silence_draws_one_warning_and_the_job_goes_on() {
    for_seeds("", |scenario, random| {
        let (node, at) = (NodeId(random.u32(..NODES)), while_computing(&scenario, random));
        let scenario = Scenario { program: Program { compute: 30 * COMPUTE, ..scenario.program }, ..scenario };
        let record = with(&scenario, [(at, Fault::Cut(node)), (at + millis(40_000), Fault::Mend(node))]);
        assert_success(&record);
        let warned = record.events.iter().filter_map(|(_, event)| match event {
            Event::Silent { node, .. } => Some(*node),
            _ => None,
        });
        assert_eq!(warned.collect::<Vec<_>>(), [node], "a host that was cut off must not blame its children");
        assert_eq!(count(&record, |event| *event == Event::Heard { node }), 1);
    });
}

#[test]
fn a_lasting_silence_ends_the_job_on_both_sides() {
    for_seeds("--link-timeout 30", |scenario, random| {
        let (node, at) = (NodeId(random.u32(..NODES)), while_computing(&scenario, random));
        let record = with(&scenario, [(at, Fault::Cut(node))]);
        let how = Loss::Silent(millis(30_000));
        assert_eq!(outcome(&record).cause, Some(Cause::ProxyLost { node, below: below(node), how }));
        assert!(record.all_gone < at + millis(37_000));
    });
}

#[test]
fn a_silent_node_does_not_hold_up_the_report_of_a_crash() {
    for_seeds("", |scenario, random| {
        let at = while_computing(&scenario, random);
        let cut = Fault::Cut(NodeId(random.u32(13..NODES)));
        let record = with(&scenario, [(at, cut), (at + millis(10), Fault::End(Rank(5), SEGV))]);
        assert_eq!((blamed(&record), outcome(&record).status), (Some(Rank(5)), 11));
        assert!(outcome(&record).elapsed < at.since_start() + millis(4000));
    });
}

#[test]
fn a_crash_outranks_the_aborts_that_overtake_it() {
    for_seeds("", |scenario, random| {
        let (at, culprit) = (while_computing(&scenario, random), Rank(random.u32(..RANKS)));
        let mut faults = vec![(at + between(random, millis(0)..millis(90)), Fault::End(culprit, SEGV))];
        for victim in all_but([culprit]).iter() {
            let fault = if random.bool() { Fault::Abort(victim, 1) } else { Fault::End(victim, Exit::Code(1)) };
            faults.push((at + between(random, millis(0)..millis(30)), fault));
        }
        let record = with(&scenario, faults);
        assert_eq!((blamed(&record), outcome(&record).status), (Some(culprit), 11));
    });
}

#[test]
fn a_lost_proxy_outranks_the_aborts_of_those_who_miss_its_ranks() {
    for_seeds("", |scenario, random| {
        let (at, node) = (while_computing(&scenario, random), NodeId(random.u32(13..NODES)));
        let record = with(&scenario, [(at, Fault::Abort(Rank(3), 7)), (at + millis(50), Fault::Kill(Some(node)))]);
        assert!(matches!(outcome(&record).cause, Some(Cause::ProxyLost { node: lost, .. }) if lost == node));
    });
}

#[test]
fn an_abort_stands_when_no_crash_follows_in_time() {
    for_seeds("", |scenario, random| {
        let (at, rank) = (while_computing(&scenario, random), Rank(random.u32(1..RANKS)));
        let record = with(&scenario, [(at, Fault::Abort(rank, 7)), (at + millis(120), Fault::End(Rank(0), SEGV))]);
        assert_eq!((blamed(&record), outcome(&record).status), (Some(rank), 7));
        assert_eq!(ended(&record, |fate| fate.by == Agent::Rankrun), all_but([]));
    });
}

#[test]
fn a_rank_that_leaves_while_others_wait_is_blamed() {
    for_seeds("", |scenario, random| {
        let (at, rank) = (while_computing(&scenario, random), Rank(random.u32(..RANKS)));
        let record = with(&scenario, [(at, Fault::End(rank, Exit::Code(0)))]);
        assert!(matches!(outcome(&record).cause, Some(Cause::Deserted { waiting: Some(_), .. })));
        assert_eq!((blamed(&record), outcome(&record).status), (Some(rank), 1));
    });
}

#[test]
fn without_auto_cleanup_barriers_complete_among_the_living() {
    for_seeds("-disable-auto-cleanup", |scenario, random| {
        // Whole nodes die too, inner ones included, and some only after others have entered the barrier.
        let (started, first) = (run(&scenario).started().unwrap(), random.u32(..RANKS - 9));
        let dead: Vec<_> = (first..first + random.u32(1..9)).map(Rank).collect();
        let at = |random: &mut Rng| started + COMPUTE + between(random, millis(0)..millis(8));
        let faults: Vec<_> = dead.iter().map(|&rank| (at(random), Fault::End(rank, SEGV))).collect();
        let record = with(&scenario, faults);
        let (crashed, struck) =
            (ended(&record, |fate| fate.exit == SEGV), record.struck.iter().filter(|it| **it).count());
        assert_eq!(ended(&record, |fate| fate.exit == Exit::Code(0)), all_but(crashed.iter()));
        assert_eq!((crashed.len(), outcome(&record).status), (struck, if struck > 0 { 11 } else { 0 }));
    });
}

#[test]
fn logins_that_proxies_are_refused_are_handed_back() {
    for_seeds("", |scenario, random| {
        let refuse_proxies: NodeSet = (0..random.usize(1..20)).map(|_| NodeId(random.u32(..NODES))).collect();
        let mut reached: NodeSet = [0, 13, 26].map(NodeId).into_iter().collect();
        for node in refuse_proxies.difference(&reached).iter() {
            reached.insert(node);
            reached.merge(&below(node));
        }
        let record = run(&Scenario { refuse_proxies, ..scenario });
        assert_success(&record);
        assert_eq!((record.ranks_started, record.launcher_links), (RANKS as usize, reached.len()));
    });
}

#[test]
fn every_host_that_is_down_is_named_and_no_rank_starts() {
    for_seeds("", |scenario, random| {
        let down: NodeSet = (0..3).map(|_| NodeId(random.u32(..NODES))).collect();
        let record = run(&Scenario { down: down.clone(), ..scenario });
        let Some(Cause::Unreachable(groups)) = &outcome(&record).cause else { panic!("{record:?}") };
        // What is behind a child of the launcher that is down is never tried.
        let untried =
            down.iter().filter(|node| node.0 % 13 == 0).flat_map(|node| below(node).iter().collect::<Vec<_>>());
        assert_eq!((groups.len(), &groups[0].0), (1, &down.difference(&untried.collect())));
        assert_eq!((record.ranks_started, outcome(&record).status), (0, 255));
    });
}

#[test]
fn every_host_that_lacks_the_program_is_named_and_no_rank_starts() {
    for_seeds("", |scenario, random| {
        let lack_program: NodeSet = (0..3).map(|_| NodeId(random.u32(..NODES))).collect();
        let record = run(&Scenario { lack_program: lack_program.clone(), ..scenario });
        let Some(Cause::NotReady(groups)) = &outcome(&record).cause else { panic!("{record:?}") };
        assert_eq!((groups.len(), &groups[0].0, record.ranks_started), (1, &lack_program, 0));
    });
}

#[test]
fn a_host_that_does_not_answer_is_awaited_by_name_and_then_given_up() {
    for_seeds("", |scenario, random| {
        let node = NodeId(random.u32(..NODES));
        let record = with(&scenario, [(Instant::ZERO, Fault::Cut(node))]);
        let mut awaited = below(node);
        awaited.insert(node);
        assert_eq!(record.events[0].1, Event::WaitingFor(awaited));
        assert!(
            matches!(&outcome(&record).cause, Some(Cause::Unreachable(groups)) if groups[0].0 == NodeSet::one(node))
        );
        assert_eq!(record.ranks_started, 0);
    });
}

#[test]
fn a_signal_during_the_start_ends_it_before_any_rank_runs() {
    for_seeds("", |scenario, random| {
        let scenario = Scenario { refuse_proxies: NodeSet::from_range(0..random.u32(..NODES)), ..scenario };
        let signal = random.choice([Signal::SIGINT, Signal::SIGTERM, Signal::SIGQUIT]).unwrap();
        let at = while_starting(&scenario, random) - millis(1);
        let record = with(&scenario, [(at, Fault::Signal(signal))]);
        assert_eq!(outcome(&record).cause, Some(Cause::Signalled { signal: signal as i32, killed_by_us: true }));
        assert!(record.ranks_started == 0 && record.all_gone < at + millis(100));
    });
}

#[test]
fn a_signal_to_a_running_job_reaches_every_rank() {
    for_seeds("", |scenario, random| {
        let at = run(&scenario).started().unwrap() + between(random, millis(0)..millis(5));
        let record = with(&scenario, [(at, Fault::Signal(Signal::SIGTERM))]);
        assert_eq!((outcome(&record).status, ended(&record, |fate| fate.by == Agent::User)), (15, all_but([])));
    });
}

#[test]
fn a_job_survives_minutes_of_ctrl_z_at_any_moment() {
    for_seeds("--link-timeout 30 --timeout 20", |scenario, random| {
        let scenario = Scenario { refuse_proxies: NodeSet::from_range(0..random.u32(..NODES)), ..scenario };
        let at = if random.bool() { while_starting(&scenario, random) } else { while_computing(&scenario, random) };
        let faults = [(at, Fault::Signal(Signal::SIGTSTP)), (at + millis(120_000), Fault::Signal(Signal::SIGCONT))];
        let record = with(&scenario, faults);
        assert_success(&record);
        assert_eq!(count(&record, |event| matches!(event, Event::Silent { .. })), 0);
    });
}

#[test]
fn a_time_limit_ends_the_job_though_a_node_is_silent() {
    for_seeds("--timeout 1", |scenario, random| {
        let record = with(&scenario, [(Instant::at(millis(900)), Fault::Cut(NodeId(random.u32(..NODES))))]);
        assert_eq!((outcome(&record).status, &outcome(&record).cause), (255, &Some(Cause::TimedOut(millis(1000)))));
        assert!(outcome(&record).elapsed < millis(10_000));
    });
}

/// 6 MB in one fence, which is too much to broadcast.
fn large(seed: u64, random_peers: bool) -> Scenario {
    let program = Program { value: 1000, random_peers, ..Program::default() };
    Scenario { seed, options: format!("-hosts n[1-{NODES}]:150 --fanout 3"), program, ..Scenario::default() }
}

#[test]
fn a_large_fence_is_fetched_on_demand_and_once_by_each_subtree() {
    for (random_peers, copies) in [(false, 0.1..0.5), (true, 2.9..3.05)] {
        let record = run(&large(1, random_peers));
        assert_success(&record);
        let [received, sent] = record.launcher_traffic.map(|traffic| traffic.bytes as f64);
        assert!(received > 5e6 && copies.contains(&(sent / received)), "{received} in, {sent} out");
    }
}

#[test]
fn a_node_lost_amid_a_large_fence_is_named() {
    let healthy = run(&large(1, true));
    let random = &mut Rng::with_seed(1);
    for node in [13, 14, 15].map(NodeId) {
        let running = healthy.started().unwrap().since_start()..healthy.all_gone.since_start() - millis(20);
        let at = Instant::at(between(random, running));
        let record = with(&large(1, true), [(at, Fault::Kill(Some(node)))]);
        assert_eq!(outcome(&record).cause, Some(Cause::ProxyLost { node, below: below(node), how: Loss::Closed }));
    }
}

#[test]
fn the_launchers_messages_follow_the_fanout_and_not_the_hosts() {
    let messages = |nodes: u32, fanout: u32| {
        let record =
            run(&Scenario { options: format!("-hosts n[1-{nodes}] --fanout {fanout}"), ..Scenario::default() });
        assert_success(&record);
        record.launcher_messages()
    };
    let (few, many, wide) = (messages(100, 4), messages(1000, 4), messages(1000, 16));
    assert!(many < few * 3 / 2 && wide > many * 2, "{few}, {many}, {wide}");
}

#[test]
fn a_view_of_twice_the_ranks_costs_the_launcher_no_more() {
    let bytes_for_a_screen = |each: u32| {
        let options = format!("-hosts n[1-{NODES}]:{each} --fanout 3");
        let record = run(&Scenario { options, is_watched: true, ..small(1, "") });
        let overview = &record.overviews[0];
        assert_eq!(overview.ranks, u64::from(NODES * each));
        assert_eq!(Slowness::of(overview).culprits()[0].process.rank, crate::viewer::SLOW);
        record.answers.bytes / record.overviews.len()
    };
    assert!(bytes_for_a_screen(20) < bytes_for_a_screen(10) * 21 / 20);
}

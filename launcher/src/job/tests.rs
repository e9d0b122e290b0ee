//! The job alone, told by hand what its nodes say. The simulator's tests (`examples/simulate`) run it
//! with relays, for faults whose outcome depends on the tree.

use nix::sys::signal::Signal;
use rankrun_pmi::{NodeId, Rank, WorldId};
use rankrun_protocol::Problem;
use rankrun_protocol::message::Directed;
use rankrun_protocol::report::{Agent, Exit, FailureKind, Fate, Stage};

use super::*;
use crate::options::Environment;
use crate::render::samples;

const FIRST: WorldId = WorldId(0);
const ASKER: Process = Process { world: FIRST, rank: Rank(0) };

pub(super) fn seconds(count: u64) -> Instant {
    Instant::from_secs(count)
}

/// Ranks 0-1 on node 0 and 2-3 on node 1, started at time 0.
pub(super) fn running(options: &str) -> Job {
    let line = format!("-hosts a:2,b:2 {options} program");
    let plan =
        crate::plan::Plan::of_arguments(line.split_whitespace().map(Into::into).collect(), Environment::default())
            .unwrap();
    let mut job = Job::new(Arc::new(plan.settings), plan.nodes, plan.world, plan.timeout);
    ready(&mut job, FIRST, "0-1");
    assert_eq!(sent(&mut job).last(), Some(&Down::Start(FIRST)));
    job
}

fn ready(job: &mut Job, world: WorldId, nodes: &str) {
    let part = Part::Ready { world, obstacles: Vec::new() };
    job.handle_up(Instant::ZERO, Up::Part { nodes: nodes.parse().unwrap(), part });
}

fn end(job: &mut Job, world: WorldId, ranks: &str, exit: Exit, stage: Stage, by: Agent) {
    let fates = vec![(Fate { exit, stage, by }, ranks.parse().unwrap())];
    job.handle_up(
        Instant::ZERO,
        Up::Part { nodes: NodeSet::new(), part: Part::Ended { world, fates, peaks: Default::default() } },
    );
}

fn finalize(job: &mut Job, world: WorldId, ranks: &str, code: u8) {
    end(job, world, ranks, Exit::Code(code), Stage::Finalized, Agent::Itself);
}

pub(super) fn actions(job: &mut Job) -> Vec<Action> {
    std::iter::from_fn(|| job.poll_action()).collect()
}

fn sent(job: &mut Job) -> Vec<Down> {
    let message = |action| if let Action::Send(message) = action { Some(message) } else { None };
    actions(job).into_iter().filter_map(message).collect()
}

fn sent_at(job: &mut Job, now: Instant) -> Vec<Down> {
    job.handle_time(now);
    sent(job)
}

fn outcome(mut job: Job) -> (u8, Option<Cause>) {
    job.conclude(Instant::ZERO, jiff::Timestamp::UNIX_EPOCH);
    let Some(Action::Emit(Event::Finished(outcome))) = actions(&mut job).pop() else { panic!("no last event") };
    (outcome.status, outcome.cause)
}

/// Spawns one rank on a third host.
fn spawn(job: &mut Job) -> WorldId {
    spawn_with(job, Vec::new())
}

fn spawn_with(job: &mut Job, preput: Vec<(bytes::Bytes, bytes::Bytes)>) -> WorldId {
    let (id, mut node) = (WorldId(1), job.layout.nodes[0].clone());
    node.id = NodeId(2);
    let world = WorldSpec { id, preput, placement: [node.id].into_iter().collect(), ..(*job.layout.worlds[0]).clone() };
    job.add_world(Instant::ZERO, vec![node], world, Some(ASKER));
    assert!(matches!(sent(job)[..], [Down::Adopt(_), Down::Prepare(_)]));
    id
}

#[test]
fn the_first_code_after_finalize_is_the_status_and_stops_nobody() {
    let mut job = running("");
    finalize(&mut job, FIRST, "1", 3);
    assert!(matches!(sent(&mut job)[..], [Down::To { message: Directed::Describe(_), .. }]));
    finalize(&mut job, FIRST, "2", 4);
    assert!(matches!(sent_at(&mut job, seconds(60))[..], [Down::Departed { .. }]));
    finalize(&mut job, FIRST, "0,3", 0);
    assert_eq!(sent(&mut job), [Down::Finish { success: false }]);
    assert_eq!(outcome(job), (3, None));
}

#[test]
fn deaths_during_the_clean_up_are_no_cause() {
    let mut job = running("");
    let abort = samples::failure(FailureKind::Aborted { code: 258, message: String::new() }, "");
    job.handle_up(Instant::ZERO, Up::Failed(abort.clone()));
    assert_eq!((sent(&mut job), job.next_deadline()), (vec![], Some(Instant::at(Duration::from_millis(100)))));
    assert_eq!(sent_at(&mut job, Instant::at(Duration::from_millis(100))), [Down::Kill]);
    job.handle_up(seconds(1), Up::Failed(samples::death(samples::signal(libc::SIGSEGV), Stage::Initialized, "")));
    job.handle_up(seconds(1), Up::Lost { node: NodeId(1), below: NodeSet::new(), how: event::Loss::Closed });
    assert_eq!(sent(&mut job), []);
    assert_eq!(outcome(job), (2, Some(Cause::Rank(abort))));
}

#[test]
fn a_failure_does_not_overtake_one_whose_stack_is_being_read() {
    let mut abort = samples::failure(FailureKind::Aborted { code: 4, message: String::new() }, "");
    abort.backtrace = Some(rankrun_protocol::stack::Backtrace::Taken(Default::default()));
    let mut exit = samples::death(Exit::Code(1), Stage::Initialized, "");
    exit.process.rank = Rank(0);
    let overtaken = || {
        let mut job = running("");
        job.handle_up(Instant::ZERO, Up::Reached(rankrun_protocol::message::Milestone::ReadingCrash));
        job.handle_up(seconds(1), Up::Failed(exit.clone()));
        assert_eq!(sent_at(&mut job, seconds(2)), []);
        job
    };
    let mut job = overtaken();
    job.handle_up(seconds(3), Up::Failed(abort.clone()));
    assert_eq!(sent(&mut job), [Down::Kill]);
    assert_eq!(outcome(job), (4, Some(Cause::Rank(abort))));

    let mut job = overtaken();
    assert_eq!(sent_at(&mut job, seconds(30)), [Down::Kill]);
    assert_eq!(outcome(job), (1, Some(Cause::Rank(exit))));
}

#[test]
fn checkpoint_signals_start_no_kill_but_a_second_term_does() {
    let mut job = running("");
    for signal in [Signal::SIGUSR1, Signal::SIGUSR1, Signal::SIGTERM, Signal::SIGQUIT] {
        job.handle_signal(Instant::ZERO, signal);
        assert_eq!(sent_at(&mut job, Instant::ZERO), [Down::Signal(signal as i32)]);
    }
    assert_eq!(job.next_deadline(), None);
    // As `timeout` sends it.
    job.handle_signal(Instant::at(Duration::from_millis(900)), Signal::SIGTERM);
    assert_eq!(sent(&mut job), []);
    job.handle_signal(seconds(1), Signal::SIGQUIT);
    assert_eq!(sent(&mut job), [Down::Signal(libc::SIGQUIT)]);
    job.handle_signal(seconds(1), Signal::SIGTERM);
    assert_eq!(sent(&mut job), [Down::Kill]);
    assert_eq!(outcome(job), (255, Some(Cause::Signalled { signal: libc::SIGTERM, killed_by_us: true })));
}

#[test]
fn ranks_that_handle_a_signal_decide_the_status() {
    let mut job = running("");
    job.handle_signal(Instant::ZERO, Signal::SIGTERM);
    end(&mut job, FIRST, "0-3", Exit::Code(0), Stage::Initialized, Agent::User);
    assert_eq!(sent(&mut job).last(), Some(&Down::Finish { success: true }));
    assert_eq!(outcome(job), (0, None));
}

#[test]
fn time_on_hold_does_not_count_towards_the_limit() {
    let mut job = running("--timeout 10");
    for (at, hold) in [(4, true), (5, true), (50, false)] {
        job.hold_deadlines(seconds(at), hold);
        assert_eq!(job.next_deadline(), None);
    }
    job.hold_deadlines(seconds(104), false);
    assert_eq!(sent_at(&mut job, seconds(104)), [Down::PauseTimeouts(true), Down::PauseTimeouts(false)]);
    assert_eq!(job.next_deadline(), Some(seconds(110)));
}

#[test]
fn the_job_waits_for_a_spawned_world() {
    let mut job = running("");
    let spawned = spawn(&mut job);
    ready(&mut job, spawned, "2");
    let answer = Directed::Spawned { asker: ASKER, world: Some(job.layout.worlds[1].name.clone()) };
    assert_eq!(sent(&mut job), [Down::Start(spawned), Down::To { node: NodeId(0), message: answer }]);
    finalize(&mut job, FIRST, "0-3", 0);
    assert!(job.is_running());
    finalize(&mut job, spawned, "0", 0);
    assert_eq!(sent(&mut job), [Down::Finish { success: true }]);
}

#[test]
fn a_spawned_world_is_retired_after_its_departure_and_keeps_its_hosts() {
    let mut job = running("");
    let spawned = spawn(&mut job);
    ready(&mut job, spawned, "2");
    finalize(&mut job, spawned, "0", 0);
    sent(&mut job);
    assert!(matches!(sent_at(&mut job, seconds(1))[..], [Down::Departed { .. }, Down::Retire(id)] if id == spawned));
    assert_eq!((job.running(spawned), job.load()[2]), (None, 0));
    assert_eq!(job.layout.node_of(Process { world: spawned, rank: Rank(0) }), Some(NodeId(2)));
    finalize(&mut job, FIRST, "0-3", 0);
    assert_eq!(sent(&mut job), [Down::Finish { success: true }]);
}

#[test]
fn a_pmix_parent_hears_of_its_children_only_after_its_peers_nodes() {
    let mut job = running("");
    let spawned = spawn_with(&mut job, vec![(rankrun_protocol::spec::SPAWNED_KEY.into(), "1".into())]);
    ready(&mut job, spawned, "2");
    let messages = sent(&mut job);
    let [Down::Outline { .. }, Down::Outline { .. }, Down::Start(_), Down::Query { id, .. }] = messages[..] else {
        panic!("{messages:?}")
    };
    let mut answer = |nodes: &str| {
        let part = Part::Answer { id, answer: Answer::Ping };
        job.handle_up(Instant::ZERO, Up::Part { nodes: nodes.parse().unwrap(), part });
        sent(&mut job)
    };
    assert_eq!(answer("0"), []);
    assert!(matches!(answer("1")[..], [Down::To { message: Directed::Spawned { world: Some(_), .. }, .. }]));
}

#[test]
fn a_spawn_on_a_host_that_is_down_fails_alone() {
    let mut job = running("");
    spawn(&mut job);
    let error = Problem::new("refused", "");
    job.handle_up(Instant::ZERO, Up::Unreachable { node: NodeId(2), below: NodeSet::new(), error });
    let refusal = Directed::Spawned { asker: ASKER, world: None };
    assert_eq!(sent(&mut job), [Down::To { node: NodeId(0), message: refusal }]);
    finalize(&mut job, FIRST, "0-3", 0);
    assert_eq!(sent(&mut job), [Down::Finish { success: true }]);
    assert_eq!(outcome(job), (0, None));
}

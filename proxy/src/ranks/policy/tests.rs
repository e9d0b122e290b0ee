use std::sync::Arc;

use fastrand::Rng;
use rankrun_pmi::{NodeId, Rank};
use rankrun_protocol::spec::WorldSpec;

use super::*;

const WORLD: WorldId = WorldId(0);
const FIRST: Slot = Slot(0);
const NOW: Instant = Instant::from_secs(3);

const fn signal(number: i32) -> Exit {
    Exit::Signal { number, core_dumped: false }
}

struct Node {
    policy: Policy,
    ranks: Ranks,
}

impl Node {
    fn running(count: usize) -> Self {
        let placement = std::iter::repeat_n(NodeId(0), count).collect();
        let (name, segments, preput) = Default::default();
        let mut ranks = Ranks::default();
        ranks.add_world(Arc::new(WorldSpec {
            id: WORLD,
            name,
            parent: None,
            parent_link: None,
            placement,
            segments,
            preput,
        }));
        for index in 0..count {
            let slot = ranks.add(Process { world: WORLD, rank: Rank(index as u32) }, index);
            ranks[slot].leader = Some(leader(slot));
            ranks.await_child(leader(slot), slot);
        }
        Self { policy: Policy::default(), ranks }
    }

    /// One rank, whose MPI program runs under a script.
    fn in_mpi() -> Self {
        let mut node = Self::running(1);
        node.policy.handle_init(&mut node.ranks, FIRST, Some(Pid::from_raw(7)));
        node
    }

    fn exit(&mut self, now: Instant, slot: Slot, exit: Exit) {
        self.ranks.take_child(leader(slot));
        self.policy.handle_exit(now, &mut self.ranks, slot, exit);
    }

    fn actions(&mut self) -> Vec<Action> {
        std::iter::from_fn(|| self.policy.poll_action()).collect()
    }

    fn fate(&mut self) -> Fate {
        fate_in(self.actions().last().unwrap()).unwrap()
    }
}

fn leader(slot: Slot) -> Pid {
    Pid::from_raw(100 + slot.0 as i32)
}

fn fate_in(action: &Action) -> Option<Fate> {
    if let Action::Ended { part: Part::Ended { fates, .. }, .. } = action { Some(fates[0].0) } else { None }
}

#[test]
fn a_signal_explains_only_the_ends_that_it_can_cause() {
    use libc::{SIGQUIT, SIGSEGV, SIGTERM, SIGUSR1};
    for (passed, exit, by) in [
        (SIGQUIT, signal(SIGQUIT), Agent::User),
        (SIGQUIT, Exit::Code(131), Agent::User),
        (SIGQUIT, Exit::Code(1), Agent::Itself),
        (SIGUSR1, signal(SIGTERM), Agent::Itself),
        (SIGTERM, Exit::Code(6), Agent::User),
        (SIGTERM, signal(SIGSEGV), Agent::Itself),
        (SIGTERM, Exit::Code(139), Agent::Itself),
    ] {
        let mut node = Node::in_mpi();
        node.policy.handle_signal(FIRST, passed);
        node.exit(NOW, FIRST, exit);
        assert_eq!(node.fate().by, by, "{exit:?} after signal {passed}");
    }
}

#[test]
fn a_program_that_fails_is_reported_at_once_and_its_script_may_choose_the_status() {
    let crash = signal(libc::SIGSEGV);
    for (script, status) in [(SUCCESS, crash), (signal(libc::SIGKILL), crash), (Exit::Code(139), Exit::Code(139))] {
        let mut node = Node::in_mpi();
        node.policy.handle_program_exit(NOW, &node.ranks, FIRST, Some(crash));
        let kind = FailureKind::Ended { exit: crash, stage: Stage::Initialized };
        assert_eq!(node.actions(), [Action::Report(Report { slot: FIRST, kind, after: NOW.since_start() })]);
        node.policy.kill(NOW, &node.ranks);
        assert_eq!((node.actions(), node.policy.next_deadline()), (vec![], Some(NOW + SCRIPT_GRACE)));
        node.policy.handle_time(NOW + SCRIPT_GRACE, &node.ranks);
        assert_eq!(node.actions(), [Action::Kill(FIRST)]);
        node.exit(NOW + SCRIPT_GRACE, FIRST, script);
        assert_eq!(node.fate(), Fate { exit: status, stage: Stage::Initialized, by: Agent::Itself });
    }
}

#[test]
fn a_program_whose_status_is_unknown_is_not_said_to_have_exited_with_0() {
    let mut node = Node::in_mpi();
    node.policy.handle_program_exit(NOW, &node.ranks, FIRST, None);
    assert!(matches!(node.actions()[..], [Action::Send(Up::ProgramLeft { .. })]));
    node.exit(Instant::from_secs(9), FIRST, SUCCESS);
    let report = Report { slot: FIRST, kind: FailureKind::Vanished, after: NOW.since_start() };
    assert_eq!(node.actions()[0], Action::Report(report));
}

#[test]
fn a_rank_that_left_quietly_is_described_with_its_own_time() {
    let mut node = Node::running(1);
    node.exit(NOW, FIRST, SUCCESS);
    assert!(matches!(node.actions()[..], [Action::Ended { last: true, .. }]));
    node.policy.handle_describe(&node.ranks, node.ranks[FIRST].process);
    let kind = FailureKind::Ended { exit: SUCCESS, stage: Stage::NoMpi };
    assert_eq!(node.actions(), [Action::Describe(Report { slot: FIRST, kind, after: NOW.since_start() })]);
}

/// What the test knows of a rank, apart from the policy.
#[derive(Clone, Default)]
struct Facts {
    signalled: bool,
    aborted: bool,
    /// The policy has seen the end of its MPI program.
    program_ended: bool,
    reported: bool,
    ends: u32,
}

#[test]
fn every_order_of_events_keeps_the_rules() {
    const RANKS: usize = 4;
    let exits = [0, 0, 1, 139, 143].map(Exit::Code).into_iter();
    let exits: Vec<_> = exits.chain([libc::SIGSEGV, libc::SIGTERM, libc::SIGKILL, libc::SIGUSR1].map(signal)).collect();
    for seed in 0..5000 {
        let (mut node, mut random) = (Node::running(RANKS), Rng::with_seed(seed));
        let (mut facts, mut now, mut killed, mut lasts) = (vec![Facts::default(); RANKS], Instant::ZERO, false, 0);
        node.ranks[FIRST].wrapped = random.bool();
        while let Some(slot) = random.choice(node.ranks.running()) {
            now += Duration::from_millis(random.u64(..1500));
            let (exit, Node { policy, ranks }) = (exits[random.usize(..exits.len())], &mut node);
            match random.u32(..12) {
                0..=2 => policy.handle_init(ranks, slot, Some(Pid::from_raw(random.i32(7..9)))),
                3 => policy.handle_finalize(ranks, slot),
                4 => {
                    facts[slot.0].signalled = true;
                    policy.handle_signal(slot, [libc::SIGTERM, libc::SIGUSR1, libc::SIGQUIT][random.usize(..3)]);
                }
                5 => {
                    facts[slot.0].program_ended = true;
                    policy.handle_program_exit(now, ranks, slot, Some(exit).filter(|_| random.bool()));
                }
                6 if random.bool() => {
                    facts[slot.0].aborted = true;
                    policy.handle_fault(now, ranks, slot, FailureKind::Aborted { code: 1, message: String::new() });
                }
                7 if !killed => {
                    killed = true;
                    policy.kill(now, ranks);
                }
                8 | 9 => node.exit(now, slot, exit),
                _ => {}
            }
            node.policy.handle_time(now, &node.ranks);
            for action in node.actions() {
                match action {
                    Action::Kill(slot) | Action::AskToEnd(slot) => {
                        assert!(killed || facts[slot.0].aborted, "seed {seed}: a rank was stopped for no reason");
                    }
                    Action::Report(Report { slot, .. }) => {
                        assert_eq!(facts[slot.0].ends, 0, "seed {seed}: a report came after the end");
                        facts[slot.0].reported = true;
                    }
                    Action::Ended { slot, last, .. } => {
                        let (fate, facts) = (fate_in(&action).unwrap(), &mut facts[slot.0]);
                        facts.ends += 1;
                        lasts += u32::from(last);
                        let is_right = match fate.by {
                            Agent::Itself => fate.exit == SUCCESS || facts.reported,
                            Agent::User => facts.signalled && fate.exit.signal_behind() != Some(libc::SIGSEGV),
                            Agent::Rankrun => (killed || facts.aborted) && fate.exit != signal(libc::SIGSEGV),
                        };
                        assert!(is_right && (fate.exit == exit || facts.program_ended), "seed {seed}: {fate:?}");
                    }
                    _ => {}
                }
            }
            assert!(killed || node.policy.next_deadline().is_none(), "seed {seed}: a timer runs in a healthy job");
        }
        assert!(lasts == 1 && facts.iter().all(|facts| facts.ends == 1), "seed {seed}");
        assert_eq!(node.policy.is_over(), killed, "seed {seed}");
    }
}

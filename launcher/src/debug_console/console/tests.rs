//! The console against scripted gdbs and a clock of our own, for what real ones do only by chance.

use rankrun_pmi::{Rank, WorldId};
use rankrun_protocol::Pid;
use rankrun_protocol::debug::{Order, Refusal, Reply, Tool};
use rankrun_protocol::report::Exit;

use super::*;
use crate::debugger::Ending;
use crate::options::Environment;

const BREAKPOINT: &str = "~\"Breakpoint 1, f () at a.c:3\\n\"\n*stopped,reason=\"breakpoint-hit\"\n";
const OUR_STOP: &str =
    "~\"Program received signal SIGSTOP\\n\"\n*stopped,reason=\"signal-received\",signal-name=\"SIGSTOP\"\n";

struct Bench {
    console: DebugConsole,
    now: Instant,
    screen: String,
    /// By rank, all but credit.
    orders: [Vec<Order>; 3],
    markers: [String; 3],
    parting: Option<Parting>,
}

fn process(rank: usize) -> Process {
    Process { world: WorldId(0), rank: Rank(rank as u32) }
}

impl Bench {
    /// Three ranks on two hosts, whose gdbs have been asked for.
    fn new(owns_job: bool) -> Self {
        let words = ["-hosts", "a:2,b:1", "program"].map(Into::into);
        let plan = crate::plan::Plan::of_arguments(words.into(), Environment::default()).unwrap();
        let layout = Layout { nodes: plan.nodes, worlds: vec![plan.world.into()], ..Layout::default() };
        let (options, now) = (Options { subject: Subject::Ranks, interactive: false, owns_job }, Instant::ZERO);
        let console = DebugConsole::new(options, layout, &Choice::All, now);
        Self {
            console,
            now,
            screen: String::new(),
            orders: Default::default(),
            markers: Default::default(),
            parting: None,
        }
    }

    fn attached() -> Self {
        let mut bench = Self::new(false);
        for rank in 0..3 {
            bench.attach(rank);
        }
        bench.screen.clear();
        bench
    }

    fn attach(&mut self, rank: usize) {
        self.reply(rank, Reply::Started { pid: Pid::from_raw(100), hold: None, yama: None });
        for output in ["", "^done,stack=[frame={addr=\"0x1\",func=\"main\",file=\"a.c\",line=\"9\"}]\n", ""] {
            self.finish(rank, output);
        }
    }

    fn input(&mut self, input: Input) {
        self.console.handle(input, self.now);
        while let Some(action) = self.console.poll_action() {
            match action {
                Action::Send(_, Request::To(_, Order::Credit(_))) => {}
                Action::Send(_, Request::To(Process { rank, .. }, order)) => {
                    if let Order::Input(lines) = &order {
                        let marker = str::from_utf8(lines).unwrap().lines().last().unwrap();
                        self.markers[rank.0 as usize] = marker.replace("-gdb-show confirm", "^done\n");
                    }
                    self.orders[rank.0 as usize].push(order);
                }
                Action::Print(text) => self.screen += &text,
                Action::Warn(text) | Action::Prompt(text) => self.screen += &format!("{}\n", text.trim_end()),
                Action::Close(parting) => self.parting = Some(parting),
                Action::Send(..) | Action::AskForPending(_) | Action::Completions(_) => {}
            }
        }
    }

    fn line(&mut self, line: &str) {
        self.orders = Default::default();
        self.input(Input::Line(line.into()));
    }

    fn reply(&mut self, rank: usize, reply: Reply) {
        self.input(Input::Job(Tell::Reply(process(rank), reply)));
    }

    fn output(&mut self, rank: usize, output: &str) {
        self.reply(rank, Reply::Output(output.to_owned().into()));
    }

    fn finish(&mut self, rank: usize, output: &str) {
        self.output(rank, &format!("{output}{}", self.markers[rank]));
    }

    fn resume_all(&mut self, command: &str) {
        self.line(command);
        for rank in 0..3 {
            self.output(rank, "^running\n");
        }
    }

    /// Runs the clock as the real loop does: to each deadline that the console names.
    fn pass(&mut self, seconds: f64) {
        let end = self.now + Duration::from_secs_f64(seconds);
        while let Some(deadline) = self.console.deadline().filter(|&deadline| deadline <= end) {
            self.now = self.now.max(deadline);
            self.input(Input::Deadline);
            assert!(self.console.deadline().is_none_or(|next| next > self.now), "the loop would spin");
        }
        self.now = end;
    }

    fn sent(&self, rank: usize) -> String {
        format!("{:?}", self.orders[rank])
    }
}

#[test]
fn continue_waits_while_all_run_and_gives_up_on_the_rest_after_a_stop() {
    let mut bench = Bench::attached();
    bench.resume_all("continue");
    bench.pass(3600.0);
    bench.finish(0, BREAKPOINT);
    bench.pass(1.5);
    bench.finish(2, BREAKPOINT);
    bench.pass(1.5);
    assert_eq!(bench.screen, "", "each stop gives the others more time");
    bench.pass(1.0);
    bench.finish(1, BREAKPOINT);
    bench.pass(1.0);
    insta::assert_snapshot!(bench.screen, @r"
    [0,2] Breakpoint 1, f () at a.c:3
    [1] still running
    (rankrun 0-2)
    [1] Breakpoint 1, f () at a.c:3
    ");
}

#[test]
fn continue_comes_back_when_the_ranks_may_wait_for_one_outside_the_focus() {
    let mut bench = Bench::attached();
    bench.line("ranks 0");
    bench.line("continue");
    bench.output(0, "^running\n");
    bench.pass(5.0);
    assert_eq!(bench.screen, "(rankrun 0)\n[0] still running\n(rankrun 0)\n");
}

#[test]
fn a_rank_that_exits_holds_nobody_up_and_is_reported_once() {
    let mut bench = Bench::attached();
    bench.resume_all("continue");
    bench.finish(0, "*stopped,reason=\"exited\",exit-code=\"012\"\n");
    bench.input(Input::Job(Tell::Ended(Ranks::from_iter([process(0)]), Ending::Exit(Exit::Code(10)))));
    bench.reply(0, Reply::Closed { complaint: None });
    bench.pass(60.0);
    assert_eq!(bench.screen, "[0] exited with code 10\n");
}

#[test]
fn a_pause_for_a_breakpoint_is_unseen_unless_the_rank_stops_by_itself_first() {
    let mut bench = Bench::attached();
    bench.resume_all("continue &");
    bench.line("break g");
    for (rank, stop) in [OUR_STOP, OUR_STOP, BREAKPOINT].into_iter().enumerate() {
        bench.finish(rank, stop);
        bench.finish(rank, "~\"Breakpoint 2\\n\"\n");
    }
    for rank in 0..2 {
        bench.output(rank, "^running\n");
    }
    assert!(bench.sent(0).contains("continue") && !bench.sent(0).contains("ClearStop"));
    assert!(!bench.sent(2).contains("continue") && bench.sent(2).contains("ClearStop"));
    insta::assert_snapshot!(bench.screen, @r"
    (rankrun 0-2)
    [0-1] Breakpoint 2
    [2]   Breakpoint 1, f () at a.c:3
          Breakpoint 2
    (rankrun 0-2)
    ");
}

#[test]
fn bt_ends_a_step_that_is_blocked() {
    let mut bench = Bench::attached();
    bench.resume_all("next &");
    bench.line("bt");
    let stack = "^done,stack=[frame={addr=\"0x1\",func=\"main\",file=\"a.c\",line=\"9\"}]\n";
    for output in [OUR_STOP, stack, "", stack] {
        for rank in 0..3 {
            bench.finish(rank, output);
        }
    }
    assert!(bench.sent(0).contains("Stop") && !bench.sent(0).contains("continue"));
    insta::assert_snapshot!(bench.screen, @r"
    (rankrun 0-2)
    [0-2]  main  a.c:9
    [0-2] stopped in main (a.c:9)
    (rankrun 0-2)
    ");
}

#[test]
fn a_rank_that_the_user_kills_is_gone() {
    let mut bench = Bench::attached();
    bench.line("ranks 0");
    bench.line("kill");
    bench.finish(0, "^done\n");
    bench.reply(0, Reply::Closed { complaint: None });
    bench.line("print 1");
    assert_eq!(bench.screen, "(rankrun 0)\n[0] died of SIGKILL\n(rankrun 0)\n[0] gone\n(rankrun 0)\n");
}

#[test]
fn a_second_interrupt_brings_the_prompt_back_from_a_gdb_that_hangs() {
    let mut bench = Bench::attached();
    bench.line("print slow");
    bench.input(Input::Interrupt);
    assert!(bench.sent(0).contains("Cancel") && bench.screen.is_empty());
    bench.input(Input::Interrupt);
    bench.line("print 1");
    assert!(bench.screen.starts_with("(rankrun 0-2)\n"), "{}", bench.screen);
    assert!(bench.screen.contains("[0-2] gdb is busy"), "{}", bench.screen);
}

#[test]
fn quit_waits_until_every_rank_is_free() {
    let mut bench = Bench::attached();
    bench.line("ranks 0");
    bench.input(Input::End);
    for rank in 0..3 {
        assert_eq!((&bench.orders[rank][..], bench.parting), (&[Order::Release][..], None));
        bench.reply(rank, Reply::Closed { complaint: None });
    }
    assert_eq!(bench.parting, Some(Parting::Left));
}

#[test]
fn a_lack_of_memory_leaves_the_console_open() {
    let mut bench = Bench::new(true);
    (0..3).for_each(|rank| {
        bench.reply(rank, Reply::Refused(Refusal::Memory { needed: 200 << 20, available: 150 << 20 }))
    });
    insta::assert_snapshot!(bench.screen, @r"
    cannot debug ranks 0-2 on a,b: the gdbs would need about 200 MB, and only 150 MB are free
      Choose fewer ranks, or insist with `ranks! RANKS`.
    (rankrun 0-2)
    ");
    assert!(bench.orders.iter().all(Vec::is_empty), "the ranks stay held");

    bench.screen.clear();
    bench.line("ranks");
    bench.line("continue");
    assert!(bench.orders.iter().all(|orders| orders == &[Order::Release]));
    insta::assert_snapshot!(bench.screen, @r"
    [0-2] a,b  held at its start, not attached
    (rankrun 0-2)
    [0-2] running, not attached
    (rankrun 0-2)
    ");
}

#[test]
fn a_held_rank_that_can_have_no_gdb_is_let_go() {
    let mut bench = Bench::new(true);
    bench.reply(2, Reply::Refused(Refusal::Missing(Tool::Gdb)));
    for rank in 0..2 {
        bench.attach(rank);
    }
    assert!(bench.screen.contains("cannot debug rank 2 on b: gdb is not installed there"), "{}", bench.screen);
    assert_eq!((&bench.orders[2][..], bench.parting), (&[Order::Release][..], None));
}

#[test]
fn a_rank_that_exits_before_its_proxy_answers_is_explained() {
    let mut bench = Bench::new(true);
    let killed = Exit::Signal { number: 9, core_dumped: false };
    for (rank, exit) in [(0, Exit::Code(0)), (2, killed)] {
        bench.input(Input::Job(Tell::Ended(Ranks::from_iter([process(rank)]), Ending::Exit(exit))));
    }
    bench.input(Input::JobEnded);
    assert!(bench.screen.contains("cannot debug rank 0 on a: there was no main to stop at"), "{}", bench.screen);
    assert_eq!(bench.screen.matches("cannot debug").count(), 1, "{}", bench.screen);
}

#[test]
fn a_rank_that_dies_while_gdb_resumes_it_is_not_taken_for_stopped() {
    let mut bench = Bench::attached();
    bench.resume_all("continue");
    bench.finish(0, "^error,msg=\"Couldn't get registers: No such process.\"\n");
    bench.finish(1, "^error,msg=\"Cannot access memory at address 0x0\"\n");
    // Each gdb is now asked to read the rank's stack.
    bench.finish(0, "^error,msg=\"Unable to read memory.\"\n");
    bench.finish(1, "^done,memory=[]\n");
    assert_eq!(
        [0, 1].map(|rank| bench.orders[rank].iter().any(|order| matches!(order, Order::Release))),
        [true, false]
    );
}

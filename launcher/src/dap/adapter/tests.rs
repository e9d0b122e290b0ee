//! The adapter against a scripted job and a clock of our own, for what a real one does only by chance.

use rankrun_pmi::{Process, Rank, WorldId};
use rankrun_protocol::Pid;
use rankrun_protocol::debug::{Order, Refusal, Reply, Tool};

use super::*;
use crate::job::layout::Layout;
use crate::options::Environment;

const STACK: &str = r#"^done,stack=[frame={addr="0x1",func="main",file="a.c",fullname="/a.c",line="9"}]"#;

#[derive(Default)]
struct Bench {
    adapter: Adapter,
    now: Instant,
    seq: i64,
    /// All that the editor has been sent.
    heard: Vec<Value>,
    /// The other actions, but for gdb's input and credit.
    actions: Vec<Action>,
    /// By rank, the result that ends its gdb's current task.
    markers: [String; 2],
}

fn process(rank: usize) -> Process {
    Process { world: WorldId(0), rank: Rank(rank as u32) }
}

fn layout(hosts: &str) -> Tell {
    let words = ["-hosts", hosts, "program"].map(Into::into);
    let plan = crate::plan::Plan::of_arguments(words.into(), Environment::default()).unwrap();
    Tell::Layout(Layout { nodes: plan.nodes, worlds: vec![plan.world.into()], ..Layout::default() })
}

fn framed(seq: i64, command: &str, arguments: Value) -> Vec<u8> {
    framing::encode(&json!({"seq": seq, "type": "request", "command": command, "arguments": arguments}))
}

impl Bench {
    /// Two ranks on two hosts, which the editor shows as stopped.
    fn attached() -> Self {
        let mut bench = Self::default();
        bench.ask("attach", json!({}));
        bench.input(Input::Job(layout("a,b")));
        for rank in 0..2 {
            bench.reply(rank, Reply::Started { pid: Pid::from_raw(100), hold: None, yama: None });
            ["", STACK, ""].into_iter().for_each(|output| bench.finish(rank, output));
        }
        bench.ask("configurationDone", json!({}));
        assert_eq!(bench.events("stopped").len(), 1);
        bench.actions.clear();
        bench
    }

    fn input(&mut self, input: Input) {
        self.adapter.handle(input, self.now);
        self.advance();
    }

    fn advance(&mut self) {
        self.adapter.advance(self.now);
        while let Some(action) = self.adapter.poll_action() {
            match action {
                Action::Write(bytes) => self.heard.extend(Decoder::default().feed(&bytes).into_iter().flatten()),
                Action::Send(_, debug::Request::To(_, Order::Credit(_))) => {}
                Action::Send(_, debug::Request::To(process, Order::Input(lines))) => {
                    let marker = str::from_utf8(&lines).unwrap().lines().last().unwrap();
                    self.markers[process.rank.0 as usize] = marker.replace("-gdb-show confirm", "^done");
                }
                action => self.actions.push(action),
            }
        }
    }

    fn ask(&mut self, command: &str, arguments: Value) -> i64 {
        self.seq += 1;
        self.input(Input::Editor(framed(self.seq, command, arguments)));
        self.seq
    }

    fn reply(&mut self, rank: usize, reply: Reply) {
        self.input(Input::Job(Tell::Reply(process(rank), reply)));
    }

    fn finish(&mut self, rank: usize, output: &str) {
        self.reply(rank, Reply::Output(format!("{output}\n{}\n", self.markers[rank]).trim_start().to_owned().into()));
    }

    /// Runs the clock as the real loop does: to each deadline that the adapter names.
    fn pass(&mut self, time: Duration) {
        let end = self.now + time;
        while let Some(deadline) = self.adapter.deadline().filter(|&deadline| deadline <= end) {
            assert!(deadline > self.now, "the loop would spin");
            self.now = deadline;
            self.advance();
        }
        self.now = end;
    }

    /// A request's body, or its error message.
    fn response(&self, seq: i64) -> Option<std::result::Result<&Value, &str>> {
        let response = self.heard.iter().find(|message| message["request_seq"] == seq)?;
        Some(response["message"].as_str().map_or(Ok(&response["body"]), Err))
    }

    fn events(&self, name: &str) -> Vec<&Value> {
        self.heard.iter().filter(|message| message["event"] == name).map(|message| &message["body"]).collect()
    }
}

#[test]
fn a_job_that_waits_in_a_queue_is_said_to_have_started_and_its_later_failure_ends_the_session() {
    let mut bench = Bench::default();
    let launch = bench.ask("launch", json!({"program": "a"}));
    bench.pass(SOON - RETRY);
    assert_eq!(bench.response(launch), None);
    bench.pass(RETRY);
    assert!(matches!(bench.response(launch), Some(Ok(_))));
    bench.input(Input::Closed(Some(255)));
    assert_eq!((bench.events("exited"), bench.events("terminated").len()), (vec![&json!({"exitCode": 255})], 1));
}

#[test]
fn a_launcher_that_does_not_end_is_killed() {
    let mut bench = Bench::default();
    bench.ask("launch", json!({"program": "a"}));
    bench.actions.clear();
    bench.input(Input::EditorGone);
    assert_eq!(bench.actions, [Action::Close]);
    bench.pass(AT_LAST);
    bench.input(Input::Closed(Some(137)));
    assert_eq!(bench.actions, [Action::Close, Action::Kill, Action::Exit]);
}

#[test]
fn an_attached_job_is_left_once_its_gdbs_have_let_go_or_have_had_their_time() {
    for has_all_closed in [true, false] {
        let mut bench = Bench::attached();
        bench.ask("disconnect", json!({"terminateDebuggee": true}));
        let releases = [0, 1].map(|it| Action::Send(NodeId(it), debug::Request::To(process(it as _), Order::Release)));
        bench.reply(0, Reply::Closed { complaint: None });
        assert_eq!(bench.actions, releases);
        if has_all_closed {
            bench.reply(1, Reply::Closed { complaint: None })
        } else {
            bench.pass(lifecycle::LEAVING_LIMIT)
        }
        assert_eq!(bench.actions[2..], [Action::Close]);
    }
}

#[test]
fn a_silent_gdb_holds_up_only_the_requests_that_need_it() {
    let mut bench = Bench::attached();
    let [stuck, cancelled, served] = [1, 1, 2].map(|thread| bench.ask("stackTrace", json!({"threadId": thread})));
    bench.finish(1, r#"^done,thread-ids={thread-id="1"}"#);
    bench.finish(1, STACK);
    assert_eq!(bench.response(served).unwrap().unwrap()["stackFrames"][0]["line"], 9);

    bench.ask("cancel", json!({"requestId": cancelled}));
    assert_eq!(bench.response(cancelled), Some(Err("cancelled")));
    let threads = bench.ask("threads", json!({}));
    bench.pass(SOON);
    assert_eq!(bench.response(threads).unwrap().unwrap()["threads"][0]["name"], "rank 0 on a");
    assert_eq!(bench.response(stuck), None);
    bench.pass(AT_LAST);
    assert!(bench.response(stuck).unwrap().unwrap_err().starts_with("gdb does not answer"));
}

#[test]
fn only_the_chosen_ranks_of_a_large_job_get_a_gdb() {
    let mut bench = Bench::default();
    bench.ask("attach", json!({"debugRanks": "0,511"}));
    bench.input(Input::Job(layout("a:256,b:256")));
    let start = |node, rank| {
        let request = debug::Request::Start { processes: vec![process(rank)], tool: Tool::Gdb, ignore_memory: false };
        Action::Send(NodeId(node), request)
    };
    assert_eq!(bench.actions[1..], [start(0, 0), start(1, 511)]);
}

#[test]
fn a_job_whose_hosts_have_no_gdb_fails_to_start_and_names_them() {
    let mut bench = Bench::default();
    let launch = bench.ask("launch", json!({"program": "a"}));
    bench.input(Input::Job(layout("a,b")));
    (0..2).for_each(|rank| bench.reply(rank, Reply::Refused(Refusal::Missing(Tool::Gdb))));
    assert_eq!(bench.actions.last(), Some(&Action::Close));
    bench.input(Input::Closed(Some(0)));
    let why = bench.response(launch).unwrap().unwrap_err();
    assert!(why.contains("gdb") && why.contains("a,b"), "{why}");
}

#[test]
fn fuzz_requests() {
    let requests = [
        ("setBreakpoints", json!({"source": {"path": "/a.c"}, "breakpoints": [{"line": 9, "logMessage": "{x}"}]})),
        ("setFunctionBreakpoints", json!({"breakpoints": [{"name": "f", "hitCondition": ">3", "condition": "x"}]})),
        ("stackTrace", json!({"threadId": 1, "startFrame": 0, "levels": 20})),
        ("variables", json!({"variablesReference": 1, "start": 4_000_000_000u32, "count": 100})),
        ("evaluate", json!({"expression": "ranks 0-1", "context": "repl"})),
        ("completions", json!({"text": "prïnt", "column": 4})),
        ("next", json!({"threadId": 2, "singleThread": true})),
        ("restart", json!({"arguments": {"job": "b:7", "debugRanks": "1:0-3"}})),
    ];
    // Only the content varies, since nearly every change to it would also break its frame.
    let samples =
        requests.map(|(command, it)| json!({"seq": 9, "type": "request", "command": command, "arguments": it}));
    rankrun_fuzz::run(samples.map(|sample| sample.to_string()), |input| {
        let mut bench = Bench::attached();
        bench.heard.clear();
        let header = format!("Content-Length: {}\r\n\r\n", input.bytes.len());
        bench.input(Input::Editor([header.as_bytes(), input.bytes].concat()));
        bench.pass(AT_LAST + RETRY);
        bench.input(Input::Closed(None));
        bench.pass(AT_LAST);
        let responses: Vec<_> = bench.heard.iter().filter(|message| message["type"] == "response").collect();
        assert_eq!(responses.len(), 1, "{responses:?}");
        responses[0].clone()
    });
}

//! The debugger console and `rankrun gdbserver`, with real gdb and gdbserver.

mod attach;
mod editor;
mod errors;
mod gdbserver;
mod inrank;
mod launch;
mod pending;
mod proxy;
mod python;
mod terminal;
mod versions;

use regex::Regex;

use crate::support::{Cluster, Cmd, Finished, Process, Running, Sandbox, compile, need};

/// A cluster for a test that needs gdb.
fn cluster(hosts: usize) -> Option<Cluster> {
    need("gdb", "gdb")?;
    Cluster::start(hosts)
}

fn sandbox() -> Option<Sandbox> {
    need("gdb", "gdb").map(|_| Sandbox::new())
}

/// A job of `ticker.c`, which is to come through its debugging unharmed.
struct Ticker {
    job: Running,
    /// By rank.
    pids: Vec<u32>,
}

impl Ticker {
    fn start(sandbox: &Sandbox, options: &[&str], ranks: usize) -> Ticker {
        let mut job = sandbox.rankrun(options).args(["-n", &ranks.to_string(), &compile("ticker.c", &[])]).start();
        let mut lines = job.wait_for_lines(ranks, " is pid ");
        lines.sort();
        let pids = lines.iter().map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect();
        Ticker { job, pids }
    }

    fn id(&self) -> String {
        self.job.pid().to_string()
    }

    /// Each rank calls `tick` once more on its way out, so a breakpoint that was left there kills it.
    #[track_caller]
    fn run_out(self, sandbox: &Sandbox) {
        sandbox.write("done", "");
        let done = self.job.finish().success();
        assert_eq!(done.stdout.matches(" is done").count(), self.pids.len(), "{done}");
    }

    #[track_caller]
    fn finish(self, sandbox: &Sandbox) {
        self.run_out(sandbox);
        sandbox.assert_nothing_left();
    }
}

fn tracer_of(pid: u32) -> Option<u32> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let tracer = status.lines().find_map(|line| line.strip_prefix("TracerPid:"))?;
    tracer.trim().parse().ok().filter(|&tracer| tracer != 0)
}

fn is_stopped(pid: u32) -> bool {
    Process::read(pid).is_some_and(|process| matches!(process.state, 't' | 'T'))
}

/// Gives a console a script, and checks that each command's answer holds the text beside it. An empty
/// command stands for the opening. When several ranks are resumed, a slow one's stop may come in the next
/// answer, so scripts `wait` and then ask where the ranks are.
#[track_caller]
fn converse(console: Cmd, steps: &[(&str, &str)]) -> Finished {
    let commands = steps.iter().map(|(command, _)| *command).filter(|command| !command.is_empty());
    let done = console.run_with_input(commands.flat_map(|command| [command, "\n"]).collect::<String>());
    let prompt = Regex::new(r"(?m)^\(rankrun [^)]*\) .*\n").unwrap();
    let mut answers = prompt.split(&done.stdout).skip(usize::from(!steps[0].0.is_empty()));
    for (command, expected) in steps {
        let found = answers.next().is_some_and(|answer| answer.contains(expected));
        assert!(found, "expected {expected:?} after {command:?}: {done}");
    }
    done
}

//! The debugger console and `rankrun gdbserver`, with real gdb and gdbserver.

mod attach;
mod gdbserver;
mod launch;
mod proxy;
mod terminal;

use regex::Regex;

use crate::support::{Cluster, Finished, Process, Running, Sandbox, compile, need};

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
    fn finish(self, sandbox: &Sandbox) -> Finished {
        sandbox.write("done", "");
        let done = self.job.finish().success();
        assert_eq!(done.stdout.matches(" is done").count(), self.pids.len(), "{done}");
        sandbox.assert_nothing_left();
        done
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

/// The console's text without what depends on the run or the checkout, and without the ranks' own output.
fn transcript(text: &str) -> String {
    let rules = [(r"(?m)^\[\d+\] rank \d+\b.*\n", ""), (r"0x[0-9a-f]{6,}", "0xADDRESS"), (r"/\S*/tests/programs/", "")];
    rules.iter().fold(text.to_owned(), |text, (pattern, with)| Regex::new(pattern).unwrap().replace_all(&text, *with).into())
}

//! The console's sentences, and the parts of gdb's text that are worth showing.

use rankrun_protocol::Ranks;
use rankrun_protocol::debug::{Refusal, Tool};
use rankrun_protocol::report::{Agent, Exit, Fate};

use super::mi::Value;
use crate::render::words;

pub const NO_MAIN: &str = "has no main to stop at (it is a wrapper or has no symbols), so it was stopped";

/// `rank 3`, or `ranks 0-2 and rank 0 of spawned world 1`.
pub fn ranks(group: &Ranks) -> String {
    group.worlds().map(|(world, ranks)| words::ranks(world, ranks)).collect::<Vec<_>>().join(" and ")
}

pub fn slow_to_stop(group: &Ranks) -> String {
    format!("waiting for {} to call MPI_Init, since there is no main to stop at; Ctrl-C gives the prompt", ranks(group))
}

/// Why `who`, on `hosts`, cannot be debugged, and what to do about it.
pub fn refusal(refusal: &Refusal, who: &str, hosts: &str) -> String {
    let (problem, remedy) = match refusal {
        Refusal::NotRunning => ("not running".into(), String::new()),
        Refusal::NeverStopped => (
            "there was no main to stop at, and no call of MPI_Init".into(),
            "Start the program itself, built with -g, in place of a script or a stripped file.".into(),
        ),
        Refusal::Missing(tool) => {
            let name = Tool::name(*tool);
            (
                format!("{name} is not installed there"),
                format!("Install {name} on {hosts}, or put it on the job's PATH."),
            )
        }
        Refusal::Traced { by } => {
            (format!("already traced by {by}"), "A process can have one debugger. Detach that one first.".into())
        }
        Refusal::Forbidden { yama: Some(scope @ 1..) } => (
            format!("ptrace is refused, and kernel.yama.ptrace_scope is {scope}"),
            match scope {
                1 => "At 1, a wrapper script must exec its program. Or ask for `sysctl kernel.yama.ptrace_scope=0`.",
                2 => "At 2, only root may attach. Ask for `sysctl kernel.yama.ptrace_scope=1`.",
                _ => "At 3, nobody may attach until the host restarts with a lower value.",
            }
            .into(),
        ),
        Refusal::Forbidden { .. } => (
            "ptrace is refused".into(),
            "A set-uid program, PR_SET_DUMPABLE, a container's seccomp profile or SELinux can forbid it.".into(),
        ),
        Refusal::Memory { needed, available } => (
            format!("the gdbs would need about {} MB, and only {} MB are free", needed >> 20, available >> 20),
            "Choose fewer ranks, or insist with `ranks! RANKS`.".into(),
        ),
        Refusal::Other(problem) => (problem.clone(), String::new()),
    };
    words::with_remedy(&format!("cannot debug {who} on {hosts}: {problem}"), &remedy)
}

/// Whole lines, without those that say nothing or would keep equal answers apart.
pub fn tidy(text: &str) -> String {
    let is_noise = |line: &str| {
        line == "Continuing."
            || ["[Switching to Thread", "[Switching to LWP", "[Thread debugging using", "Using host libthread_db"]
                .iter()
                .any(|start| line.starts_with(start))
    };
    let lines = text.lines().filter(|line| !line.trim().is_empty() && !is_noise(line));
    lines.flat_map(|line| [line, "\n"]).collect()
}

/// What came before gdb's own account of an interrupt or an exit.
pub fn before_stop(text: &str) -> &str {
    let accounts = [" received signal SIGSTOP", "[Inferior 1 (process", "Program terminated with signal"];
    let at = accounts.iter().filter_map(|account| text.rfind(account)).min().unwrap_or(text.len());
    &text[..text[..at].rfind('\n').unwrap_or(0)]
}

/// The numbered line of source that ends gdb's description of a frame, if the file could be read.
pub fn source_line(text: &str) -> &str {
    let last = text.lines().last().unwrap_or_default();
    match last.split_once('\t') {
        Some((number, source)) if number.parse::<u32>().is_ok() && !source.starts_with("in ") => last,
        _ => "",
    }
}

/// How the process ended, if that is why it stopped.
pub fn ending(stop: &Value) -> Option<String> {
    match stop.text_of("reason")? {
        "exited-normally" => Some(exited(0)),
        "exited" => Some(exited(u8::from_str_radix(stop.text_of("exit-code")?, 8).ok()?)),
        "exited-signalled" => Some(died(stop.text_of("signal-name")?)),
        _ => None,
    }
}

pub fn fate(fate: Fate) -> String {
    match fate.exit {
        _ if fate.by == Agent::Rankrun => "ended by rankrun".into(),
        Exit::Code(code) => exited(code),
        Exit::Signal { number, .. } => died(&words::signal(number)),
    }
}

fn exited(code: u8) -> String {
    format!("exited with code {code}")
}

pub fn died(signal: &str) -> String {
    format!("died of {signal}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_under_yama_names_the_setting() {
        insta::assert_snapshot!(refusal(&Refusal::Forbidden { yama: Some(1) }, "rank 3", "node2"), @r"
        cannot debug rank 3 on node2: ptrace is refused, and kernel.yama.ptrace_scope is 1
          At 1, a wrapper script must exec its program. Or ask for `sysctl kernel.yama.ptrace_scope=0`.
        ");
        assert!(!refusal(&Refusal::Forbidden { yama: Some(0) }, "rank 3", "node2").contains("yama"));
    }
}

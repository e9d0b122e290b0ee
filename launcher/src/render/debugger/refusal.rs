//! Why a rank cannot be debugged, and what to do about it.

use rankrun_protocol::Ranks;
use rankrun_protocol::debug::{Refusal, Tool};
use rankrun_protocol::stack::CannotTrace;

use crate::debugger::Subject;
use crate::job::layout::Layout;
use crate::render::words;

pub fn refusal(refusal: &Refusal, subject: Subject, ranks: &Ranks, layout: &Layout) -> String {
    let who = match subject {
        Subject::Ranks => words::named(ranks),
        Subject::Proxy => "the proxy".into(),
    };
    explain(refusal, &who, &words::hosts_of(ranks, layout))
}

fn explain(refusal: &Refusal, who: &str, hosts: &str) -> String {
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
        Refusal::CannotTrace(CannotTrace::Traced { by }) => {
            (format!("already traced by {by}"), "A process can have one debugger. Detach that one first.".into())
        }
        Refusal::CannotTrace(CannotTrace::Forbidden { yama: Some(scope @ 1..) }) => (
            format!("ptrace is refused, and kernel.yama.ptrace_scope is {scope}"),
            match scope {
                1 => "At 1, a container or sandbox can keep gdb out. Ask for `sysctl kernel.yama.ptrace_scope=0`.",
                2 => "At 2, only root may attach. Ask for `sysctl kernel.yama.ptrace_scope=1`.",
                _ => "At 3, nobody may attach until the host restarts with a lower value.",
            }
            .into(),
        ),
        Refusal::CannotTrace(CannotTrace::Forbidden { .. }) => (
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_under_yama_names_the_setting() {
        insta::assert_snapshot!(explain(&Refusal::CannotTrace(CannotTrace::Forbidden { yama: Some(1) }), "rank 3", "node2"), @r"
        cannot debug rank 3 on node2: ptrace is refused, and kernel.yama.ptrace_scope is 1
          At 1, a container or sandbox can keep gdb out. Ask for `sysctl kernel.yama.ptrace_scope=0`.
        ");
        assert!(
            !explain(&Refusal::CannotTrace(CannotTrace::Forbidden { yama: Some(0) }), "rank 3", "node2")
                .contains("yama")
        );
    }
}

//! The defaults that make MPI libraries faster, and that no program may be able to tell.

mod start;
mod unnoticed;
mod yielding;

use crate::support::{Cmd, RANKRUN, Sandbox};

/// rankrun on a host that has one CPU, where two ranks are a crowd.
fn on_one_cpu(sandbox: &Sandbox) -> Cmd {
    let allowed = nix::sched::sched_getaffinity(nix::unistd::Pid::this()).unwrap();
    let cpu = (0..).find(|&cpu| allowed.is_set(cpu).unwrap()).unwrap();
    sandbox.command("taskset").args(["-c", &cpu.to_string(), RANKRUN])
}

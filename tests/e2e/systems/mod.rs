//! Tests for the machines of `tests/systems/run`. Emulation is slow, so each gets much out of few jobs.

mod any_machine;
mod services;
mod without_ptrace;

use crate::support::{Cmd, Finished, Mpi, compile};

/// These machines have every library that their tests name.
fn mpi(name: &str) -> Mpi {
    Mpi::find(name).expect("the machine has the library")
}

/// Under emulation, a login is slow enough to draw a note.
#[track_caller]
fn assert_quiet(done: &Finished) {
    assert!(done.stderr.lines().all(|line| line.starts_with("rankrun: waiting for ")), "{done}");
}

/// Runs two ranks that wait for each other, and returns how many of them gave up the processor.
fn count_yielding(launcher: Cmd, mpi: &Mpi) -> usize {
    let counter = compile("count_yields.c", &["-shared", "-fPIC", "-ldl"]);
    let job = launcher.args(["-n", "2", "-genv", "LD_PRELOAD", &counter, &mpi.build("waits.c", &[]), "block"]);
    let done = job.envs(mpi.env()).run().success();
    assert_eq!((done.stdout.lines().count(), &*done.stderr), (2, ""), "{done}");
    done.stdout.matches("yields").count()
}

//! What the end-to-end tests stand on.
//!
//! A test makes a [`Sandbox`] or a [`Cluster`], and runs commands in it:
//!
//! ```text
//! let Some(cluster) = Cluster::start(2) else { return };
//! let Some(mpi) = Mpi::find("mpich") else { return };
//! let hello = mpi.build("hello.c", &[]);
//! let done = cluster.rankrun(["-hosts", &cluster.hosts(), "-n", "2", &hello]).envs(mpi.env()).run().success();
//! assert_eq!(done.sorted_lines().len(), 2);
//! cluster.assert_nothing_left();
//! ```

mod cluster;
mod command;
mod programs;
mod running;
mod sandbox;
mod skip;
mod tools;

use std::time::{Duration, Instant};

pub use cluster::Cluster;
pub use command::Cmd;
pub use nix::sys::signal::Signal;
pub use programs::{Mpi, compile, source};
pub use running::{Finished, Running};
pub use sandbox::{Process, Sandbox};
pub use skip::skip;
pub use tools::{cache, installed_versions, need, need_root, node_modules, python};

/// The binary under test.
pub const RANKRUN: &str = env!("CARGO_BIN_EXE_rankrun");

/// How long anything may take. It only turns a hang into a failure, so it is generous.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(90);

/// Polls for something that gives no event to wait on, such as a file or a process's state.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + WAIT_TIMEOUT;
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// The most memory that a process has had, without the pages of its code, of which a debug build has some 25 MB.
pub fn peak_megabytes(pid: u32) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let kilobytes = |field: &str| {
        let value = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
        value.trim_end_matches("kB").trim().parse::<usize>().unwrap()
    };
    (kilobytes("VmHWM:") - kilobytes("RssFile:")) >> 10
}

#[track_caller]
pub fn kill(pid: u32, signal: Signal) {
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid.cast_signed()), signal).expect("signal a process");
}

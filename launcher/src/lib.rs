//! The `rankrun` command: from a command line to a plan, the job's state machine, and the console.
//!
//! Nothing here knows how a rank is started or a byte is carried.

pub mod cli;
mod commands;
pub mod console;
pub mod control;
mod debugger;
pub mod diagnosis;
#[cfg(test)]
mod fuzz;
pub mod job;
mod nameserver;
pub mod plan;
mod run;
mod singleton;

use std::ffi::OsString;

use rankrun_link::transport::{PEER_FLAG, errand};
use rankrun_proxy::sys::tuning;
use rankrun_proxy::topology_file;

/// One binary plays every role. `args` has the program's own name first.
pub fn main(args: Vec<OsString>) -> u8 {
    tuning::keep_freed_memory();
    match args.get(1..) {
        Some([flag, rest @ ..]) if flag == PEER_FLAG && errand(rest).is_none() => rankrun_proxy::keeper::main(rest),
        Some([flag, rest @ ..]) if flag == topology_file::SCAN_FLAG => topology_file::scan(rest),
        _ => {
            tuning::reserve_descriptors();
            cli::main(args)
        }
    }
}

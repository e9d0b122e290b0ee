//! The `rankrun` command: from a command line to a plan, the job's state machine, and the console.
//!
//! Nothing here knows how a rank is started or a byte is carried.

pub mod cli;
mod commands;
pub mod console;
pub mod job;
pub mod plan;

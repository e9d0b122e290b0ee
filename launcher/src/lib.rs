//! The `rankrun` command: from a command line to a plan, the job's state machine, and the console.
//!
//! Nothing here knows how a rank is started or a byte is carried.

pub mod analysis;
mod commands;
pub mod control;
mod dap;
mod debug_console;
pub mod debugger;
#[cfg(test)]
mod fuzz;
pub mod job;
mod launchers;
mod nameserver;
pub mod options;
pub mod output;
pub mod plan;
mod records;
pub mod render;
mod roles;
mod run;
mod singleton;
mod state_folder;
mod terminal;

pub use roles::main;

//! Debugging ranks with gdb.
//!
//! A client is a console or `rankrun gdbserver`. It reaches the launcher's [`Hub`] through the
//! control socket, and the hub routes its messages to the proxies, which run the gdbs. The console of
//! `--gdb` is such a client too, on a thread of the launcher.

pub mod client;
mod command;
mod console;
mod fold;
#[cfg(test)]
mod fuzz;
pub mod gdbserver;
pub mod helper;
mod hub;
mod inferior;
mod mi;
mod resident;
mod roster;
mod round;
mod route;
mod stack;
mod terminal;
mod view;
pub mod wire;
mod wording;

pub use hub::{Hub, HubAction};
pub use resident::Resident;
pub use route::Route;

use crate::control::ControlError;

#[derive(Debug, thiserror::Error)]
pub enum DebugError {
    #[error(transparent)]
    Control(#[from] ControlError),
    #[error("{0}")]
    Refused(String),
    #[error("cannot run the debugger: {0}")]
    Io(#[from] std::io::Error),
}

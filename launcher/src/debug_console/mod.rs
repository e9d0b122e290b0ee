//! The debugger's console: a front end of the engine in `debugger` that reads typed commands.
//!
//! `rankrun debug` runs it in a process of its own. Under `--gdb` it runs on a thread of the launcher, and is
//! a client of the control socket all the same.

pub mod command;
mod console;
mod resident;
mod session;
mod terminal;

pub use resident::Resident;
pub use session::attach;

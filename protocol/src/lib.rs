//! Everything that the launcher and the proxies say to each other. Start at [`message`].
//!
//! This crate holds data only. It does no I/O, and never knows the command line or the terminal.

pub mod binding;
pub mod calls;
pub mod check;
mod client;
pub mod debug;
mod dialect;
pub mod doctor;
pub mod evidence;
pub mod memory;
pub mod message;
pub mod note;
pub mod pid;
pub mod pmix;
pub mod printed;
mod problem;
pub mod profile;
pub mod query;
mod ranks;
pub mod report;
pub mod script;
pub mod spec;
pub mod stack;
pub mod symbol;
mod time;
pub mod top;
pub mod traffic;
pub mod transport;

pub use client::ClientId;
pub use dialect::Dialect;
pub use pid::Pid;
pub use problem::Problem;
pub use ranks::Ranks;
pub use time::Instant;

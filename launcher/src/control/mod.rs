//! The socket through which `rankrun jobs`, `logs`, `stacks` and `debug` reach a running job.

pub mod choice;
mod client;
mod history;
mod logs;
mod protocol;
pub mod remote;
mod server;
pub mod socket;

pub use client::{Client, ControlError, Job, job_arg, read_frame};
pub use logs::Logs;
pub use protocol::{Reply, Request, Summary, frame};
pub use server::{Incoming, Server};

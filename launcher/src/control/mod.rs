//! The socket through which `rankrun jobs`, `logs`, `stacks` and `debug` reach a running job.

mod client;
pub mod debug;
mod history;
mod logs;
mod protocol;
pub mod remote;
mod server;
pub mod socket;

pub use client::{Client, ControlError, Job, job_arg};
pub use logs::Logs;
pub use protocol::{Refusal, Reply, Request, Summary};
pub use server::{Incoming, Server};

//! The socket through which `rankrun jobs`, `logs`, `stacks` and `debug` reach a running job.

mod client;
pub mod debug;
mod history;
mod job_name;
mod logs;
mod protocol;
pub mod remote;
mod server;
pub mod socket;

pub use client::{Client, ControlError};
pub use job_name::{JobName, connect, job_arg};
pub use logs::Logs;
pub use protocol::{Refusal, Reply, Request, Summary};
pub use server::{Incoming, Server};

//! One node's part of a job: its ranks, its PMI server, and the relay for the proxies below it.
//!
//! Nothing here knows the command line or the terminal.

pub mod bind;
pub mod report;
pub mod spec;

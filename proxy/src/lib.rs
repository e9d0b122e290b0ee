//! One node's part of a job: its ranks, their input and output, their wire-up, and looking into them.
//!
//! Nothing here knows the command line or the terminal.

pub mod bind;
pub mod calls;
mod doctor;
mod evidence;
mod inrank;
pub mod inspect;
pub mod keeper;
pub mod node;
pub mod outbox;
pub mod ranks;
mod serve;
mod start;
pub mod stdio;
mod stop_limit;
pub mod sys;
mod tuning;
pub mod wireup;

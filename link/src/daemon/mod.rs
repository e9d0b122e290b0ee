//! A per-user daemon on each host, which starts proxies for whoever proves the user's key.
//!
//! The user's private key stays where jobs are launched. A daemon has its public half, and a key of
//! its own that the launcher has on record. In a launch tree, a proxy reaches its child's daemon with
//! a [`Pass`] that the launcher signed for that one start.

mod client;
mod manage;
mod pass;
mod serve;
mod store;
#[cfg(test)]
mod tests;
mod wire;

pub use client::{Daemons, issue_passes};
pub use manage::{ERRAND, Finding, State, run_errand, start, status, stop};
pub use serve::{ServeError, serve_attended, serve_from_files};
pub use store::{DIRECTORY_VARIABLE, PORT_VARIABLE, Store, StoreError};
pub use wire::Status;

//! A per-user daemon on each host, which starts proxies for whoever proves the user's key.
//!
//! The user's private key stays where jobs are launched. A daemon has its public half, and a key of
//! its own that the launcher has on record. In a launch tree, a proxy reaches its child's daemon with
//! a permit that the launcher signed for that one start.

pub mod client;
mod permit;
mod proxies;
pub mod serve;
pub mod store;
#[cfg(test)]
mod tests;
pub mod wire;

pub use client::{Daemons, issue_permits};
pub use proxies::FROM_DAEMON;
pub use store::Store;

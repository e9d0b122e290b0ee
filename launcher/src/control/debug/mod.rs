//! The way between a debugger's front end and the gdbs.
//!
//! A front end's [`Route`] leads through the control socket to the launcher's [`Hub`], which passes messages to the
//! proxies. Those run the gdbs.

mod hub;
mod route;

pub use hub::{Hub, HubAction};
pub use route::{DebugError, Incoming, Route};

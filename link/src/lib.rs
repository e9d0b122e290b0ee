//! The socket layer: a framed, flow-controlled link over any byte stream, and the transports that
//! yield such streams.
//!
//! Nothing here knows what a rank or a job is.

pub mod channel;
pub mod frame;
mod link;
pub mod transport;

pub use frame::Class;
pub use link::{Link, LinkError, Progress, encode};

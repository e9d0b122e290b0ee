//! The socket layer: a framed, flow-controlled link over any byte stream, and the transports that
//! yield such streams.
//!
//! Nothing here knows what a rank or a job is.

mod build_id;
pub mod channel;
mod connector;
pub mod daemons;
mod dial;
mod endpoint;
mod find_program;
pub mod frame;
#[cfg(test)]
mod fuzz;
pub mod length_prefixed;
mod link;
mod os_error;
mod read_more;
pub mod shared_buffers;
pub mod transport;

pub use build_id::build_id;
pub use connector::Connector;
pub use dial::{Dialed, dial};
pub use find_program::find_program;
pub use link::{Link, LinkError, Progress, encode};
pub use os_error::reason;
pub use read_more::read_more;

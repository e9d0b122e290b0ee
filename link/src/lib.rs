//! The socket layer: a framed, flow-controlled link over any byte stream, and the transports that
//! yield such streams.
//!
//! Nothing here knows what a rank or a job is.

mod build_id;
pub mod channel;
pub mod daemon;
mod find_program;
pub mod frame;
#[cfg(test)]
mod fuzz;
mod link;
mod read_more;
pub mod transport;

pub use build_id::build_id;
pub use find_program::find_program;
pub use link::{Link, LinkError, Progress, encode};
pub use read_more::read_more;
pub use transport::explain::reason;

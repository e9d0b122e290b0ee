//! Published names that jobs share, in the protocol of Hydra's name server: one TCP connection for
//! each request, and no authentication.

mod client;
mod server;
mod wire;

use std::time::Duration;

pub use client::{Answer, Client};
pub use server::serve;

/// How long either side waits for the other.
const TIMEOUT: Duration = Duration::from_secs(10);

//! Getting this binary to run on a host, up to the first frame of its link. Transports that start a
//! command share these parts.

pub mod greeting;
pub mod process;
pub mod search;
pub mod self_copy;
pub mod transcript;

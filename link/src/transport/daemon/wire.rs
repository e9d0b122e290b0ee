//! What is said to a daemon. A daemon outlives the build that started it, and must still be found
//! and stopped by the next, so these types only ever gain variants at their ends.

use serde::{Deserialize, Serialize};

use super::permit::Permit;
use crate::build_id::build_id;
use crate::transport::secure::PublicKey;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    Status,
    /// Take no more calls, and leave when the running jobs have ended.
    Stop,
    /// Start a proxy, whose link the connection then is.
    Start {
        build: String,
        permit: Option<Permit>,
    },
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    /// Also the answer to `Stop`, and to a `Start` from another build.
    Status(Status),
    Started,
    Unauthorized,
    Failed(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub build: String,
    pub pid: u32,
    pub jobs: u32,
    pub uptime_seconds: u64,
}

/// What a new daemon is told over the login that starts it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Setup {
    pub user: PublicKey,
    pub interface: Option<String>,
    pub ports: Option<(u16, u16)>,
}

impl Status {
    pub fn is_this_build(&self) -> bool {
        self.build == build_id()
    }
}

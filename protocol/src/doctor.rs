//! What `rankrun doctor` asks a host, and the facts that it gets. The launcher judges them, since it can compare hosts.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::evidence::Network;

/// Each step has one [`Answer`]. The first is always `Examine`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Step {
    Examine(Request),
    /// Listen for TCP on every interface until the link closes, at any port or at one from `lowest_port` up.
    Listen {
        lowest_port: Option<u16>,
    },
    Connect(Vec<SocketAddr>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    Facts(Box<Facts>),
    /// The port, or why there is none.
    Listening(Result<u16, String>),
    /// For each address, the error number if the connection failed.
    Connections(Vec<Option<i32>>),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub directory: Option<OsString>,
    pub program: Option<OsString>,
    /// The search paths that ranks would get.
    pub path: Option<OsString>,
    pub library_path: Option<OsString>,
    /// Hosts of the job, to be looked up.
    pub names: Vec<String>,
}

pub type Hash = [u8; 32];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Facts {
    /// The path of our own binary, unless it is a copy that was sent to the host.
    pub installed_binary: Option<String>,
    /// Why the directory cannot be entered.
    pub directory_error: Option<String>,
    pub program: Option<Result<Program, String>>,
    pub hostname: String,
    /// What its own name resolves to.
    pub addresses: Vec<IpAddr>,
    pub unresolved: Vec<String>,
    pub network: Network,
    pub limits: Limits,
    pub shape: crate::binding::Shape,
    /// Why our own child cannot be traced.
    pub ptrace_error: Option<String>,
    pub missing_debuggers: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Program {
    /// `None` if it may be run but not read.
    pub hash: Option<Hash>,
    /// By the name that the program asks for; `None` if it is not found. Absent without `ldd`.
    pub libraries: Option<BTreeMap<String, Option<Hash>>>,
    /// What else the loader objects to, such as a missing symbol version.
    pub complaint: Option<String>,
}

/// Hard limits, except where soft ones are what ranks get.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    pub cpus: u64,
    pub open_files: u64,
    pub soft_processes: u64,
    pub stack: u64,
    /// Given only on a host with RDMA devices, whose libraries pin memory.
    pub soft_locked_memory: Option<u64>,
    pub free_shared_memory: u64,
}

//! What `rankrun doctor` asks a host, and the facts that it gets. The launcher judges them, since it can compare hosts.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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
    /// The path of our own binary.
    pub binary: String,
    /// Why the directory cannot be entered.
    pub directory_error: Option<String>,
    pub program: Option<Result<Program, String>>,
    pub hostname: String,
    /// What its own name resolves to.
    pub addresses: Vec<IpAddr>,
    pub unresolved: Vec<String>,
    pub limits: Limits,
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

//! What `MPI_Comm_spawn` and `MPI_Comm_spawn_multiple` ask for, in any protocol.

use std::ffi::{OsStr, OsString};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// A request for one new world.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spawn {
    /// At least one. A program's index is its ranks' `MPI_APPNUM`.
    pub programs: Vec<Program>,
    /// Keys and values that the new world starts with.
    pub preput: Vec<(Bytes, Bytes)>,
    /// No protocol carries this. The asker's node may add a name for the intercommunicator that the spawn makes.
    pub link: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Program {
    /// This is unchecked, and may be 0 or huge.
    pub count: u32,
    pub path: OsString,
    pub args: Vec<OsString>,
    /// The `MPI_Info` pairs, such as `wdir` and `host`.
    pub info: Vec<(String, OsString)>,
    /// Variables to set. Only PMIx carries any.
    pub env: Vec<(OsString, OsString)>,
}

impl Program {
    pub fn info(&self, key: &str) -> Option<&OsStr> {
        self.info.iter().find(|(name, _)| name == key).map(|(_, value)| value.as_os_str())
    }
}

//! What a proxy has to tell the user while the job goes on. The launcher puts it into words.

use std::ffi::OsString;

use rankrun_pmi::{Process, RankSet};
use serde::{Deserialize, Serialize};

use crate::Pid;
use crate::binding::Location;
use crate::report::Stream;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum HostNote {
    /// The user has asked where each rank is bound.
    Bound { process: Process, location: Location },
    /// A rank is still there long after SIGKILL.
    Unkillable {
        process: Process,
        #[serde(with = "crate::pid")]
        pid: Pid,
    },
    /// A process that has left the rank's session holds its pipe open, and the proxy has stopped reading it.
    OutputCut {
        process: Process,
        stream: Stream,
        holder: Option<Holder>,
        /// How many of the host's streams were cut, this one included.
        streams: usize,
    },
    /// These ranks do not read their stdin, and so hold back that of the others.
    StdinUnread { ranks: RankSet, bytes: u64 },
    /// Ranks wrote files among the staged ones. They are now in this folder, or could not be kept for this reason.
    StagedFilesWritten(Result<OsString, String>),
    /// The debug information of this program or library cannot be read.
    NoSourceLines { module: String, timed_out: bool },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Holder {
    #[serde(with = "crate::pid")]
    pub pid: Pid,
    pub name: String,
}

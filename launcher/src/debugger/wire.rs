//! What a debugger's client and the launcher say to each other.

use rankrun_pmi::{NodeId, Process};
use rankrun_protocol::Pid;
use rankrun_protocol::Ranks;
use rankrun_protocol::check::{Involved, Mistake};
use rankrun_protocol::debug::{Reply, Request};
use rankrun_protocol::spec::NodeSpec;
use rankrun_protocol::stack::Fatal;
use rankrun_protocol::transport::TransportConfig;
use serde::{Deserialize, Serialize};

use super::report::Ending;
use crate::job::layout::Layout;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Ask {
    /// The first message. `resident` is the console that the launcher runs itself.
    Open {
        resident: bool,
    },
    /// The resident console's last message.
    Leave(Parting),
    Node(NodeId, Request),
    /// [`Tell::Pending`] answers.
    Pending(Ranks),
    /// Send the ranks' output along, from now on.
    Output,
    /// Pause link timeouts while this client stays, so that it may stop this node's proxy. [`Tell::Proxy`] answers.
    Proxy(NodeId),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Tell {
    /// The first message, and again whenever a world is spawned.
    Layout(Layout),
    /// A new client is also told of the ranks that ended before it came.
    Ended(Ranks, Ending),
    /// A rank is held before its end. Only the console of `--gdb-on-crash` is told.
    Crashed {
        process: Process,
        cause: Fatal,
    },
    /// `--check` has found this.
    Found(Box<Mistake>),
    Reply(Process, Reply),
    /// The MPI calls that some ranks have begun and not completed. `None` without `--check`.
    Pending(Option<Vec<Involved>>),
    Proxy {
        #[serde(with = "rankrun_protocol::pid")]
        pid: Pid,
        node: Box<NodeSpec>,
        transport: Box<TransportConfig>,
    },
}

/// How a console ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Parting {
    /// The job runs on, or has ended by itself.
    Left,
    /// The user quit the console of a job that was started for it.
    EndJob,
    /// No rank could be debugged.
    Failed,
}

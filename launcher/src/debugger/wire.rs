//! What a debugger's client and the launcher say to each other.

use rankrun_pmi::{NodeId, Placement, Process};
use rankrun_protocol::Pid;
use rankrun_protocol::Ranks;
use rankrun_protocol::debug::{Reply, Request};
use rankrun_protocol::spec::NodeSpec;
use rankrun_protocol::transport::TransportConfig;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Ask {
    /// The first message. `resident` is the console that the launcher runs itself.
    Open {
        resident: bool,
    },
    /// The resident console's last message.
    Leave(Farewell),
    Node(NodeId, Request),
    /// Send the ranks' output along, from now on.
    Output,
    /// Make this node's proxy fit to be stopped for as long as the client stays, and answer [`Tell::Proxy`].
    Proxy(NodeId),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Tell {
    /// The first message, and again whenever a world is spawned.
    Roster(Roster),
    Ended(Ending),
    /// A rank is held at a fatal signal. Only the console of `--gdb-on-crash` is told.
    Crashed {
        process: Process,
        signal: i32,
    },
    Reply(Process, Reply),
    Proxy {
        #[serde(with = "rankrun_protocol::pid")]
        pid: Pid,
        node: Box<NodeSpec>,
        transport: Box<TransportConfig>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Farewell {
    /// The job runs on, or has ended by itself.
    Left,
    /// The user quit the console of a job that was started for it.
    EndJob,
    /// No rank could be debugged.
    Failed,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Roster {
    /// By node.
    pub hosts: Vec<String>,
    /// By world.
    pub worlds: Vec<Placement>,
    pub ended: Vec<Ending>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    pub ranks: Ranks,
    /// Such as `exited with code 0`.
    pub how: String,
}

//! What is said on the control socket, in [length-prefixed](rankrun_link::length_prefixed) frames.
//!
//! The launcher speaks first, with a [`Summary`] in JSON, which any later build can read. The rest
//! is postcard, which only the same build can, so requests and replies may change freely.

use rankrun_pmi::NodeSet;
use rankrun_protocol::report::{Chunk, RankStatus};
use rankrun_protocol::top::{Overview, View};
use serde::{Deserialize, Serialize};

use crate::analysis::Diagnosis;
use crate::debugger::wire::{Ask, Tell};
use crate::job::choice::{Choice, UnknownRanks};
use crate::job::layout::Layout;
use crate::render::words;

pub const VERSION: u32 = 1;
pub const LONGEST_REQUEST: usize = 1 << 20;

/// A connection carries any number of requests and replies, and stays open until either end closes it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    /// Answered with [`Reply::Ranks`].
    Ranks,
    /// Answered with [`Reply::Stacks`].
    Stacks,
    /// Answered with [`Reply::Top`]. The client has the layout of this many worlds.
    Top { view: View, known_worlds: usize },
    /// Answered with [`Reply::Output`] until the launcher closes the connection.
    Logs { ranks: Choice, follow: bool },
    /// Answered with any number of [`Reply::Debug`].
    Debug(Ask),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    Refused(Refusal),
    /// `silent` are the nodes that did not answer.
    Ranks {
        statuses: Vec<RankStatus>,
        silent: NodeSet,
        layout: Layout,
    },
    Stacks {
        diagnosis: Diagnosis,
        layout: Layout,
    },
    /// The layout is left out if the client has it.
    Top {
        overview: Box<Overview>,
        silent: NodeSet,
        layout: Option<Layout>,
    },
    Output(Chunk),
    Debug(Tell),
    /// This much output was left out, because the client read too slowly.
    Skipped {
        bytes: usize,
    },
}

/// Why a request cannot be served.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    #[error("the job is still starting: no rank runs until every host is ready")]
    Starting,
    #[error("{}", words::unknown_ranks(.0))]
    UnknownRanks(UnknownRanks),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    pub version: u32,
    pub build: String,
    pub pid: u32,
    /// The first program and its arguments, for reading only.
    pub command: String,
    /// In all worlds.
    pub ranks: u64,
    pub hosts: String,
    pub seconds: u64,
    /// The launcher's `SLURM_JOB_ID`.
    pub slurm_job: Option<String>,
    /// The launcher has no room for this client, and closes the connection.
    #[serde(default)]
    pub is_full: bool,
}

impl Summary {
    pub fn of(layout: &Layout, seconds: u64) -> Self {
        let segment = layout.worlds.first().and_then(|world| world.segments.first());
        let words = segment.into_iter().flat_map(|segment| [&segment.program].into_iter().chain(&segment.args));
        let words: Vec<_> = words.take(32).map(|word| words::printable(word.as_encoded_bytes())).collect();
        Self {
            version: VERSION,
            build: rankrun_link::build_id().into(),
            pid: std::process::id(),
            command: words.join(" "),
            ranks: layout.worlds.iter().map(|world| u64::from(world.size())).sum(),
            hosts: words::hosts(&layout.nodes.iter().map(|node| node.id).collect(), layout),
            seconds,
            slurm_job: std::env::var("SLURM_JOB_ID").ok(),
            is_full: false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_summary_of_version_1_is_still_read() {
        let text = r#"{"version":1,"build":"ab","pid":7,"command":"./cg","ranks":64,"hosts":"n[1-4]","seconds":9}"#;
        assert_eq!(serde_json::from_str::<Summary>(text).unwrap().ranks, 64);
    }
}

//! Judges why a rank failed, where a job's ranks are, and whether the job looks stuck.
//!
//! Everything here is data and judgement, with no I/O and no wording. `render` turns it into text and JSON.

pub mod behaviour;
pub mod check;
pub mod crash;
pub mod doctor;
pub mod endings;
pub mod failure;
pub mod family;
pub mod finding;
#[cfg(test)]
pub(crate) mod fixtures;
pub mod last_lines;
pub mod memory;
pub mod network;
pub mod slowness;
pub mod summary;
#[cfg(test)]
mod tests;
pub mod tree;
pub mod verdict;
pub mod waits;
pub mod watch;

use rankrun_protocol::Ranks;
use rankrun_protocol::check::Involved;
use rankrun_protocol::evidence::Evidence;
use rankrun_protocol::stack::{NoStack, RankSample, Samples, Snapshot};
use serde::{Deserialize, Serialize};

use self::behaviour::{Behaviour, Group, ranks_where};
use self::verdict::Verdict;

/// Where the ranks were during a series of samples, and what that means.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Diagnosis {
    pub groups: Vec<Group>,
    pub verdict: Verdict,
    /// What the ranks have begun and not completed. `None` without `--check`.
    pub pending: Option<Vec<Involved>>,
}

impl Diagnosis {
    /// `snapshots` are oldest first.
    pub fn new(snapshots: &[Snapshot]) -> Self {
        let groups = behaviour::groups(snapshots);
        let mut evidence = Evidence::default();
        for snapshot in snapshots {
            evidence.merge(snapshot.evidence.clone());
        }
        Self { verdict: Verdict::new(&groups, &evidence), groups, pending: None }
    }

    /// Whether ranks were waiting throughout, so that more samples could still show progress.
    pub fn needs_more_samples(&self) -> bool {
        self.looks_stuck() || matches!(self.verdict, Verdict::OutsideMpi { .. } | Verdict::IndependentCall { .. })
    }

    pub fn looks_stuck(&self) -> bool {
        self.verdict.looks_stuck()
    }

    pub fn in_finalize(&self) -> Ranks {
        ranks_where(&self.groups, Behaviour::is_in_finalize)
    }

    pub fn ended(&self) -> Ranks {
        ranks_where(&self.groups, |behaviour| *behaviour == Behaviour::Ended)
    }
}

/// Adds the ranks whose hosts gave no answer, so that no verdict overlooks them.
pub fn complete(mut samples: Samples, unheard: Ranks) -> Vec<Snapshot> {
    if !unheard.is_empty() {
        let snapshot =
            Snapshot { samples: [(RankSample::NoStack(NoStack::Unanswered), unheard)].into(), ..Snapshot::default() };
        samples.merge(Samples(vec![snapshot]));
    }
    samples.shorten_paths();
    samples.0
}

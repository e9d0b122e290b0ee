//! Says where a job's ranks are and whether it looks stuck, from samples of their stacks. No I/O.

mod conduct;
pub mod crash;
pub mod finding;
#[cfg(test)]
pub(crate) mod fixtures;
pub mod json;
#[cfg(test)]
mod tests;
pub mod tree;
mod verdict;
pub mod watch;
mod words;

use rankrun_pmi::NodeSet;
use rankrun_protocol::Ranks;
use rankrun_protocol::stack::{Activity, Hidden, Samples, Sight, Snapshot};

use self::conduct::{Conduct, Group};
use self::tree::Branch;
use self::verdict::{Class, Kind, Verdict};
use crate::job::layout::Layout;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Diagnosis {
    groups: Vec<Group>,
    verdict: Verdict,
}

impl Diagnosis {
    /// `snapshots` are oldest first.
    pub fn new(snapshots: &[Snapshot], layout: &Layout) -> Self {
        let groups = conduct::groups(snapshots);
        Self { verdict: verdict::judge(&groups, layout), groups }
    }

    /// Whether ranks were waiting throughout, so that more samples could still show progress.
    pub fn deserves_longer_look(&self) -> bool {
        self.looks_stuck() || self.verdict.kind == Kind::OutsideMpi
    }

    fn looks_stuck(&self) -> bool {
        self.verdict.kind.looks_stuck()
    }

    fn in_finalize(&self) -> Ranks {
        verdict::ranks_where(&self.groups, |conduct| {
            conduct.stack().is_some_and(|stack| verdict::class(stack) == Class::Finalize)
        })
    }

    fn ended(&self) -> Ranks {
        verdict::ranks_where(&self.groups, |conduct| *conduct == Conduct::Ended)
    }

    /// The merged stacks and then the verdict, each line with its newline.
    pub fn text(&self, layout: &Layout) -> String {
        let mut branches: Vec<Branch> = Vec::new();
        for Group { ranks, conduct } in &self.groups {
            let Some(stack) = conduct.stack() else { continue };
            let remark = match conduct {
                Conduct::Outside { .. } => {
                    format!("{}, on {}", verdict::doing(stack.activity), words::hosts(ranks, layout))
                }
                Conduct::Moving(_) => "moving".to_owned(),
                _ => String::new(),
            };
            let mut frames = stack.frames.clone();
            if stack.activity != Activity::Mpi {
                // Mostly a shell or a tool, whose addresses help nobody.
                frames.iter_mut().filter(|frame| frame.function.is_none()).for_each(|frame| frame.address = None);
                frames.dedup_by(|frame, caller| frame.function.is_none() && frame == caller);
            }
            branches.push(Branch { ranks: ranks.clone(), frames, call: stack.call.clone(), remark });
        }
        let stacks = || self.groups.iter().filter_map(|group| group.conduct.stack());
        let lacks_lines = stacks().any(|stack| stack.activity == Activity::Mpi && !stack.frames.is_empty())
            && stacks().flat_map(|stack| &stack.frames).all(|frame| frame.source.is_none());
        let hint = if lacks_lines { "Compile with -g, and do not strip, to see source lines.\n" } else { "" };
        tree::render(&branches)
            + hint
            + &self.verdict.sentences.iter().flat_map(|line| [line, "\n"]).collect::<String>()
    }
}

/// Adds the ranks of the nodes that gave no answer, so that no verdict overlooks them.
pub fn complete(mut samples: Samples, silent: &NodeSet, layout: &Layout) -> Vec<Snapshot> {
    let mut unheard = Ranks::default();
    layout.worlds.iter().for_each(|world| unheard.merge(&Ranks::of(world.id, world.placement.ranks_on_nodes(silent))));
    if !unheard.is_empty() {
        let snapshot =
            Snapshot { sights: [(Sight::Hidden(Hidden::Unanswered), unheard)].into(), ..Snapshot::default() };
        samples.merge(Samples(vec![snapshot]));
    }
    samples.0
}

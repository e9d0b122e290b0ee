//! What each rank did over a series of samples.

use std::collections::BTreeMap;

use rankrun_pmi::Process;
use rankrun_protocol::Ranks;
use rankrun_protocol::stack::{Activity, Frame, Hidden, Sight, Snapshot, Stack};
use rankrun_protocol::symbol::is_polling;

/// Ranks that behaved alike.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Group {
    pub ranks: Ranks,
    pub conduct: Conduct,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Conduct {
    /// In one MPI call throughout, or repeating a call such as `MPI_Test`.
    Waiting(Stack),
    /// Not in MPI. The stack is the last sample's, and its first `steady` functions never returned.
    Outside {
        stack: Stack,
        steady: usize,
    },
    /// It entered or left an MPI call.
    Moving(Stack),
    Hidden(Hidden),
    Ended,
}

impl Conduct {
    pub fn stack(&self) -> Option<&Stack> {
        match self {
            Self::Waiting(stack) | Self::Outside { stack, .. } | Self::Moving(stack) => Some(stack),
            Self::Hidden(_) | Self::Ended => None,
        }
    }

    /// The frame that says where the ranks are: the innermost that has a line, or else a name.
    pub fn site(&self) -> Option<&Frame> {
        let frames = match self {
            Self::Outside { stack, steady } => &stack.frames[..*steady],
            _ => &self.stack()?.frames[..],
        };
        let innermost = |has: fn(&Frame) -> bool| frames.iter().rfind(|frame| has(frame));
        innermost(|frame| frame.source.is_some())
            .or_else(|| innermost(|frame| frame.function.is_some()))
            .or(frames.last())
    }
}

/// In the order of their first ranks.
pub fn groups(snapshots: &[Snapshot]) -> Vec<Group> {
    // Sights are told apart by their index in a snapshot, which is cheaper than by their stacks.
    let mut histories = BTreeMap::<Process, Vec<(usize, usize)>>::new();
    for (sample, snapshot) in snapshots.iter().enumerate() {
        for (index, ranks) in snapshot.sights.values().enumerate() {
            ranks.iter().for_each(|process| histories.entry(process).or_default().push((sample, index)));
        }
    }
    // The first sample's `advanced` is about the time before the series.
    let advanced = Ranks::union(snapshots.iter().skip(1).map(|snapshot| &snapshot.advanced));
    let mut alike = BTreeMap::<_, Ranks>::new();
    for (process, history) in histories {
        alike.entry((history, advanced.contains(process))).or_default().insert(process);
    }
    let sights: Vec<Vec<_>> = snapshots.iter().map(|snapshot| snapshot.sights.keys().collect()).collect();
    let mut groups = BTreeMap::<Conduct, Ranks>::new();
    for ((history, advanced), ranks) in alike {
        let history: Vec<_> = history.into_iter().map(|(sample, index)| sights[sample][index]).collect();
        groups.entry(conduct(&history, advanced)).or_default().merge(&ranks);
    }
    let mut groups: Vec<_> = groups.into_iter().map(|(conduct, ranks)| Group { ranks, conduct }).collect();
    groups.sort_by_key(|group| group.ranks.iter().next());
    groups
}

fn conduct(history: &[&Sight], advanced: bool) -> Conduct {
    let stacks: Vec<_> =
        history.iter().filter_map(|sight| if let Sight::Stack(stack) = sight { Some(stack) } else { None }).collect();
    let last = match (history.last(), stacks.last()) {
        (Some(Sight::Stack(_) | Sight::Hidden(_)), Some(&last)) => last,
        (Some(Sight::Hidden(hidden)), None) => return Conduct::Hidden(hidden.clone()),
        _ => return Conduct::Ended,
    };
    let (in_mpi, outside): (Vec<&Stack>, Vec<&Stack>) =
        stacks.iter().partition(|stack| stack.activity == Activity::Mpi);
    let only_polls = in_mpi.iter().all(|stack| stack.call.as_deref().is_some_and(is_polling));
    match (in_mpi.last(), outside.last()) {
        (_, Some(&last)) if only_polls && outside.len() >= in_mpi.len() => {
            let same_function = |at: usize| outside.iter().all(|stack| function(stack, at) == function(last, at));
            let entered_alike =
                |at: usize| at == 0 || outside.iter().all(|stack| stack.frames.get(at - 1) == last.frames.get(at - 1));
            let steady = (0..last.frames.len()).take_while(|&at| entered_alike(at) && same_function(at)).count();
            let ran =
                outside.iter().any(|stack| stack.activity == Activity::Running) && last.activity != Activity::Stopped;
            let activity = if ran { Activity::Running } else { last.activity };
            Conduct::Outside { stack: Stack { activity, ..last.clone() }, steady }
        }
        (Some(&poll), _) if only_polls && !advanced => Conduct::Waiting(poll.clone()),
        _ if !advanced && stacks.iter().all(|stack| *stack == last) => Conduct::Waiting(last.clone()),
        _ => Conduct::Moving(last.clone()),
    }
}

fn function(stack: &Stack, at: usize) -> Option<(&Option<String>, &String)> {
    stack.frames.get(at).map(|frame| (&frame.function, &frame.module))
}

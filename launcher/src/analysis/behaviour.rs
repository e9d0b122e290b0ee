//! What each rank did over a series of samples.

use std::collections::BTreeMap;

use rankrun_pmi::Process;
use rankrun_protocol::Ranks;
use rankrun_protocol::stack::{Activity, Frame, NoStack, RankSample, Snapshot, Stack};
use rankrun_protocol::symbol::is_polling;
use serde::{Deserialize, Serialize};

use super::family::Family;

/// Ranks that behaved alike.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Group {
    pub ranks: Ranks,
    pub behaviour: Behaviour,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Behaviour {
    /// The rank was in one MPI call throughout, or kept repeating a call such as `MPI_Test`.
    Waiting(Stack),
    /// The rank was outside MPI in most samples, and only polling in the others.
    Outside {
        /// The last sample that was outside MPI.
        stack: Stack,
        /// How many of the outermost frames were the same function in every sample.
        steady: usize,
        /// Whether any sample found it polling.
        polled: bool,
    },
    /// The rank entered or left an MPI call.
    Moving(Stack),
    NoStack(NoStack),
    Ended,
}

impl Behaviour {
    pub fn stack(&self) -> Option<&Stack> {
        match self {
            Self::Waiting(stack) | Self::Outside { stack, .. } | Self::Moving(stack) => Some(stack),
            Self::NoStack(_) | Self::Ended => None,
        }
    }

    /// The family of the call that the rank waits in, if it waits.
    pub fn waits_in(&self) -> Option<Family> {
        let Self::Waiting(stack) = self else { return None };
        Some(stack.call.as_deref().map_or(Family::Other, Family::of))
    }

    pub fn is_in_finalize(&self) -> bool {
        self.stack().and_then(|stack| stack.call.as_deref()).map(Family::of) == Some(Family::Finalize)
    }

    /// Whether the rank will never send or receive again.
    pub fn has_finished(&self) -> bool {
        self.is_in_finalize() || *self == Self::Ended
    }

    /// Whether the rank is outside MPI in the way of one that polls for a message, with pauses in between.
    pub fn may_be_polling(&self) -> bool {
        let Self::Outside { stack, polled, .. } = self else { return false };
        *polled || is_timed_sleep(stack)
    }

    /// The frame that says where the ranks are: the innermost that has a line, or else the innermost that has a name.
    pub fn site(&self) -> Option<&Frame> {
        let frames = match self {
            Self::Outside { stack, steady, .. } => stack.frames.get(stack.frames.len().checked_sub(*steady)?..)?,
            _ => &self.stack()?.frames[..],
        };
        let innermost = |has: fn(&Frame) -> bool| frames.iter().find(|frame| has(frame));
        innermost(|frame| frame.source.is_some())
            .or_else(|| innermost(|frame| frame.function.is_some()))
            .or(frames.first())
    }

    /// The function outside MPI, such as `read`, that the rank was blocked in throughout.
    pub fn blocked_in(&self) -> Option<&str> {
        let Self::Outside { stack, steady, .. } = self else { return None };
        let is_blocked = stack.activity == Activity::Sleeping && *steady == stack.frames.len();
        stack.call.as_deref().filter(|_| is_blocked && !is_timed_sleep(stack))
    }
}

/// Python's `time.sleep` shows as a sleep within a Python frame, with no name of a call.
fn is_timed_sleep(stack: &Stack) -> bool {
    stack.activity == Activity::Sleeping && stack.call.as_ref().is_none_or(|call| call.contains("sleep"))
}

pub fn ranks_where(groups: &[Group], wanted: impl Fn(&Behaviour) -> bool) -> Ranks {
    Ranks::union(groups.iter().filter(|group| wanted(&group.behaviour)).map(|group| &group.ranks))
}

/// The groups come in the order of their first ranks.
pub fn groups(snapshots: &[Snapshot]) -> Vec<Group> {
    // A rank's history is kept as indexes into the snapshots, which are cheaper to compare than stacks.
    let mut histories = BTreeMap::<Process, Vec<(usize, usize)>>::new();
    for (sample, snapshot) in snapshots.iter().enumerate() {
        for (index, ranks) in snapshot.samples.values().enumerate() {
            for process in ranks.iter() {
                histories.entry(process).or_default().push((sample, index));
            }
        }
    }
    // The first sample's `advanced` is about the time before the series.
    let advanced = Ranks::union(snapshots.iter().skip(1).map(|snapshot| &snapshot.advanced));
    let mut alike = BTreeMap::<_, Ranks>::new();
    for (process, history) in histories {
        alike.entry((history, advanced.contains(process))).or_default().insert(process);
    }
    let samples: Vec<Vec<_>> = snapshots.iter().map(|snapshot| snapshot.samples.keys().collect()).collect();
    let mut groups = BTreeMap::<Behaviour, Ranks>::new();
    for ((history, advanced), ranks) in alike {
        let history: Vec<_> = history.into_iter().map(|(sample, index)| samples[sample][index]).collect();
        groups.entry(behaviour(&history, advanced)).or_default().merge(&ranks);
    }
    let mut groups: Vec<_> = groups.into_iter().map(|(behaviour, ranks)| Group { ranks, behaviour }).collect();
    groups.sort_by_key(|group| group.ranks.iter().next());
    groups
}

fn behaviour(history: &[&RankSample], advanced: bool) -> Behaviour {
    let stacks: Vec<_> = history
        .iter()
        .filter_map(|sample| if let RankSample::Stack(stack) = sample { Some(stack) } else { None })
        .collect();
    let last = match (history.last(), stacks.last()) {
        (Some(RankSample::Stack(_) | RankSample::NoStack(_)), Some(&last)) => last,
        (Some(RankSample::NoStack(reason)), None) => return Behaviour::NoStack(reason.clone()),
        _ => return Behaviour::Ended,
    };
    let (in_mpi, outside): (Vec<&Stack>, Vec<&Stack>) =
        stacks.iter().partition(|stack| stack.activity == Activity::Mpi);
    let only_polls = in_mpi.iter().all(|stack| stack.call.as_deref().is_some_and(is_polling));
    match (in_mpi.last(), outside.last()) {
        (_, Some(&last)) if only_polls && outside.len() >= in_mpi.len() => {
            let same_function = |at: usize| outside.iter().all(|stack| function(stack, at) == function(last, at));
            let entered_alike = |at: usize| {
                at == 0 || outside.iter().all(|stack| outer_frame(stack, at - 1) == outer_frame(last, at - 1))
            };
            let steady = (0..last.frames.len()).take_while(|&at| entered_alike(at) && same_function(at)).count();
            let ran =
                outside.iter().any(|stack| stack.activity == Activity::Running) && last.activity != Activity::Stopped;
            let activity = if ran { Activity::Running } else { last.activity };
            Behaviour::Outside { stack: Stack { activity, ..last.clone() }, steady, polled: !in_mpi.is_empty() }
        }
        (Some(&poll), _) if only_polls && !advanced => Behaviour::Waiting(poll.clone()),
        _ if !advanced && stacks.iter().all(|stack| *stack == last) => Behaviour::Waiting(last.clone()),
        _ => Behaviour::Moving(last.clone()),
    }
}

fn function(stack: &Stack, at: usize) -> Option<(&Option<String>, &String)> {
    outer_frame(stack, at).map(|frame| (&frame.function, &frame.module))
}

/// `at` counts from the outermost frame.
fn outer_frame(stack: &Stack, at: usize) -> Option<&Frame> {
    stack.frames.iter().nth_back(at)
}

//! The one report of a job that failed: the first cause, what to try, and what became of the others.

use std::cmp::Reverse;

use jiff::Timestamp;
use rankrun_pmi::{NodeId, NodeSet};
use rankrun_protocol::report::{Exit, Failure, FailureKind, FirstCall, Stage, Wire};
use rankrun_protocol::{Problem, Ranks};

use super::failure::{self, Needed};
use super::obstacle;
use super::words::{self, quoted};
use crate::analysis::endings::{self, Ending};
use crate::analysis::failure::suspect;
use crate::job::event::{Cause, Loss, Outcome};
use crate::job::layout::Layout;

/// At most this many kinds of ending, or of hosts' problems, are spelled out.
const MOST_GROUPS: usize = 6;

/// [`of`], and then the time of day, with which the user can look in the hosts' logs.
pub fn dated(outcome: &Outcome, layout: &Layout) -> Option<String> {
    Some(with_time(&of(outcome, layout)?, outcome.ended_at))
}

pub fn with_time(report: &str, ended_at: Timestamp) -> String {
    format!("{report}\nthe job ended at {}", words::time_of_day(ended_at))
}

/// Returns `None` if the job ended in a way that needs no words.
pub fn of(outcome: &Outcome, layout: &Layout) -> Option<String> {
    let lines = match (&outcome.cause, outcome.first_failure.as_deref()) {
        (None, None) | (Some(Cause::ReaderGone), _) => return None,
        (Some(cause @ (Cause::Signalled { .. } | Cause::Other(_) | Cause::MixedLibraries(_))), _) => {
            about(cause, layout)
        }
        (Some(cause), _) => [about(cause, layout), others(outcome, cause.failure(), layout)].concat(),
        (None, Some(first)) if suspect(first, layout.nodes.len() > 1).is_some() => {
            [failure::lines(first, None, layout), others(outcome, Some(first), layout)].concat()
        }
        // A command that is no MPI program, such as `grep`, may give a status as its answer.
        (None, Some(first @ Failure { kind: FailureKind::Ended { stage: Stage::NoMpi, .. }, .. })) => {
            vec![failure::headline(first, layout)]
        }
        (None, Some(first)) => failure::lines(first, None, layout),
    };
    Some(lines.join("\n"))
}

/// The lines that say what `cause` is, and what to try.
pub fn about(cause: &Cause, layout: &Layout) -> Vec<String> {
    let cannot_start = |hosts: &str, Problem { problem, remedy }: &Problem| {
        words::with_remedy(&format!("cannot start on {hosts}: {problem}"), remedy)
    };
    match cause {
        Cause::Unreachable(groups) => on_hosts(groups, layout, cannot_start),
        Cause::NotReady(groups) => on_hosts(groups, layout, |hosts, why| cannot_start(hosts, &obstacle::explain(why))),
        Cause::Rank(failed) => failure::lines(failed, None, layout),
        Cause::Deserted { failure: failed, waiting } => {
            failure::lines(failed, Some(waiting.map_or(Needed::Perhaps, Needed::By)), layout)
        }
        Cause::ProxyLost { node, below, how } => proxy_lost(*node, below, how, layout),
        Cause::TimedOut(limit) => vec![format!("the job reached its time limit of {}", words::duration(*limit))],
        Cause::Hung(limit) => vec![format!("every rank waited in MPI for {} (--hang-after)", words::duration(*limit))],
        Cause::Deadlock => vec!["the job was ended, because it could never have finished (--check)".into()],
        Cause::Signalled { signal, .. } => vec![format!("the job was ended by {}", words::signal(*signal))],
        Cause::MixedLibraries(calls) => {
            let Problem { problem, remedy } = mixed_libraries(calls, layout);
            vec![words::with_remedy(&problem, &remedy)]
        }
        Cause::Other(Problem { problem, remedy }) => vec![words::with_remedy(problem, remedy)],
        Cause::ReaderGone => Vec::new(),
    }
}

pub fn mixed_libraries(calls: &[FirstCall; 2], layout: &Layout) -> Problem {
    let [first, second] = calls.each_ref().map(|call| {
        let family = if call.wire == Wire::Pmi { "PMI, as MPICH does" } else { "PMIx, as Open MPI does" };
        let (process, host) = (call.process, layout.host_of(call.process));
        match &call.library {
            Some(path) => format!("{process} on {host} has {} (which uses {family})", path.display()),
            None => format!("{process} on {host} uses {family}"),
        }
    });
    Problem::new(
        format!("the job mixes two MPI libraries: {first}, and {second}"),
        "Build all its programs with one mpicc, and give every host the same library.",
    )
}

fn on_hosts<T>(groups: &[(NodeSet, T)], layout: &Layout, describe: impl Fn(&str, &T) -> String) -> Vec<String> {
    let (shown, rest) = groups.split_at(groups.len().min(MOST_GROUPS));
    let mut lines: Vec<_> = shown.iter().map(|(nodes, what)| describe(&words::hosts(nodes, layout), what)).collect();
    if !rest.is_empty() {
        let nodes = rest.iter().flat_map(|(nodes, _)| nodes.iter()).collect();
        lines.push(format!("cannot start on {} either, for other reasons", words::hosts(&nodes, layout)));
    }
    lines
}

fn proxy_lost(node: NodeId, below: &NodeSet, how: &Loss, layout: &Layout) -> Vec<String> {
    let host = layout.host(node);
    let (problem, remedy) = match how {
        Loss::Closed => (
            "the connection to its proxy closed".into(),
            format!("The proxy or its login was killed, or the host went down. See the system log of {host}."),
        ),
        Loss::Silent(time) => (
            format!("it was silent for {}", words::duration(*time)),
            "Check the host and its network. --link-timeout sets how long rankrun waits for a silent host.".into(),
        ),
        Loss::Garbled(what) => (
            format!("its link carried something that is not our protocol ({})", quoted(what)),
            format!("Look for a program that writes to the login's stdout: rankrun doctor -hosts {host}"),
        ),
    };
    let mut lines = vec![words::with_remedy(&format!("lost {host}: {problem}"), &remedy)];
    let below = below.difference(&NodeSet::one(node));
    if !below.is_empty() {
        lines.push(format!("  Also lost, being reached through it: {}", words::hosts(&below, layout)));
    }
    lines
}

/// Says what became of the ranks other than `culprit`. Only the largest groups get a line each.
fn others(outcome: &Outcome, culprit: Option<&Failure>, layout: &Layout) -> Vec<String> {
    let mut lost = NodeSet::new();
    if let Some(Cause::ProxyLost { node, below, .. }) = &outcome.cause {
        lost.merge(below);
        lost.insert(*node);
    }
    let ended = outcome.ended.iter().map(|ended| (Ranks::of(ended.world, ended.ranks.clone()), ended.fate));
    let mut groups = Vec::from_iter(endings::of_others(ended, layout.ranks_on(&lost), culprit));
    groups.sort_by_key(|(_, ranks)| Reverse(ranks.len()));
    let rest = groups.split_off(groups.len().min(MOST_GROUPS));
    groups.sort_by_key(|(ending, _)| ending.importance());
    let mut lines = Vec::new();
    for (ending, ranks) in groups {
        let were = words::by_number(&ranks, "was", "were");
        let what = match ending {
            Ending::Lost => format!("{were} lost"),
            Ending::NotStarted => "did not start".into(),
            Ending::Failed { exit, left_mpi_open } => failure::ending(exit, left_mpi_open, ""),
            Ending::Exited { left_mpi_open } => failure::ending(Exit::Code(0), left_mpi_open, ""),
            Ending::Finished => "had finished".into(),
            Ending::Stopped => format!("{were} stopped by rankrun"),
        };
        lines.push(format!("{} {what}", words::named(&ranks)));
    }
    if !rest.is_empty() {
        let count: usize = rest.iter().map(|(_, ranks)| ranks.len()).sum();
        lines.push(format!("{count} more ended in other ways, which --events lists"));
    }
    lines
}

#[cfg(test)]
mod tests;

//! The one report of a job that failed: the first cause, what to try, and what became of the others.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use nix::errno::Errno;
use rankrun_pmi::{NodeId, NodeSet, Process, RankSet, WorldId};
use rankrun_protocol::Problem;
use rankrun_protocol::report::{Agent, Exit, Failure, FailureKind, Fate, Obstacle, Stage};

use super::words::quoted;
use super::{advice, backtrace, words};
use crate::analysis::failure::caught_signal;
use crate::analysis::last_lines::last_lines;
use crate::job::event::{Cause, Loss, Outcome};
use crate::job::layout::Layout;

/// Log scanners and CTest patterns look for Hydra's phrase.
const BANNER: &str = "BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES";
/// The most kinds of ending, or of hosts' trouble, that are spelled out.
const MOST_GROUPS: usize = 6;

/// `None` if the job ended in a way that needs no words.
pub fn of(outcome: &Outcome, layout: &Layout) -> Option<String> {
    let Some(cause) = &outcome.cause else {
        let failure = outcome.first_failure.as_ref()?;
        return Some([vec![headline(failure, layout)], backtrace::lines(failure, layout)].concat().join("\n"));
    };
    let mut lines = match cause {
        Cause::ReaderGone => return None,
        Cause::Unreachable(groups) => on_hosts(groups, layout, |hosts, error| {
            words::with_remedy(&format!("cannot start on {hosts}: {}", error.problem), &error.remedy)
        }),
        Cause::NotReady(groups) => on_hosts(groups, layout, |hosts, obstacle| {
            let Problem { problem, remedy } = explain(obstacle);
            words::with_remedy(&format!("cannot start on {hosts}: {problem}"), &remedy)
        }),
        Cause::Rank(failure) => rank_failed(failure, layout),
        Cause::Deserted { failure, waiting } => deserted(failure, *waiting, layout),
        Cause::ProxyLost { node, below, how } => proxy_lost(*node, below, how, layout),
        Cause::TimedOut(limit) => vec![format!("the job reached its time limit of {}", words::duration(*limit))],
        Cause::Hung(limit) => vec![format!("every rank waited in MPI for {} (--hang-after)", words::duration(*limit))],
        Cause::Signalled { signal, .. } => return Some(format!("the job was ended by {}", words::signal(*signal))),
        Cause::Other(Problem { problem, remedy }) => return Some(words::with_remedy(problem, remedy)),
    };
    lines.extend(others(outcome, cause.failure().map(|failure| failure.process), layout));
    Some(lines.join("\n"))
}

/// Which rank failed, where and how, on one line.
pub fn headline(failure: &Failure, layout: &Layout) -> String {
    let who = format!("{} on {}", failure.process, layout.host_of(failure.process));
    let when = format!(" after {}", words::duration(failure.after));
    let caught = caught_signal(failure).map(words::signal);
    let what = match &failure.kind {
        FailureKind::Aborted { code, .. } if let Some(signal) = caught => {
            format!("crashed with {signal}{when}, and its handler called MPI_Abort with code {code}")
        }
        FailureKind::Ended { exit: Exit::Code(code), .. } if let Some(signal) = caught => {
            format!("crashed with {signal}{when}, and its handler exited with code {code}")
        }
        // MPICH tells no launcher when the communicator has one rank.
        FailureKind::Ended { exit: Exit::Code(code), stage: Stage::Initialized } if failure.tells_of_abort() => {
            format!("called MPI_Abort with code {code}{when}")
        }
        FailureKind::Ended { exit: Exit::Code(code), stage: Stage::Initialized }
            if let Some(call) = failure.failed_call() =>
        {
            format!("failed in {call}{when}, and exited with code {code}")
        }
        FailureKind::Ended { exit, stage } => ending(*exit, *stage, &when),
        FailureKind::Vanished => format!("ended inside its wrapper{when}, without calling MPI_Finalize"),
        FailureKind::Aborted { code, .. } => match failure.failed_call() {
            Some(call) => format!("failed in {call}{when}, and MPI aborted with code {code}"),
            None => format!("called MPI_Abort with code {code}{when}"),
        },
        FailureKind::BadPmi(Problem { problem, .. }) => return format!("{who} (pid {}): {problem}", failure.pid),
        FailureKind::NotStarted(obstacle) => return format!("{who} did not start: {}", explain(obstacle).problem),
    };
    match failure.pid.as_raw() {
        // The rank's host was lost before it could send the details.
        0 => format!("{who} {what}"),
        pid => format!("{who} (pid {pid}) {what}"),
    }
}

pub fn spawn_failed(asker: Process, cause: &Cause, layout: &Layout) -> String {
    let outcome = Outcome {
        status: 255,
        cause: Some(cause.clone()),
        first_failure: None,
        ended: Vec::new(),
        elapsed: Default::default(),
    };
    format!("{asker} cannot spawn: {}", of(&outcome, layout).unwrap_or_default())
}

fn ending(exit: Exit, stage: Stage, when: &str) -> String {
    match (exit, exit.signal_behind(), stage) {
        (Exit::Signal { number, core_dumped }, ..) => {
            format!("died of {}{}{when}", words::signal(number), if core_dumped { " (core dumped)" } else { "" })
        }
        (Exit::Code(code), Some(signal), _) => {
            format!("exited with code {code} (probably {}){when}", words::signal(signal))
        }
        (Exit::Code(code), None, Stage::Initialized) => {
            format!("exited with code {code}{when}, without calling MPI_Finalize")
        }
        (Exit::Code(code), None, _) => format!("exited with code {code}{when}"),
    }
}

fn rank_failed(failure: &Failure, layout: &Layout) -> Vec<String> {
    let mut lines = Vec::new();
    if failure.signal().is_some() {
        lines.push(BANNER.into());
    }
    lines.push(headline(failure, layout));
    lines.extend(backtrace::lines(failure, layout));
    lines.extend(last_output(&failure.last_output));
    let remedies = match &failure.kind {
        FailureKind::Ended { .. } => advice::after(failure, layout),
        FailureKind::Aborted { message, .. } => {
            abort_message(message, &failure.last_output).into_iter().chain(advice::after(failure, layout)).collect()
        }
        FailureKind::BadPmi(Problem { remedy, .. }) => vec![remedy.clone()],
        FailureKind::Vanished => vec!["Have the wrapper exit with its program's status, to see how that ended.".into()],
        FailureKind::NotStarted(obstacle) => vec![explain(obstacle).remedy],
    };
    lines.extend(remedies.iter().flat_map(|remedy| remedy.lines()).map(|line| format!("  {line}")));
    lines
}

fn deserted(failure: &Failure, waiting: Option<Process>, layout: &Layout) -> Vec<String> {
    let mut lines = rank_failed(failure, layout);
    let why = match waiting {
        Some(other) => format!("  {other} on {} was waiting for it", layout.host_of(other)),
        None => "  other ranks were still running, and may have needed it".into(),
    };
    lines.insert(if lines[0] == BANNER { 2 } else { 1 }, why);
    lines
}

/// The library usually prints its message too, and then it is among the last lines already.
fn abort_message(message: &str, output: &[u8]) -> Option<String> {
    let first = message.lines().next().unwrap_or_default().trim();
    memchr::memmem::find(output, first.as_bytes()).is_none().then(|| format!("its message: {}", quoted(first)))
}

fn last_output(output: &[u8]) -> Vec<String> {
    let last: Vec<_> = last_lines(output).iter().map(|line| quoted(line)).collect();
    match &last[..] {
        [] => Vec::new(),
        [only] => vec![format!("  its last output: {only}")],
        _ => ["  its last output:".into()].into_iter().chain(last.iter().map(|line| format!("    {line}"))).collect(),
    }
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

pub fn explain(obstacle: &Obstacle) -> Problem {
    match obstacle {
        Obstacle::Directory { path, errno } => {
            let path = words::printable(path.as_encoded_bytes());
            let problem = format!("cannot enter the directory {path}: {}", Errno::from_raw(*errno).desc());
            Problem::new(problem, "Choose one that every host has, with -wdir.")
        }
        Obstacle::Program { name, errno } => {
            let (name, errno) = (words::printable(name.as_encoded_bytes()), Errno::from_raw(*errno));
            let remedy = match errno {
                Errno::ENOENT if !name.contains('/') => {
                    format!("It is not on PATH there. For a program in the working directory, write ./{name}.")
                }
                Errno::ENOENT => {
                    "Check the path, and a script's #! line. --stage copies a program to hosts that lack it.".into()
                }
                Errno::EACCES => "Check that it is a file that you may execute (chmod +x).".into(),
                Errno::ENOEXEC => {
                    "A script needs a #! line, and a binary must be built for that host's processor.".into()
                }
                Errno::ETXTBSY => "It is still being written. Wait for the build or the copy to finish.".into(),
                Errno::E2BIG => "Shorten the arguments or the environment.".into(),
                Errno::EAGAIN | Errno::ENOMEM | Errno::EMFILE | Errno::ENFILE => {
                    "Start fewer ranks on that host, or raise its limits (ulimit -u, ulimit -n).".into()
                }
                _ => String::new(),
            };
            Problem::new(format!("cannot run {name}: {}", errno.desc()), remedy)
        }
        Obstacle::Other(problem) => problem.clone(),
    }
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
            "Check the host and its network. --link-timeout sets how long a silence is borne.".into(),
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

/// The ranks other than `culprit`, folded by what became of them.
fn others(outcome: &Outcome, culprit: Option<Process>, layout: &Layout) -> Vec<String> {
    let mut groups = BTreeMap::<(WorldId, Option<Fate>), RankSet>::new();
    let mut unheard: BTreeMap<_, _> = layout.worlds.iter().map(|world| (world.id, world.ranks())).collect();
    for ended in &outcome.ended {
        groups.entry((ended.world, Some(coarse(ended.fate)))).or_default().merge(&ended.ranks);
        unheard.entry(ended.world).and_modify(|ranks| *ranks = ranks.difference(&ended.ranks));
    }
    if let Some(Cause::ProxyLost { node, below, .. }) = &outcome.cause {
        let mut lost = below.clone();
        lost.insert(*node);
        for world in &layout.worlds {
            groups.insert((world.id, None), world.placement.ranks_on_nodes(&lost).intersection(&unheard[&world.id]));
        }
    }
    for ((world, _), ranks) in &mut groups {
        culprit.into_iter().filter(|culprit| culprit.world == *world).for_each(|culprit| ranks.remove(culprit.rank));
    }
    let mut groups: Vec<_> = groups.into_iter().filter(|(_, ranks)| !ranks.is_empty()).collect();
    groups.sort_by_key(|(_, ranks)| Reverse(ranks.len()));
    let rest = groups.split_off(groups.len().min(MOST_GROUPS));
    // Other failures are read first.
    groups.sort_by_key(|((_, fate), _)| fate.map(|fate| (fate.by, fate.exit == Exit::Code(0))));
    let failure = outcome.cause.as_ref().and_then(Cause::failure);
    let start_failed = failure.is_some_and(|failure| matches!(failure.kind, FailureKind::NotStarted(_)));
    let describe = |((world, fate), ranks): &((WorldId, Option<Fate>), RankSet)| {
        let were = if ranks.len() == 1 { "was" } else { "were" };
        let what = match *fate {
            None => format!("{were} lost"),
            Some(Fate { by: Agent::Rankrun, .. }) => format!("{were} stopped by rankrun"),
            Some(Fate { exit: Exit::Code(255), stage: Stage::Silent, .. }) if start_failed => "did not start".into(),
            Some(Fate { exit: Exit::Code(0), stage: Stage::Finalized, .. }) => "had finished".into(),
            Some(Fate { exit, stage, .. }) => ending(exit, stage, ""),
        };
        format!("{} {what}", words::ranks(*world, ranks))
    };
    let mut lines: Vec<_> = groups.iter().map(describe).collect();
    if !rest.is_empty() {
        let count: usize = rest.iter().map(|(_, ranks)| ranks.len()).sum();
        lines.push(format!("{count} more ended in other ways, which --events lists"));
    }
    lines
}

/// Drops the differences that the report does not show, so that equal lines merge.
fn coarse(fate: Fate) -> Fate {
    match (fate.by, fate.exit) {
        (Agent::Rankrun, _) => Fate { exit: Exit::Code(0), stage: Stage::Silent, ..fate },
        (_, Exit::Code(0)) => Fate { by: Agent::Itself, ..fate },
        (_, Exit::Code(_)) if fate.stage == Stage::Initialized => Fate { by: Agent::Itself, ..fate },
        _ => Fate { stage: Stage::Silent, by: Agent::Itself, ..fate },
    }
}

#[cfg(test)]
mod tests;

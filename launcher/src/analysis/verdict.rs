//! From what the ranks did to what it means, in words that a newcomer can act on.
//!
//! Stacks show neither a call's arguments nor whether it is merely slow, so nothing here says whom
//! a rank waits for, and a job only ever "looks" stuck.

use std::collections::{BTreeMap, BTreeSet};

use rankrun_protocol::Ranks;
use rankrun_protocol::stack::{Activity, Hidden, Stack};
use rankrun_protocol::symbol::is_polling;
use serde::Serialize;

use super::conduct::{Conduct, Group};
use super::tree::place;
use super::words::{by_number, hosts, named, subject};
use crate::job::layout::Layout;

/// Of each sort of sentence; further ranks are only counted.
const MOST_SENTENCES: usize = 5;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verdict {
    pub kind: Kind,
    /// Where the ranks are, and then what that means.
    pub sentences: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Progress,
    NobodyWaits,
    OutsideMpi,
    MissedCollective,
    DifferentCollectives,
    SameCollective,
    AllReceiving,
    AllSending,
    PartnerFinished,
    AllWaiting,
    Finalizing,
    Unknown,
}

impl Kind {
    /// Whether every rank waits for another.
    pub fn looks_stuck(self) -> bool {
        !matches!(self, Self::Progress | Self::NobodyWaits | Self::OutsideMpi | Self::Finalizing | Self::Unknown)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Class {
    Collective,
    Receive,
    Send,
    Finalize,
    Other,
}

pub(super) fn class(stack: &Stack) -> Class {
    /// Whole names, or with `*` their beginnings.
    const COLLECTIVES: &str = "Barrier Bcast* Gather* Scatter* Allgather* Alltoall* Reduce Reduce_c Reduce_scatter* \
        Allreduce* Scan* Exscan* Neighbor_* Comm_create* Comm_dup* Comm_split* Comm_spawn* Comm_accept Comm_connect \
        Comm_disconnect Intercomm_* Cart_create Cart_sub Graph_create Dist_graph_create* Win_create* Win_allocate* \
        Win_fence Win_free File_open File_close File_set_view File_sync Init Init_thread";
    let name = stack.call.as_deref().and_then(|call| call.strip_prefix("MPI_")).unwrap_or_default();
    let matches = |pattern: &str| pattern.strip_suffix('*').map_or(name == pattern, |start| name.starts_with(start));
    match name.strip_suffix("_c").unwrap_or(name) {
        "Finalize" | "Session_finalize" => Class::Finalize,
        "Recv" | "Mrecv" | "Probe" | "Mprobe" => Class::Receive,
        "Send" | "Ssend" | "Rsend" => Class::Send,
        _ if name.starts_with("File_") && name.ends_with("_all") => Class::Collective,
        _ if COLLECTIVES.split_whitespace().any(matches) => Class::Collective,
        _ => Class::Other,
    }
}

pub fn judge(groups: &[Group], layout: &Layout) -> Verdict {
    let kind = kind(groups);
    let living = ranks_where(groups, |conduct| *conduct != Conduct::Ended);
    let all = |ranks: &Ranks| match ranks.len() {
        2 if *ranks == living && groups.iter().all(|group| group.conduct != Conduct::Ended) => "Both ranks".to_owned(),
        count @ 3.. if *ranks == living && groups.iter().all(|group| group.conduct != Conduct::Ended) => {
            format!("All {count} ranks")
        }
        _ => subject(ranks),
    };
    let mut sentences = Vec::new();
    let waiting = gather(groups, waits);
    let for_one_collective =
        waiting.len() == 1 && waiting_stacks(groups).all(|stack| class(stack) == Class::Collective);
    tell(&mut sentences, waiting, "in other MPI calls", |ranks, (verb, rest)| {
        format!("{} {} {rest}.", all(ranks), by_number(ranks, verb.0, verb.1))
    });
    tell(
        &mut sentences,
        gather(groups, does_outside),
        "elsewhere outside MPI",
        |ranks, doing| match for_one_collective {
            true => format!(
                "{} {} {doing}.",
                subject(ranks),
                by_number(ranks, "has not reached it: it is", "have not reached it: they are")
            ),
            false => format!("{} {} outside MPI, {doing}.", all(ranks), by_number(ranks, "is", "are")),
        },
    );
    let ended = ranks_where(groups, |conduct| *conduct == Conduct::Ended);
    sentences.extend(
        (!ended.is_empty()).then(|| format!("{} {} ended.", subject(&ended), by_number(&ended, "has", "have"))),
    );
    for Group { ranks, conduct } in groups {
        if let Conduct::Hidden(hidden) = conduct {
            sentences.push(format!(
                "No stack for {} on {}: {}.",
                named(ranks),
                hosts(ranks, layout),
                why_hidden(hidden)
            ));
        }
    }
    sentences.extend(meaning(kind, groups));
    Verdict { kind, sentences }
}

fn waiting_stacks(groups: &[Group]) -> impl Iterator<Item = &Stack> {
    groups.iter().filter_map(|group| if let Conduct::Waiting(stack) = &group.conduct { Some(stack) } else { None })
}

pub(super) fn ranks_where(groups: &[Group], wanted: impl Fn(&Conduct) -> bool) -> Ranks {
    Ranks::union(groups.iter().filter(|group| wanted(&group.conduct)).map(|group| &group.ranks))
}

fn kind(groups: &[Group]) -> Kind {
    let any = |is: fn(&Conduct) -> bool| groups.iter().any(|group| is(&group.conduct));
    let classes: BTreeSet<_> = waiting_stacks(groups).map(class).collect();
    let collectives: Vec<_> = waiting_stacks(groups).filter(|stack| class(stack) == Class::Collective).collect();
    let only = |class| classes.len() == 1 && classes.contains(&class);
    let some_ended = any(|conduct| *conduct == Conduct::Ended);
    if any(|conduct| matches!(conduct, Conduct::Moving(_))) {
        Kind::Progress
    } else if any(|conduct| matches!(conduct, Conduct::Outside { .. })) {
        if classes.is_empty() { Kind::NobodyWaits } else { Kind::OutsideMpi }
    } else if classes.is_empty() || any(|conduct| matches!(conduct, Conduct::Hidden(_))) {
        Kind::Unknown
    } else if collectives.iter().any(|stack| stack.call != collectives[0].call) {
        Kind::DifferentCollectives
    } else if only(Class::Collective) && !some_ended {
        if collectives.len() == 1 { Kind::SameCollective } else { Kind::DifferentCollectives }
    } else if !collectives.is_empty() {
        Kind::MissedCollective
    } else if only(Class::Finalize) {
        Kind::Finalizing
    } else if some_ended || classes.contains(&Class::Finalize) {
        Kind::PartnerFinished
    } else if only(Class::Receive) {
        Kind::AllReceiving
    } else if only(Class::Send) {
        Kind::AllSending
    } else {
        Kind::AllWaiting
    }
}

fn meaning(kind: Kind, groups: &[Group]) -> Vec<String> {
    let is_collective =
        |conduct: &Conduct| matches!(conduct, Conduct::Waiting(stack) if class(stack) == Class::Collective);
    let collectives: BTreeSet<_> = groups
        .iter()
        .filter(|g| is_collective(&g.conduct))
        .filter_map(|g| g.conduct.stack()?.call.as_deref())
        .collect();
    let collective = collectives.first().copied().unwrap_or_default();
    let stuck = |reason: &str, remedy: &str| vec![format!("The job looks stuck: {reason}."), format!("{remedy}.")];
    match kind {
        Kind::Progress => {
            let moving = ranks_where(groups, |conduct| matches!(conduct, Conduct::Moving(_)));
            vec![format!("The job is making progress: {} moved on between samples.", named(&moving))]
        }
        Kind::NobodyWaits => vec!["No rank is waiting in MPI.".to_owned()],
        Kind::OutsideMpi => {
            let outside = ranks_where(groups, |conduct| matches!(conduct, Conduct::Outside { .. }));
            let (who, verb) = (named(&outside), by_number(&outside, "is", "are"));
            vec![format!("If {who} {verb} still there when you look again, that is where the job is held up.")]
        }
        Kind::MissedCollective => {
            let absent = ranks_where(groups, |conduct| !is_collective(conduct));
            let suspect = format!("{}{}", by_number(&absent, "", "at least one of "), named(&absent));
            let held_up =
                waiting_stacks(groups).any(|stack| !matches!(class(stack), Class::Collective | Class::Finalize));
            stuck(
                &format!("{collective} needs every rank of its communicator, and {suspect} has not called it"),
                match held_up {
                    true => "Look for a send or receive that has no partner until after the collective",
                    false => "Look for a branch or an early return that skips the call",
                },
            )
        }
        Kind::DifferentCollectives if collectives.len() == 1 => stuck(
            &format!("the ranks reached {collective} by different paths"),
            "Check that they give it the same communicator and root",
        ),
        Kind::DifferentCollectives => stuck(
            "the ranks are in different collectives",
            "Every rank of a communicator must call the same ones, in the same order",
        ),
        Kind::SameCollective => stuck(
            &format!("every rank is in {collective}, and none has come out"),
            "Unless the call is only slow, check that they agree on its communicator, root and counts",
        ),
        Kind::AllReceiving => stuck(
            "every rank is receiving and none is sending",
            "Let some ranks send first, or use MPI_Sendrecv or MPI_Irecv",
        ),
        Kind::AllSending => stuck(
            "every rank is sending and none is receiving",
            "A send may wait for its receive: let some ranks receive first, or use MPI_Sendrecv or MPI_Isend",
        ),
        Kind::PartnerFinished => stuck(
            "some ranks have finished, while others still expect them to send or receive",
            "Find out why they finished early, or which message is one too many",
        ),
        Kind::AllWaiting => {
            stuck("every rank waits for another", "Check that sends and receives agree in rank, tag and communicator")
        }
        Kind::Finalizing => {
            vec!["The job is finishing. If this lasts, look for a request that was never completed.".to_owned()]
        }
        Kind::Unknown if waiting_stacks(groups).next().is_none() => Vec::new(),
        Kind::Unknown => {
            vec!["Without the other ranks' stacks there is no telling whether the job is stuck.".to_owned()]
        }
    }
}

/// A verb for one rank and for many.
type Verb = (&'static str, &'static str);

fn waits(conduct: &Conduct) -> Option<(Verb, String)> {
    let Conduct::Waiting(stack) = conduct else { return None };
    let call = stack.call.as_deref().unwrap_or("an MPI call");
    let verb = if is_polling(call) { ("polls with", "poll with") } else { ("waits in", "wait in") };
    // A library such as a solver may stand between the last source line and MPI.
    let lineless = stack.frames.iter().rev().take_while(|frame| frame.source.is_none()).last();
    let site = conduct.site().map(|frame| match (&frame.source, &frame.function) {
        (None, Some(function)) => format!(", called from {function}"),
        _ if let Some(between) = lineless.and_then(|frame| frame.function.as_ref()) => {
            format!(", within {between} at {}", place(frame))
        }
        _ => format!(" at {}", place(frame)),
    });
    Some((verb, format!("{call}{}", site.unwrap_or_default())))
}

fn does_outside(conduct: &Conduct) -> Option<String> {
    let Conduct::Outside { stack, steady } = conduct else { return None };
    let site = conduct.site().map(|frame| match (&frame.function, &frame.source) {
        (Some(function), Some(source)) => format!(" in {function} ({source})"),
        (Some(function), None) => format!(" in {function}"),
        (None, _) => format!(" in {}", frame.module),
    });
    let blocked = stack.activity == Activity::Sleeping && *steady == stack.frames.len();
    if let Some(call) = stack.call.as_ref().filter(|call| blocked && !call.contains("sleep")) {
        let caller = site.map(|site| site.replacen(" in ", ", called from ", 1));
        return Some(format!("blocked in {call}{}", caller.unwrap_or_default()));
    }
    let still = if stack.activity == Activity::Running { "still " } else { "" };
    Some(format!("{still}{}{}", doing(stack.activity), site.unwrap_or_default()))
}

pub(super) fn doing(activity: Activity) -> &'static str {
    match activity {
        Activity::Mpi | Activity::Running => "running",
        Activity::Sleeping => "sleeping",
        Activity::Disk => "waiting for a file system",
        Activity::Stopped => "stopped by a signal",
    }
}

pub(super) fn why_hidden(hidden: &Hidden) -> String {
    match hidden {
        Hidden::Forbidden { yama: Some(scope) } => {
            format!("ptrace is forbidden there, since kernel.yama.ptrace_scope is {scope}; it must be 0 or 1")
        }
        Hidden::Forbidden { yama: None } => {
            "ptrace is forbidden there, by a container's or the system's policy, or because the program is setuid or not dumpable".to_owned()
        }
        Hidden::Traced { by } => format!("{by} is attached already"),
        Hidden::Valgrind => "valgrind hides the program's stack, and prints it if the program is killed".to_owned(),
        Hidden::Unresponsive => "the process did not stop in time, and may be waiting for a file system".to_owned(),
        Hidden::Unanswered => "the host did not answer in time, and may still be reading symbols".to_owned(),
        Hidden::Failed { problem } => problem.clone(),
    }
}

/// Joins the groups of which the same is said, the larger first.
fn gather<T: Ord>(groups: &[Group], say: impl Fn(&Conduct) -> Option<T>) -> Vec<(Ranks, T)> {
    let mut alike = BTreeMap::<T, Ranks>::new();
    for group in groups {
        if let Some(words) = say(&group.conduct) {
            alike.entry(words).or_default().merge(&group.ranks);
        }
    }
    let mut alike: Vec<_> = alike.into_iter().map(|(words, ranks)| (ranks, words)).collect();
    alike.sort_by_key(|(ranks, _)| std::cmp::Reverse(ranks.len()));
    alike
}

fn tell<T>(
    sentences: &mut Vec<String>,
    mut alike: Vec<(Ranks, T)>,
    elsewhere: &str,
    say: impl Fn(&Ranks, T) -> String,
) {
    let rest = alike.split_off(alike.len().min(MOST_SENTENCES));
    alike.sort_by_key(|(ranks, _)| ranks.iter().next());
    sentences.extend(alike.into_iter().map(|(ranks, words)| say(&ranks, words)));
    let rest = Ranks::union(rest.iter().map(|(ranks, _)| ranks));
    sentences.extend(
        (!rest.is_empty()).then(|| format!("{} {} {elsewhere}.", subject(&rest), by_number(&rest, "is", "are"))),
    );
}

//! What each verdict means, and what to try, in words that a newcomer can act on.

use std::collections::BTreeSet;

use rankrun_protocol::evidence::ConnectionFault;

use super::words::{self, by_number, hosts_of, named, subject};
use crate::analysis::family::Family;
use crate::analysis::network::{BrokenConnection, DuplicateAddress, NetworkFault};
use crate::analysis::verdict::Verdict;
use crate::job::layout::Layout;

/// At most this many exceptions, or connections, get a sentence.
const MOST_EXAMPLES: usize = 3;

pub fn sentences(verdict: &Verdict, layout: &Layout) -> Vec<String> {
    match verdict {
        Verdict::Progress { moving } => {
            vec![format!("The job is making progress: {} moved on between samples.", named(moving))]
        }
        Verdict::Exception { raised } => {
            let mut sentences = Vec::new();
            for (ranks, exception) in raised.iter().take(MOST_EXAMPLES) {
                let (place, summary) =
                    (format!("{}:{}", exception.file, exception.line), words::quoted(&exception.summary));
                sentences.push(format!(
                    "{} raised an exception at {}: {summary}",
                    subject(ranks),
                    words::quoted(&place)
                ));
            }
            sentences.extend(stuck(
                "an exception ends only its own rank, and the others wait for it",
                ["Run `python -m mpi4py SCRIPT`, and an exception ends the whole job."],
            ));
            sentences
        }
        Verdict::Network(fault) => network(fault, layout),
        Verdict::NobodyWaits => vec!["No rank is waiting in MPI.".to_owned()],
        Verdict::OutsideMpi { outside, polled_for: None } => {
            let (who, is) = (named(outside), by_number(outside, "is", "are"));
            vec![format!("If {who} {is} still there when you look again, that is where the job is held up.")]
        }
        Verdict::OutsideMpi { outside, polled_for: Some(finished) } => {
            let (who, is) = (named(outside), by_number(outside, "is", "are"));
            let (whom, they) = (named(finished), by_number(finished, "it", "they"));
            vec![format!("If {who} {is} polling for a message from {whom}, find out why {they} finished early.")]
        }
        Verdict::IndependentCall { ranks, family } => {
            let who = format!("{} {}", subject(ranks), by_number(ranks, "waits", "wait"));
            vec![format!("{who} for no other rank."), advice(*family).to_owned()]
        }
        Verdict::MissedCollective { call, absent, instead } => {
            let suspect = format!("{}{}", by_number(absent, "", "at least one of "), named(absent));
            let reason = format!("{call} needs every rank of {}, and {suspect} has not called it", scope(call));
            if instead.is_empty() {
                return stuck(&reason, ["Look for a branch or an early return that skips the call."]);
            }
            stuck(&reason, instead.iter().map(|&family| held_from_collective(family)))
        }
        Verdict::DifferentCollectives { families } => {
            let order = "Every rank of a communicator must call the same ones, in the same order.";
            let easily_overlooked = families.iter().filter_map(|family| match family {
                Family::File => Some("That includes the collective calls on a file that they opened together."),
                Family::Window => Some("That includes the calls that make, fence and free a window."),
                Family::Communicator | Family::Spawn => {
                    Some("That includes the calls that make or free a communicator.")
                }
                _ => None,
            });
            stuck("the ranks are in different collectives", [order].into_iter().chain(easily_overlooked))
        }
        Verdict::DifferentPaths { call } => {
            stuck(&format!("the ranks reached {call} by different paths"), [advice(Family::of(call))])
        }
        Verdict::SameCollective { call } => {
            stuck(&format!("every rank is in {call}, and none has come out"), [advice(Family::of(call))])
        }
        Verdict::AllReceiving => stuck(
            "every rank is receiving and none is sending",
            ["Let some ranks send first, or use MPI_Sendrecv or MPI_Irecv."],
        ),
        Verdict::AllSending => stuck(
            "every rank is sending and none is receiving",
            ["A send may wait for its receive: let some ranks receive first, or use MPI_Sendrecv or MPI_Isend."],
        ),
        Verdict::PartnerFinished { families } if families.iter().all(|&family| passes_messages(family)) => stuck(
            "some ranks have finished, while others still expect them to send or receive",
            ["Find out why they finished early, or which message is one too many."],
        ),
        Verdict::PartnerFinished { families } => stuck(
            "some ranks have finished, while others still wait for them",
            ["Find out why they finished early."].into_iter().chain(advice_for_each(families)),
        ),
        Verdict::AllWaiting { families } => stuck("every rank waits for another", advice_for_each(families)),
        Verdict::Finalizing => vec!["The job is finishing.".to_owned(), advice(Family::Finalize).to_owned()],
        Verdict::Unknown { some_wait: false } => Vec::new(),
        Verdict::Unknown { some_wait: true } => {
            vec!["Without the other ranks' stacks there is no telling whether the job is stuck.".to_owned()]
        }
    }
}

/// Several families may share their advice, which is then given once.
fn stuck<'a>(reason: &str, advice: impl IntoIterator<Item = &'a str>) -> Vec<String> {
    let mut sentences = vec![format!("The job looks stuck: {reason}.")];
    for sentence in advice {
        if !sentences.iter().any(|earlier| earlier == sentence) {
            sentences.push(sentence.to_owned());
        }
    }
    sentences
}

fn passes_messages(family: Family) -> bool {
    matches!(family, Family::Send | Family::Receive | Family::Exchange | Family::Request)
}

/// Whose ranks must all make the collective `call`.
fn scope(call: &str) -> &'static str {
    match Family::of(call) {
        Family::Init => "the job",
        Family::File if call != "MPI_File_open" => "the communicator that opened the file",
        Family::Window if !call.contains("create") && !call.contains("allocate") => "its window",
        _ => "its communicator",
    }
}

/// What to look for when a call of `family` keeps a rank from the collective that the others are in.
fn held_from_collective(family: Family) -> &'static str {
    match family {
        Family::Send | Family::Receive | Family::Exchange => {
            "Look for a send or receive that has no partner until after the collective."
        }
        Family::Request => "Look for a request that cannot complete until the other ranks have left the collective.",
        _ => advice(family),
    }
}

fn advice_for_each(families: &BTreeSet<Family>) -> impl Iterator<Item = &'static str> {
    families.iter().map(|&family| advice(family))
}

/// What to check when a call of `family` does not return.
fn advice(family: Family) -> &'static str {
    match family {
        Family::Collective => {
            "Unless the call is only slow, check that they agree on its communicator, and on any root and counts."
        }
        Family::Neighbourhood => {
            "Check that they use the same topology, in which each rank is a source of all of its destinations."
        }
        Family::Communicator => {
            "Check that they start from the same communicator, and agree on any groups, leaders and tag."
        }
        Family::Window => "Check that they use the same window, and that each has ended its locks and epochs on it.",
        Family::File => {
            "Check that they use the same file handle. If they do, the file system or its locking may be slow or hung."
        }
        Family::Spawn => {
            "A spawn waits for its new ranks to call MPI_Init: check that their program does, with the same MPI library."
        }
        Family::Init => "MPI_Init waits until all ranks have called it and can reach each other.",
        Family::Finalize => "If MPI_Finalize does not return, look for a request that was never completed.",
        Family::Receive | Family::Send => "Check that sends and receives agree in rank, tag and communicator.",
        Family::Exchange => "Check that each rank's destination names it as its source, with the same tag.",
        Family::Request => {
            "Check that each request has a matching send, receive or collective, which is started before its rank waits."
        }
        Family::Buffer => {
            "The buffer of MPI_Bsend is free only when its messages have left: check that each is received."
        }
        Family::WindowAccess => "Check that each rank in the group of MPI_Win_start calls MPI_Win_post for this one.",
        Family::WindowExposure => {
            "Check that each rank in the group of MPI_Win_post calls MPI_Win_start and MPI_Win_complete on this one."
        }
        Family::OneSided => "Look for a rank that holds a lock on the same window while it waits for something else.",
        Family::Connect => "Check that one side accepts and the other connects, at the same port name.",
        Family::FileSystem => "If this lasts, the file system is slow or hung, or the file is locked.",
        Family::Local => "If this lasts, check the counts and datatypes that the call was given.",
        Family::Other => "Check that every rank makes the call that matches the one that another waits in.",
    }
}

fn network(NetworkFault { connections, duplicate }: &NetworkFault, layout: &Layout) -> Vec<String> {
    let mut sentences: Vec<_> = connections.iter().take(MOST_EXAMPLES).map(|one| connection(one, layout)).collect();
    let Some(DuplicateAddress { address, interfaces, nodes }) = duplicate else {
        let remedy = format!("Look for a firewall or a wrong route between the hosts: {}", words::doctor(layout));
        sentences.extend(stuck("the network does not carry the ranks' connections", [remedy.as_str()]));
        return sentences;
    };
    let interfaces = words::list(interfaces);
    let hosts = words::hosts(nodes, layout);
    let reason =
        format!("{hosts} each have the address {address}, on {interfaces}, so ranks connect to their own host");
    sentences.extend(stuck(&reason, [exclude_interfaces(&interfaces).as_str()]));
    sentences
}

fn connection(BrokenConnection { ranks, fault, to }: &BrokenConnection, layout: &Layout) -> String {
    let peer = match (to, fault.peer()) {
        (Some(node), Some(address)) => format!("{} ({address})", layout.host(*node)),
        (None, Some(address)) => address.to_string(),
        (_, None) => "another rank".to_owned(),
    };
    let what = match fault {
        ConnectionFault::Unanswered(_) => {
            format!("{} to connect to {peer}, with no answer", by_number(ranks, "tries", "try"))
        }
        ConnectionFault::Unacknowledged(_) => {
            format!("{} data to {peer}, and none arrives", by_number(ranks, "sends", "send"))
        }
        ConnectionFault::Failed(_) => format!("could not connect to {peer}"),
        ConnectionFault::WrongPeer => "had a connection with the wrong process".to_owned(),
    };
    format!("{} on {} {what}.", subject(ranks), hosts_of(ranks, layout))
}

/// Only Open MPI tries every interface of a host. Its variable replaces a default that has `lo`.
pub fn exclude_interfaces(interfaces: &str) -> String {
    format!("Keep Open MPI off it with -genv OMPI_MCA_btl_tcp_if_exclude lo,{interfaces}.")
}

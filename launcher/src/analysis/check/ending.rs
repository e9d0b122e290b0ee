//! The last look, when every rank has ended and its records no longer change.

use rankrun_pmi::Process;
use rankrun_protocol::Ranks;
use rankrun_protocol::calls::MpiSite;
use rankrun_protocol::check::{Filter, Gap, Involved, Mistake, MistakeKind, Mistakes, Question, Reply, SiteKey};
use rankrun_protocol::report::{Failure, FailureKind};
use rankrun_protocol::stack::{Backtrace, Frame, Part};

use super::collectives::{self, Occasion, Verdicts};
use super::inquiry::Nodes;
use super::operations::Tables;
use super::{Findings, hidden, sites};

#[derive(Clone)]
pub struct Ending {
    /// Every rank of the job, if all have ended by themselves.
    pub finished: Option<Ranks>,
    pub fatal: Option<Fatal>,
    /// The ranks that have exited with 0 by themselves, while MPI was still initialized.
    pub exited: Ranks,
}

/// The failure that ended the job, if the MPI library may have raised it.
#[derive(Clone)]
pub struct Fatal {
    process: Process,
    /// The call that the library has named.
    call: Option<String>,
    /// The program's frame that has called MPI.
    caller: Option<Frame>,
}

impl Fatal {
    pub fn of(failure: &Failure) -> Option<Self> {
        let call = failure.failed_call();
        let frames = if let Some(Backtrace::Taken(crash)) = &failure.backtrace { &crash.frames[..] } else { &[] };
        let callers = frames.iter().rev().take_while(|frame| frame.part != Part::Mpi);
        let caller = callers.filter(|frame| frame.part == Part::Program).last().cloned();
        let is_raised = call.is_some() || matches!(failure.kind, FailureKind::Aborted { .. });
        // What fails in `MPI_Init` is the host or the network, and not the program.
        let is_starting = call.as_ref().is_some_and(|call| call.starts_with("MPI_Init"));
        (is_raised && !is_starting).then_some(Self { process: failure.process, call, caller })
    }

    /// One for each call that a thread of the rank was in.
    fn suspects(&self, reply: &Reply) -> Vec<Mistake<SiteKey>> {
        let hoards =
            Vec::from_iter(reply.hoards.iter().flat_map(|it| &it.calls).filter(|it| it.ranks.contains(self.process)));
        let sites = reply.inside.iter().filter(|(_, ranks)| ranks.contains(self.process));
        let calls =
            |site| [Involved::of(self.process, site)].into_iter().chain(hoards.iter().copied().cloned()).collect();
        sites.map(|(&site, _)| Mistake::new(MistakeKind::LibraryError, calls(site))).collect()
    }

    /// Leaves the one suspect that the library has raised the error in, unless another mistake has the same call.
    fn choose(self, mistakes: &mut Vec<Mistake>) {
        let mut suspects = Vec::from_iter(mistakes.extract_if(.., |it| it.kind == MistakeKind::LibraryError));
        let is_in = |suspect: &Mistake, call: &str| suspect.calls[0].site.call == call;
        if suspects.iter().any(|suspect| is_in(suspect, "MPI_Abort")) {
            return;
        }
        if suspects.len() > 1 {
            suspects.retain(|suspect| self.call.as_ref().is_some_and(|call| is_in(suspect, call)));
        }
        // Calls that neither communicate nor make anything are not recorded.
        let by_stack = self.call.zip(self.caller).map(|(call, frame)| {
            Mistake::new(MistakeKind::LibraryError, vec![Involved::of(self.process, MpiSite { call, frame })])
        });
        let Some(error) = suspects.pop().or(by_stack) else { return };
        let is_explained = mistakes.iter().any(|it| it.is_error() && it.sites().contains(&error.calls[0].site));
        if !is_explained || error.calls.len() > 1 {
            mistakes.insert(mistakes.partition_point(Mistake::is_error), error);
        }
    }
}

pub async fn review(nodes: &Nodes, mut verdicts: Verdicts, Ending { finished, fatal, exited }: Ending) -> Findings {
    nodes.ask(Question::Stay).await;
    let mut reply = nodes.ask(Question::Incidents { is_last: true }).await;
    let (mut gaps, mut mistakes) = (std::mem::take(&mut reply.gaps), std::mem::take(&mut reply.mistakes));
    let is_seen = |rank| {
        !gaps.iter().any(|(gap, ranks)| matches!(gap, Gap::Unobserved(_) | Gap::LostCount) && ranks.contains(rank))
    };
    let fatal = fatal.filter(|fatal| is_seen(fatal.process));
    mistakes.extend(fatal.iter().flat_map(|fatal| fatal.suspects(&reply)));
    let left = reply.left.iter().map(|(&site, ranks)| Involved::new(ranks.intersection(&exited), site));
    let left = Vec::from_iter(left.filter(|call| !call.ranks.is_empty()));
    mistakes.extend((!left.is_empty()).then(|| Mistake::new(MistakeKind::MissingFinalize, left)));

    // Where ranks are missing or were cut short, most differences mean nothing, so few questions are spent on them.
    let finished = finished.filter(|_| gaps.is_empty());
    let has_all_collectives = collectives::review(nodes, Occasion::Ended, &mut verdicts, &mut mistakes).await;
    let has_all_messages = review_messages(nodes, if finished.is_some() { 40 } else { 8 }, &mut mistakes).await;
    mistakes.extend(hidden::find(&nodes.ask(Question::Traces).await.traces, &verdicts));
    let is_accounted_for = (has_all_collectives && has_all_messages) || mistakes.iter().any(|it| it.is_partial);
    gaps.extend(finished.filter(|_| !is_accounted_for).map(|ranks| (Gap::Unexamined, ranks)));

    let mut mistakes = sites::locate_mistakes(nodes, mistakes).await;
    if let Some(fatal) = fatal {
        fatal.choose(&mut mistakes);
    }
    Findings { mistakes, gaps, is_deadlocked: false }
}

/// Returns whether every channel that might be wrong has been looked at.
async fn review_messages(nodes: &Nodes, most_questions: usize, found: &mut Mistakes<SiteKey>) -> bool {
    let question = |scope| Question::Channels { scope, filter: Filter::AtEnd };
    let mut listing = nodes.list(most_questions, question, |reply| reply.channels).await;
    // A channel with both ends has been judged where they met. The receiver of these has never used them, or is unheard.
    listing.entries.retain(|_, traffic| traffic.received.is_none());
    let tables = Tables::ask(nodes, listing.entries.keys().map(|channel| channel.communicator)).await;
    for (channel, traffic) in &listing.entries {
        if let Some((rank, seat)) = tables.seat(channel.communicator, channel.to)
            && (seat.is_final && seat.counts_messages && !seat.has_wildcard)
            && let Some(send) = traffic.unreceived()
        {
            let send = Involved { peers: [rank].into_iter().collect(), ..send };
            listing.mistakes.add(Mistake::new(MistakeKind::Unreceived, vec![send]));
        }
    }
    if !listing.is_complete {
        listing.mistakes.mark_as_partial();
    }
    found.extend(listing.mistakes);
    listing.is_complete
}

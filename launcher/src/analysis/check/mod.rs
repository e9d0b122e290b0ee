//! Finds mistakes in the program's use of MPI, from what the ranks have recorded under `--check`.
//!
//! A mistake is reported only on proof. A rank that is running, unheard or unchecked may yet do anything.

mod collectives;
mod deadlock;
mod ending;
mod hidden;
mod inquiry;
mod operations;
mod sites;

use std::collections::BTreeMap;

use rankrun_protocol::Ranks;
use rankrun_protocol::check::{Gap, Involved, Mistake, Mistakes, Question};

use self::collectives::{Occasion, Verdicts};
use self::deadlock::Stall;
pub use self::ending::{Ending, Fatal};
pub use self::inquiry::{Inquiry, Turn};

/// What is remembered from one look at a job to the next.
#[derive(Clone, Default)]
pub struct Memory {
    verdicts: Verdicts,
    /// The last survey whose waiting ranks were examined.
    examined: u64,
    /// What was found then. It counts once the next survey finds its ranks where they were.
    stall: Option<Stall>,
}

#[derive(Default)]
pub struct Findings {
    /// Some may have been found before.
    pub mistakes: Vec<Mistake>,
    pub gaps: BTreeMap<Gap, Ranks>,
    /// Whether some ranks can never go on.
    pub is_deadlocked: bool,
}

/// Looks for a deadlock. With `reviews`, it also looks for the mistakes that a running job can be seen to have made.
pub fn watch(mut memory: Memory, reviews: bool) -> Inquiry<(Memory, Findings)> {
    Inquiry::new(async move |nodes| {
        let survey = nodes.ask(Question::Survey).await.survey;
        let (mut findings, mut mistakes) = (Findings::default(), Mistakes::default());
        memory.stall.take_if(|stall| !stall.ranks.without(&survey.waiting).is_empty());
        if let Some(stall) = &mut memory.stall {
            findings.is_deadlocked = true;
            mistakes.extend(stall.mistake.take());
        } else if !survey.waiting.is_empty()
            && std::mem::replace(&mut memory.examined, survey.progress) != survey.progress
        {
            memory.stall = deadlock::find(&nodes, &survey, &mut memory.verdicts, &mut mistakes).await;
        }
        if reviews {
            let reply = nodes.ask(Question::Incidents { is_last: false }).await;
            findings.gaps = reply.gaps;
            mistakes.extend(reply.mistakes);
            collectives::review(&nodes, Occasion::Running, &mut memory.verdicts, &mut mistakes).await;
        }
        findings.mistakes = sites::locate_mistakes(&nodes, mistakes).await;
        (memory, findings)
    })
}

/// Looks at everything. The first question must reach the nodes before they are told to end.
pub fn conclude(memory: Memory, ending: Ending) -> Inquiry<Findings> {
    Inquiry::new(async move |nodes| ending::review(&nodes, memory.verdicts, ending).await)
}

/// What these ranks have begun and not completed, with what they wait for first. `None` is every rank.
pub fn pending(ranks: Option<Ranks>) -> Inquiry<Vec<Involved>> {
    Inquiry::new(async move |nodes| {
        let operations = nodes.ask(Question::Operations(ranks)).await.operations;
        let tables = operations::Tables::ask(&nodes, operations.keys().map(|it| it.communicator)).await;
        let mut calls = tables.calls(Vec::from_iter(operations.iter().map(|(it, ranks)| (it, ranks.clone()))));
        calls.truncate(operations::MOST_PENDING);
        sites::locate_calls(&nodes, calls).await
    })
}

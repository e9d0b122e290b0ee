//! Compares the collectives of each communicator's members.
//!
//! Hashes show whether they differ, and the rounds that ranks have kept show where.

use std::collections::{BTreeMap, BTreeSet};

use rankrun_protocol::Ranks;
use rankrun_protocol::check::{Arguments, Collective, CommunicatorId, Involved, Members, Mistake, MistakeKind};
use rankrun_protocol::check::{Mistakes, Page, Question, Round, SiteKey, Standing, fold};

use super::inquiry::Nodes;
use super::operations::Tables;

/// Limits for one review, which bound what it asks of the nodes.
const MOST_COMMUNICATORS: usize = 64;
const MOST_PAGES: usize = 24;
const ROUNDS_PER_PAGE: usize = 512;
const MOST_LONELY: usize = 256;

pub enum Occasion {
    Running,
    /// Ranks wait for each other in collectives on these.
    Stalled(BTreeSet<CommunicatorId>),
    Ended,
}

/// For each communicator whose rounds have been read.
pub type Verdicts = BTreeMap<CommunicatorId, Verdict>;

#[derive(Clone, Default)]
pub struct Verdict {
    /// Members have used each other's messages for the wrong purpose, so nothing later can be compared.
    is_out_of_step: bool,
    is_skipped: bool,
    /// The first and the latest that were found wrong.
    wrong_rounds: Option<(u64, u64)>,
}

/// The reading of one communicator's rounds.
struct Review {
    standing: Standing,
    verdict: Verdict,
    /// The first round that has not been read, unless there is no need to go on.
    next: Option<u64>,
    /// Rounds that only some members have kept, because the call was new to them.
    lonely: BTreeSet<u64>,
    /// The first collective that a member has skipped.
    skipped: Option<u64>,
    /// That round, or the nearest one before it.
    shown: Option<Round>,
    /// Whether a round has shown that members differed before it, in none that is on record.
    has_hidden_mismatch: bool,
}

impl Verdict {
    pub fn is_wrong(&self) -> bool {
        self.is_skipped || self.wrong_rounds.is_some()
    }

    /// Whether a mistake that has been found explains why this collective does not return.
    pub fn explains(&self, number: u64) -> bool {
        self.is_skipped
            || self.is_out_of_step
            || self.wrong_rounds.is_some_and(|(first, last)| number == first || number == last)
    }
}

/// Returns whether every communicator that might be wrong has been looked at.
pub async fn review(nodes: &Nodes, occasion: Occasion, verdicts: &mut Verdicts, found: &mut Mistakes<SiteKey>) -> bool {
    let at_marks = matches!(occasion, Occasion::Running);
    let question = |scope| Question::Communicators { scope, at_marks };
    let listing = nodes.list(if at_marks { 6 } else { 24 }, question, |reply| reply.communicators).await;
    let mut suspects =
        Vec::from_iter(listing.entries.into_iter().filter(|(id, standing)| match (&occasion, verdicts.get(id)) {
            (_, Some(known)) if known.is_out_of_step || known.is_skipped || at_marks => false,
            (Occasion::Running, _) => standing.is_skipped() || standing.is_doubtful(),
            (Occasion::Stalled(ids), _) => ids.contains(id),
            (Occasion::Ended, _) => standing.members > 1 && standing.most > 0,
        }));
    let is_clear = |standing: &Standing| !standing.is_skipped() && !standing.is_doubtful();
    suspects.sort_by_key(|(_, standing)| (is_clear(standing), standing.fewest == standing.most));
    let is_complete = listing.is_complete && suspects.iter().skip(MOST_COMMUNICATORS).all(|(_, it)| is_clear(it));
    suspects.truncate(MOST_COMMUNICATORS);

    let tables = Tables::ask(nodes, suspects.iter().filter(|(_, it)| it.is_skipped()).map(|&(id, _)| id)).await;
    let members = |id| tables.0.get(&id).map(|table| &table.members);
    let start = |(id, standing)| (id, Review::new(standing, verdicts.remove(&id).unwrap_or_default(), members(id)));
    let mut reviews: BTreeMap<_, _> = suspects.into_iter().map(start).collect();
    let mut mistakes = Mistakes::default();
    read_rounds(nodes, &mut reviews, &mut mistakes).await;
    explain_hidden_mismatches(nodes, &mut reviews, &mut mistakes).await;
    for (id, mut review) in reviews {
        mistakes.extend(members(id).and_then(|members| review.skip(members)));
        verdicts.insert(id, review.verdict);
    }
    if !is_complete {
        mistakes.mark_as_partial();
    }
    found.extend(mistakes);
    is_complete
}

async fn read_rounds(nodes: &Nodes, reviews: &mut BTreeMap<CommunicatorId, Review>, found: &mut Mistakes<SiteKey>) {
    for _ in 0..MOST_PAGES {
        let open = Vec::from_iter(reviews.iter().filter_map(|(&id, review)| Some((id, review.next?))));
        let Some(most) = ROUNDS_PER_PAGE.checked_div(open.len()) else { return };
        let pages = open.iter().map(|&(id, first)| (id, Page::From { first, most: most as u32 })).collect();
        let mut histories = nodes.ask(Question::Histories(pages)).await.histories;
        for (id, review) in reviews.iter_mut().filter(|(_, review)| review.next.is_some()) {
            let rounds = histories.remove(id).unwrap_or_default().rounds;
            let is_last_page = rounds.len() < most;
            for (number, round) in rounds {
                if review.next.is_some() {
                    found.extend(review.read(number, round));
                }
            }
            // A running job makes new rounds for ever.
            review
                .next
                .take_if(|&mut next| is_last_page || next > review.standing.most.max(review.skipped.unwrap_or(0)));
        }
    }
}

/// A mismatch that no complete round shows is most likely in a call that some members made for the first time.
async fn explain_hidden_mismatches(
    nodes: &Nodes,
    reviews: &mut BTreeMap<CommunicatorId, Review>,
    found: &mut Mistakes<SiteKey>,
) {
    for (&id, review) in reviews {
        if review.verdict.wrong_rounds.is_some() || !(review.has_hidden_mismatch || review.standing.proves_mismatch()) {
            continue;
        }
        let pages = [(id, Page::Around(std::mem::take(&mut review.lonely)))].into();
        let rounds = nodes.ask(Question::Histories(pages)).await.histories.remove(&id).unwrap_or_default().rounds;
        let explained = rounds.iter().find_map(|(&number, round)| Some((number, mistake_among_candidates(round)?)));
        let unexplained = || Some((0, mistake(MistakeKind::EarlierCollective, review.shown.as_ref()?.calls.clone())));
        if let Some((number, mistake)) = explained.or_else(unexplained) {
            review.note(number, mistake.kind);
            found.add(mistake);
        }
    }
}

impl Review {
    fn new(standing: Standing, verdict: Verdict, members: Option<&Members>) -> Self {
        let ended = members.iter().flat_map(|it| it.seats.keys()).filter(|seat| seat.ended_at.is_some());
        let skipped = ended.filter_map(|seat| seat.collectives).min().map(|count| count + 1);
        Self {
            standing,
            verdict,
            next: Some(1),
            lonely: BTreeSet::new(),
            skipped,
            shown: None,
            has_hidden_mismatch: false,
        }
    }

    fn read(&mut self, number: u64, round: Round) -> Option<Mistake<SiteKey>> {
        self.next = number.checked_add(1);
        if round.members < self.standing.size && self.lonely.len() < MOST_LONELY {
            self.lonely.insert(number);
        }
        let mut found = None;
        if round.calls_before.is_none() && self.verdict.wrong_rounds.is_none() {
            (self.has_hidden_mismatch, self.next) = (true, None);
        } else if let Some(kind) = judge(&round, self.standing.size) {
            self.note(number, kind);
            found = Some(mistake(kind, round.calls.clone()));
        }
        if self.skipped.is_none_or(|skipped| number <= skipped) {
            self.shown = Some(round);
        }
        found
    }

    fn note(&mut self, number: u64, kind: MistakeKind) {
        let first = self.verdict.wrong_rounds.map_or(number, |(first, _)| first);
        self.verdict.wrong_rounds = Some((first, number));
        self.verdict.is_out_of_step |= matches!(kind, MistakeKind::DifferentCollectives | MistakeKind::DifferentRoots);
        if kind == MistakeKind::DifferentCollectives {
            (self.next, self.skipped) = (None, None);
        }
    }

    fn skip(&mut self, members: &Members) -> Option<Mistake<SiteKey>> {
        let number = self.skipped.filter(|_| !self.has_hidden_mismatch)?;
        let callers = members.ranks_where(|seat| seat.collectives >= Some(number));
        let mut calls = self.shown.take()?.calls;
        // The round may be an earlier one of the same loop, which the absent members have made too.
        calls.values_mut().for_each(|ranks| *ranks = ranks.intersection(&callers));
        calls.retain(|_, ranks| !ranks.is_empty());
        let mut found = Some(mistake(MistakeKind::SkippedCollective, calls)).filter(|it| !it.calls.is_empty())?;
        let absent = members.seats.iter().filter(|(seat, _)| seat.collectives.is_some_and(|count| count < number));
        found.calls.extend(fold(absent.filter_map(|(seat, ranks)| Some(Involved::new(ranks.clone(), seat.ended_at?)))));
        self.verdict.is_skipped = true;
        Some(found)
    }
}

fn judge(round: &Round, size: u32) -> Option<MistakeKind> {
    let calls = || round.calls.keys();
    let between_two = calls().flat_map(|ours| calls().filter_map(move |theirs| conflict(ours, theirs))).min();
    if between_two.is_some() || round.members != size {
        return between_two;
    }
    if calls().all(|call| call.arguments.group.is_none()) {
        return round.data.proves_mismatch().then_some(MistakeKind::DifferentSignatures);
    }
    // Each group must be passed by as many of its own members as it has.
    let mut missing = BTreeMap::new();
    for (group, ranks) in round.calls.iter().filter_map(|(call, ranks)| Some((call.arguments.group?, ranks))) {
        let passed_by = if group.includes_caller { ranks.len() as i64 } else { 0 };
        *missing.entry(group.hash).or_insert(i64::from(group.size)) -= passed_by;
    }
    let is_wrong = round.data.bytes != 0 || (!round.is_blurred && missing.values().any(|&count| count != 0));
    (is_wrong && !round.data.has_unsized).then_some(MistakeKind::DifferentGroups)
}

/// The gravest way in which two calls of one round differ. One call can conflict with itself.
fn conflict(ours: &Collective, theirs: &Collective) -> Option<MistakeKind> {
    fn differ<T: PartialEq>(ours: &Option<T>, theirs: &Option<T>) -> bool {
        ours.is_some() && theirs.is_some() && ours != theirs
    }
    let (a, b) = (&ours.arguments, &theirs.arguments);
    let amounts = || [&a.sent, &a.received].into_iter().flatten();
    let conflicts =
        [&b.sent, &b.received].into_iter().flatten().any(|data| amounts().any(|it| it.conflicts_with(data)));
    let kinds = [
        (ours.function != theirs.function, MistakeKind::DifferentCollectives),
        (differ(&a.root, &b.root), MistakeKind::DifferentRoots),
        (differ(&a.operator, &b.operator), MistakeKind::DifferentOperators),
        (ours.is_uniform && theirs.is_uniform && conflicts, MistakeKind::DifferentSignatures),
        (differ(&a.is_in_place, &b.is_in_place), MistakeKind::PartlyInPlace),
    ];
    kinds.into_iter().find_map(|(applies, kind)| applies.then_some(kind))
}

/// A mistake if some members have made no call around this round that would match those who have it on record.
fn mistake_among_candidates(round: &Round) -> Option<Mistake<SiteKey>> {
    let (mut calls, mut worst) = (round.calls.clone(), None);
    for (candidates, ranks) in &round.candidates {
        let judged = round.calls.keys().find_map(|known| {
            let judged = candidates.iter().map(|call| Some((conflict(known, call)?, call.site == known.site, call)));
            judged.collect::<Option<Vec<_>>>()?.into_iter().max()
        });
        if let Some((kind, _, likeliest)) = judged {
            worst = worst.into_iter().chain([kind]).min();
            calls.entry(likeliest.clone()).or_default().merge(ranks);
        }
    }
    Some(mistake(worst?, calls))
}

/// Shows only the arguments that are at fault. The call of the fewest ranks comes first.
fn mistake(kind: MistakeKind, calls: BTreeMap<Collective, Ranks>) -> Mistake<SiteKey> {
    let mut calls = fold(calls.into_iter().map(|(Collective { site, arguments: all, .. }, ranks)| {
        let mut arguments = Arguments { communicator: all.communicator, root: all.root, ..Arguments::default() };
        match kind {
            MistakeKind::DifferentOperators => arguments.operator = all.operator,
            MistakeKind::DifferentSignatures => (arguments.sent, arguments.received) = (all.sent, all.received),
            MistakeKind::PartlyInPlace => arguments.is_in_place = all.is_in_place,
            MistakeKind::DifferentGroups => arguments.group = all.group,
            _ => {}
        }
        Involved { arguments, ..Involved::new(ranks, site) }
    }));
    calls.sort_by_key(|call| (call.ranks.len(), call.ranks.iter().next()));
    Mistake::new(kind, calls)
}

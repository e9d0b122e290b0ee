//! Finds the deadlocks that a library hid, by buffering a message or by letting a collective return early.
//!
//! The ranks' traces are replayed as if every send waited for its receive, and every collective for all members.

use std::collections::{BTreeMap, HashMap};

use rankrun_pmi::Process;
use rankrun_protocol::Ranks;
use rankrun_protocol::check::{Arguments, CommunicatorId, Direction, Involved, Mistake, MistakeKind, Mistakes};
use rankrun_protocol::check::{SiteKey, Step, StepKind, Tag, Trace, fold};

use super::collectives::Verdicts;
use super::operations::MOST_SINGLE;

const MOST_STEPS: usize = 2 << 20;
const MOST_CYCLES: usize = 20_000;
/// One mistake often makes several cycles, through different calls.
const MOST_REPORTED: usize = 3;

/// The beginning of an operation, as the other ranks know it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Beginning {
    Message { by_sender: bool, from: u32, to: u32, tag: i32 },
    Collective,
}

type Key = (CommunicatorId, u64, Beginning);

struct Runner<'a> {
    process: Process,
    trace: &'a Trace,
    /// It has begun the step with this index, and ended all before it.
    position: usize,
    is_on_path: bool,
}

struct Replay<'a> {
    runners: Vec<Runner<'a>>,
    /// The runners and positions that each beginning may still be waiting for.
    beginnings: HashMap<Key, Vec<(usize, usize)>>,
}

pub fn find(traces: &BTreeMap<Trace, Ranks>, verdicts: &Verdicts) -> Mistakes<SiteKey> {
    let (mut replay, mut found, mut cycles) = (Replay::new(traces, verdicts), Mistakes::default(), 0);
    for start in 0..replay.runners.len() {
        // Each runner on the path must reach its position before the one below it can go on.
        let mut path = vec![(start, replay.runners[start].trace.steps.len())];
        while let Some(&(runner, target)) = path.last() {
            replay.runners[runner].is_on_path = replay.runners[runner].position < target;
            if !replay.runners[runner].is_on_path {
                path.pop();
                continue;
            }
            match replay.blocker(runner) {
                None => replay.runners[runner].position += 1,
                Some(blocker) if !replay.runners[blocker.0].is_on_path => path.push(blocker),
                Some((first, _)) => {
                    let cycle = &path[path.iter().rposition(|&(it, _)| it == first).unwrap_or(0)..];
                    let mistake = replay.mistake(&Vec::from_iter(cycle.iter().map(|&(it, _)| it)));
                    if found.iter().count() < MOST_REPORTED || found.iter().any(|it| it.sites() == mistake.sites()) {
                        found.add(mistake);
                    }
                    // The library has let one of them go on, and so do we.
                    let is_receive =
                        |&(it, _): &(usize, usize)| matches!(replay.runners[it].step().kind, StepKind::Receive(..));
                    let above = cycle.iter().rev().position(|entry| !is_receive(entry)).unwrap_or(0);
                    path.drain(path.len() - above..).for_each(|(it, _)| replay.runners[it].is_on_path = false);
                    replay.runners[path[path.len() - 1].0].position += 1;
                    cycles += 1;
                }
            }
            if cycles == MOST_CYCLES {
                found.mark_as_partial();
                return found;
            }
        }
    }
    found
}

impl<'a> Replay<'a> {
    fn new(traces: &'a BTreeMap<Trace, Ranks>, verdicts: &Verdicts) -> Self {
        let all = traces.iter().flat_map(|(trace, ranks)| ranks.iter().map(move |process| (process, trace)));
        let mut runners =
            Vec::from_iter(all.map(|(process, trace)| Runner { process, trace, position: 0, is_on_path: false }));
        runners.sort_by_key(|runner| runner.process);
        let mut steps = 0;
        runners.retain(|runner| {
            steps += runner.trace.steps.len();
            steps <= MOST_STEPS
        });
        let mut beginnings = HashMap::<_, Vec<_>>::new();
        for (index, runner) in runners.iter().enumerate() {
            for (position, step) in runner.trace.steps.iter().enumerate().filter(|(_, step)| step.begins) {
                // The collectives of one number need not belong together once some have not matched.
                let is_sound =
                    |key: &Key| key.2 != Beginning::Collective || verdicts.get(&key.0).is_none_or(|it| !it.is_wrong());
                if let Some(key) = runner.key(step, false).filter(is_sound) {
                    beginnings.entry(key).or_default().push((index, position));
                }
            }
        }
        Self { runners, beginnings }
    }

    /// A runner that must first reach a position, if this one cannot end its step yet.
    fn blocker(&mut self, runner: usize) -> Option<(usize, usize)> {
        let runner = &self.runners[runner];
        let awaited = self.beginnings.get_mut(&runner.key(Some(runner.step()).filter(|step| step.ends)?, true)?)?;
        while awaited.pop_if(|&mut (other, position)| self.runners[other].position >= position).is_some() {}
        awaited.last().copied()
    }

    /// Each of the runners waits for the next.
    fn mistake(&self, cycle: &[usize]) -> Mistake<SiteKey> {
        let next = cycle.iter().cycle().skip(1);
        let mut calls = Vec::from_iter(
            cycle.iter().zip(next).filter_map(|(&it, &next)| self.runners[it].call(self.runners[next].process)),
        );
        calls.sort_by_key(|call| call.ranks.iter().next());
        Mistake::new(MistakeKind::HiddenDeadlock, if calls.len() > MOST_SINGLE { fold(calls) } else { calls })
    }
}

impl Runner<'_> {
    fn step(&self) -> &Step {
        &self.trace.steps[self.position]
    }

    /// The beginning of the step itself, or of its partner.
    fn key(&self, step: &Step, of_partner: bool) -> Option<Key> {
        let (id, _, own) = self.trace.seat(step, self.process)?;
        let beginning = match step.kind {
            StepKind::Send(to, tag) => {
                Beginning::Message { by_sender: !of_partner, from: own, to: to.member(own), tag }
            }
            StepKind::Receive(from, tag) => {
                Beginning::Message { by_sender: of_partner, from: from.member(own), to: own, tag }
            }
            StepKind::Collective => Beginning::Collective,
        };
        Some((id, step.number, beginning))
    }

    fn call(&self, peer: Process) -> Option<Involved<SiteKey>> {
        let step = self.step();
        let (direction, tag) = match step.kind {
            StepKind::Send(_, tag) => (Some(Direction::To), Some(Tag::Is(tag))),
            StepKind::Receive(_, tag) => (Some(Direction::From), Some(Tag::Is(tag))),
            StepKind::Collective => (None, None),
        };
        let (site, communicator) =
            (*self.trace.sites.get(usize::from(step.site))?, Some(self.trace.seat(step, self.process)?.1));
        let arguments = Arguments { communicator, direction, tag, awaited_in: Some(site), ..Arguments::default() };
        Some(Involved { arguments, peers: [peer].into_iter().collect(), ..Involved::of(self.process, site) })
    }
}

//! The gdbs of all the ranks that one front end debugs.

use std::collections::{BTreeMap, VecDeque};

use rankrun_pmi::{NodeId, Process};
use rankrun_protocol::Ranks;
use rankrun_protocol::debug::{Order, Refusal, Region, Reply, Request, Tool};
use rankrun_protocol::report::Exit;
use rankrun_protocol::stack::Fatal;

use super::inferior::{Activity, Inferior, Kind};
use super::query::{Answer, FrameId, Query};
use super::report::{Ending, Report, Unable};
use super::stack::Stack;
use super::wire::Tell;
use crate::job::layout::Layout;

/// After any call, send what [`poll_request`](Self::poll_request) yields. Reports are kept until
/// [`take_reports`](Self::take_reports), so that a front end can show those of many ranks together.
pub struct Engine {
    layout: Layout,
    inferiors: BTreeMap<Process, Inferior>,
    unattached: BTreeMap<Process, Unattached>,
    /// The ends that the launcher has told of.
    ended: BTreeMap<Ending, Ranks>,
    /// Reports on ranks that have no gdb.
    reports: Vec<(Process, Report)>,
    requests: VecDeque<(NodeId, Request)>,
    usable: bool,
}

/// What is being debugged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    Ranks,
    /// One of rankrun's own proxies. The engine is given a layout in which it is the only rank.
    Proxy,
}

/// What is known of a rank that has no gdb.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unattached {
    Running,
    /// `--gdb` holds it at its start.
    HeldAtStart,
    HeldAtCrash(Fatal),
    Ended(Ending),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State<'a> {
    /// The stack is that of the rank's last stop.
    Attached(Activity, &'a Stack),
    Unattached(Unattached),
}

#[derive(Default)]
pub struct Reports {
    pub backtraces: Vec<(Process, Stack)>,
    pub ranks: Vec<RankReports>,
    /// The ranks that cannot be debugged, by reason.
    pub refusals: BTreeMap<Refusal, Ranks>,
}

pub struct RankReports {
    pub process: Process,
    pub reports: Vec<Report>,
    /// The rank's memory map, by which addresses in gdb's text can be compared between ranks.
    pub regions: Vec<Region>,
}

impl Engine {
    pub fn new(layout: Layout) -> Self {
        let (inferiors, unattached, ended, reports, requests) = Default::default();
        Self { layout, inferiors, unattached, ended, reports, requests, usable: false }
    }

    pub fn handle(&mut self, tell: Tell) {
        match tell {
            Tell::Layout(layout) => self.layout = layout,
            Tell::Ended(ranks, ending) => {
                let without_gdb = self.awaiting_gdb(&ranks);
                for inferior in among(&mut self.inferiors, &ranks) {
                    inferior.ended(ending);
                }
                // The proxy says the same, unless the job is over before our request for a gdb reaches it.
                for process in without_gdb.iter() {
                    let was_held = self.unattached.get(&process) == Some(&Unattached::HeldAtStart);
                    if was_held && matches!(ending, Ending::Exit(Exit::Code(_))) {
                        self.handle(Tell::Reply(process, Reply::Refused(Refusal::NeverStopped)));
                    }
                }
                self.ended.entry(ending).or_default().merge(&ranks);
            }
            Tell::Crashed { process, cause } => {
                self.unattached.insert(process, Unattached::HeldAtCrash(cause));
                if !self.inferiors.contains_key(&process) {
                    self.reports.push((process, Report::HeldAtCrash(cause)));
                }
            }
            Tell::Reply(process, reply) => {
                if let Some(inferior) = self.inferiors.get_mut(&process) {
                    inferior.handle(reply);
                    self.usable |= inferior.attached
                        || matches!(inferior.refusal, Some(Refusal::Memory { .. } | Refusal::NeverStopped));
                }
            }
            Tell::Found(_) | Tell::Pending(_) | Tell::Proxy { .. } => {}
        }
    }

    pub fn poll_request(&mut self) -> Option<(NodeId, Request)> {
        if self.requests.is_empty() {
            self.collect_orders();
        }
        self.requests.pop_front()
    }

    /// Starts a gdb for each of `ranks` that is alive and has none.
    pub fn attach(&mut self, ranks: &Ranks, ignore_memory: bool) {
        let mut by_node = BTreeMap::<_, Vec<_>>::new();
        for process in ranks.without(&self.gone()).iter() {
            if let (false, Some(node)) = (self.inferiors.contains_key(&process), self.layout.node_of(process)) {
                self.inferiors.insert(process, Inferior::default());
                by_node.entry(node).or_default().push(process);
            }
        }
        for (node, processes) in by_node {
            self.requests.push_back((node, Request::Start { processes, tool: Tool::Gdb, ignore_memory }));
        }
    }

    /// Notes that `--gdb` holds these ranks at their start until a gdb takes them, or we release them.
    pub fn note_held(&mut self, ranks: &Ranks) {
        self.unattached.extend(ranks.iter().map(|process| (process, Unattached::HeldAtStart)));
    }

    /// Gives one of gdb's own commands to each of `ranks`.
    pub fn command(&mut self, ranks: &Ranks, text: &str, kind: Kind) {
        let breakpoints = self.highest_breakpoint();
        let any_released = kind == Kind::Continue && self.release_held(ranks);
        if any_released || kind.resumes() && !self.attached(ranks).is_empty() {
            // A rank that is still running needs no command to go on, and that is no error.
            for inferior in among(&mut self.inferiors, ranks).filter(|inferior| inferior.accepts(false)) {
                inferior.command(text, kind, breakpoints);
            }
        } else {
            self.give(ranks, kind == Kind::Breakpoint, |inferior| inferior.command(text, kind, breakpoints));
        }
    }

    /// Gives each rank its query, for which a running rank is paused. A rank whose gdb is at work takes none.
    pub fn ask(&mut self, queries: impl IntoIterator<Item = (Process, Query)>) {
        let breakpoints = self.highest_breakpoint();
        for (process, query) in queries {
            if let Some(inferior) = self.inferiors.get_mut(&process).filter(|inferior| inferior.accepts(true)) {
                inferior.ask(query, breakpoints);
            }
        }
    }

    pub fn take_answers(&mut self) -> Vec<(Process, Query, Answer)> {
        let mut answers = Vec::new();
        for (&process, inferior) in &mut self.inferiors {
            answers.extend(inferior.answers.drain(..).map(|(query, answer)| (process, query, answer)));
        }
        answers
    }

    /// Makes the next command to a stopped rank act in `frame`, whose line of source is `line`.
    pub fn select(&mut self, process: Process, frame: FrameId, line: Option<u32>) {
        if let Some(inferior) = self.inferiors.get_mut(&process).filter(|inferior| inferior.accepts(false)) {
            inferior.select(frame, line);
        }
    }

    /// A running rank is paused for this.
    pub fn backtrace(&mut self, ranks: &Ranks) {
        self.give(ranks, true, Inferior::backtrace);
    }

    pub fn interrupt(&mut self, ranks: &Ranks) {
        among(&mut self.inferiors, ranks).for_each(Inferior::interrupt);
    }

    /// Asks the gdb of a stopped rank how `line` could go on. See [`take_completions`](Self::take_completions).
    pub fn complete(&mut self, process: Process, line: &str) {
        if let Some(inferior) = self.inferiors.get_mut(&process) {
            inferior.complete(line);
        }
    }

    /// `None` while the rank's gdb is still working on them.
    pub fn take_completions(&mut self, process: Process) -> Option<Vec<String>> {
        match self.inferiors.get_mut(&process) {
            Some(inferior) if inferior.activity() == Activity::Busy => None,
            Some(inferior) => Some(inferior.completions.take().unwrap_or_default()),
            None => Some(Vec::new()),
        }
    }

    /// Lets `ranks` run on without breakpoints, and reports that.
    pub fn detach(&mut self, ranks: &Ranks) {
        among(&mut self.inferiors, ranks).for_each(Inferior::release);
        self.release_held(ranks);
        for process in self.attached(ranks).iter() {
            self.reports.push((process, Report::Detached));
        }
    }

    /// Lets every rank run on, without a report.
    pub fn release_all(&mut self) {
        self.inferiors.values_mut().for_each(Inferior::release);
    }

    /// Lets the ranks go that can never have a gdb. Under `--gdb` they are held, and would keep the others waiting.
    pub fn release_refused(&mut self) {
        for inferior in self.inferiors.values_mut() {
            if !matches!(inferior.refusal, None | Some(Refusal::Memory { .. })) {
                inferior.release();
            }
        }
    }

    pub fn has_reports(&self) -> bool {
        !self.reports.is_empty() || self.inferiors.values().any(Inferior::has_news)
    }

    /// Also forgets the gdbs that have closed.
    pub fn take_reports(&mut self) -> Reports {
        self.collect_orders();
        let mut taken = Reports::default();
        for (&process, inferior) in &mut self.inferiors {
            inferior.flush_running();
            if let Some(stack) = inferior.backtrace.take() {
                taken.backtraces.push((process, stack));
            }
            if !inferior.reports.is_empty() {
                let reports = std::mem::take(&mut inferior.reports);
                taken.ranks.push(RankReports { process, reports, regions: inferior.regions.clone() });
            }
        }
        for (process, report) in self.reports.drain(..) {
            taken.ranks.push(RankReports { process, reports: vec![report], regions: Vec::new() });
        }
        for (process, inferior) in self.inferiors.extract_if(.., |_, it| it.activity() == Activity::Closed) {
            if let Some(ending) = inferior.ending {
                // The launcher hears of the end later than gdb does, and under a wrapper script much later.
                self.unattached.insert(process, Unattached::Ended(ending));
            } else if !matches!(inferior.refusal, Some(Refusal::Memory { .. })) {
                self.unattached.remove(&process);
            }
            if let Some(refusal) = inferior.refusal {
                taken.refusals.entry(refusal).or_default().insert(process);
            }
        }
        taken
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// A rank without a gdb counts as closed.
    pub fn activity(&self, process: Process) -> Activity {
        self.inferiors.get(&process).map_or(Activity::Closed, Inferior::activity)
    }

    /// See [`RankReports::regions`].
    pub fn regions(&self, process: Process) -> &[Region] {
        self.inferiors.get(&process).map_or(&[], |inferior| &inferior.regions)
    }

    /// Whether some rank has had a gdb, or could have one if the user insisted.
    pub fn is_usable(&self) -> bool {
        self.usable
    }

    /// Every rank that has a gdb, or is about to.
    pub fn all_attached(&self) -> Ranks {
        self.inferiors.keys().copied().collect()
    }

    pub fn attached(&self, ranks: &Ranks) -> Ranks {
        self.ranks_where(ranks, |_| true)
    }

    /// Those of `ranks` that have a gdb, and whose activity is wanted.
    pub fn ranks_where(&self, ranks: &Ranks, wanted: impl Fn(Activity) -> bool) -> Ranks {
        let chosen = self.inferiors.iter().filter(|(process, it)| ranks.contains(**process) && wanted(it.activity()));
        chosen.map(|(&process, _)| process).collect()
    }

    /// Those of `ranks` whose node has not started their gdb yet, because they have not come to a place to stop at.
    pub fn awaiting_gdb(&self, ranks: &Ranks) -> Ranks {
        let chosen = self.inferiors.iter().filter(|(process, it)| ranks.contains(**process) && it.has_no_gdb());
        chosen.map(|(&process, _)| process).collect()
    }

    /// Every rank of the job, once. Several sets may have the same state.
    pub fn states(&self) -> Vec<(Ranks, State<'_>)> {
        let mut states = Vec::new();
        for (ending, ranks) in &self.ended {
            states.push((ranks.clone(), State::Unattached(Unattached::Ended(*ending))));
        }
        let alive = self.layout.all_ranks().without(&Ranks::union(self.ended.values()));
        let mut known: BTreeMap<_, _> =
            self.unattached.iter().map(|(&process, &state)| (process, State::Unattached(state))).collect();
        for (&process, inferior) in &self.inferiors {
            known.insert(process, State::Attached(inferior.activity(), &inferior.last_stop));
        }
        known.retain(|&process, _| alive.contains(process));
        let rest = alive.without(&known.keys().copied().collect());
        states.extend(known.into_iter().map(|(process, state)| (Ranks::from_iter([process]), state)));
        if !rest.is_empty() {
            states.push((rest, State::Unattached(Unattached::Running)));
        }
        states
    }

    /// Grows while any rank loads libraries.
    pub(super) fn progress(&self) -> u64 {
        self.inferiors.values().map(|inferior| inferior.progress).sum()
    }

    fn highest_breakpoint(&self) -> u32 {
        self.inferiors.values().map(|inferior| inferior.breakpoints).max().unwrap_or(0)
    }

    fn gone(&self) -> Ranks {
        let mut gone = Ranks::union(self.ended.values());
        for (&process, state) in &self.unattached {
            if matches!(state, Unattached::Ended(_)) {
                gone.insert(process);
            }
        }
        gone
    }

    /// Gives a task to each of `ranks` that can take it, and reports why the others cannot.
    fn give(&mut self, ranks: &Ranks, may_pause: bool, task: impl Fn(&mut Inferior)) {
        let gone = self.gone();
        for process in ranks.iter() {
            match self.inferiors.get_mut(&process) {
                Some(inferior) if inferior.accepts(may_pause) => task(inferior),
                Some(inferior) if inferior.activity() == Activity::Running => {
                    inferior.report(Report::Unable(Unable::Running))
                }
                Some(inferior) => inferior.report(Report::Unable(Unable::Busy)),
                None if gone.contains(process) => self.reports.push((process, Report::Unable(Unable::Gone))),
                None => self.reports.push((process, Report::Unable(Unable::NotAttached))),
            }
        }
    }

    /// Starts those of `ranks` that wait for a gdb which there was no room for. Returns whether there were any.
    fn release_held(&mut self, ranks: &Ranks) -> bool {
        let is_held = |process: &Process, state: &mut Unattached| {
            *state == Unattached::HeldAtStart && ranks.contains(*process) && !self.inferiors.contains_key(process)
        };
        let held: Vec<_> = self.unattached.extract_if(.., is_held).map(|(process, _)| process).collect();
        for &process in &held {
            if let Some(node) = self.layout.node_of(process) {
                self.requests.push_back((node, Request::To(process, Order::Release)));
            }
            self.reports.push((process, Report::Released));
        }
        !held.is_empty()
    }

    fn collect_orders(&mut self) {
        for (&process, inferior) in self.inferiors.iter_mut().filter(|(_, inferior)| !inferior.orders.is_empty()) {
            let Some(node) = self.layout.node_of(process) else { continue };
            self.requests.extend(inferior.orders.drain(..).map(|order| (node, Request::To(process, order))));
        }
    }
}

fn among<'a>(
    inferiors: &'a mut BTreeMap<Process, Inferior>,
    ranks: &'a Ranks,
) -> impl Iterator<Item = &'a mut Inferior> {
    inferiors.iter_mut().filter(|(process, _)| ranks.contains(**process)).map(|(_, inferior)| inferior)
}

//! The ranks of one job, as an editor sees them: each is a thread, which is either running or stopped.
//!
//! What a gdb has answered is kept until its rank moves or something is set in it. A request reads only these
//! answers, and names those that it lacks in [`Error::NotYet`].

mod console;
mod event;
mod finding;
mod frames;
mod handles;
mod motion;
mod script;
mod values;
mod variables;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rankrun_pmi::{NodeId, Process};
use rankrun_protocol::{Instant, Ranks, debug};
use serde_json::{Value, json};

use self::console::Console;
pub use self::event::Event;
use self::finding::Findings;
use self::frames::ThreadIds;
use self::handles::Handles;
use self::motion::Run;
use super::breakpoints::{Breakpoints, Installed};
use super::error::{Error, Result};
use super::request::{Editor, RankRequest};
use super::target::Target;
use crate::debug_console::command::{self, MAX_FOCUS};
use crate::debugger::wire::Tell;
use crate::debugger::{Activity, Answer, Engine, Query, Report, Round, Stop, Subject};
use crate::job::layout::Layout;
use crate::render::debugger::{self as render, editor as wording};
use crate::render::words;

/// How long a request waits for a gdb that is at work, before it goes ahead with the other ranks.
const BRIEFLY: Duration = Duration::from_secs(2);
const SLOW_START: Duration = Duration::from_secs(10);

pub struct Debuggee {
    pub events: Vec<Event>,
    /// Why no rank could be debugged.
    pub failure: Option<String>,
    /// Some gdb has news of a breakpoint.
    pub has_placed_breakpoints: bool,
    engine: Engine,
    editor: Editor,
    is_launched: bool,
    stop_on_entry: bool,
    /// False for a job that runs without a debugger.
    is_debugged: bool,
    stage: Stage,
    ranks: BTreeMap<Process, Rank>,
    thread_ids: ThreadIds,
    handles: Handles,
    run: Run,
    console: Console,
    findings: Findings,
}

enum Stage {
    /// The gdbs are bringing the ranks to their first stop. A slow start is explained at the given time.
    Starting(Round, Option<Instant>),
    /// The editor is setting its breakpoints.
    Configuring,
    Debugging,
}

/// A rank that has a gdb, and has come to its first stop.
struct Rank {
    stop: Stop,
    /// The editor has yet to hear of that stop.
    has_new_stop: bool,
    /// The editor takes it to be stopped.
    is_shown: bool,
    /// It was last resumed for a step.
    is_stepping: bool,
    /// The threads that the editor was last given, besides the main one.
    other_threads: Vec<u32>,
    answers: BTreeMap<Query, Answer>,
    breakpoints: Installed,
}

/// What a request keeps from one try to the next.
#[derive(Default)]
pub struct Attempt {
    pub waited: Duration,
    /// It has done what may be done only once.
    pub has_begun: bool,
    /// The user has asked it to wait, however long that takes.
    pub is_unlimited: bool,
    /// A line of the debug console, once it has been read.
    typed: Option<std::result::Result<command::Command, Error>>,
    /// The ranks that it waits for.
    members: Ranks,
}

impl Attempt {
    pub fn changes_ranks(&self, request: &RankRequest) -> bool {
        match request {
            RankRequest::Resume { .. } | RankRequest::SetVariable { .. } | RankRequest::SetExpression { .. } => true,
            RankRequest::Console { .. } => !self.is_unlimited,
            _ => false,
        }
    }
}

impl Debuggee {
    pub fn new(layout: Layout, target: &Target, editor: Editor, now: Instant) -> Self {
        let chosen = match target.debug_ranks.as_ref().map(|choice| choice.resolve(&layout)) {
            Some(Ok(ranks)) if ranks.len() > MAX_FOCUS => Err(wording::too_many_ranks(MAX_FOCUS)),
            Some(result) => result.map_err(|unknown| words::unknown_ranks(&unknown)),
            None => Ok(Ranks::default()),
        };
        let (failure, chosen) = (chosen.clone().err(), chosen.unwrap_or_default());
        let mut engine = Engine::new(layout);
        engine.attach(&chosen, false);
        if target.is_launched() {
            engine.note_held(&chosen);
        }
        let stage = match target.debug_ranks {
            Some(_) => Stage::Starting(Round::new(chosen.clone(), true, now), Some(now + SLOW_START)),
            None => Stage::Debugging,
        };
        Self {
            events: Vec::new(),
            failure,
            has_placed_breakpoints: false,
            thread_ids: ThreadIds::new(engine.layout()),
            engine,
            editor,
            is_launched: target.is_launched(),
            stop_on_entry: target.stop_on_entry,
            is_debugged: target.debug_ranks.is_some(),
            stage,
            ranks: BTreeMap::new(),
            handles: Handles::default(),
            run: Run::default(),
            console: Console::new(chosen),
            findings: Findings::default(),
        }
    }

    pub fn handle(&mut self, tell: Tell) {
        // A job that runs without a debugger may have `--gdb-on-crash` among its options.
        if let Tell::Crashed { process, .. } = tell {
            self.engine.attach(&Ranks::from_iter([process]), false);
        }
        match tell {
            Tell::Found(mistake) if self.is_debugged => self.findings.add(*mistake),
            Tell::Pending(calls) => self.console.handle_pending(calls.as_deref()),
            tell => self.engine.handle(tell),
        }
    }

    pub fn poll_request(&mut self) -> Option<(NodeId, debug::Request)> {
        self.engine.poll_request()
    }

    pub fn advance(&mut self, wanted: &Breakpoints, is_configured: bool, now: Instant) {
        self.take_answers();
        self.advance_start(now);
        self.install(wanted);
        match self.stage {
            Stage::Starting(..) => {}
            Stage::Configuring => {
                let ranks = self.installed();
                if is_configured && ranks.iter().all(|rank| rank.is_current(wanted)) && !self.is_any_working() {
                    self.stage = Stage::Debugging;
                    self.leave_entry(now);
                }
            }
            Stage::Debugging => {
                self.advance_run(now);
                // A rank that the debug console has just attached gets its breakpoints before anything moves it.
                self.install(wanted);
            }
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        match &self.stage {
            Stage::Starting(_, explain_at) => *explain_at,
            Stage::Configuring => None,
            Stage::Debugging => self.run.deadline(),
        }
    }

    pub fn serve(&mut self, request: &RankRequest, attempt: &mut Attempt, now: Instant) -> Result<Value> {
        match request {
            RankRequest::Resume { thread, motion, alone } => self.resume_thread(*thread, *motion, *alone, attempt, now),
            RankRequest::Pause => {
                self.pause(&self.engine.all_attached(), now);
                Ok(json!({}))
            }
            RankRequest::StackTrace { thread, start, count } => self.stack_trace(*thread, *start, *count),
            RankRequest::ExceptionInfo(thread) => self.exception_info(*thread),
            RankRequest::Scopes(frame) => self.scopes(*frame),
            RankRequest::Variables { reference, page } => self.variables(*reference, *page, attempt),
            RankRequest::Evaluate { expression, frame } => self.evaluate(expression, *frame),
            RankRequest::SetVariable { reference, name, value } => self.set_variable(*reference, name, value),
            RankRequest::SetExpression { expression, frame, value } => self.set_expression(expression, *frame, value),
            RankRequest::Console { text, frame } => self.obey(text, *frame, attempt, now),
            RankRequest::Completions(text) => self.completions(text, attempt),
        }
    }

    /// Gives each idle gdb the first query that is needed of it. Returns whether any has been answered already.
    pub fn ask(&mut self, mut needed: Vec<(Process, Query)>) -> bool {
        let mut asked = BTreeSet::new();
        needed.retain(|(process, _)| self.engine.activity(*process) == Activity::Stopped && asked.insert(*process));
        self.engine.ask(needed);
        self.take_answers()
    }

    /// Whether the ranks have come to their first stop.
    pub fn is_ready(&self) -> bool {
        !matches!(self.stage, Stage::Starting(..))
    }

    /// Whether the session has nothing left to debug. A launched job is followed to its end, for its output.
    pub fn is_over(&self) -> bool {
        let is_left = !self.is_launched && self.is_ready() && self.engine.all_attached().is_empty();
        self.failure.is_some() || self.console.has_quit || is_left
    }

    pub fn has_gdbs(&self) -> bool {
        !self.engine.ranks_where(&self.engine.all_attached(), |activity| activity != Activity::Closed).is_empty()
    }

    pub fn release_all(&mut self) {
        self.engine.release_all();
    }

    /// Says what is left to say, since the job has ended.
    pub fn finish(&mut self) {
        let refusals = self.take_reports();
        if !self.is_ready() && !refusals.is_empty() {
            self.failure = Some(refusals.join("\n"));
        }
        // The launcher has not waited for the last words of the gdbs.
        for process in Vec::from_iter(self.ranks.keys().copied()) {
            self.remove_rank(process);
        }
        (self.engine, self.run) = (Engine::new(self.engine.layout().clone()), Run::default());
    }

    /// Whether the user has yet to go on from an error that `--check` has found.
    pub fn has_findings(&self) -> bool {
        matches!(self.stage, Stage::Debugging) && !self.findings.is_empty()
    }

    pub fn installed(&self) -> Vec<&Installed> {
        let alive = self.ranks.iter().filter(|(process, _)| self.engine.activity(**process) != Activity::Closed);
        alive.map(|(_, rank)| &rank.breakpoints).collect()
    }

    /// What the gdb of a stopped rank has answered.
    fn answer(&self, process: Process, query: Query) -> Result<&Answer> {
        let rank = self.ranks.get(&process).filter(|_| self.engine.activity(process) != Activity::Closed);
        match rank.ok_or(Error::Stale)? {
            Rank { is_shown: false, .. } => Err(Error::Running(words::named(&Ranks::from_iter([process])))),
            Rank { answers, .. } => match answers.get(&query) {
                Some(Answer::Failed(why)) => Err(Error::Other(why.clone())),
                Some(answer) => Ok(answer),
                None => Err(Error::NotYet(vec![(process, query)])),
            },
        }
    }

    fn ranks_where(&self, wanted: impl Fn(&Rank, Activity) -> bool) -> Ranks {
        let chosen = self.ranks.iter().filter(|(process, rank)| wanted(rank, self.engine.activity(**process)));
        chosen.map(|(&process, _)| process).collect()
    }

    fn is_any_working(&self) -> bool {
        self.ranks.keys().any(|&process| self.engine.activity(process).is_working())
    }

    /// After a command or an assignment, any value may have changed.
    fn forget_answers(&mut self) {
        self.ranks.values_mut().for_each(|rank| rank.answers.clear());
    }

    fn take_answers(&mut self) -> bool {
        let answers = self.engine.take_answers();
        let has_any = !answers.is_empty();
        for (process, query, answer) in answers {
            let Some(rank) = self.ranks.get_mut(&process) else { continue };
            if let Query::Breakpoints { add, .. } = &query {
                rank.breakpoints.note_answer(add, answer);
                self.has_placed_breakpoints = true;
            } else {
                rank.answers.insert(query, answer);
            }
        }
        has_any
    }

    fn install(&mut self, wanted: &Breakpoints) {
        let mut queries = Vec::new();
        for (&process, rank) in &mut self.ranks {
            if matches!(self.engine.activity(process), Activity::Stopped | Activity::Running) {
                queries.extend(rank.breakpoints.next_query(wanted).map(|query| (process, query)));
            }
        }
        self.engine.ask(queries);
    }

    fn advance_start(&mut self, now: Instant) {
        let Stage::Starting(round, explain_at) = &mut self.stage else { return };
        if explain_at.take_if(|at| *at <= now).is_some() {
            let slow = self.engine.awaiting_gdb(&round.members);
            if !slow.is_empty() {
                self.events.push(Event::warning(&wording::slow_to_stop(&slow)));
            }
        }
        if self.failure.is_some() || !round.is_over(&self.engine, now) {
            return;
        }
        let chosen = round.members.clone();
        let refused = self.engine.ranks_where(&chosen, |activity| activity == Activity::Closed);
        let is_usable = refused != self.engine.attached(&chosen);
        if is_usable {
            self.engine.release_refused();
        }
        let refusals = self.take_reports();
        if is_usable {
            // The ranks that there was no room for would keep the others waiting.
            self.engine.detach(&refused);
            self.stage = Stage::Configuring;
        } else {
            self.failure = Some(wording::nothing_to_debug(&refusals));
        }
    }

    /// Notes the ranks' stops and ends, and shows gdb's text. Returns why some ranks cannot be debugged.
    fn take_reports(&mut self) -> Vec<String> {
        let mut reports = self.engine.take_reports();
        for of_rank in &mut reports.ranks {
            for report in &of_rank.reports {
                self.note_report(of_rank.process, report);
            }
            wording::leave_out_places(&mut of_rank.reports);
        }
        let text = render::reports(Subject::Ranks, &reports);
        let layout = self.engine.layout();
        let refusals: Vec<_> = reports.refusals.iter().map(|(why, who)| wording::refusal(why, who, layout)).collect();
        self.show(text);
        self.events.extend(refusals.iter().map(|refusal| Event::warning(refusal)));
        for process in self.ranks.keys().copied().collect::<Ranks>().without(&self.engine.all_attached()).iter() {
            self.remove_rank(process);
        }
        refusals
    }

    fn note_report(&mut self, process: Process, report: &Report) {
        match (report, self.ranks.get_mut(&process)) {
            (Report::Stopped(stop), Some(rank)) => {
                (rank.stop, rank.has_new_stop) = (stop.clone(), true);
                self.note_moved(process);
            }
            (Report::Stopped(stop), None) => self.add_rank(process, stop.clone()),
            (Report::BreakpointPlaced(placed), Some(rank)) => {
                rank.breakpoints.note_placed(placed);
                self.has_placed_breakpoints = true;
            }
            _ => {}
        }
    }

    /// All that the editor was shown of the rank is out of date.
    fn note_moved(&mut self, process: Process) {
        if let Some(rank) = self.ranks.get_mut(&process).filter(|rank| rank.is_shown) {
            rank.is_shown = false;
            rank.answers.clear();
            self.handles.forget(process);
        }
    }

    fn add_rank(&mut self, process: Process, stop: Stop) {
        let (other_threads, answers, breakpoints) = Default::default();
        let rank =
            Rank { stop, has_new_stop: true, is_shown: false, is_stepping: false, other_threads, answers, breakpoints };
        self.ranks.insert(process, rank);
        self.events.push(Event::thread("started", self.thread_ids.of(process, 1)));
    }

    fn remove_rank(&mut self, process: Process) {
        self.handles.forget(process);
        self.findings.forget(process);
        let Some(rank) = self.ranks.remove(&process) else { return };
        for thread in [1].into_iter().chain(rank.other_threads) {
            self.events.push(Event::thread("exited", self.thread_ids.of(process, thread)));
        }
    }
}

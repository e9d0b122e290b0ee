//! Collects a running job's events, for its record and for the page of `--report`.

use std::time::Duration;

use rankrun_protocol::Instant;

use super::folder;
use super::writer::{Edition, Writing};
use crate::job::event::{Cause, Event, Launch, Outcome};
use crate::job::layout::Layout;
use crate::render::json::{self, JobRecord};

/// A job that succeeds sooner than this leaves no record.
const WORTH_KEEPING: Duration = Duration::from_secs(10);
const LARGEST_RECORD: usize = 2 << 20;
/// Events are converted in batches of this many, so that a short job converts none.
const BATCH: usize = 32;

pub struct Recorder {
    keeps_history: bool,
    launch: Option<Launch>,
    unconverted: Vec<(Instant, Event)>,
    record: JobRecord,
    /// When a first edition is stored, so that the job is remembered even if the launcher is killed.
    first_edition_due: Option<Instant>,
    last_edition: Option<Writing>,
}

impl Recorder {
    pub fn new(keeps_history: bool) -> Self {
        Self {
            keeps_history,
            launch: None,
            unconverted: Vec::new(),
            record: JobRecord::default(),
            first_edition_due: keeps_history.then_some(Instant::at(WORTH_KEEPING)),
            last_edition: None,
        }
    }

    pub fn handle_event(&mut self, now: Instant, event: &Event, layout: &Layout) {
        match event {
            // `Finished` repeats the endings.
            Event::Output(_) | Event::HostText { .. } | Event::Log { .. } | Event::Ended(_) => return,
            Event::Launched(launch) => self.launch = Some(launch.clone()),
            _ => {}
        }
        self.unconverted.push((now, event.clone()));
        if self.unconverted.len() >= BATCH {
            self.record(layout);
        }
        if let Event::Finished(outcome) = event {
            self.first_edition_due = None;
            if self.keeps_history && is_worth_keeping(outcome) {
                self.last_edition = self.store(Edition::Last, layout);
            }
        }
    }

    pub fn handle_time(&mut self, now: Instant, layout: &Layout) {
        if self.first_edition_due.take_if(|due| *due <= now).is_some() {
            self.store(Edition::First, layout);
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.first_edition_due
    }

    /// The job so far.
    pub fn record(&mut self, layout: &Layout) -> &JobRecord {
        for (time, event) in self.unconverted.drain(..) {
            self.record.add(json::typed_line(&event, layout, time.since_start()));
        }
        &self.record
    }

    /// Call it last, so that the record is there when the user's next command looks for it.
    pub fn close(&mut self) {
        if let Some(writing) = self.last_edition.take() {
            writing.wait_briefly();
        }
    }

    fn store(&mut self, edition: Edition, layout: &Layout) -> Option<Writing> {
        let name = folder::name_of(self.launch.as_ref()?);
        Writing::start(name, edition, self.record(layout).to_text(LARGEST_RECORD))
    }
}

/// A job that `| head` has ended did not fail.
fn is_worth_keeping(outcome: &Outcome) -> bool {
    let has_failed = outcome.status != 0 || outcome.cause.is_some();
    outcome.elapsed >= WORTH_KEEPING || (has_failed && outcome.cause != Some(Cause::ReaderGone))
}

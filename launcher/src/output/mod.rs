//! Renders a job's events: the ranks' output, our notices, the failure report and `--events`.
//!
//! Nothing here waits. Text is queued for threads that write it, and the caller slows the ranks
//! while [`Console::backlog`] is large.

mod files;
mod labels;
mod outlets;
mod pattern;
mod piece;
mod routes;
mod worker;
mod writer;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use jiff::Timestamp;
use rankrun_pmi::NodeId;
use rankrun_protocol::Problem;
use rankrun_protocol::report::{Chunk, Stream};

use self::outlets::{Outlets, Source};
use self::piece::Target;
use self::routes::Routes;
pub use self::worker::Diversion;
use crate::job::event::{Cause, Event, Outcome};
use crate::job::layout::Layout;
use crate::plan::OutputPlan;
use crate::render::{exit_codes, json, notice, report, summary, words};

/// Credit does not slow the hosts' own text and log records, so they are dropped when the backlog is larger than this.
const HOST_TEXT_LIMIT: usize = 8 << 20;

#[derive(Debug, thiserror::Error)]
pub enum ConsoleError {
    #[error("the pattern {pattern:?} has the unknown code {code:?}; the codes are %r, %g, %p, %h, %t and %%")]
    Pattern { pattern: String, code: String },
    #[error("cannot create {}: {}", path.display(), words::os_error(error))]
    Create { path: PathBuf, error: io::Error },
}

/// Give it every event with [`handle`](Self::handle), and [`flush`](Self::flush) it once per turn of
/// the loop. Before exiting, wait until the backlog is zero: dropping it abandons what is unwritten.
pub struct Console {
    routes: Routes,
    outlets: Outlets,
    events: Option<Target>,
    page: Option<Target>,
    all_exit_codes: bool,
    shows_summary: bool,
    started: std::time::Instant,
    dropped_host_text: usize,
    has_reported_drop: bool,
}

impl Console {
    /// `waker` fires when the backlog shrinks or a fault appears. No thread starts before the first write.
    pub fn new(plan: &OutputPlan, waker: Arc<mio::Waker>) -> Result<Self, ConsoleError> {
        let routes = Routes::new(plan)?;
        let refused = |path: &Path| {
            let path = path.to_owned();
            |error| ConsoleError::Create { path, error }
        };
        if let Some(directory) = &plan.directory {
            std::fs::create_dir_all(directory).map_err(refused(directory))?;
        }
        let target = |path: &Path| if path == "-" { Target::Stdout } else { Target::named(path) };
        let (events, page) = (plan.events.as_deref().map(target), plan.page.as_deref().map(target));
        for target in events.iter().chain(&page) {
            if let Target::File(path) = target {
                files::prepare(path).map_err(refused(path))?;
            }
        }
        Ok(Self {
            routes,
            outlets: Outlets::new(waker),
            events,
            shows_summary: plan.summary,
            page,
            all_exit_codes: plan.all_exit_codes,
            started: std::time::Instant::now(),
            dropped_host_text: 0,
            has_reported_drop: false,
        })
    }

    pub fn handle(&mut self, event: &Event, layout: &Layout) {
        match event {
            Event::Output(chunk) => self.output(chunk, layout),
            Event::Started(world) => {
                if let Some(world) = layout.world(*world) {
                    self.routes.clear(world);
                }
            }
            Event::HostText { node, text } => self.host_text(*node, text.clone(), layout),
            Event::Log { node, record } => self.host_text(*node, format!("{}\n", record.trim_end()).into(), layout),
            Event::Summary(it) if self.shows_summary => self.say(&summary::text(it, layout)),
            Event::Finished(outcome) => self.finish(outcome, layout),
            _ => {
                if let Some(text) = notice::of(event, layout, Timestamp::now) {
                    self.say(&text);
                }
            }
        }
        if let Some(target) = &self.events {
            let line = json::line(event, layout, self.started.elapsed());
            self.outlets.write(target, Source::Us, Bytes::new(), line.into());
        }
        if matches!(event, Event::Finished(_)) {
            self.outlets.close_files();
        }
    }

    /// Makes and writes the page if `--report` has asked for one. Call it before [`Event::Finished`] closes the files.
    pub fn write_page(&mut self, page: impl FnOnce() -> String) {
        if let Some(target) = &self.page {
            self.outlets.write(target, Source::Us, Bytes::new(), page().into());
        }
    }

    /// Says something of our own on stderr, after `rankrun: `, and ends the line.
    pub fn say(&mut self, text: &str) {
        let name = if self.outlets.colours(&Target::Stderr) { "\x1b[1mrankrun:\x1b[0m" } else { "rankrun:" };
        self.print(Stream::Stderr, &format!("{name} {text}"));
    }

    /// Writes text of our own as it is, on lines of its own.
    pub fn print(&mut self, stream: Stream, text: &str) {
        let line = format!("{}\n", text.trim_end_matches('\n'));
        self.outlets.write(&stream.into(), Source::Us, Bytes::new(), line.into());
    }

    /// Hands what was queued to the writing threads.
    pub fn flush(&mut self) {
        self.outlets.flush();
    }

    /// Roughly the bytes that wait to be written anywhere; zero when all are out.
    pub fn backlog(&self) -> usize {
        self.outlets.backlog()
    }

    /// The backlog of stderr, `--events` and `--report`. An ending that gives up on stdout still waits for these.
    pub fn last_words_backlog(&self) -> usize {
        let targets = [&Target::Stderr].into_iter().chain(&self.events).chain(&self.page);
        targets.map(|target| self.outlets.backlog_of(target)).sum()
    }

    /// The first write that failed, which is returned only once.
    pub fn fault(&mut self) -> Option<Cause> {
        self.outlets.fault()
    }

    /// Reports a fault that came after [`Event::Finished`], and gives the exit status that it calls for.
    pub fn late_fault(&mut self) -> Option<u8> {
        match self.fault()? {
            Cause::Other(Problem { problem, remedy }) => {
                self.say(&report::with_time(&words::with_remedy(&problem, &remedy), Timestamp::now()));
                self.flush();
                Some(255)
            }
            _ => Some(128 + libc::SIGPIPE as u8),
        }
    }

    /// Says that the job ends without waiting for a reader that has stalled. Returns false if it has said so before.
    pub fn report_dropped_output(&mut self) -> bool {
        if self.has_reported_drop {
            return false;
        }
        self.has_reported_drop = true;
        self.say("the rest of the output was dropped, because its reader stalled when the job had to end");
        true
    }

    /// While a diversion is set, it receives whatever would be written to a terminal.
    pub fn divert(&mut self, diversion: Option<Diversion>) {
        self.outlets.divert(diversion);
    }

    /// From now on, lines that would have no label get their rank's.
    pub fn label_ranks(&mut self) {
        self.routes.label_ranks();
    }

    fn output(&mut self, chunk: &Chunk, layout: &Layout) {
        self.routes.deliver(chunk, layout, self.started.elapsed(), &mut self.outlets);
    }

    fn host_text(&mut self, node: NodeId, text: Bytes, layout: &Layout) {
        if self.outlets.backlog_of(&Target::Stderr) > HOST_TEXT_LIMIT {
            self.dropped_host_text += text.len();
        } else {
            let label = format!("[{}] ", layout.host(node));
            self.outlets.write(&Target::Stderr, Source::Host(node), label.into(), text);
        }
    }

    fn finish(&mut self, outcome: &Outcome, layout: &Layout) {
        if self.dropped_host_text > 0 {
            let bytes = self.dropped_host_text;
            self.say(&format!("{bytes} bytes of hosts' messages were dropped while stderr was not being read"));
        }
        if self.all_exit_codes && !outcome.ended.is_empty() {
            let own_host = nix::unistd::gethostname().unwrap_or_default();
            self.print(Stream::Stdout, &exit_codes::table(&own_host.to_string_lossy(), &outcome.ended, layout));
        }
        if let Some(text) = report::dated(outcome, layout) {
            self.say(&text);
        }
    }
}

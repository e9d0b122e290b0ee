//! Stopping the editor at the call that `--check` has found an error in.
//!
//! A deadlocked rank is still in that call, and stops there with its variables. Other errors come to light when the
//! ranks have moved on, or have ended. The calls are then the frames of a thread of their own, which has no variables.

use std::collections::VecDeque;
use std::path::Path;

use rankrun_pmi::Process;
use rankrun_protocol::calls::MpiSite;
use rankrun_protocol::check::{Mistake, MistakeKind};
use serde_json::{Value, json};

use super::{Debuggee, Event};
use crate::debugger::Stop;
use crate::render::check;
use crate::render::debugger::editor as wording;

/// The number of the thread that holds earlier calls. gdb counts a rank's own threads from 1.
const EARLIER_CALLS: u32 = 0;

/// The editor is shown one finding at a time, until it resumes the ranks.
#[derive(Default)]
pub(super) struct Findings {
    waiting: VecDeque<Mistake>,
    shown: Option<Shown>,
}

struct Shown {
    mistake: Mistake,
    process: Process,
    thread_id: i64,
    is_earlier: bool,
}

impl Findings {
    /// Warnings are only printed, and at an error that the library raises the rank stops by itself.
    pub fn add(&mut self, mistake: Mistake) {
        if mistake.is_error() && mistake.kind != MistakeKind::LibraryError {
            self.waiting.push_back(mistake);
        }
    }

    /// The rank has gone, and with it the thread that the user would go on from.
    pub fn forget(&mut self, process: Process) {
        self.shown.take_if(|shown| !shown.is_earlier && shown.process == process);
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.shown.is_none()
    }

    pub fn is_due(&self) -> bool {
        !self.waiting.is_empty() && self.shown.is_none()
    }

    pub fn has_own_thread(&self, id: i64) -> bool {
        self.shown.as_ref().is_some_and(|shown| shown.is_earlier && shown.thread_id == id)
    }

    pub fn exception_info(&self, id: i64) -> Option<Value> {
        let shown = self.shown.as_ref().filter(|shown| shown.thread_id == id)?;
        Some(
            json!({"exceptionId": wording::FINDING, "description": check::text(&shown.mistake), "breakMode": "always"}),
        )
    }
}

impl Debuggee {
    /// Call when the ranks have been paused.
    pub(super) fn show_finding(&mut self) {
        let Some(mistake) = self.findings.waiting.pop_front() else { return };
        let still_inside = mistake.calls.iter().find_map(|call| {
            let site = call.arguments.awaited_in.as_ref().unwrap_or(&call.site);
            let mut ranks = self.ranks.iter().filter(|(process, rank)| call.ranks.contains(**process) && rank.is_shown);
            ranks.find(|(_, rank)| is_inside(&rank.stop, site)).map(|(&process, rank)| (process, rank.stop.thread))
        });
        let earlier = || Some((mistake.calls.first()?.ranks.iter().next()?, EARLIER_CALLS));
        let Some((process, thread)) = still_inside.or_else(earlier) else { return };
        let (thread_id, is_earlier) = (self.thread_ids.of(process, thread), still_inside.is_none());
        if is_earlier {
            self.events.push(Event::thread("started", thread_id));
        }
        let body = json!({
            "reason": "exception",
            "threadId": thread_id,
            "allThreadsStopped": self.ranks.values().all(|rank| rank.is_shown),
            "description": wording::FINDING,
            "text": check::headline(&mistake),
        });
        self.events.push(Event::new("stopped", body));
        self.findings.shown = Some(Shown { mistake, process, thread_id, is_earlier });
    }

    pub(super) fn dismiss_finding(&mut self) {
        if let Some(shown) = self.findings.shown.take().filter(|shown| shown.is_earlier) {
            self.events.push(Event::thread("exited", shown.thread_id));
        }
    }

    pub(super) fn thread_of_finding(&self) -> Option<Value> {
        let shown = self.findings.shown.as_ref().filter(|shown| shown.is_earlier)?;
        Some(json!({"id": shown.thread_id, "name": wording::earlier_calls(shown.process, self.engine.layout())}))
    }

    /// The protocol's frames for the thread of earlier calls.
    pub(super) fn frames_of_finding(&mut self) -> Vec<Value> {
        let Some(Shown { mistake, .. }) = &self.findings.shown else { return Vec::new() };
        let mut frames = Vec::new();
        for call in &mistake.calls {
            let frame = &call.site.frame;
            let is_its = |path: &&String| frame.source.as_ref().is_some_and(|it| Path::new(path).ends_with(&it.file));
            let mut fields = self.frame_fields(frame, mistake.paths.iter().find(is_its).map(String::as_str));
            fields["name"] = format!("{} {}", wording::rank_label(&call.ranks), call.site.call).into();
            fields["id"] = self.handles.add_earlier_call().into();
            frames.push(fields);
        }
        frames
    }
}

fn is_inside(stop: &Stop, site: &MpiSite) -> bool {
    let own = stop.stack.frames().get(stop.stack.own_level()).and_then(|frame| frame.source.as_ref());
    let is_its_line = own
        .zip(site.frame.source.as_ref())
        .is_some_and(|(own, wanted)| own.line == wanted.line && wanted.file.rsplit('/').next() == Some(&own.file));
    is_its_line && stop.stack.call().is_some_and(|call| call.starts_with("MPI_"))
}

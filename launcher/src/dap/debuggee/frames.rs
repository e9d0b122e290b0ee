//! Threads and stack frames, as the editor is shown them.

use std::collections::BTreeMap;

use rankrun_pmi::{Process, WorldId};
use rankrun_protocol::stack::{Frame, Part};
use serde_json::{Value, json};

use super::{Attempt, BRIEFLY, Debuggee};
use crate::dap::error::{Error, Result, gather};
use crate::debugger::{Answer, FrameId, Query, ThreadStack};
use crate::job::layout::Layout;
use crate::render::debugger::editor as wording;

/// The most threads of one rank whose stacks are read at a stop.
const MAX_THREADS: usize = 256;

/// A frame of a rank.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Place {
    pub process: Process,
    pub frame: FrameId,
}

/// The main thread of rank N of the first world is N + 1, also after a restart. Other threads follow these.
pub(super) struct ThreadIds {
    first_world: i64,
    threads: BTreeMap<i64, (Process, u32)>,
    ids: BTreeMap<(Process, u32), i64>,
}

impl ThreadIds {
    pub fn new(layout: &Layout) -> Self {
        let first_world = layout.world(WorldId(0)).map_or(0, |world| world.size().into());
        Self { first_world, threads: BTreeMap::new(), ids: BTreeMap::new() }
    }

    pub fn of(&mut self, process: Process, thread: u32) -> i64 {
        let next = match (process.world, thread) {
            (WorldId(0), 1) => i64::from(process.rank.0) + 1,
            _ => self.threads.last_key_value().map_or(0, |(id, _)| *id).max(self.first_world) + 1,
        };
        let id = *self.ids.entry((process, thread)).or_insert(next);
        self.threads.insert(id, (process, thread));
        id
    }
}

impl Debuggee {
    /// Lists each rank's main thread, and those of its others that are in the program's own code. That leaves out
    /// the helpers of the MPI library and idle OpenMP workers.
    pub fn threads(&mut self, attempt: &Attempt) -> Result<Value> {
        let others_of = |process| -> Result<_> {
            let is_listed = |it: &&ThreadStack| has_own_frame(it) || it.thread == self.ranks[&process].stop.thread;
            let threads = self.stacks(process)?.iter().filter(is_listed).map(|it| it.thread);
            Ok((process, threads.filter(|&thread| thread != 1).collect::<Vec<_>>()))
        };
        let mut results: Vec<_> = self.ranks.keys().copied().map(others_of).collect();
        if attempt.waited >= BRIEFLY {
            results.retain(Result::is_ok);
        }
        let mut fresh: BTreeMap<_, _> = gather(results)?.into_iter().collect();
        let mut threads = Vec::new();
        for (&process, rank) in &mut self.ranks {
            if let Some(others) = fresh.remove(&process) {
                rank.other_threads = others;
            }
            for &thread in [&1].into_iter().chain(&rank.other_threads) {
                let name = wording::thread_name(process, thread, self.engine.layout());
                threads.push(json!({"id": self.thread_ids.of(process, thread), "name": name}));
            }
        }
        threads.extend(self.thread_of_finding());
        Ok(json!({"threads": threads}))
    }

    /// The frames inside MPI and the C library give way to one that names the call, so that the editor opens the
    /// user's own source.
    pub(super) fn stack_trace(&mut self, id: i64, start: usize, count: usize) -> Result<Value> {
        if self.findings.has_own_thread(id) {
            let frames = self.frames_of_finding();
            let page: Vec<_> = frames.iter().skip(start).take(if count == 0 { usize::MAX } else { count }).collect();
            return Ok(json!({"stackFrames": page, "totalFrames": frames.len()}));
        }
        let (process, thread) = self.thread(id)?;
        let ThreadStack { stack, paths, .. } = self.stack(process, thread)?.clone();
        let own = stack.own_level();
        let mut frames = Vec::new();
        if own > 0 {
            let name = stack.call().unwrap_or_else(|| wording::frame_name(&stack.frames()[0]));
            frames.push((0, json!({"name": name, "line": 0, "column": 0, "presentationHint": "subtle"})));
        }
        for (level, frame) in stack.frames().iter().enumerate().skip(own) {
            frames.push((level, self.frame_fields(frame, paths.get(level).and_then(Option::as_deref))));
        }
        let total = frames.len();
        let mut page = Vec::new();
        for (level, mut fields) in frames.into_iter().skip(start).take(if count == 0 { total } else { count }) {
            let place = Place { process, frame: FrameId { thread, level } };
            fields["id"] = self.handles.add_frame(place).into();
            page.push(fields);
        }
        Ok(json!({"stackFrames": page, "totalFrames": total}))
    }

    pub(super) fn exception_info(&self, id: i64) -> Result<Value> {
        if let Some(info) = self.findings.exception_info(id) {
            return Ok(info);
        }
        let rank = &self.ranks[&self.thread(id)?.0];
        let (name, description) = wording::exception(&rank.stop).filter(|_| rank.is_shown).ok_or(Error::NoException)?;
        Ok(json!({"exceptionId": name, "description": description, "breakMode": "unhandled"}))
    }

    /// The rank and gdb's thread for one of the editor's.
    pub(super) fn thread(&self, id: i64) -> Result<(Process, u32)> {
        let thread = self.thread_ids.threads.get(&id).filter(|(process, _)| self.ranks.contains_key(process));
        thread.copied().ok_or(Error::NoThread(id))
    }

    /// The innermost frame of the program itself and its line, by default in the thread that stopped.
    pub(super) fn own_frame(&self, process: Process, thread: Option<u32>) -> Result<(Place, Option<u32>)> {
        let thread = thread.or(self.ranks.get(&process).map(|rank| rank.stop.thread)).ok_or(Error::Stale)?;
        let stack = &self.stack(process, thread)?.stack;
        let level = stack.own_level();
        Ok((Place { process, frame: FrameId { thread, level } }, stack.line(level)))
    }

    /// The frame that a request names, or else that of the first stopped rank.
    pub(super) fn place(&self, frame: Option<i64>) -> Result<Place> {
        if let Some(id) = frame {
            return self.handles.frame(id);
        }
        let (&process, _) = self.ranks.iter().find(|(_, rank)| rank.is_shown).ok_or(Error::NoneStopped)?;
        Ok(self.own_frame(process, None)?.0)
    }

    /// The frame of another rank that is in the same function as `origin`, however deep that rank is in other calls.
    pub(super) fn counterpart(&self, origin: Place, process: Process) -> Result<Place> {
        if process == origin.process {
            return Ok(origin);
        }
        let frames = self.stack(origin.process, origin.frame.thread)?.stack.frames();
        let wanted = frames.get(origin.frame.level).ok_or(Error::Stale)?;
        let is_alike = |frame: &Frame| {
            let file = |frame: &Frame| frame.source.as_ref().map(|source| source.file.clone());
            frame.function == wanted.function && frame.module == wanted.module && file(frame) == file(wanted)
        };
        // In a recursion, the frames are matched from the innermost.
        let inner_calls = frames[..origin.frame.level].iter().filter(|frame| is_alike(frame)).count();
        let mut stacks: Vec<_> = self.stacks(process)?.iter().collect();
        let stopped_thread = self.ranks[&process].stop.thread;
        stacks.sort_by_key(|it| (it.thread != origin.frame.thread, it.thread != stopped_thread));
        for ThreadStack { thread, stack, .. } in stacks {
            let levels = (0..stack.frames().len()).filter(|&level| is_alike(&stack.frames()[level]));
            if let Some(level) = levels.take(inner_calls + 1).last() {
                return Ok(Place { process, frame: FrameId { thread: *thread, level } });
            }
        }
        Err(Error::Stale)
    }

    fn stacks(&self, process: Process) -> Result<&[ThreadStack]> {
        let Answer::Threads(all) = self.answer(process, Query::Threads)? else { return Err(Error::Stale) };
        let stopped = self.ranks[&process].stop.thread;
        let chosen = all.iter().enumerate().filter(|&(index, &thread)| index < MAX_THREADS || thread == stopped);
        match self.answer(process, Query::Stacks(chosen.map(|(_, &thread)| thread).collect()))? {
            Answer::Stacks(stacks) => Ok(stacks),
            _ => Err(Error::Stale),
        }
    }

    pub(super) fn stack(&self, process: Process, thread: u32) -> Result<&ThreadStack> {
        self.stacks(process)?.iter().find(|stack| stack.thread == thread).ok_or(Error::Stale)
    }

    /// A library's frame gets no source, which its debugging symbols may name but the editor would not find.
    pub(super) fn frame_fields(&self, frame: &Frame, path: Option<&str>) -> Value {
        let name = wording::frame_name(frame);
        match (&frame.source, path) {
            (Some(source), Some(path)) if frame.part == Part::Program => json!({
                "name": name,
                "source": {"name": source.file.rsplit('/').next(), "path": path},
                "line": source.line.saturating_sub(self.editor.line_shift),
                "column": 1 - self.editor.column_shift,
            }),
            _ => json!({"name": name, "line": 0, "column": 0, "presentationHint": "subtle"}),
        }
    }
}

fn has_own_frame(thread: &ThreadStack) -> bool {
    thread.stack.frames().iter().any(|frame| frame.part == Part::Program && frame.source.is_some())
}

//! Chooses the writer for each target, and remembers whose line is unfinished there.

use std::collections::HashMap;
use std::io::{self, IsTerminal};
use std::sync::Arc;

use bytes::Bytes;
use nix::sys::stat::fstat;
use rankrun_pmi::{NodeId, Rank, WorldId};
use rankrun_protocol::report::Stream;

use super::piece::{Piece, Target};
use super::worker::{Diversion, Shared};
use super::writer::Writer;
use crate::job::event::Cause;

/// A smaller piece is copied, so that it does not keep a whole receive buffer alive while it waits.
const WORTH_SHARING: usize = 2048;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Rank(WorldId, Rank, Stream),
    /// Several ranks under `--fold`, told apart by a hash of their world, their set and the stream.
    Ranks(u64),
    Host(NodeId),
    Us,
}

struct OpenLine {
    source: Source,
    labelled: bool,
}

pub struct Outlets {
    /// Stdout, stderr and the files have a writer each, so that one that stalls does not hold up the others.
    writers: [Writer; 3],
    shared: Arc<Shared>,
    /// Whether stdout and stderr are the same terminal, pipe or file. One writer then serves both.
    joined: bool,
    colour_stdout: bool,
    colour_stderr: bool,
    open_lines: HashMap<Target, OpenLine>,
}

impl Outlets {
    pub fn new(waker: Arc<mio::Waker>) -> Self {
        let shared = Arc::new(Shared::new(waker));
        let joined = match (fstat(io::stdout()), fstat(io::stderr())) {
            (Ok(out), Ok(err)) => (out.st_dev, out.st_ino) == (err.st_dev, err.st_ino),
            _ => false,
        };
        let colour = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
            && std::env::var_os("TERM").is_none_or(|terminal| terminal != "dumb");
        Self {
            writers: std::array::from_fn(|_| Writer::new(shared.clone())),
            shared,
            joined,
            colour_stdout: colour && io::stdout().is_terminal(),
            colour_stderr: colour && io::stderr().is_terminal(),
            open_lines: HashMap::new(),
        }
    }

    /// Queues `data`, with `label` before each line. If another source has left a line unfinished, that line is ended
    /// first, unless neither has a label: unlabelled output is passed on byte for byte.
    pub fn write(&mut self, target: &Target, source: Source, label: Bytes, data: Bytes) {
        if data.is_empty() {
            return;
        }
        let labelled = !label.is_empty() || source == Source::Us;
        let place = self.place(target);
        let open = self.open_lines.remove(place);
        if !data.ends_with(b"\n") {
            self.open_lines.insert(place.clone(), OpenLine { source, labelled });
        }
        let writer = &mut self.writers[writer_of(place)];
        let mid_line = open.as_ref().is_some_and(|open| open.source == source);
        if open.is_some_and(|open| !mid_line && (labelled || open.labelled)) {
            let data = Bytes::from_static(b"\n");
            writer.push(Piece { target: target.clone(), label: Bytes::new(), mid_line: true, data });
        }
        let data = if data.len() < WORTH_SHARING { Bytes::copy_from_slice(&data) } else { data };
        writer.push(Piece { target: target.clone(), label, mid_line, data });
    }

    pub fn is_mid_line(&self, target: &Target, source: Source) -> bool {
        self.open_lines.get(self.place(target)).is_some_and(|open| open.source == source)
    }

    /// Ends an unfinished line that several ranks share. This is called when some of them have ended it.
    pub fn end_folded_line(&mut self, target: &Target) {
        if let Some(&OpenLine { source: source @ Source::Ranks(_), .. }) = self.open_lines.get(self.place(target)) {
            self.write(target, source, Bytes::new(), Bytes::from_static(b"\n"));
        }
    }

    pub fn colours(&self, target: &Target) -> bool {
        match target {
            Target::Stdout => self.colour_stdout,
            Target::Stderr => self.colour_stderr,
            Target::File(_) => false,
        }
    }

    pub fn flush(&mut self) {
        for writer in &mut self.writers {
            writer.flush();
        }
    }

    /// See [`Writer::close_files`].
    pub fn close_files(&mut self) {
        for writer in &mut self.writers {
            writer.close_files();
        }
    }

    pub fn backlog(&self) -> usize {
        self.writers.iter().map(Writer::backlog).sum()
    }

    pub fn backlog_of(&self, target: &Target) -> usize {
        self.writers[writer_of(self.place(target))].backlog()
    }

    pub fn fault(&self) -> Option<Cause> {
        self.shared.take_fault()
    }

    pub fn divert(&self, diversion: Option<Diversion>) {
        self.shared.divert(diversion);
    }

    fn place<'a>(&self, target: &'a Target) -> &'a Target {
        if self.joined && *target == Target::Stderr { &Target::Stdout } else { target }
    }
}

fn writer_of(place: &Target) -> usize {
    match place {
        Target::Stdout => 0,
        Target::Stderr => 1,
        Target::File(_) => 2,
    }
}

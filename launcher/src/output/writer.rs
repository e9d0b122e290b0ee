//! A thread that writes queued text, so that a stalled reader never stalls the launcher's loop.
//!
//! Our stdout is shared with other processes and cannot be made non-blocking, hence a thread. Only a pipe that has
//! room is written by the loop itself.

use std::collections::HashSet;
use std::io::{self, IoSlice, IsTerminal, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError, mpsc};

use bytes::{Buf, Bytes};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rankrun_protocol::Problem;
use rankrun_protocol::report::Stream;
use rankrun_proxy::sys::tuning::{widen_pipe, write_to_pipe_now};

use super::files::Files;
use super::labels::Labeller;
use crate::job::event::Cause;
use crate::render::words;

/// The most pieces in one write. The backlog falls after each, and the ranks get credit.
const PIECES_AT_ONCE: usize = 64;
/// This much text in one write shows that the ranks print as fast as they can.
const FLOOD: usize = 60 << 10;

/// Receives text in place of the terminal, on a writing thread.
pub type Diversion = Arc<dyn Fn(&[u8]) + Send + Sync>;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    Stdout,
    Stderr,
    File(Arc<Path>),
}

pub struct Piece {
    pub target: Target,
    /// Goes before each line.
    pub label: Bytes,
    /// The first line has its label already.
    pub mid_line: bool,
    pub data: Bytes,
}

/// What all writers of a console have in common.
pub struct Shared {
    waker: Arc<mio::Waker>,
    faulted: AtomicBool,
    fault: Mutex<Option<Cause>>,
    diversion: Mutex<Option<Diversion>>,
}

pub struct Writer {
    shared: Arc<Shared>,
    queued: Vec<Piece>,
    backlog: Arc<AtomicUsize>,
    /// Bounded by the credit that the loop grants against the backlog.
    thread: Option<mpsc::Sender<Vec<Piece>>>,
    /// Whether stdout may still turn out to take writes that do not wait.
    has_shortcut: bool,
}

impl Writer {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self { shared, queued: Vec::new(), backlog: Arc::default(), thread: None, has_shortcut: true }
    }

    pub fn push(&mut self, piece: Piece) {
        self.backlog.fetch_add(piece.weight(), Ordering::Relaxed);
        self.queued.push(piece);
    }

    pub fn backlog(&self) -> usize {
        self.backlog.load(Ordering::Acquire)
    }

    pub fn flush(&mut self) {
        if self.has_shortcut {
            self.write_at_once();
        }
        if self.queued.is_empty() {
            return;
        }
        let batch = std::mem::take(&mut self.queued);
        let worker = || Worker::new(self.shared.clone(), self.backlog.clone());
        if self.thread.is_none() {
            let (sender, batches) = mpsc::channel();
            let worker = worker();
            let started = std::thread::Builder::new().name("console".into()).spawn(move || worker.run(&batches));
            self.thread = started.is_ok().then_some(sender);
        }
        match &self.thread {
            Some(thread) => drop(thread.send(batch)),
            // At the limit on processes there is no thread to be had, and the report of that must get out.
            None => worker().write(&batch),
        }
    }

    /// Saves waking the thread, and the text is still in this core's cache. The thread gets what is left over,
    /// and meets any error again.
    fn write_at_once(&mut self) {
        let is_simple = |piece: &&Piece| piece.target == Target::Stdout && piece.is_plain();
        let run = self.queued.iter().take(PIECES_AT_ONCE).take_while(is_simple);
        let slices: Vec<_> = run.map(|piece| IoSlice::new(&piece.data)).collect();
        if slices.is_empty() {
            return;
        }
        let before = weight_of(&self.queued);
        // The thread still has earlier text.
        if self.backlog() > before {
            return;
        }
        let mut left = match write_to_pipe_now(io::stdout(), &slices) {
            Ok(written) => written,
            Err(error) => return self.has_shortcut = error == Errno::EAGAIN,
        };
        self.queued.retain_mut(|piece| {
            let written = left.min(piece.data.len());
            left -= written;
            piece.data.advance(written);
            !piece.data.is_empty()
        });
        self.backlog.fetch_sub(before - weight_of(&self.queued), Ordering::Release);
        let _ = self.shared.waker.wake();
    }
}

struct Worker {
    shared: Arc<Shared>,
    backlog: Arc<AtomicUsize>,
    files: Files,
    labeller: Labeller,
    broken: HashSet<Target>,
    widened: bool,
}

impl Worker {
    fn new(shared: Arc<Shared>, backlog: Arc<AtomicUsize>) -> Self {
        Self {
            shared,
            backlog,
            files: Files::default(),
            labeller: Labeller::default(),
            broken: HashSet::new(),
            widened: false,
        }
    }

    fn run(mut self, batches: &mpsc::Receiver<Vec<Piece>>) {
        while let Ok(mut batch) = batches.recv() {
            while batch.len() < PIECES_AT_ONCE
                && let Ok(more) = batches.try_recv()
            {
                batch.extend(more);
            }
            self.write(&batch);
        }
    }

    fn write(&mut self, batch: &[Piece]) {
        let runs = batch.chunk_by(|one, next| one.target == next.target && one.is_plain() == next.is_plain());
        for run in runs.flat_map(|run| run.chunks(PIECES_AT_ONCE)) {
            let target = &run[0].target;
            if !self.broken.contains(target)
                && let Err(error) = self.write_run(target, run)
            {
                self.shared.fail(target, &error);
                self.broken.insert(target.clone());
            }
            // After the fault is recorded, so that whoever sees no backlog also sees the fault.
            self.backlog.fetch_sub(weight_of(run), Ordering::Release);
            let _ = self.shared.waker.wake();
        }
    }

    fn write_run(&mut self, target: &Target, run: &[Piece]) -> io::Result<()> {
        let (stdout, stderr) = (io::stdout(), io::stderr());
        let fd = match target {
            Target::Stdout => stdout.as_fd(),
            Target::Stderr => stderr.as_fd(),
            Target::File(path) => self.files.open(path)?.as_fd(),
        };
        if !self.widened
            && *target == Target::Stdout
            && run.iter().map(|piece| piece.data.len()).sum::<usize>() >= FLOOD
        {
            self.widened = true;
            widen_pipe(fd);
        }
        let mut sink = Sink { fd, diversion: self.shared.diversion().filter(|_| fd.is_terminal()) };
        if run[0].is_plain() {
            let mut slices: Vec<_> = run.iter().map(|piece| IoSlice::new(&piece.data)).collect();
            let mut rest = &mut slices[..];
            while !rest.is_empty() {
                let written = sink.write_vectored(rest)?;
                IoSlice::advance_slices(&mut rest, written);
            }
            return Ok(());
        }
        for piece in run {
            self.labeller.push(&piece.label, piece.mid_line, &piece.data, &mut sink)?;
        }
        self.labeller.flush(&mut sink)
    }
}

/// Writes without a buffer, and waits where another process has made the descriptor non-blocking.
struct Sink<'a> {
    fd: BorrowedFd<'a>,
    diversion: Option<Diversion>,
}

impl Write for Sink<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice]) -> io::Result<usize> {
        if let Some(diversion) = &self.diversion {
            slices.iter().for_each(|slice| diversion(slice));
            return Ok(slices.iter().map(|slice| slice.len()).sum());
        }
        loop {
            match nix::sys::uio::writev(self.fd, slices) {
                Err(Errno::EINTR) => {}
                Err(Errno::EAGAIN) => drop(poll(&mut [PollFd::new(self.fd, PollFlags::POLLOUT)], PollTimeout::NONE)),
                result => return Ok(result?),
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Shared {
    pub fn new(waker: Arc<mio::Waker>) -> Self {
        Self { waker, faulted: AtomicBool::new(false), fault: Mutex::default(), diversion: Mutex::default() }
    }

    pub fn take_fault(&self) -> Option<Cause> {
        self.fault.lock().unwrap_or_else(PoisonError::into_inner).take()
    }

    pub fn divert(&self, diversion: Option<Diversion>) {
        *self.diversion.lock().unwrap_or_else(PoisonError::into_inner) = diversion;
    }

    fn diversion(&self) -> Option<Diversion> {
        self.diversion.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    fn fail(&self, target: &Target, error: &io::Error) {
        let name = match target {
            Target::File(path) => words::printable(path.as_os_str().as_encoded_bytes()),
            _ if error.kind() == io::ErrorKind::BrokenPipe => return self.record(Cause::ReaderGone),
            Target::Stdout => "stdout".into(),
            Target::Stderr => "stderr".into(),
        };
        let remedy = match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => "",
            io::ErrorKind::NotFound => "Create its directory first, on the host where you start the job.",
            _ => "Send the output somewhere else.",
        };
        let problem = format!("cannot write to {name}: {}", words::os_error(error));
        self.record(Cause::Other(Problem { problem, remedy: remedy.into() }));
    }

    fn record(&self, cause: Cause) {
        let mut fault = self.fault.lock().unwrap_or_else(PoisonError::into_inner);
        if !self.faulted.swap(true, Ordering::Relaxed) {
            *fault = Some(cause);
        }
    }
}

impl Piece {
    fn is_plain(&self) -> bool {
        self.label.is_empty()
    }

    /// The memory that it holds, so that a flood of tiny pieces counts for what it costs.
    fn weight(&self) -> usize {
        size_of::<Self>() + self.label.len() + self.data.len()
    }
}

fn weight_of(pieces: &[Piece]) -> usize {
    pieces.iter().map(Piece::weight).sum()
}

impl Target {
    /// Opening our own streams afresh would empty a file that they lead to, and write over their text.
    pub fn named(path: &Path) -> Self {
        match path.to_str() {
            Some("/dev/stdout" | "/dev/fd/1") => Self::Stdout,
            Some("/dev/stderr" | "/dev/fd/2") => Self::Stderr,
            _ => Self::File(path.into()),
        }
    }
}

impl From<Stream> for Target {
    fn from(stream: Stream) -> Self {
        match stream {
            Stream::Stdout => Self::Stdout,
            Stream::Stderr => Self::Stderr,
        }
    }
}

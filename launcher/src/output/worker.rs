//! The thread behind a [`Writer`](super::writer::Writer). It adds the labels, and makes the writes that may block.

use std::collections::HashSet;
use std::io::{self, IoSlice, IsTerminal, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError, mpsc};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rankrun_protocol::Problem;
use rankrun_proxy::sys::tuning::widen_pipe;

use super::files::Files;
use super::labels::Labeller;
use super::piece::{Piece, Target, weight_of};
use crate::job::event::Cause;
use crate::render::words;

/// A write ends at this many pieces, or once it has this many bytes. The backlog falls after each write, which gives
/// the ranks credit and shows that a slow reader has not stalled.
pub const MOST_PIECES: usize = 64;
const ENOUGH_BYTES: usize = 128 << 10;
/// This much text in one write shows that the ranks print as fast as they can.
const FLOOD: usize = 60 << 10;
/// What a request to close the files adds to the backlog, so that the launcher waits for the result.
pub const CLOSING_WEIGHT: usize = 1;

/// Receives text in place of the terminal, on a writing thread.
pub type Diversion = Arc<dyn Fn(&[u8]) + Send + Sync>;

pub struct Batch {
    pub pieces: Vec<Piece>,
    /// Whether the files are closed after these pieces.
    pub closes_files: bool,
}

/// What the loop and all the writing threads have in common.
pub struct Shared {
    waker: Arc<mio::Waker>,
    /// Only the first fault is kept, and it can be taken only once.
    has_faulted: AtomicBool,
    fault: Mutex<Option<Cause>>,
    diversion: Mutex<Option<Diversion>>,
}

pub struct Worker {
    shared: Arc<Shared>,
    backlog: Arc<AtomicUsize>,
    files: Files,
    labeller: Labeller,
    /// Which of stdout and stderr this thread has written to.
    streams: HashSet<Target>,
    /// The targets at which a write has failed. Later text for them is dropped.
    broken: HashSet<Target>,
    has_widened_stdout: bool,
}

impl Worker {
    pub fn new(shared: Arc<Shared>, backlog: Arc<AtomicUsize>) -> Self {
        Self {
            shared,
            backlog,
            files: Files::default(),
            labeller: Labeller::default(),
            streams: HashSet::new(),
            broken: HashSet::new(),
            has_widened_stdout: false,
        }
    }

    pub fn run(mut self, batches: &mpsc::Receiver<Batch>) {
        while let Ok(mut batch) = batches.recv() {
            while batch.pieces.len() < MOST_PIECES
                && !batch.closes_files
                && let Ok(more) = batches.try_recv()
            {
                batch.pieces.extend(more.pieces);
                batch.closes_files = more.closes_files;
            }
            self.write(batch);
        }
    }

    pub fn write(&mut self, batch: Batch) {
        let mut run: Vec<Piece> = Vec::new();
        let mut bytes = 0;
        for piece in batch.pieces {
            let is_alike = |last: &Piece| last.target == piece.target && last.is_plain() == piece.is_plain();
            if run.len() == MOST_PIECES || bytes >= ENOUGH_BYTES || !run.last().is_none_or(is_alike) {
                self.write_run(&mut run);
                bytes = 0;
            }
            bytes += piece.data.len();
            run.push(piece);
        }
        self.write_run(&mut run);
        if batch.closes_files {
            self.close_files();
            self.report_progress(CLOSING_WEIGHT);
        }
    }

    /// Writes and removes pieces that have one target, and that are all plain or all labelled.
    fn write_run(&mut self, run: &mut Vec<Piece>) {
        let Some(Piece { target, .. }) = run.first() else { return };
        if !self.broken.contains(target)
            && let Err(error) = self.write_to(target, run)
        {
            self.shared.fail(target, &error);
            self.broken.insert(target.clone());
        }
        self.report_failed_closes();
        let weight = weight_of(run);
        // Their buffers must be free by the time that the ranks get credit for more.
        run.clear();
        self.report_progress(weight);
    }

    fn write_to(&mut self, target: &Target, run: &[Piece]) -> io::Result<()> {
        let (stdout, stderr) = (io::stdout(), io::stderr());
        let fd = match target {
            Target::Stdout => stdout.as_fd(),
            Target::Stderr => stderr.as_fd(),
            Target::File(path) => self.files.open(path)?.as_fd(),
        };
        if !matches!(target, Target::File(_)) {
            self.streams.insert(target.clone());
        }
        if !self.has_widened_stdout && *target == Target::Stdout && weight_of(run) >= FLOOD {
            self.has_widened_stdout = true;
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

    fn close_files(&mut self) {
        self.files.close_regular();
        self.report_failed_closes();
        for target in self.streams.drain() {
            // The stream has to stay open for our last words. Closing a copy of it reports the same errors.
            let copy = match target {
                Target::Stdout => io::stdout().as_fd().try_clone_to_owned(),
                _ => io::stderr().as_fd().try_clone_to_owned(),
            };
            if let Ok(Err(error)) = copy.map(nix::unistd::close) {
                self.shared.fail(&target, &error.into());
            }
        }
    }

    fn report_failed_closes(&mut self) {
        if let Some((path, error)) = self.files.take_close_error() {
            self.shared.fail(&Target::File(path), &error);
        }
    }

    /// Call this after recording any fault, so that whoever sees an empty backlog also sees the fault.
    fn report_progress(&self, weight: usize) {
        self.backlog.fetch_sub(weight, Ordering::Release);
        self.shared.wake();
    }
}

/// Writes without a buffer, and waits for room even if another process has made the descriptor non-blocking.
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
            for slice in slices {
                diversion(slice);
            }
            return Ok(slices.iter().map(|slice| slice.len()).sum());
        }
        loop {
            match nix::sys::uio::writev(self.fd, slices) {
                Err(Errno::EINTR) => {}
                Err(Errno::EAGAIN) => {
                    let _ = poll(&mut [PollFd::new(self.fd, PollFlags::POLLOUT)], PollTimeout::NONE);
                }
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
        Self { waker, has_faulted: AtomicBool::new(false), fault: Mutex::default(), diversion: Mutex::default() }
    }

    /// Makes the launcher's loop take another turn.
    pub fn wake(&self) {
        let _ = self.waker.wake();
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
        let mut fault = self.fault.lock().unwrap_or_else(PoisonError::into_inner);
        if !self.has_faulted.swap(true, Ordering::Relaxed) {
            *fault = Some(cause_of(target, error));
        }
    }
}

fn cause_of(target: &Target, error: &io::Error) -> Cause {
    let name = match target {
        Target::File(path) => words::printable(path.as_os_str().as_encoded_bytes()),
        _ if error.kind() == io::ErrorKind::BrokenPipe => return Cause::ReaderGone,
        Target::Stdout => "stdout".into(),
        Target::Stderr => "stderr".into(),
    };
    let remedy = match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => "",
        io::ErrorKind::NotFound => "Create its directory first, on the host where you start the job.",
        _ => "Send the output somewhere else.",
    };
    Cause::Other(Problem::new(format!("cannot write to {name}: {}", rankrun_link::reason(error)), remedy))
}

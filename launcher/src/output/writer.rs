//! Queues text for a thread that writes it, so that a stalled reader never stalls the launcher's loop.
//!
//! A thread is needed because our stdout is shared with other processes, and so cannot be made non-blocking. The loop
//! itself writes only to a pipe that has room.

use std::io::{self, IoSlice};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};

use bytes::Buf;
use nix::errno::Errno;
use rankrun_proxy::sys::tuning::write_to_pipe_now;

use super::piece::{Piece, Target, weight_of};
use super::worker::{Batch, CLOSING_WEIGHT, MOST_PIECES, Shared, Worker};

pub struct Writer {
    shared: Arc<Shared>,
    queued: Vec<Piece>,
    /// The weight of all that is queued here or waits for the thread.
    backlog: Arc<AtomicUsize>,
    /// This channel is bounded, in effect, by the credit that the loop withholds while the backlog is large.
    thread: Option<mpsc::Sender<Batch>>,
    /// Stands in for the thread while none can be started. It remembers which files have been emptied.
    fallback: Option<Box<Worker>>,
    /// False once stdout has turned out not to be a pipe that can be written without waiting.
    writes_directly: bool,
}

impl Writer {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self {
            shared,
            queued: Vec::new(),
            backlog: Arc::default(),
            thread: None,
            fallback: None,
            writes_directly: true,
        }
    }

    pub fn push(&mut self, piece: Piece) {
        self.backlog.fetch_add(piece.weight(), Ordering::Relaxed);
        self.queued.push(piece);
    }

    /// Has the files closed after what is queued, because a network file system may report a failed write only then.
    pub fn close_files(&mut self) {
        self.flush();
        if self.thread.is_some() || self.fallback.is_some() {
            self.backlog.fetch_add(CLOSING_WEIGHT, Ordering::Relaxed);
            self.hand_over(Batch { pieces: Vec::new(), closes_files: true });
        }
    }

    pub fn backlog(&self) -> usize {
        self.backlog.load(Ordering::Acquire)
    }

    /// Writes what is queued, or hands it to the thread.
    pub fn flush(&mut self) {
        if self.writes_directly {
            self.write_directly();
        }
        if !self.queued.is_empty() {
            let pieces = std::mem::take(&mut self.queued);
            self.hand_over(Batch { pieces, closes_files: false });
        }
    }

    fn hand_over(&mut self, batch: Batch) {
        let worker = || Worker::new(self.shared.clone(), self.backlog.clone());
        if self.thread.is_none() && self.fallback.is_none() {
            let (sender, batches) = mpsc::channel();
            let worker = worker();
            let started = std::thread::Builder::new().name("output".into()).spawn(move || worker.run(&batches));
            self.thread = started.is_ok().then_some(sender);
        }
        match &self.thread {
            Some(thread) => thread.send(batch).expect("the thread runs for as long as its channel is open"),
            // At the limit on processes no thread can start, and the report of that must still be written.
            None => self.fallback.get_or_insert_with(|| Box::new(worker())).write(batch),
        }
    }

    /// This saves waking the thread, and copies the text while it is still in this core's cache. The thread gets what
    /// is left, and so meets and reports any error.
    fn write_directly(&mut self) {
        let pieces = &mut self.queued;
        let simple =
            pieces.iter().take(MOST_PIECES).take_while(|piece| piece.target == Target::Stdout && piece.is_plain());
        let slices: Vec<_> = simple.map(|piece| IoSlice::new(&piece.data)).collect();
        if slices.is_empty() {
            return;
        }
        let before = weight_of(pieces);
        let thread_is_busy = self.backlog.load(Ordering::Acquire) > before;
        if thread_is_busy {
            return;
        }
        let mut left = match write_to_pipe_now(io::stdout(), &slices) {
            Ok(written) => written,
            Err(error) => {
                self.writes_directly = error == Errno::EAGAIN;
                return;
            }
        };
        pieces.retain_mut(|piece| {
            let written = left.min(piece.data.len());
            left -= written;
            piece.data.advance(written);
            !piece.data.is_empty()
        });
        self.backlog.fetch_sub(before - weight_of(pieces), Ordering::Release);
        self.shared.wake();
    }
}

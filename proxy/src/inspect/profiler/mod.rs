//! Samples the ranks for as long as someone runs `rankrun top`, and answers that viewer's questions.
//!
//! Many times a second, the stack of one thread of each rank is copied. Once a second the copies go to the reader
//! together, which costs far less than reading each by itself. A question is answered at once with what is known.

mod pace;
mod session;
mod tally;
mod usage;
mod watched;

use std::collections::HashMap;
use std::time::Duration;

use rankrun_pmi::NodeId;
use rankrun_protocol::top::{LEASE, Overview, View};
use rankrun_protocol::{Instant, Pid};

pub use self::pace::Pace;
use self::session::Session;
pub use self::session::on_our_clock;
use super::capture::Capture;
use super::reader::message::Glimpses;
use super::reader::{Reader, Sampled, Work};
use super::tracer::Tracer;
use crate::ranks::Ranks;
use crate::sys::cpu_time;

/// How long a process that was released is left for its debugger to attach to.
const SPARED_FOR: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Profiler {
    /// With the time at which it ends, unless another question comes.
    session: Option<(Session, Instant)>,
    /// The reader gets one batch at a time, and the answer may outlast the session that it was for.
    is_reading: bool,
    spared: HashMap<Pid, Instant>,
}

impl Profiler {
    /// Begins to sample, or goes on with it.
    pub fn overview(&mut self, view: &View, node: NodeId, ranks: &Ranks, now: Instant) -> Overview {
        let before = cpu_time::of_this_thread();
        let (session, end) = self.session.get_or_insert_with(|| (Session::new(ranks, now), now));
        *end = now + LEASE;
        let overview = session.overview(view, node, ranks, now);
        session.add_cost(cpu_time::of_this_thread() - before);
        overview
    }

    pub fn handle_capture(&mut self, thread: Pid, capture: Option<&Capture>) {
        if let Some((session, _)) = &mut self.session {
            session.handle_capture(thread, capture);
        }
    }

    /// Takes the reader's answer, and the processor time that went into it.
    pub fn handle_glimpses(&mut self, ranks: Vec<Sampled<Glimpses>>, cost: Duration, now: Instant) {
        self.is_reading = false;
        if let Some((session, _)) = &mut self.session {
            session.handle_glimpses(ranks, now);
            session.add_cost(cost);
        }
    }

    /// Keeps away from a process that a debugger is about to attach to.
    pub fn release(&mut self, pid: Pid, now: Instant) {
        self.spared.retain(|_, until| now < *until);
        self.spared.insert(pid, now + SPARED_FOR);
    }

    /// Does the next step of sampling. It stops one rank at most, so that the loop resumes it before the next.
    pub fn advance(&mut self, ranks: &Ranks, tracer: &mut Tracer, now: Instant) {
        if self.session.take_if(|(_, end)| *end <= now).is_some() {
            tracer.forget_ended();
        }
        let Some((session, _)) = &mut self.session else { return };
        session.sample(ranks, tracer, |pid| self.spared.get(&pid).is_some_and(|until| now < *until), now);
        session.review(ranks, self.is_reading, now);
    }

    /// Passes on the samples that are due to be read. Call it after the tracer's events have been handled.
    pub fn submit(&mut self, reader: &mut Reader) {
        if let Some((session, _)) = &mut self.session
            && !self.is_reading
            && let Some(batch) = session.take_batch()
        {
            reader.submit(Work::Glimpse(batch));
            self.is_reading = true;
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.session.as_ref().map(|(session, end)| session.deadline().min(*end))
    }
}

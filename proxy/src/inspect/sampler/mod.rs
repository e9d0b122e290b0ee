//! Answers requests for the ranks' stacks. One sample is under way at a time, and serves every request that is due.

mod progress;
mod round;

use std::time::Duration;

use rankrun_protocol::query::QueryId;
use rankrun_protocol::stack::{NoStack, RankSample, ReadFailure, Request, Samples, Snapshot};
use rankrun_protocol::{Instant, Pid};

use self::progress::Progress;
use self::round::{Round, Target};
use super::capture::Capture;
use super::reader::message::RankStack;
use super::reader::{Reader, Sampled, Work};
use super::tracer::Tracer;
use crate::ranks::Ranks;

const MOST_SAMPLES: u8 = 16;
const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// How long the ranks' calls stay watched after an answer, for a request that may follow.
const LINGER: Duration = Duration::from_millis(300);
/// The same, after a request that is one of a regular series. It is longer than any pause of `--hang-after`.
const LINGER_IN_SERIES: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct Sampler {
    /// The launcher bounds their number, by sharing an answer among those who ask.
    inquiries: Vec<Inquiry>,
    state: State,
    progress: Progress,
    /// The last sample of the requests that have [`Request::continues`].
    end_of_series: u64,
    /// When to stop watching the ranks' calls, if no request has come.
    rest_at: Option<Instant>,
}

#[derive(Default)]
enum State {
    #[default]
    Idle,
    Stopping(Round),
    /// No further sample is taken meanwhile. So a reader that stalls leaves us with one sample's copies, and no more.
    Reading,
}

/// A request that has yet to be answered.
struct Inquiry {
    id: QueryId,
    request: Request,
    asked: Instant,
    /// When its next sample is due; `None` while that is under way.
    next: Option<Instant>,
    /// The number of its previous sample, from which progress is counted.
    previous: u64,
    samples: Samples,
}

impl Inquiry {
    /// When to answer with what there is. One that has nothing waits into the time meant for the answer's way up.
    fn expiry(&self) -> Instant {
        self.asked + if self.samples.0.is_empty() { self.request.limit * 4 / 3 } else { self.request.limit }
    }

    fn is_complete(&self, now: Instant) -> bool {
        self.samples.0.len() == self.request.samples.into() || self.expiry() <= now
    }
}

impl Sampler {
    pub fn request(&mut self, id: QueryId, request: Request, now: Instant) {
        let request = Request {
            samples: request.samples.clamp(1, MOST_SAMPLES),
            stop_timeout: request.stop_timeout.min(LONGEST_WAIT),
            limit: request.limit.min(LONGEST_WAIT),
            ..request
        };
        let previous = if request.continues { self.end_of_series } else { self.progress.latest_sample() };
        self.inquiries.push(Inquiry {
            id,
            request,
            asked: now,
            next: Some(now),
            previous,
            samples: Samples::default(),
        });
    }

    pub fn cancel(&mut self, id: QueryId) {
        self.inquiries.retain(|inquiry| inquiry.id != id);
    }

    pub fn handle_capture(&mut self, thread: Pid, capture: Option<Capture>) {
        if let State::Stopping(round) = &mut self.state {
            round.handle_capture(thread, capture);
        }
    }

    /// Takes the reader's answer.
    pub fn handle_stacks(&mut self, ranks: Vec<Sampled<Option<RankStack>>>, tracer: &mut Tracer, now: Instant) {
        self.state = State::Idle;
        self.progress.observe(&ranks, tracer);
        self.rest_at = self.rest_at.max(Some(now + LINGER));
        let mut snapshot = Snapshot::default();
        for Sampled { process, result, .. } in ranks {
            let sample = match result {
                Ok(Some(read)) => RankSample::Stack(read.stack),
                Ok(None) => RankSample::Ended,
                Err(reason) => RankSample::NoStack(reason),
            };
            snapshot.add(process, sample);
        }
        for inquiry in self.inquiries.iter_mut().filter(|inquiry| inquiry.next.is_none()) {
            let (advanced, unverified) = self.progress.since(inquiry.previous);
            inquiry.samples.0.push(Snapshot { advanced, unverified, ..snapshot.clone() });
            inquiry.previous = self.progress.latest_sample();
            inquiry.next = Some(now + inquiry.request.interval);
            if inquiry.request.continues {
                self.end_of_series = inquiry.previous;
                self.rest_at = Some(now + LINGER_IN_SERIES);
            }
        }
    }

    /// Stops watching a process's calls, since a debugger wants it and its debug registers.
    pub fn release(&mut self, pid: Pid, tracer: &mut Tracer) {
        self.progress.release(pid, tracer);
    }

    /// Does the next step of sampling. It stops one rank at most, so that the loop resumes it before the next.
    pub fn advance(&mut self, ranks: &Ranks, tracer: &mut Tracer, reader: &mut Reader, now: Instant) {
        if let State::Idle = self.state {
            let due = self.inquiries.iter_mut().filter(|inquiry| !inquiry.is_complete(now));
            let timeouts = due.filter_map(|it| it.next.take_if(|next| *next <= now).and(Some(it.request.stop_timeout)));
            if let Some(stop_timeout) = timeouts.min() {
                self.progress.begin_sample();
                self.state = State::Stopping(Round::new(ranks, stop_timeout));
            } else if self.inquiries.is_empty() && self.rest_at.take_if(|at| *at <= now).is_some() {
                self.progress.release_all(tracer);
                tracer.forget_ended();
            }
        }
        if let State::Stopping(round) = &mut self.state
            && let Some(captures) = round.advance(tracer, now)
        {
            reader.submit(Work::Sample(captures));
            self.state = State::Reading;
        }
    }

    /// The next request that is to be answered.
    pub fn poll(&mut self, ranks: &Ranks, now: Instant) -> Option<(QueryId, Samples)> {
        let complete = self.inquiries.iter().position(|inquiry| inquiry.is_complete(now))?;
        let Inquiry { id, mut samples, .. } = self.inquiries.remove(complete);
        if samples.0.is_empty() {
            let reason = match self.state {
                State::Stopping(_) => NoStack::Unresponsive,
                _ => NoStack::Unreadable(ReadFailure::TimedOut),
            };
            let mut snapshot = Snapshot::default();
            for Target { process, is_running, .. } in round::targets(ranks) {
                snapshot.add(process, if is_running { RankSample::NoStack(reason.clone()) } else { RankSample::Ended });
            }
            samples.0.push(snapshot);
        }
        Some((id, samples))
    }

    pub fn deadline(&self) -> Option<Instant> {
        let step = match &self.state {
            State::Idle if self.inquiries.is_empty() => self.rest_at,
            State::Idle => self.inquiries.iter().filter_map(|inquiry| inquiry.next).min(),
            State::Stopping(round) => Some(round.deadline()),
            State::Reading => None,
        };
        self.inquiries.iter().map(Inquiry::expiry).chain(step).min()
    }
}

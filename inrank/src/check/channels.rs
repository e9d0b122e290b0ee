//! Counting and numbering messages. MPI delivers those with one sender, receiver, communicator and tag in order, so
//! both ends give a message the same number without telling each other.

use core::sync::atomic::Ordering::Relaxed;

use super::checker::{Checker, OPEN_RECEIVES};
use super::records::{Amount, Channel, Lane, MAX_LANES, Operation, TAG_CLASSES, gaps};
use super::status::Status;

/// Keeps the handles of messages apart from those of requests.
const MESSAGE_KEY: u64 = 1 << 63;

/// How a call came to know that an operation is over.
#[derive(Clone, Copy)]
pub enum Ending {
    /// It could not have returned sooner.
    Awaited(Option<Status>),
    /// It polled, or waited for any one of several.
    Noticed(Option<Status>),
    /// The program has freed the request.
    Abandoned,
    Failed,
}

impl Checker {
    /// The operation will be stored at `index`.
    #[inline(always)]
    pub fn begin(&mut self, operation: &mut Operation, index: u32) {
        self.activate(operation);
        match operation.kind {
            Operation::SEND => self.begin_send(operation, index),
            Operation::RECEIVE => self.begin_receive(operation, index),
            Operation::PROBE if operation.is_wildcard() => self.note_choice(),
            _ => {}
        }
    }

    /// Leaves the operation's entry as it is.
    #[inline(never)]
    pub fn end(&mut self, index: u32, ending: Ending) {
        // SAFETY: nothing below changes this operation.
        let operation = unsafe { self.checks.operations.at(index).peek() };
        if !operation.has(Operation::ACTIVE) {
            return;
        }
        if operation.thread == 0 {
            self.drop_claim(index);
        }
        let status = if let Ending::Awaited(status) | Ending::Noticed(status) = ending { status } else { None };
        let is_certain = match (operation.kind, ending) {
            (Operation::RECEIVE, _) => self.end_receive(operation, status).is_some(),
            (Operation::SEND, Ending::Failed) => false,
            (Operation::SEND | Operation::COLLECTIVE, Ending::Awaited(_) | Ending::Noticed(_)) => {
                self.check_send(operation);
                !operation.has(Operation::CANCELLED)
            }
            (Operation::SEND, _) => !operation.has(Operation::CANCELLED),
            _ => true,
        };
        match ending {
            _ if !is_certain => self.stop_counting(operation),
            Ending::Awaited(_) => self.trace_end(operation),
            Ending::Noticed(_) => self.note_choice(),
            Ending::Abandoned | Ending::Failed => {}
        }
    }

    #[inline(always)]
    fn begin_send(&mut self, send: &mut Operation, index: u32) {
        if self.take_number(send).is_none() {
            return self.stop_counting(send);
        }
        self.add_to_lane(send, send.amount);
        let is_new = self.sample(send);
        self.trace_beginning(send);
        if is_new {
            self.claim_buffer(send, index, true);
        }
        if send.thread == 0 {
            self.watch_send(send, is_new);
        }
    }

    #[inline(always)]
    fn begin_receive(&mut self, receive: &mut Operation, index: u32) {
        OPEN_RECEIVES.store(OPEN_RECEIVES.load(Relaxed).wrapping_add(1), Relaxed);
        let is_new = self.sample(receive);
        self.claim_buffer(receive, index, is_new);
        if receive.is_wildcard() {
            self.own.tracer.open_wildcards += 1;
            self.note_choice();
        } else if self.take_number(receive).is_some() {
            self.trace_beginning(receive);
        } else {
            self.stop_counting(receive);
        }
    }

    /// `None` if it is not known which message it has taken, if any.
    #[inline(always)]
    fn end_receive(&mut self, receive: &Operation, status: Option<Status>) -> Option<()> {
        OPEN_RECEIVES.store(OPEN_RECEIVES.load(Relaxed).wrapping_sub(1), Relaxed);
        let is_wildcard = receive.is_wildcard();
        self.own.tracer.open_wildcards -= u32::from(is_wildcard);
        let status = Some(status?).filter(|_| !receive.has(Operation::STATUSLESS));
        if receive.has(Operation::CANCELLED) && status?.is_cancelled(self.abi)? {
            if receive.number != 0 {
                self.checks.channels.at(receive.channel).update(|channel| channel.give_back(receive.number));
            }
            return Some(());
        }
        // A persistent receive keeps its wildcards for the next time.
        let mut matched;
        let receive = if is_wildcard {
            matched = *receive;
            let (source, tag) = status?.envelope(self.abi);
            (matched.peer, matched.tag) = (self.communicator_of(receive)?.peer(source)? as i32, tag);
            self.take_number(&mut matched)?;
            self.trace_beginning(&matched);
            &matched
        } else {
            receive
        };
        if receive.number == 0 {
            return None;
        }
        self.checks.channels.at(receive.channel).update(|channel| {
            channel.completed += 1;
            channel.tag_sum = channel.tag_sum.wrapping_add(receive.tag as u64);
        });
        let bytes = status.and_then(|status| status.bytes(self.abi));
        if !receive.has(Operation::MATCHES) || self.await_datatype(receive, bytes).is_none() {
            let amount = self.received(receive.amount, bytes);
            self.add_to_lane(receive, amount);
        }
        self.check_receive(receive, bytes.unwrap_or(0));
        Some(())
    }

    /// Finds the operation's channel, and gives it the next number there.
    #[inline(always)]
    fn take_number(&mut self, operation: &mut Operation) -> Option<()> {
        let receives = operation.kind == Operation::RECEIVE;
        let class = u64::try_from(operation.tag).ok()? % TAG_CLASSES as u64;
        let key = operation.communicator ^ ((operation.peer as u64) << 11 | class << 1 | u64::from(receives));
        operation.channel = self.own.channels.find(key).or_else(|| self.add_channel(key, operation))?;
        operation.number = self.checks.channels.at(operation.channel).update(|channel| {
            if channel.tag != operation.tag {
                channel.flags |= Channel::MIXED_TAGS | Channel::UNORDERED;
            }
            // A wildcard learns its channel only at its end, when later receives may have taken numbers already.
            if channel.thread != self.thread || channel.serial > operation.serial {
                channel.flags |= Channel::UNORDERED;
            }
            if !receives {
                channel.tag_sum = channel.tag_sum.wrapping_add(operation.tag as u64);
            }
            (channel.serial, channel.last_site) = (operation.serial, operation.site);
            channel.begun += 1;
            channel.begun
        });
        Some(())
    }

    #[cold]
    fn add_channel(&mut self, key: u64, operation: &Operation) -> Option<u32> {
        let Some(index) = self.checks.channels.push(Channel {
            communicator: operation.communicator,
            peer: operation.peer as u32,
            tag: operation.tag,
            thread: self.thread,
            flags: if operation.kind == Operation::RECEIVE { Channel::RECEIVES } else { 0 },
            ..Channel::default()
        }) else {
            self.checks.add_gap(gaps::MESSAGES);
            return None;
        };
        self.own.channels.insert(key, index);
        Some(index)
    }

    #[inline(always)]
    fn add_to_lane(&mut self, operation: &Operation, amount: Amount) {
        if amount.bytes() == Some(0) {
            return;
        }
        let newest = self.checks.channels.at(operation.channel).get().lanes;
        let (mut link, mut seen) = (newest, 0);
        while let Some(index) = link.checked_sub(1).filter(|_| seen <= MAX_LANES) {
            let lane = self.checks.lanes.at(index).get();
            if lane.site == operation.site && lane.amount.pattern == amount.pattern {
                return self.checks.lanes.at(index).update(|lane| lane.add(operation.number));
            }
            (link, seen) = (lane.next, seen + 1);
        }
        if seen > MAX_LANES {
            return self.checks.lanes.at(newest - 1).update(|lane| lane.add(operation.number));
        }
        self.add_lane(operation, if seen == MAX_LANES { Amount::default() } else { amount }, newest);
    }

    #[cold]
    fn add_lane(&mut self, operation: &Operation, amount: Amount, next: u32) {
        let &Operation { number, site, channel, .. } = operation;
        match self.checks.lanes.push(Lane { amount, count: 1, first: number, last: number, site, next }) {
            Some(index) => self.checks.channels.at(channel).update(|channel| channel.lanes = index + 1),
            None => {
                self.checks.add_gap(gaps::MESSAGES);
                self.stop_counting(operation);
            }
        }
    }

    /// What a receive for `posted` has got, if the message had that many bytes.
    #[inline(always)]
    fn received(&self, posted: Amount, bytes: Option<u64>) -> Amount {
        let untyped = Amount { count: 1, ..Amount::default() };
        match bytes {
            Some(0) => Amount { count: 0, ..posted },
            None => untyped,
            Some(_) if posted.bytes() == Some(0) => untyped,
            Some(bytes) if posted.flags & Amount::MIXED == 0 || bytes.checked_rem(posted.size) == Some(0) => posted,
            // A message that ends within a structure has only the beginning of its pattern.
            Some(bytes) => {
                self.own.shapes.beginning(posted.pattern, bytes).map_or(untyped, |pattern| Amount { pattern, ..posted })
            }
        }
    }

    fn await_datatype(&mut self, probe: &Operation, bytes: Option<u64>) -> Option<()> {
        let (watch, index) = (bytes?, self.own.operations.take()?);
        let matched = Operation { kind: Operation::MATCHED, thread: 0, request: 0, watch, ..*probe };
        self.checks.operations.put(index, matched);
        self.own.requests.insert(probe.request ^ MESSAGE_KEY, index);
        Some(())
    }

    /// The current call receives a message that a probe has taken.
    pub fn receive_matched(&mut self, message: u64, posted: Amount) {
        let Some(index) = self.own.requests.find(message ^ MESSAGE_KEY) else { return };
        let receive = Operation { site: self.site, ..self.checks.operations.at(index).get() };
        let amount = self.received(posted, Some(receive.watch));
        self.add_to_lane(&receive, amount);
        self.own.requests.remove(index);
        self.release(index);
    }
}

impl Channel {
    fn give_back(&mut self, number: u64) {
        if self.begun == number {
            self.begun -= 1;
        } else {
            self.flags |= Self::UNORDERED;
        }
    }
}

impl Lane {
    #[inline(always)]
    fn add(&mut self, number: u64) {
        (self.count, self.first, self.last) = (self.count + 1, self.first.min(number), self.last.max(number));
    }
}

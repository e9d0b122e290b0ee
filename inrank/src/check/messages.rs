//! The calls that send, receive and probe.

use core::sync::atomic::Ordering::Relaxed;

use super::buffers::keep_apart;
use super::channels::Ending;
use super::checker::Checker;
use super::objects::Kind;
use super::records::{ANY, Amount, Caller, Checks, Operation, gaps};
use super::status::Status;
use super::visit::Visit;
use crate::calls::{Call, Family, Form, Invocation};

/// The largest `MPI_Status`, in words.
pub const STATUS_WORDS: usize = 4;

/// Where one half of a call has its arguments.
#[derive(Clone, Copy)]
struct Half {
    kind: u16,
    /// Of the buffer, which the count and the datatype follow.
    data: Option<usize>,
    /// Of the rank, which the tag follows.
    envelope: usize,
    communicator: usize,
}

/// The sending half comes first.
#[inline(always)]
fn halves(call: Call) -> [Option<Half>; 2] {
    let half = |kind, data, envelope, communicator| Some(Half { kind, data, envelope, communicator });
    let (send, receive) = (Operation::SEND, Operation::RECEIVE);
    match call.blocking() {
        _ if call.family() == Family::Send => [half(send, Some(0), 3, 5), None],
        Call::Recv => [None, half(receive, Some(0), 3, 5)],
        Call::Sendrecv => [half(send, Some(0), 3, 10), half(receive, Some(5), 8, 10)],
        Call::Sendrecv_replace => [half(send, Some(0), 3, 7), half(receive, Some(0), 5, 7)],
        // These take the message out of the queue, so `MPI_Mrecv` adds only its datatype.
        Call::Mprobe | Call::Improbe => [None, half(receive, None, 0, 2)],
        Call::Probe => [None, half(Operation::PROBE, None, 0, 2)],
        _ => [None, None],
    }
}

#[inline(never)]
pub fn before(checks: &'static Checks, caller: &Caller, call: &mut Invocation, visit: &mut Visit) -> Option<()> {
    if call.call.blocking() == Call::Mrecv {
        // SAFETY: the library reads the same handle.
        let message = (call.arguments[3] != 0).then(|| unsafe { call.handle_in(3, 0) })?;
        let mut checker = checks.lock(call)?;
        let posted = checker.amount(call.count(1), call.handle(2));
        checker.receive_matched(message.0 as u64, posted);
        return None;
    }
    let halves = halves(call.call);
    if call.call.form() != Form::Blocking || halves.iter().all(Option::is_none) {
        return None;
    }
    let status = call.call.arity() - 1;
    if halves[1].is_some() && call.arguments[status] == call.abi.status_ignore {
        call.arguments[status] = visit.scratch(STATUS_WORDS)? as usize;
    }
    if call.call != Call::Improbe {
        visit.operations = checks.lock(call)?.add_halves(call, halves, 0);
        caller.request_count.store(0, Relaxed);
        caller.waits_for.store(Caller::ALL, Relaxed);
    }
    Some(())
}

#[inline(never)]
pub fn after(checks: &'static Checks, call: &Invocation, visit: &mut Visit, succeeded: bool) -> Option<()> {
    if call.call.form() != Form::Blocking {
        return succeeded.then(|| add_request(checks, call))?;
    }
    // SAFETY: a probe that has succeeded has written its flag there.
    if call.call.is_poll() && !(succeeded && unsafe { *call.pointer::<i32>(3) } != 0) {
        return None;
    }
    let mut checker = checks.lock(call)?;
    if call.call.is_poll() {
        checker.note_choice();
        visit.operations = checker.add_halves(call, halves(call.call), 0);
    }
    let [send, receive] = visit.operations;
    if let Some(index) = send {
        checker.end(index, if succeeded { Ending::Awaited(None) } else { Ending::Failed });
        checker.release(index);
    }
    if let Some(index) = receive {
        if succeeded && matches!(call.call, Call::Mprobe | Call::Improbe) {
            // SAFETY: the library has written the message's handle there.
            let message = unsafe { call.handle_in(call.call.arity() - 2, 0) }.0 as u64;
            checks.operations.at(index).update(|it| (it.request, it.flags) = (message, it.flags | Operation::MATCHES));
        }
        // SAFETY: the last argument of a call that receives is its status.
        let status = unsafe { Status::at(call.abi, call.arguments[call.call.arity() - 1], 0) };
        checker.end(index, if succeeded { Ending::Awaited(status) } else { Ending::Failed });
        checker.release(index);
    }
    Some(())
}

/// A non-blocking call cannot hang, so it is recorded only when it has returned.
#[inline(always)]
fn add_request(checks: &'static Checks, call: &Invocation) -> Option<()> {
    let mut checker = checks.lock(call)?;
    let flags = match (call.call.form(), call.call.family()) {
        (Form::Persistent, _) => Operation::PERSISTENT,
        // MPICH leaves the status of `MPI_Isendrecv` empty.
        (_, Family::SendReceive) => Operation::STATUSLESS,
        _ => 0,
    };
    match checker.add_halves(call, halves(call.call), flags) {
        [None, None] => checker.add_other_request(call),
        [Some(send), Some(receive)] => {
            checker.attach_request(call, receive, Some(send));
        }
        [Some(index), None] | [None, Some(index)] => checker.attach_request(call, index, None),
    }
    Some(())
}

impl Checker {
    #[inline(always)]
    fn add_halves(&mut self, call: &Invocation, halves: [Option<Half>; 2], flags: u16) -> [Option<u32>; 2] {
        let send = halves[0].and_then(|half| self.add_half(call, half, flags));
        let receive = halves[1].and_then(|half| self.add_half(call, half, flags));
        if let (Some(send), Some(receive), Call::Sendrecv) = (send, receive, call.call.blocking()) {
            let operations = &self.checks.operations;
            operations.at(receive).update(|receive| keep_apart(receive, &operations.at(send).get()));
        }
        [send, receive]
    }

    /// The operation is built in its entry, since a copy of it would be a good part of a call's cost.
    #[inline(never)]
    fn add_half(&mut self, call: &Invocation, half: Half, flags: u16) -> Option<u32> {
        let Some(index) = self.own.operations.take() else {
            let mut lost = Operation::default();
            self.describe(call, half, flags, &mut lost);
            self.checks.add_gap(gaps::MESSAGES);
            self.stop_counting(&lost);
            return None;
        };
        let operations = &self.checks.operations;
        operations.at(index).update(|operation| {
            self.describe(call, half, flags, operation);
            if flags & Operation::PERSISTENT == 0 {
                self.begin(operation, index);
            }
        });
        operations.extend_to(index);
        Some(index)
    }

    #[inline(always)]
    fn describe(&mut self, call: &Invocation, half: Half, flags: u16, operation: &mut Operation) {
        *operation = self.operation(Operation::OTHER);
        operation.flags |= flags | if call.call.blocking() == Call::Bsend { Operation::BUFFERED } else { 0 };
        if call.call.form() == Form::Blocking {
            operation.thread = self.thread + 1;
        }
        let (rank, tag) = (call.int(half.envelope), call.int(half.envelope + 1));
        if rank == self.abi.proc_null {
            operation.kind = Operation::EMPTY;
            return;
        }
        let Some((slot, communicator)) = self.communicator(Kind::Communicator, call.handle(half.communicator)) else {
            return;
        };
        let takes_wildcards = half.kind != Operation::SEND;
        let peer = match communicator.peer(rank) {
            None if takes_wildcards && rank == self.abi.any_source => ANY,
            None => return,
            Some(member) => member as i32,
        };
        let tag = match tag {
            0.. => tag,
            _ if takes_wildcards && tag == self.abi.any_tag => ANY,
            _ => return,
        };
        (operation.buffer, operation.amount) = match half.data {
            Some(at) => (call.arguments[at] as u64, self.amount(call.count(at + 1), call.handle(at + 2))),
            None => (0, Amount::default()),
        };
        // `MPI_Isendrecv_replace` is meant to overwrite what it sends.
        if half.kind == Operation::SEND && call.call == Call::Isendrecv_replace {
            operation.buffer = 0;
        }
        (operation.kind, operation.slot, operation.communicator) = (half.kind, slot, communicator.name);
        (operation.peer, operation.tag) = (peer, tag);
    }
}

//! Recording collectives, which include the calls that make communicators and those on windows and files.

use core::sync::atomic::Ordering::Relaxed;

use super::channels::Ending;
use super::checker::Checker;
use super::groups;
use super::index::{hash, mix};
use super::objects::Kind;
use super::records::{Caller, Checks, Communicator, First, Operation, Round};
use super::visit::Visit;
use crate::calls::{Call, Family, Form, Handle, Invocation};

/// A count is a mark if it has no more significant bits than this.
const MARK_BITS: u32 = 5;

/// What the call is a collective of, if it is one. Freeing a communicator is left out, since it waits for no one and
/// garbage collectors do it in any order.
#[inline(always)]
fn scope(call: &Invocation) -> Option<(Kind, Handle)> {
    use Call::*;
    let blocking = call.call.blocking();
    let (kind, argument) = match blocking {
        _ if matches!(blocking.family(), Family::Collective | Family::Neighborhood) => {
            (Kind::Communicator, blocking.arity() - 1)
        }
        Comm_dup
        | Comm_dup_with_info
        | Comm_create
        | Comm_split
        | Comm_split_type
        | Intercomm_create
        | Intercomm_merge
        | Cart_create
        | Cart_sub
        | Graph_create
        | Dist_graph_create
        | Dist_graph_create_adjacent
        | File_open => (Kind::Communicator, 0),
        Win_create_dynamic => (Kind::Communicator, 1),
        Win_allocate | Win_allocate_shared | Comm_accept | Comm_connect => (Kind::Communicator, 3),
        Win_create => (Kind::Communicator, 4),
        Comm_spawn => (Kind::Communicator, 5),
        Comm_spawn_multiple => (Kind::Communicator, 6),
        Win_fence => (Kind::Window, 1),
        Win_free => return Some((Kind::Window, Kind::Window.behind(call, 0)?)),
        File_close => return Some((Kind::File, Kind::File.behind(call, 0)?)),
        File_set_view | File_set_size | File_set_atomicity | File_preallocate | File_seek_shared => (Kind::File, 0),
        _ if matches!(equivalent(blocking), File_read_all | File_write_all) => (Kind::File, 0),
        _ => return None,
    };
    Some((kind, kind.argument(call, argument)))
}

/// Libraries for parallel I/O mix the ways to give an offset, which every MPI allows.
#[inline(always)]
fn equivalent(call: Call) -> Call {
    use Call::*;
    match call {
        File_read_at_all
        | File_iread_all
        | File_iread_at_all
        | File_read_all_begin
        | File_read_at_all_begin
        | File_read_ordered
        | File_read_ordered_begin => File_read_all,
        File_write_at_all
        | File_iwrite_all
        | File_iwrite_at_all
        | File_write_all_begin
        | File_write_at_all_begin
        | File_write_ordered
        | File_write_ordered_begin => File_write_all,
        _ => call,
    }
}

#[inline(never)]
pub fn before(checks: &'static Checks, caller: &Caller, call: &Invocation, visit: &mut Visit) -> Option<()> {
    let (kind, handle) = scope(call)?;
    let mut round = Round { call: equivalent(call.call) as u16, site: call.site.0, ..Round::default() };
    if call.call == Call::Comm_create {
        groups::describe_passed(checks, call, &mut round);
    }
    let mut checker = checks.lock(call)?;
    let (slot, communicator) = checker.communicator(kind, handle)?;
    (round.communicator, round.number) = (communicator.name, communicator.now.count + 1);
    round.calls_before = communicator.now.calls;
    checker.describe_transfers(call, &communicator, &mut round);
    checks.communicators.at(slot).update(|communicator| communicator.add(&round));
    visit.collective = Some((slot, communicator.name, round.number));
    if communicator.size > 1 {
        checker.keep(&round);
    }

    let index = checker.own.operations.take()?;
    checks.operations.at(index).update(|operation| {
        *operation = checker.operation(Operation::COLLECTIVE);
        (operation.slot, operation.communicator, operation.number) = (slot, round.communicator, round.number);
        checker.activate(operation);
        if call.call.family() == Family::Collective && call.call.form() != Form::Persistent && communicator.size > 1 {
            let is_new = checker.sample(operation);
            checker.trace_beginning(operation);
            if call.call.form() == Form::NonBlocking && sends_one_block(call, &round) {
                (operation.buffer, operation.amount) = (call.arguments[0] as u64, round.sent);
                checker.watch_send(operation, is_new);
            }
        }
        if call.call.form() != Form::NonBlocking {
            operation.thread = checker.thread + 1;
            caller.request_count.store(0, Relaxed);
            caller.waits_for.store(Caller::ALL, Relaxed);
        }
    });
    checks.operations.extend_to(index);
    visit.operations[0] = Some(index);
    Some(())
}

/// `took_place` is false if the library may have refused the call on this rank alone.
#[inline(never)]
pub fn after(
    checks: &'static Checks,
    call: &Invocation,
    visit: &Visit,
    succeeded: bool,
    took_place: bool,
) -> Option<()> {
    let form = call.call.form();
    if visit.collective.is_none() && form == Form::Blocking {
        return None;
    }
    let mut checker = checks.lock(call)?;
    if let Some((slot, ..)) = visit.collective.filter(|_| !took_place && visit.parent(&checker).is_some()) {
        checks.communicators.at(slot).update(|communicator| communicator.flags |= Communicator::DISTURBED);
    }
    if let Some(index) = visit.operations[0] {
        if succeeded && form == Form::NonBlocking {
            checker.attach_request(call, index, None);
            return Some(());
        }
        checker.end(index, if succeeded { Ending::Awaited(None) } else { Ending::Failed });
        checker.release(index);
    }
    if succeeded && form != Form::Blocking {
        checker.add_other_request(call);
    }
    let is_meeting = call.call == Call::Barrier || (call.call == Call::Allreduce && call.count(2) > 0);
    if is_meeting && visit.parent(&checker)?.size >= checks.world_size.load(Relaxed) {
        checker.note_meeting();
    }
    Some(())
}

/// Whether [`Round::sent`] describes all of the call's first argument, and the library only reads that.
fn sends_one_block(call: &Invocation, round: &Round) -> bool {
    use Call::*;
    let has_one = matches!(call.call.blocking(), Bcast | Gather | Allgather | Reduce | Allreduce | Scan | Exscan);
    has_one && round.flags & Round::UNIFORM != 0 && call.arguments[0] != call.abi.in_place
}

impl Communicator {
    #[inline(always)]
    fn add(&mut self, round: &Round) {
        let (now, factor) = (&mut self.now, mix(round.number) | 1);
        // In an intercommunicator, the root's own group does not know the root or the operator.
        let arguments = if self.first_group == 0 { round.arguments() } else { round.call.into() };
        (now.count, now.calls) = (round.number, mix(now.calls ^ arguments));
        now.bytes = now.bytes.wrapping_add(round.bytes.wrapping_mul(factor));
        now.types = now.types.wrapping_add(round.types.wrapping_mul(factor));
        now.groups = now.groups.wrapping_add(round.group.wrapping_mul(factor));
        now.flags |= round.flags;
        if now.count >> now.count.trailing_zeros() < 1 << MARK_BITS {
            self.mark = self.now;
        }
    }
}

impl Round {
    #[inline(always)]
    fn arguments(&self) -> u64 {
        let in_place = u64::from(self.flags & Self::IN_PLACE != 0);
        u64::from(self.root as u32) << 32 | in_place << 15 | u64::from(self.operator) << 16 | u64::from(self.call)
    }
}

impl Checker {
    #[inline(always)]
    fn keep(&mut self, round: &Round) {
        self.checks.recent.put(self.own.rounds, *round);
        self.own.rounds = self.own.rounds.wrapping_add(1);
        let data = round.sent.pattern ^ round.received.pattern.rotate_left(3) ^ round.group;
        let key = hash([round.communicator ^ round.arguments(), data ^ u64::from(round.site)]);
        if let Some(index) = self.own.firsts.find(key) {
            self.checks.firsts.at(index).update(|first| first.last = round.number);
        } else if let Some(index) = self.checks.firsts.push(First { round: *round, last: round.number }) {
            self.own.firsts.insert(key, index);
        }
    }
}

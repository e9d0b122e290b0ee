//! Following requests from the call that makes them to the one that completes or frees them.
//!
//! A handle is not unique: libraries give the same one to every operation that is complete from the start.

use core::sync::atomic::Ordering::Relaxed;

use super::channels::Ending;
use super::checker::{Checker, OPEN_RECEIVES, SERIAL};
use super::messages::STATUS_WORDS;
use super::records::{Caller, Checks, Operation, gaps};
use super::status::Status;
use super::visit::Visit;
use crate::calls::{Call, Form, Invocation};

/// How far back the operations with one handle are searched for the one that the program means.
const MOST_NAMESAKES: usize = 8;

/// Where a call has its requests, and how many they are.
#[inline(always)]
fn requests_of(call: &Invocation) -> (usize, usize) {
    use Call::*;
    match call.call {
        Wait | Test | Start | Request_free | Cancel | Request_get_status => (0, 1),
        _ => (1, call.int(0).max(0) as usize),
    }
}

#[inline(never)]
pub fn before(checks: &Checks, caller: &Caller, call: &mut Invocation, visit: &mut Visit) -> Option<()> {
    use Call::*;
    let (array, count) = requests_of(call);
    if call.arguments[array] == 0 {
        return None;
    }
    let statuses = match call.call {
        Wait | Test | Waitany | Testany => 1,
        Waitall | Testall | Waitsome | Testsome => count,
        _ => 0,
    };
    let last = call.call.arity() - 1;
    let needs_statuses =
        statuses > 0 && call.arguments[last] == call.abi.status_ignore && OPEN_RECEIVES.load(Relaxed) > 0;
    let Some(scratch) = visit.scratch(count + if needs_statuses { statuses * STATUS_WORDS } else { 0 }) else {
        checks.add_gap(gaps::LOST_COUNT);
        return None;
    };
    // SAFETY: the library reads as many requests, and the scratch memory lasts for the call.
    unsafe {
        for index in 0..count {
            let request = if call.call == Request_get_status { call.handle(0) } else { call.handle_in(array, index) };
            scratch.add(index).write(request.0 as u64);
        }
        visit.requests = core::slice::from_raw_parts(scratch, count);
        if needs_statuses {
            call.arguments[last] = scratch.add(count) as usize;
        }
    }
    visit.serial = SERIAL.load(Relaxed);
    if matches!(call.call, Wait | Waitall | Waitany | Waitsome) && count <= caller.requests.len() {
        for (place, &request) in caller.requests.iter().zip(visit.requests) {
            place.store(request, Relaxed);
        }
        caller.request_count.store(count as u32, Relaxed);
        let waits_for = if matches!(call.call, Wait | Waitall) { Caller::ALL } else { Caller::ANY };
        caller.waits_for.store(waits_for, core::sync::atomic::Ordering::Release);
    }
    Some(())
}

#[inline(never)]
pub fn after(checks: &'static Checks, call: &Invocation, visit: &Visit, succeeded: bool) -> Option<()> {
    use Call::*;
    let all = 0..visit.requests.len();
    if all.is_empty() || !succeeded {
        return after_failure(checks, call, visit);
    }
    // SAFETY: a call that has succeeded has written these integers.
    let int = |argument: usize, index: usize| unsafe { call.pointer::<i32>(argument).add(index).read() };
    // SAFETY: the last argument of these calls has a status for each request that they have completed.
    let status = |index| unsafe { Status::at(call.abi, call.arguments[call.call.arity() - 1], index) };
    let completed = match call.call {
        Test | Request_get_status if int(1, 0) == 0 => return None,
        Testall if int(2, 0) == 0 => return None,
        Testany if int(3, 0) == 0 => return None,
        Testsome if int(2, 0) == 0 => return None,
        Waitany | Testany => 0..1,
        Waitsome | Testsome => 0..int(2, 0).max(0) as usize,
        _ => all,
    };
    let mut checker = checks.lock(call)?;
    for nth in completed {
        let position = match call.call {
            Waitany | Testany => int(2, 0) as usize,
            Waitsome | Testsome => int(3, nth) as usize,
            _ => nth,
        };
        let Some(index) = checker.find_request(call, visit, position) else { continue };
        match call.call {
            Wait | Waitall => checker.complete(index, Ending::Awaited(status(nth)), false),
            Test | Testall | Waitany | Testany | Waitsome | Testsome => {
                checker.complete(index, Ending::Noticed(status(nth)), false);
            }
            Request_free => checker.complete(index, Ending::Abandoned, true),
            Start | Startall => checker.start(index),
            Cancel => checker.stop_watching(index, Operation::CANCELLED),
            // The program may now know that the operation is complete, and use its buffer.
            _ => checker.stop_watching(index, 0),
        }
    }
    Some(())
}

/// Some of the operations may have taken place, and others not.
#[cold]
fn after_failure(checks: &'static Checks, call: &Invocation, visit: &Visit) -> Option<()> {
    let mut checker = checks.lock(call)?;
    for position in 0..visit.requests.len() {
        let Some(index) = checker.find_request(call, visit, position) else { continue };
        // SAFETY: the same request was read before the call.
        let is_gone = || unsafe { call.handle_in(requests_of(call).0, position) } == call.abi.request_null;
        checker.stop_counting(&checks.operations.at(index).get());
        checker.stop_watching(index, 0);
        if call.call != Call::Request_get_status && is_gone() {
            checker.complete(index, Ending::Failed, true);
        }
    }
    Some(())
}

impl Checker {
    /// The call has made a request for something that is not followed further.
    pub fn add_other_request(&mut self, call: &Invocation) {
        let mut operation = self.operation(Operation::OTHER);
        if call.call.form() == Form::Persistent || matches!(call.call, Call::Psend_init | Call::Precv_init) {
            operation.flags |= Operation::PERSISTENT;
        } else {
            self.activate(&mut operation);
        }
        if let Some(index) = self.allocate(&operation) {
            self.checks.operations.put(index, operation);
            self.attach_request(call, index, None);
        }
    }

    /// The call has just written the request of the operation, and of its partner, to its last argument.
    #[inline(always)]
    pub fn attach_request(&mut self, call: &Invocation, index: u32, partner: Option<u32>) {
        let last = call.call.arity() - 1;
        // SAFETY: the library has written a request there.
        let request = unsafe { call.handle_in(last, 0) }.0 as u64;
        let serial = self.next_serial();
        self.checks.operations.at(index).update(|operation| {
            operation.serial = serial;
            (operation.request, operation.variable) = (request, call.arguments[last] as u64);
            operation.partner = partner.map_or(0, |partner| partner + 1);
        });
        if let Some(partner) = partner {
            self.checks.operations.at(partner).update(|operation| operation.request = request);
        }
        self.own.requests.insert(request, index);
    }

    #[inline(always)]
    fn find_request(&mut self, call: &Invocation, visit: &Visit, position: usize) -> Option<u32> {
        let operations = &self.checks.operations;
        // Once the library has freed a request, another thread may get the same handle before we hear of it.
        let is_ours = |&index: &u32| operations.at(index).get().serial <= visit.serial;
        let newest = self.own.requests.all(*visit.requests.get(position)?).find(is_ours)?;
        if self.own.requests.earlier(newest).is_none() {
            return Some(newest);
        }
        let variable = call.arguments[requests_of(call).0].wrapping_add(position * call.abi.handle_size);
        Some(self.choose_among_namesakes(newest, variable as u64))
    }

    /// There is no telling which of them the program means. So all their buffers are checked now, and never again.
    fn choose_among_namesakes(&mut self, newest: u32, variable: u64) -> u32 {
        let operations = &self.checks.operations;
        let mut next = Some(newest);
        while let Some(index) = next
            && let operation = operations.at(index).get()
            && !operation.has(Operation::AMBIGUOUS | Operation::PERSISTENT)
            && operation.kind != Operation::RECEIVE
        {
            self.check_send(&operation);
            self.drop_claim(index);
            operations.at(index).update(|it| it.flags = it.flags & !Operation::WATCHED | Operation::AMBIGUOUS);
            next = self.own.requests.earlier(index);
        }
        let namesakes = core::iter::successors(Some(newest), |&index| self.own.requests.earlier(index));
        let mut equals =
            namesakes.take(MOST_NAMESAKES).take_while(|&it| operations.at(it).get().has(Operation::AMBIGUOUS));
        equals.find(|&index| operations.at(index).get().variable == variable).unwrap_or(newest)
    }

    #[inline(always)]
    fn complete(&mut self, index: u32, ending: Ending, is_freed: bool) {
        let slot = self.checks.operations.at(index);
        if let Some(partner) = slot.get().partner.checked_sub(1) {
            self.end_and_release(partner, ending);
        }
        self.end(index, ending);
        if slot.get().has(Operation::PERSISTENT) && !is_freed {
            let lasting = Operation::PERSISTENT | Operation::BUFFERED | Operation::NESTED;
            slot.update(|operation| (operation.flags, operation.number) = (operation.flags & lasting, 0));
        } else {
            self.own.requests.remove(index);
            self.release(index);
        }
    }

    #[cold]
    fn end_and_release(&mut self, index: u32, ending: Ending) {
        self.end(index, ending);
        self.release(index);
    }

    fn start(&mut self, index: u32) {
        let mut operation = self.checks.operations.at(index).get();
        if !operation.has(Operation::ACTIVE) {
            self.begin(&mut operation, index);
            self.checks.operations.put(index, operation);
        }
    }

    #[cold]
    fn stop_watching(&mut self, index: u32, flags: u16) {
        self.note_choice();
        let partner = self.checks.operations.at(index).get().partner.checked_sub(1);
        for index in [Some(index), partner].into_iter().flatten() {
            self.drop_claim(index);
            self.checks.operations.at(index).update(|it| it.flags = it.flags & !Operation::WATCHED | flags);
        }
    }
}

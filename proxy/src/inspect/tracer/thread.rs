//! A traced thread, and what is to be done at its next stop.

use libc::user_regs_struct;
use nix::errno::Errno;
use nix::sys::ptrace::{Options, getregs, setregs};
use rankrun_protocol::Pid;
use rankrun_protocol::stack::{Activity, CannotTrace};

use super::breakpoint::Breakpoint;
use super::{Event, Findings};
use crate::inspect::arch::Transfer;
use crate::inspect::capture::{Fault, Suspect};
use crate::inspect::{arch, permission};
use crate::sys::proc::{Mapping, Status};
use crate::sys::ptrace::{self, Stop};

const FAULTS_KEPT: usize = 4;
/// A handler may leave by `longjmp`, which we do not see. After this many stops at system calls it is taken to have.
const HANDLER_STOPS: u32 = 20_000;

pub struct Thread {
    pub id: Pid,
    /// The stop that it is in, until we resume it.
    pub held: Option<Stop>,
    /// A sample waits for its next stop, and found it doing this.
    pub sample: Option<Activity>,
    pub breakpoint: Breakpoint,
    /// A system call whose rest it is made to do, and whether it has begun on that.
    transfer: Option<(Transfer, bool)>,
    /// The status that it has given to `exit`, if a breakpoint there has been hit.
    pub exit_status: Option<i32>,
    faults: Vec<Fault>,
    /// Counts down from [`HANDLER_STOPS`] while it runs the handler of a fault.
    handler_stops_left: u32,
    /// Its stack pointer at its latest stop.
    sp: u64,
}

/// Attaches without stopping the thread. Returns false if it has ended.
///
/// The kernel attaches us to each new thread of a followed process by itself. Any other thread that the proxy traces
/// already is being given our library, and its stops belong to the part that loads it.
pub fn seize(thread: Pid, options: Options, is_followed: bool) -> Result<bool, CannotTrace> {
    let Err(errno) = nix::sys::ptrace::seize(thread, options) else { return Ok(true) };
    match Status::of(thread).filter(|status| !status.is_dead() && errno != Errno::ESRCH) {
        None => Ok(false),
        Some(status) if is_followed && status.tracer() == Some(nix::unistd::gettid()) => Ok(true),
        Some(_) => Err(permission::why_refused(thread)),
    }
}

impl Thread {
    pub fn new(id: Pid) -> Self {
        let (held, sample, breakpoint, exit_status, transfer, faults) = Default::default();
        Self { id, held, sample, breakpoint, exit_status, transfer, faults, handler_stops_left: 0, sp: 0 }
    }

    /// Returns false if it has ended.
    pub fn interrupt(&self) -> bool {
        nix::sys::ptrace::interrupt(self.id).is_ok()
    }

    /// Holds the thread, undoes what the stop did to a system call, and serves its sample and its breakpoint.
    pub fn handle_stop(&mut self, pid: Pid, stop: Stop, findings: &mut Findings) {
        let is_hit = self.breakpoint.is_hit(self.id, stop);
        let is_new_stop = self.held.is_none();
        // The program must never get the signal of our breakpoint.
        self.held = Some(if is_hit { Stop::Interrupt } else { stop });
        let Ok(mut raw) = getregs(self.id) else { return };
        if is_new_stop {
            self.finish_transfer(stop, &mut raw);
        }
        let registers = arch::registers(&raw);
        self.sp = registers.sp;
        if is_hit && self.breakpoint.is_at_exit(registers.pc) {
            self.exit_status = Some(arch::first_argument(&raw) as i32);
        } else if self.breakpoint.update(self.id, is_hit, registers.sp) {
            findings.returned.insert(self.id);
        }
        let may_have_cut_short = matches!(stop, Stop::Interrupt | Stop::Signal(_) | Stop::SystemCall);
        if may_have_cut_short && arch::restart_interrupted_call(self.id, stop, &mut raw) {
            let _ = setregs(self.id, raw);
            findings.copier.note_restart(pid, self.id, registers);
        }
        if let Some(activity) = self.sample.take() {
            let activity = if stop == Stop::Group { Activity::Stopped } else { activity };
            let capture = (stop != Stop::Exit).then(|| findings.copier.copy(pid, self.id, registers, activity));
            findings.events.push_back(Event::Sampled { thread: self.id, capture });
        }
    }

    /// It must stay traced until a transfer that we cut short is complete.
    pub fn is_transferring(&self) -> bool {
        self.transfer.is_some()
    }

    /// Leaves in `raw` the registers as the program knows them.
    fn finish_transfer(&mut self, stop: Stop, raw: &mut user_regs_struct) {
        let (mut has_moved_more, mut call) = (false, None);
        match self.transfer.take() {
            Some((transfer, false)) if stop == Stop::SystemCall => return self.transfer = Some((transfer, true)),
            Some((transfer, has_begun)) => {
                call = Some(transfer.call);
                (*raw, has_moved_more) = transfer.end(self.id, has_begun.then_some(raw));
            }
            None => {}
        }
        // Where a thread stops at system calls, the stop at a call's end takes the place of the one that we asked for.
        if stop == Stop::Interrupt || (stop == Stop::SystemCall && (has_moved_more || self.sample.is_some())) {
            let call = call.or_else(|| arch::returned_call(self.id, stop, raw));
            self.transfer = call.and_then(|call| Transfer::go_on(self.id, call, raw)).map(|transfer| (transfer, false));
        }
    }

    /// The thread is stopped at this signal.
    pub fn record_fault(&mut self, signal: i32) {
        let Ok(raw) = getregs(self.id) else { return };
        if self.faults.len() == FAULTS_KEPT {
            self.faults.remove(0);
        }
        self.faults.push(Fault { signal, address: ptrace::fault_address(self.id), registers: arch::registers(&raw) });
        self.handler_stops_left = HANDLER_STOPS;
    }

    pub fn is_in_handler(&self) -> bool {
        self.handler_stops_left > 0
    }

    /// A handler has its signal blocked or, as a sanitizer's does, runs on a signal stack. One that has left by
    /// `siglongjmp` does neither.
    pub fn is_busy_with_fault(&self) -> bool {
        let Some(fault) = self.faults.last().filter(|_| self.is_in_handler()) else { return false };
        let Some(status) = Status::of(self.id).filter(|status| status.state() != 'S') else { return false };
        let is_own_stack = |it: &Mapping| it.range.contains(&self.sp) && it.range.contains(&fault.registers.sp);
        status.blocks(fault.signal) || !Mapping::all(self.id).unwrap_or_default().iter().any(is_own_stack)
    }

    /// Call it once for each stop at a system call.
    pub fn is_still_in_handler(&mut self) -> bool {
        if self.is_in_handler() {
            let returns = matches!(arch::system_call(self.id), Some((libc::SYS_rt_sigreturn, _)));
            self.handler_stops_left = if returns { 0 } else { self.handler_stops_left - 1 };
        }
        self.is_in_handler()
    }

    /// `None` unless it is held.
    pub fn suspect(&mut self) -> Option<Suspect> {
        self.held?;
        let registers = arch::registers(&getregs(self.id).ok()?);
        Some(Suspect { thread: self.id, registers, faults: std::mem::take(&mut self.faults) })
    }

    pub fn resume(&mut self, until_system_call: bool) {
        if let Some(stop) = self.held.take() {
            ptrace::resume(self.id, stop, until_system_call || self.is_transferring());
        }
    }

    /// Returns false if the thread is still ours, and so has another stop or its end to report.
    pub fn detach(&mut self) -> bool {
        let Some(stop) = self.held.take() else { return false };
        if let Some((transfer, _)) = self.transfer.take() {
            transfer.end(self.id, None);
        }
        if stop == Stop::Exit || self.breakpoint.remove_both(self.id) {
            return ptrace::detach(self.id, stop.signal());
        }
        // The breakpoint's signal is pending, and would kill an untraced thread. This makes it stop there.
        ptrace::resume(self.id, Stop::Signal(stop.signal()), false);
        false
    }
}

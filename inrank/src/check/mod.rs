//! The observer behind `--check`. It keeps counts and hashes of what the rank asks of MPI, and notes the mistakes that
//! one rank can see alone. It sends no message, so it changes neither the matching nor the timing of the program's.
//!
//! Whatever cannot be followed for certain is marked as unknown, and the launcher concludes nothing from it.

mod buffers;
mod channels;
mod checker;
mod collectives;
mod datatypes;
mod groups;
mod index;
mod messages;
mod names;
mod objects;
mod predefined;
mod records;
mod requests;
mod shapes;
mod slot;
mod start;
mod status;
mod trace;
mod transfers;
mod visit;
mod windows;

use core::sync::atomic::Ordering::{Relaxed, Release};

use self::objects::{Kind, Object};
pub use self::predefined::{DATATYPES, OPERATORS};
pub use self::records::{
    ANY, Amount, Caller, Channel, Checks, Communicator, Incident, MAX_LANES, Operation, Progress, Round, TAG_CLASSES,
    gaps,
};
pub(crate) use self::visit::Visit;
use crate::calls::{Call, Family, Function, Invocation, MAX_THREADS};

/// `MPI_MAX_ERROR_STRING` is this or less in every interface.
const ERROR_STRING_SIZE: usize = 1024;

static ERROR_CLASS: Function = Function::new(c"PMPI_Error_class");
static ERROR_STRING: Function = Function::new(c"PMPI_Error_string");

impl Checks {
    #[inline(always)]
    pub(crate) fn before(&'static self, call: &mut Invocation, visit: &mut Visit) {
        let (caller, family) = (&self.callers[call.thread % MAX_THREADS], call.call.family());
        if call.is_nested {
            // ROMIO does its work with MPI calls, which are not the program's.
            visit.is_ignored = caller.is_in_file_call.load(Relaxed) != 0 && call.call != Call::Abort;
            if visit.is_ignored {
                return;
            }
            visit.outer_site = caller.site.load(Relaxed);
        } else if !start::has_world() {
            start::start(self, call);
        }
        if call.follows_abandoned {
            self.add_gap(gaps::LOST_COUNT);
        }
        caller.site.store(call.site.0 + 1, Relaxed);
        caller.is_in_file_call.store((family == Family::File).into(), Relaxed);
        caller.thread_id.store(call.thread_id, Relaxed);
        match family {
            Family::Send | Family::Receive | Family::SendReceive | Family::Probe => {
                messages::before(self, caller, call, visit);
            }
            Family::Completion | Family::Start if call.call != Call::Grequest_start => {
                requests::before(self, caller, call, visit);
            }
            Family::OneSided => {
                windows::check_access(self, call);
            }
            Family::Other => self.before_other(call),
            _ => {
                collectives::before(self, caller, call, visit);
                if family == Family::Epoch || call.call == Call::Win_free {
                    windows::check_origins(self, call);
                }
                if family != Family::Collective {
                    self.before_making_or_freeing(call, visit);
                }
            }
        }
    }

    #[inline(always)]
    pub(crate) fn after(&'static self, call: &Invocation, visit: &mut Visit, result: i32) {
        if visit.is_ignored {
            return;
        }
        let (caller, family) = (&self.callers[call.thread % MAX_THREADS], call.call.family());
        caller.waits_for.store(0, Relaxed);
        let succeeded = result == 0;
        // Programs expect calls on files to fail, and a collective on a file takes place even then.
        let took_place = succeeded || family == Family::File || self.handle_error(call, result);
        match family {
            Family::Send | Family::Receive | Family::SendReceive | Family::Probe => {
                messages::after(self, call, visit, succeeded);
            }
            Family::Completion | Family::Start if call.call != Call::Grequest_start => {
                requests::after(self, call, visit, succeeded);
            }
            _ if matches!(call.call, Call::Comm_rank | Call::Comm_size) => {}
            _ => {
                collectives::after(self, call, visit, succeeded, took_place);
                if family != Family::Collective {
                    self.after_making_or_freeing(call, visit, succeeded);
                }
            }
        }
        visit.finish();
        caller.is_in_file_call.store(0, Relaxed);
        caller.last_site.store(call.site.0, Relaxed);
        caller.site.store(visit.outer_site, Relaxed);
    }

    #[inline(always)]
    fn before_other(&self, call: &Invocation) {
        match call.call {
            Call::Finalize => start::FINALIZING_AT.store(call.site.0 + 1, Relaxed),
            // Each session has its own level of thread support.
            Call::Session_init => self.is_serial.store(0, Relaxed),
            _ => {}
        }
    }

    fn before_making_or_freeing(&'static self, call: &Invocation, visit: &mut Visit) -> Option<()> {
        let kind = match call.call {
            Call::Comm_spawn | Call::Comm_spawn_multiple => {
                // If two threads spawn at once, the proxy cannot tell whose request it has.
                let is_alone = self.spawning.swap(names::of_spawned(visit), Release) == 0;
                return (!is_alone).then(|| self.spawning.store(0, Release));
            }
            Call::Comm_free | Call::Comm_disconnect => Kind::Communicator,
            Call::File_close => Kind::File,
            Call::Win_free => {
                windows::check_closed(self, call);
                Kind::Window
            }
            Call::Group_free => Kind::Group,
            Call::Type_free => Kind::Datatype,
            Call::Op_free => Kind::Operator,
            _ => return None,
        };
        let mut checker = self.lock(call)?;
        let index = checker.own.objects.find(kind, kind.behind(call, 0)?)?;
        // A callback may use a communicator while it is being freed.
        if matches!(kind, Kind::Communicator | Kind::Window | Kind::File) {
            visit.freed = Some(index);
        } else {
            checker.remove_object(index);
        }
        Some(())
    }

    fn after_making_or_freeing(&'static self, call: &Invocation, visit: &Visit, succeeded: bool) -> Option<()> {
        use Call::*;
        if matches!(call.call, Comm_spawn | Comm_spawn_multiple) {
            self.spawning.store(0, Relaxed);
        }
        if !succeeded {
            return None;
        }
        self.session_ended_at.store(if call.call == Session_finalize { call.site.0 + 1 } else { 0 }, Relaxed);
        if let Some(index) = visit.freed {
            self.lock(call)?.close_communicator(index);
        }
        let add = |kind: Kind| {
            let made = kind.behind(call, call.call.arity() - 1).filter(|&made| made != call.abi.group_empty)?;
            self.lock(call)?.add_made(kind, made, Object::default());
            Some(())
        };
        match (call.call, call.call.family()) {
            (Finalize, _) => self.finalized_at.store(call.site.0 + 1, Release),
            (Psend_init | Precv_init | Grequest_start, _) => self.lock(call)?.add_other_request(call),
            (Group_free | Type_commit | Type_free, _) => {}
            (Op_create, _) => add(Kind::Operator)?,
            (_, Family::Group) => add(Kind::Group)?,
            (_, Family::Datatype) => datatypes::made(self, call)?,
            (_, Family::Epoch) => windows::synchronized(self, call)?,
            _ => names::made(self, call, visit)?,
        }
        Some(())
    }

    /// The program's error handler has let the call return. Returns whether the call has taken place even so.
    #[cold]
    fn handle_error(&'static self, call: &Invocation, code: i32) -> bool {
        let (mut class, mut length, mut text) = (0i32, 0i32, [0u8; ERROR_STRING_SIZE]);
        // SAFETY: the library has given out the code, and the buffer has the size that it demands.
        unsafe {
            call.abi.call(&ERROR_CLASS, [code as usize, &raw mut class as usize]);
            call.abi.call(&ERROR_STRING, [class as usize, text.as_mut_ptr() as usize, &raw mut length as usize]);
        }
        let mut incident = Incident { kind: Incident::ERROR_RETURNED, site: call.site.0, ..Incident::default() };
        incident.text.as_flattened_mut().iter_mut().zip(text).for_each(|(place, byte)| *place = byte);
        if let Some(mut checker) = self.lock(call).filter(|_| !call.is_nested) {
            checker.add_incident(incident);
        }
        let truncated = call.abi.kind.pick(14, 15, 15);
        class == truncated
    }
}

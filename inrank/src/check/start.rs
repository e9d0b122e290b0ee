//! What is done at the rank's first call, and knowing when it has made its last.

use core::ffi::c_int;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU32};

use super::datatypes;
use super::index::hash;
use super::objects::{Kind, Object};
use super::predefined::{DATATYPES, OPERATORS};
use super::records::{Checks, Communicator};
use crate::c;
use crate::calls::{Function, Invocation, Records};

static INITIALIZED: Function = Function::new(c"PMPI_Initialized");
static FINALIZED: Function = Function::new(c"PMPI_Finalized");
static QUERY_THREAD: Function = Function::new(c"PMPI_Query_thread");
static COMM_CREATE_KEYVAL: Function = Function::new(c"PMPI_Comm_create_keyval");
static COMM_SET_ATTR: Function = Function::new(c"PMPI_Comm_set_attr");
static COMM_FREE_KEYVAL: Function = Function::new(c"PMPI_Comm_free_keyval");

static IS_STARTING: AtomicBool = AtomicBool::new(false);
static HAS_PREDEFINED: AtomicBool = AtomicBool::new(false);
static HAS_WORLD: AtomicBool = AtomicBool::new(false);
/// One more than the site of the `MPI_Finalize` that is under way.
pub static FINALIZING_AT: AtomicU32 = AtomicU32::new(0);

/// False for as long as the program uses only sessions.
#[inline(always)]
pub fn has_world() -> bool {
    HAS_WORLD.load(Acquire)
}

#[cold]
pub fn start(checks: &'static Checks, call: &Invocation) {
    while IS_STARTING.swap(true, Acquire) {
        c::sched_yield();
    }
    if !HAS_PREDEFINED.swap(true, Relaxed) {
        add_predefined(checks, call);
    }
    let flag = |function| {
        let mut flag = 0i32;
        // SAFETY: both functions write one integer, and may be called at any time.
        unsafe { call.abi.call(function, [&raw mut flag as usize]) };
        flag != 0
    };
    if !has_world() && flag(&INITIALIZED) && !flag(&FINALIZED) && add_world(checks, call).is_some() {
        HAS_WORLD.store(true, Release);
    }
    IS_STARTING.store(false, Release);
}

fn add_predefined(checks: &'static Checks, call: &Invocation) -> Option<()> {
    checks.null_request.store(call.abi.request_null.0 as u64, Relaxed);
    for (kind, table) in [(Kind::Datatype, &DATATYPES[..]), (Kind::Operator, &OPERATORS[..])] {
        for (name, entry) in (1..).zip(table) {
            let (handle, object) = (entry.handle(call.abi), datatypes::predefined(entry, name));
            if handle.0 != 0 {
                checks.lock(call)?.add_predefined(kind, handle, Object { slot: name.into(), ..object });
            }
        }
    }
    // SAFETY: this only forgets the failures of our own searches, which the program must not find later.
    unsafe { c::dlerror() };
    Some(())
}

fn add_world(checks: &'static Checks, call: &Invocation) -> Option<()> {
    let abi = call.abi;
    let (name, rank) = (checks.world_name.load(Relaxed), checks.world_rank.load(Relaxed));
    for (handle, flags, name, member, size) in [
        (abi.comm_world, Communicator::WORLD, name, rank, checks.world_size.load(Relaxed)),
        (abi.comm_self, Communicator::OWN, hash([name, rank.into()]), 0, 1),
    ] {
        let mut checker = checks.lock(call)?;
        let slot = checker.add_communicator(Communicator { name, member, size, flags, ..Communicator::default() });
        let object = Object { slot: slot.map_or(0, |slot| slot + 1), ..Object::default() };
        checker.add_predefined(Kind::Communicator, handle, object);
    }
    let (multiple, mut key) = (abi.kind.pick(3, 3, 4096), 0i32);
    let mut level: i32 = multiple;
    // SAFETY: MPI is initialized, and each function gets the arguments that the standard lists.
    unsafe {
        abi.call(&QUERY_THREAD, [&raw mut level as usize]);
        let callbacks = [decline_copy as *const () as usize, handle_finalize as *const () as usize];
        if abi.call(&COMM_CREATE_KEYVAL, [callbacks[0], callbacks[1], &raw mut key as usize, 0]) == Some(0) {
            abi.call(&COMM_SET_ATTR, [abi.comm_self.0, key as usize, 0]);
            abi.call(&COMM_FREE_KEYVAL, [&raw mut key as usize]);
        }
    }
    checks.is_serial.store((level < multiple).into(), Relaxed);
    Some(())
}

unsafe extern "C" fn decline_copy(_: usize, _: c_int, _: usize, _: usize, _: usize, copies: *mut c_int) -> c_int {
    // SAFETY: the library passes the address of its flag.
    unsafe { *copies = 0 };
    0
}

/// `MPI_Finalize` begins by deleting the attributes of `MPI_COMM_SELF`, latest first. The program's callbacks for those
/// may take any time, and then still communicate. Ours is the earliest attribute, so it tells when they are done.
extern "C" fn handle_finalize(_: usize, _: c_int, _: usize, _: usize) -> c_int {
    if let Some(records) = Records::get() {
        records.check.finalized_at.store(FINALIZING_AT.load(Relaxed), Release);
    }
    0
}

//! Counting point-to-point messages by their receiver's rank in `MPI_COMM_WORLD`.
//!
//! The library is asked about a communicator or datatype only after it has accepted that in the program's own call.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};

use super::add;
use crate::calls::{Abi, Call, Family, Form, Function, Handle, Invocation};

/// The ranks of a larger job are counted in this many groups of neighbours.
pub const PEER_GROUPS: usize = 64;
/// The group of a receiver in another world.
const NO_GROUP: u8 = u8::MAX;
/// How many places a persistent request may have in its table.
const WINDOW: usize = 16;

static COMM_GROUP: Function = Function::new(c"PMPI_Comm_group");
static COMM_REMOTE_GROUP: Function = Function::new(c"PMPI_Comm_remote_group");
static COMM_TEST_INTER: Function = Function::new(c"PMPI_Comm_test_inter");
static FINALIZED: Function = Function::new(c"PMPI_Finalized");
static GROUP_FREE: Function = Function::new(c"PMPI_Group_free");
static GROUP_TRANSLATE_RANKS: Function = Function::new(c"PMPI_Group_translate_ranks");
static INITIALIZED: Function = Function::new(c"PMPI_Initialized");
static TYPE_SIZE: Function = Function::new(c"PMPI_Type_size");

/// A cache. Each entry is a hash of communicator and rank, with the receiver's group in its lowest byte.
static GROUPS: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
/// Counts the freed communicators, by hash of the handle. It is part of the cache's key, since handles are used again.
static FREED: [AtomicU32; 256] = [const { AtomicU32::new(0) }; 256];
/// Each persistent send's request, and what [`pack`] has made of its message.
static PERSISTENT: [(AtomicUsize, AtomicU64); 1 << 14] = [const { (AtomicUsize::new(0), AtomicU64::new(0)) }; 1 << 14];

#[repr(C)]
pub struct Flow {
    pub messages: AtomicU64,
    pub bytes: AtomicU64,
}

/// These calls overwrite the handle that they free.
#[inline]
pub fn before(invocation: &Invocation) {
    // SAFETY: the only argument of each of these functions leads to a handle, unless it is null.
    let freed = || (invocation.arguments[0] != 0).then(|| unsafe { invocation.handle_in(0, 0) });
    match invocation.call {
        Call::Comm_free | Call::Comm_disconnect => {
            if let Some(communicator) = freed() {
                freed_count(communicator).fetch_add(1, Relaxed);
            }
        }
        Call::Request_free => {
            if let Some((request, _)) = freed().and_then(find_persistent) {
                request.store(0, Relaxed);
            }
        }
        _ => {}
    }
}

/// The call has succeeded.
#[inline]
pub fn after(invocation: &Invocation, ranks_per_group: u32, sent: &[Flow; PEER_GROUPS]) {
    let count = |packed: u64| {
        if let Some(flow) = sent.get(usize::from(packed as u8)) {
            add(&flow.messages, 1);
            add(&flow.bytes, packed >> 8);
        }
    };
    let call = invocation.call;
    // Each of these begins with buffer, count, datatype and receiver.
    let communicator = match (call.family(), call.blocking()) {
        _ if ranks_per_group == 0 => return,
        (Family::Send, _) => 5,
        (_, Call::Sendrecv) => 10,
        (_, Call::Sendrecv_replace) => 7,
        (_, Call::Start | Call::Startall) => {
            let (requests, length) = if call == Call::Start { (0, 1) } else { (1, invocation.int(0).max(0)) };
            for index in 0..length as usize {
                // SAFETY: the library has just read as many requests there.
                if let Some((_, packed)) = find_persistent(unsafe { invocation.handle_in(requests, index) }) {
                    count(packed.load(Relaxed));
                }
            }
            return;
        }
        _ => return,
    };
    if invocation.int(3) == invocation.abi.proc_null {
        return;
    }
    let packed = pack(invocation, invocation.handle(communicator), ranks_per_group);
    if call.form() == Form::Persistent {
        // SAFETY: the library has just written the request there.
        add_persistent(unsafe { invocation.handle_in(call.arity() - 1, 0) }, packed);
    } else {
        count(packed);
    }
}

/// The message's size, and below that one byte for the receiver's group.
fn pack(invocation: &Invocation, communicator: Handle, ranks_per_group: u32) -> u64 {
    let (abi, count, rank) = (invocation.abi, invocation.count(1), invocation.int(3));
    let mut size = 0i32;
    // An empty message may have a null datatype.
    if count > 0 {
        // SAFETY: the datatype is valid, and the function writes one integer.
        unsafe { abi.call(&TYPE_SIZE, [invocation.handle(2).0, &raw mut size as usize]) };
    }
    let group_of = |rank: i32| u8::try_from(u32::try_from(rank).ok()? / ranks_per_group).ok();
    let group = if communicator == abi.comm_world {
        group_of(rank).unwrap_or(NO_GROUP)
    } else {
        let freed = freed_count(communicator).load(Relaxed);
        let key = hash(hash(communicator.0 as u64) ^ (u64::from(freed) << 32) ^ rank as u64);
        let entry = &GROUPS[(key >> 32) as usize % GROUPS.len()];
        let mut cached = entry.load(Relaxed);
        if cached >> 8 != key >> 8 {
            let group = world_rank(abi, communicator, rank).and_then(group_of).unwrap_or(NO_GROUP);
            cached = key & !0xff | u64::from(group);
            entry.store(cached, Relaxed);
        }
        cached as u8
    };
    (count as u64).wrapping_mul(size.max(0) as u64) << 8 | u64::from(group)
}

/// Negative for a process of another world.
#[cold]
fn world_rank(abi: &Abi, communicator: Handle, rank: i32) -> Option<i32> {
    let (mut is_initialized, mut is_finalized, mut is_inter, mut translated) = (0i32, 0i32, 0i32, -1i32);
    let (mut peers, mut world) = (0usize, 0usize);
    // SAFETY: the communicator is valid, and each function gets the arguments that the standard lists.
    unsafe {
        // A program that uses only sessions has no `MPI_COMM_WORLD`.
        abi.call(&INITIALIZED, [&raw mut is_initialized as usize])?;
        abi.call(&FINALIZED, [&raw mut is_finalized as usize])?;
        if is_initialized == 0 || is_finalized != 0 {
            return None;
        }
        abi.call(&COMM_TEST_INTER, [communicator.0, &raw mut is_inter as usize])?;
        let group_of_peers = if is_inter == 0 { &COMM_GROUP } else { &COMM_REMOTE_GROUP };
        abi.call(group_of_peers, [communicator.0, &raw mut peers as usize]).filter(|&error| error == 0)?;
        if abi.call(&COMM_GROUP, [abi.comm_world.0, &raw mut world as usize]) == Some(0) {
            let arguments = [peers, 1, &raw const rank as usize, world, &raw mut translated as usize];
            abi.call(&GROUP_TRANSLATE_RANKS, arguments);
            abi.call(&GROUP_FREE, [&raw mut world as usize]);
        }
        abi.call(&GROUP_FREE, [&raw mut peers as usize]);
    }
    Some(translated)
}

/// A send that finds no free place goes uncounted.
fn add_persistent(request: Handle, packed: u64) {
    let take = |place: &AtomicUsize| place.compare_exchange(0, request.0, Relaxed, Relaxed).is_ok();
    if let Some((_, message)) = places_of(request).iter().find(|(place, _)| take(place)) {
        message.store(packed, Relaxed);
    }
}

fn find_persistent(request: Handle) -> Option<&'static (AtomicUsize, AtomicU64)> {
    places_of(request).iter().find(|(place, _)| place.load(Relaxed) == request.0)
}

fn places_of(request: Handle) -> &'static [(AtomicUsize, AtomicU64)] {
    let first = (hash(request.0 as u64) >> 32) as usize % (PERSISTENT.len() - WINDOW);
    &PERSISTENT[first..first + WINDOW]
}

fn freed_count(communicator: Handle) -> &'static AtomicU32 {
    &FREED[(hash(communicator.0 as u64) >> 56) as usize]
}

fn hash(value: u64) -> u64 {
    value.wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

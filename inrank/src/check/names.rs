//! Naming new communicators, windows and files, so that all members use one name without telling each other.
//!
//! Most are named by their parent and the number of the collective that made them. If members ever disagree on a name,
//! each finds the others missing, and nothing is concluded about that communicator.

use core::ffi::CStr;
use core::sync::atomic::Ordering::Relaxed;

use super::checker::Checker;
use super::groups::{self, Members, query, with_group};
use super::index::{Index, hash, mix};
use super::objects::{Kind, Object};
use super::records::{Checks, Communicator, MAX_COMMUNICATORS, gaps};
use super::start;
use super::visit::Visit;
use crate::calls::{Call, Family, Function, Handle, Invocation};

/// The first communicators stay on record for good. The entries of later ones are used again, oldest first.
const KEPT_FOR_GOOD: u32 = 1024;
const MOST_SERIES: usize = 4096;

static COMM_RANK: Function = Function::new(c"PMPI_Comm_rank");
static COMM_SIZE: Function = Function::new(c"PMPI_Comm_size");
static COMM_REMOTE_SIZE: Function = Function::new(c"PMPI_Comm_remote_size");
static COMM_TEST_INTER: Function = Function::new(c"PMPI_Comm_test_inter");

pub struct Names {
    /// A queue of the entries that may be used again.
    freed: [u32; MAX_COMMUNICATORS],
    freed_count: usize,
    reused_count: usize,
    /// For communicators that no collective of a parent makes: how many have had each set of members and tag.
    series: Index<MOST_SERIES>,
    lengths: [u64; MOST_SERIES],
    series_count: u32,
}

/// The name of the intercommunicator that the collective of this visit is about to spawn.
pub fn of_spawned(visit: &Visit) -> u64 {
    visit.collective.map_or(0, |(_, parent, number)| hash([parent, number, 0]))
}

/// The call has succeeded.
pub fn made(checks: &'static Checks, call: &Invocation, visit: &Visit) -> Option<()> {
    use Call::*;
    let blocking = call.call.blocking();
    let (kind, argument) = match blocking {
        Comm_free | Comm_disconnect | Comm_set_name | Comm_set_info | Comm_set_errhandler => return None,
        Comm_spawn | Comm_spawn_multiple => (Kind::Communicator, blocking.arity() - 2),
        Win_create | Win_create_dynamic | Win_allocate | Win_allocate_shared => (Kind::Window, blocking.arity() - 1),
        File_open => (Kind::File, 4),
        _ if matches!(blocking.family(), Family::Communicator | Family::Dynamic) => {
            (Kind::Communicator, blocking.arity() - 1)
        }
        _ => return None,
    };
    let handle = kind.behind(call, argument).filter(|&it| kind != Kind::Communicator || it != call.abi.comm_null)?;
    if blocking == Comm_get_parent && checks.lock(call)?.own.objects.find(kind, handle).is_some() {
        return None;
    }
    let described = describe(checks, call, visit, kind, handle);
    let mut checker = checks.lock(call)?;
    if described.is_none() && !call.is_nested {
        checks.add_gap(gaps::UNNAMED);
    }
    let slot = described.and_then(|it| checker.add_communicator(Communicator { made_at: call.site.0, ..it }));
    let object = Object { slot: slot.map_or(0, |slot| slot + 1), ..Object::default() };
    if blocking == Comm_get_parent {
        checker.add_predefined(kind, handle, object);
    } else {
        checker.add_made(kind, handle, object);
    }
    Some(())
}

fn describe(
    checks: &'static Checks,
    call: &Invocation,
    visit: &Visit,
    kind: Kind,
    made: Handle,
) -> Option<Communicator> {
    use Call::*;
    let abi = call.abi;
    let in_series = |key| checks.lock(call)?.next_in_series(key);
    let (name, is_second) = match call.call.blocking() {
        Comm_accept | Comm_connect | Comm_join => return None,
        Comm_get_parent => {
            let name = Some(checks.parent_name.load(Relaxed)).filter(|&name| name != 0)?;
            return Some(Communicator { flags: Communicator::PARENT, ..measure(call, made, name, true)? });
        }
        Comm_create_group => {
            let (_, parent) = checks.lock(call)?.communicator(Kind::Communicator, call.handle(0))?;
            let members = groups::members(abi, call.handle(1), call.handle(0), u32::MAX, None)?;
            (in_series(hash([parent.name, members.hash, call.int(2) as u64]))?, false)
        }
        Comm_create_from_group => (in_series(hash([in_world(checks, call, made)?, text(call, 1)]))?, false),
        Intercomm_create | Intercomm_create_from_groups => {
            let [ours, theirs] = [false, true].map(|is_remote| world_ranks(call, made, is_remote));
            let (ours, theirs) = ours.zip(theirs)?;
            let tag = if call.call == Intercomm_create { call.int(4) as u64 } else { text(call, 4) };
            let key = hash([checks.world_name.load(Relaxed), ours.hash ^ theirs.hash, tag]);
            (in_series(key)?, ours.first > theirs.first)
        }
        blocking => {
            let parent = visit.parent(&checks.lock(call)?).filter(|it| it.flags & Communicator::DISTURBED == 0)?;
            // One collective may make several communicators, which have no member in common.
            let sibling = match blocking {
                Comm_split => call.int(1) as u64,
                Comm_create | Comm_split_type | Cart_sub if parent.first_group == 0 => {
                    with_group(abi, made, false, |group| groups::members(abi, group, call.handle(0), 1, None))?.hash
                }
                _ => 0,
            };
            let name = hash([parent.name, visit.collective?.2, sibling]);
            // The copy that `MPI_Comm_idup` makes may not be asked yet.
            if kind != Kind::Communicator || matches!(blocking, Comm_dup | Comm_dup_with_info) {
                let Communicator { member, size, first_group, .. } = parent;
                return Some(Communicator { name, member, size, first_group, ..Communicator::default() });
            }
            (name, parent.first_group != 0 && parent.member >= parent.first_group)
        }
    };
    measure(call, made, name, is_second)
}

/// `is_second` says which group of an intercommunicator the caller is in.
fn measure(call: &Invocation, handle: Handle, name: u64, is_second: bool) -> Option<Communicator> {
    // SAFETY: the communicator is valid, and each of these functions writes one integer.
    let ask = |function| unsafe { query(call.abi, function, handle) };
    let (rank, local) = (ask(&COMM_RANK)?, ask(&COMM_SIZE)?);
    let remote = if ask(&COMM_TEST_INTER)? != 0 { ask(&COMM_REMOTE_SIZE)? } else { 0 };
    let (member, first_group) = match (remote, is_second) {
        (0, _) => (rank, 0),
        (_, false) => (rank, local),
        (_, true) => (remote + rank, remote),
    };
    Some(Communicator { name, member, size: local + remote, first_group, ..Communicator::default() })
}

/// `None` if some are of another world, or there is no `MPI_COMM_WORLD`.
fn world_ranks(call: &Invocation, communicator: Handle, is_remote: bool) -> Option<Members> {
    let members = |group| groups::members(call.abi, group, call.abi.comm_world, u32::MAX, None);
    start::has_world().then(|| with_group(call.abi, communicator, is_remote, members))?.filter(|it| !it.has_strangers)
}

/// A hash of the members, also in a program that has only sessions if they are the whole world or the caller alone.
fn in_world(checks: &Checks, call: &Invocation, communicator: Handle) -> Option<u64> {
    let members = match measure(call, communicator, 0, false)?.size {
        size if size == checks.world_size.load(Relaxed) => u64::MAX,
        1 => checks.world_rank.load(Relaxed).into(),
        _ => world_ranks(call, communicator, false)?.hash,
    };
    Some(hash([checks.world_name.load(Relaxed), members]))
}

fn text(call: &Invocation, argument: usize) -> u64 {
    if call.arguments[argument] == 0 {
        return 0;
    }
    // SAFETY: the library has accepted it as a string.
    let text = unsafe { CStr::from_ptr(call.pointer(argument)) };
    text.to_bytes().iter().fold(0, |hash, &byte| mix(hash ^ u64::from(byte)))
}

impl Checker {
    pub fn add_communicator(&mut self, communicator: Communicator) -> Option<u32> {
        self.checks.communicators.push(communicator).or_else(|| {
            self.checks.add_gap(gaps::COMMUNICATORS);
            let names = &mut self.own.names;
            let slot = (names.reused_count < names.freed_count)
                .then(|| names.freed[names.reused_count % MAX_COMMUNICATORS])?;
            names.reused_count += 1;
            self.checks.communicators.put(slot, communicator);
            Some(slot)
        })
    }

    /// The current call has freed the object at `index`.
    pub fn close_communicator(&mut self, index: u32) {
        let Some(slot) = self.remove_object(index).and_then(|object| object.slot.checked_sub(1)) else { return };
        self.checks.communicators.at(slot).update(|communicator| communicator.freed_at = self.site + 1);
        if slot >= KEPT_FOR_GOOD {
            let names = &mut self.own.names;
            names.freed[names.freed_count % MAX_COMMUNICATORS] = slot;
            names.freed_count += 1;
        }
    }

    fn next_in_series(&mut self, key: u64) -> Option<u64> {
        let names = &mut self.own.names;
        let index = names.series.find(key).unwrap_or(names.series_count);
        let length = names.lengths.get_mut(index as usize)?;
        if *length == 0 {
            names.series.insert(key, index);
            names.series_count += 1;
        }
        *length += 1;
        Some(hash([key, *length]))
    }
}

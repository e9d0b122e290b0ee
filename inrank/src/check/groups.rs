//! Asking the library about the members of groups. Nothing here may run under the checker's lock.

use super::index::mix;
use super::objects::Kind;
use super::records::{Checks, Incident, Round};
use super::transfers::weight;
use crate::calls::{Abi, Function, Handle, Invocation};

/// How many ranks are translated in one call.
const BATCH: usize = 128;

static COMM_GROUP: Function = Function::new(c"PMPI_Comm_group");
static COMM_REMOTE_GROUP: Function = Function::new(c"PMPI_Comm_remote_group");
static GROUP_FREE: Function = Function::new(c"PMPI_Group_free");
static GROUP_SIZE: Function = Function::new(c"PMPI_Group_size");
static GROUP_TRANSLATE_RANKS: Function = Function::new(c"PMPI_Group_translate_ranks");
static WIN_GET_GROUP: Function = Function::new(c"PMPI_Win_get_group");

/// The members of a group, as ranks of another.
#[derive(Clone, Copy, Default)]
pub struct Members {
    pub size: u32,
    pub hash: u64,
    pub first: u32,
    /// Whether some are not in that other group.
    pub has_strangers: bool,
    /// The members before and after the one that was looked for, as in a ring.
    neighbours: Option<(u32, u32)>,
}

/// The result of one of the library's functions that write a single integer.
///
/// # Safety
///
/// The function must take a valid `handle` and the integer's address.
pub unsafe fn query(abi: &Abi, function: &Function, handle: Handle) -> Option<u32> {
    let mut value = 0i32;
    // SAFETY: the caller vouches for the arguments.
    unsafe { abi.call(function, [handle.0, &raw mut value as usize]) }.filter(|&error| error == 0)?;
    value.try_into().ok()
}

/// Lends the local or remote group of a valid communicator.
pub fn with_group<T>(abi: &Abi, of: Handle, is_remote: bool, read: impl FnOnce(Handle) -> Option<T>) -> Option<T> {
    lend(abi, if is_remote { &COMM_REMOTE_GROUP } else { &COMM_GROUP }, of, read)
}

fn lend<T>(abi: &Abi, function: &Function, of: Handle, read: impl FnOnce(Handle) -> Option<T>) -> Option<T> {
    let mut group = 0usize;
    // SAFETY: the first function writes one handle, and the second frees it.
    unsafe {
        abi.call(function, [of.0, &raw mut group as usize]).filter(|&error| error == 0)?;
        let result = read(Handle(group));
        abi.call(&GROUP_FREE, [&raw mut group as usize]);
        result
    }
}

/// Visits the first `most` members of a valid group, as ranks of another. A stranger's rank is negative.
fn translate(abi: &Abi, group: Handle, reference: Handle, most: u32, visit: &mut dyn FnMut(i32)) -> Option<()> {
    // SAFETY: the group is valid.
    let size = unsafe { query(abi, &GROUP_SIZE, group) }?.min(most);
    for start in (0..size).step_by(BATCH) {
        let count = BATCH.min((size - start) as usize);
        let (ranks, mut translated) = (core::array::from_fn::<_, BATCH, _>(|i| start + i as u32), [0i32; BATCH]);
        let arguments = [group.0, count, ranks.as_ptr() as usize, reference.0, translated.as_mut_ptr() as usize];
        // SAFETY: both groups are valid, and both arrays have that many ranks.
        unsafe { abi.call(&GROUP_TRANSLATE_RANKS, arguments) }.filter(|&error| error == 0)?;
        translated[..count].iter().copied().for_each(&mut *visit);
    }
    Some(())
}

/// The first `most` members of a valid group, as ranks of a valid communicator. `wanted` is such a rank.
pub fn members(abi: &Abi, group: Handle, within: Handle, most: u32, wanted: Option<u32>) -> Option<Members> {
    let mut members = Members::default();
    let (mut last, mut before, mut after, mut is_found) = (None, None, None, false);
    let mut visit = |rank: i32| {
        members.has_strangers |= rank < 0;
        let rank = rank as u32;
        (members.size, members.hash) = (members.size + 1, mix(members.hash ^ u64::from(rank)));
        members.first = if last.is_none() { rank } else { members.first };
        if is_found {
            after = after.or(Some(rank));
        } else if Some(rank) == wanted {
            (is_found, before) = (true, last);
        }
        last = Some(rank);
    };
    with_group(abi, within, false, |reference| translate(abi, group, reference, most, &mut visit))?;
    members.neighbours = before.or(last).filter(|_| is_found).map(|before| (before, after.unwrap_or(members.first)));
    Some(members)
}

/// A bit for each rank of the window that is in the group, after `MPI_Win_start` has accepted both.
pub fn in_window(call: &Invocation) -> Option<[u64; 2]> {
    let mut bits = [0; 2];
    let mut visit = |rank: i32| bits[rank as usize / 64 % 2] |= 1 << (rank as usize % 64);
    lend(call.abi, &WIN_GET_GROUP, call.handle(2), |all| {
        translate(call.abi, call.handle(0), all, u32::MAX, &mut visit)
    })?;
    Some(bits)
}

/// All members of the group that is passed to `MPI_Comm_create` must pass that same group. So it is recorded as if each
/// sent it to the next.
#[cold]
pub fn describe_passed(checks: &'static Checks, call: &Invocation, round: &mut Round) -> Option<()> {
    // The library has yet to accept these handles, so it is asked only about ones that it has given out.
    let (_, communicator) = checks.lock(call)?.communicator(Kind::Communicator, call.handle(0))?;
    let is_known = checks.lock(call)?.own.objects.find(Kind::Group, call.handle(1)).is_some();
    if !is_known {
        round.flags |= if call.handle(1) == call.abi.group_empty { 0 } else { Round::UNSIZED };
        return None;
    }
    let own = communicator.member;
    let group = members(call.abi, call.handle(1), call.handle(0), u32::MAX, Some(own))?;
    if group.has_strangers {
        checks.lock(call)?.report(Incident::GROUP_NOT_SUBSET, call.site.0, None);
        round.flags |= Round::UNSIZED;
    } else if communicator.first_group == 0 && group.size > 0 {
        (round.group, round.group_size) = (group.hash | 1, group.size);
        let Some((before, after)) = group.neighbours else {
            round.flags |= Round::OUTSIDER;
            return None;
        };
        let balance = weight(own..own + 1, after..after + 1).wrapping_sub(weight(before..before + 1, own..own + 1));
        round.bytes = balance.wrapping_mul(round.group);
    }
    Some(())
}

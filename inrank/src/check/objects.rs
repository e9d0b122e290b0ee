//! The handles that the program holds, and how many of each site's are still to be freed.

use core::sync::atomic::Ordering::Relaxed;

use super::checker::Checker;
use super::index::{Index, Pool};
use super::records::{Amount, Communicator};
use crate::calls::{Handle, Invocation, MAX_SITES};

const MAX_OBJECTS: usize = 1 << 17;

pub struct Objects {
    pool: Pool<MAX_OBJECTS>,
    index: Index<MAX_OBJECTS>,
    entries: [Object; MAX_OBJECTS],
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Communicator,
    Window,
    File,
    Group,
    Datatype,
    Operator,
}

#[derive(Clone, Copy, Default)]
pub struct Object {
    /// One more than the site that made it, or zero if the program need not free it.
    pub made_at: u32,
    /// One more than its index among the communicators or the operators, or zero.
    pub slot: u32,
    /// One element of a datatype.
    pub element: Amount,
    pub epochs: Epochs,
}

/// With more locks than this at one time, any target counts as locked.
pub const LISTED_TARGETS: usize = 4;

/// A window's epochs.
///
/// These are counts and not flags, since one thread may be seen to open an epoch before another is seen to close one.
#[derive(Clone, Copy, Default)]
pub struct Epochs {
    /// The epochs of `MPI_Win_lock_all`, and the locks that are not listed.
    pub open: u32,
    pub exposures: u32,
    /// The epochs of `MPI_Win_start`, and a bit for each rank in their groups. Ranks 128 apart share one.
    pub starts: u32,
    pub started: [u64; 2],
    /// One more than the index of each operation whose buffer is watched, or zero.
    pub watched: [u32; 2],
    /// One more than each locked rank, or zero.
    pub targets: [u32; LISTED_TARGETS],
    pub is_fenced: bool,
    /// One more than the site of a call that the next fence must complete, or zero.
    pub unfenced: u32,
    pub opened_at: u32,
}

impl Kind {
    /// A file's handle is a pointer in every interface.
    #[inline(always)]
    pub fn argument(self, call: &Invocation, argument: usize) -> Handle {
        if self == Self::File { Handle(call.arguments[argument]) } else { call.handle(argument) }
    }

    /// The handle that an argument leads to, which the call is about to free or has just made.
    pub fn behind(self, call: &Invocation, argument: usize) -> Option<Handle> {
        let place = call.pointer::<usize>(argument);
        // SAFETY: the library reads or writes the same handle.
        (!place.is_null())
            .then(|| unsafe { if self == Self::File { Handle(*place) } else { call.handle_in(argument, 0) } })
    }

    /// Addresses in user space leave the top bits free.
    #[inline(always)]
    fn key(self, Handle(handle): Handle) -> u64 {
        handle as u64 ^ (self as u64) << 60
    }
}

impl Objects {
    /// A library may give out one handle several times, as for a communicator's group. This finds the latest.
    #[inline(always)]
    pub fn find(&self, kind: Kind, handle: Handle) -> Option<u32> {
        self.index.find(kind.key(handle))
    }

    #[inline(always)]
    pub fn get(&mut self, kind: Kind, handle: Handle) -> Option<&mut Object> {
        Some(&mut self.entries[self.find(kind, handle)? as usize % MAX_OBJECTS])
    }
}

impl Checker {
    pub fn add_predefined(&mut self, kind: Kind, handle: Handle, object: Object) {
        self.add_object(kind, handle, object);
    }

    /// The current call has made it. What is made within another call may be the library's own, and is no leak.
    pub fn add_made(&mut self, kind: Kind, handle: Handle, object: Object) {
        let made_at = if self.is_nested { 0 } else { self.site + 1 };
        if self.add_object(kind, handle, Object { made_at, ..object }) {
            self.count_unfreed(made_at, 1);
        }
    }

    pub fn remove_object(&mut self, index: u32) -> Option<Object> {
        let objects = &mut self.own.objects;
        let object = objects.index.remove(index).then(|| objects.entries[index as usize % MAX_OBJECTS])?;
        objects.pool.give_back(index);
        self.count_unfreed(object.made_at, -1);
        Some(object)
    }

    /// A communicator, window or file with a name, and its index.
    #[inline(always)]
    pub fn communicator(&mut self, kind: Kind, handle: Handle) -> Option<(u32, Communicator)> {
        let slot = self.own.objects.get(kind, handle)?.slot.checked_sub(1)?;
        Some((slot, self.checks.communicators.at(slot).get()))
    }

    /// Neither size nor type is known if either argument is invalid, or the datatype was made unseen.
    #[inline(always)]
    pub fn amount(&mut self, count: i64, datatype: Handle) -> Amount {
        let known = self.own.objects.get(Kind::Datatype, datatype).filter(|_| count >= 0);
        let element = known.map_or(Amount::default(), |object| object.element);
        Amount { count: count as u64, flags: element.flags | Amount::GIVEN, ..element }
    }

    fn add_object(&mut self, kind: Kind, handle: Handle, object: Object) -> bool {
        let objects = &mut self.own.objects;
        let Some(index) = objects.pool.take() else { return false };
        objects.entries[index as usize % MAX_OBJECTS] = object;
        objects.index.insert(kind.key(handle), index);
        true
    }

    fn count_unfreed(&self, made_at: u32, change: i32) {
        if let Some(site) = made_at.checked_sub(1) {
            let count = &self.checks.unfreed[site as usize % MAX_SITES];
            count.store(count.load(Relaxed).wrapping_add_signed(change), Relaxed);
        }
    }
}

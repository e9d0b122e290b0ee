//! What a rank records for `--check`. Every table has a fixed size, and only `recent` turns over with each call.
//!
//! A *member* is a rank's number in a communicator. In an intercommunicator, the numbers of the second group follow
//! those of the first. Windows and files count as communicators, since they have collectives of their own.

use core::ops::Range;
use core::sync::atomic::{AtomicU32, AtomicU64};

use super::slot::{Plain, Table};
use crate::calls::{MAX_SITES, MAX_THREADS};

pub const MAX_COMMUNICATORS: usize = 4096;
pub const MAX_CHANNELS: usize = 1 << 16;
pub const MAX_OPERATIONS: usize = 1 << 15;
pub const MAX_FIRSTS: usize = 2048;
/// A channel's further kinds of message share one more lane, which matches any type.
pub const MAX_LANES: u32 = 16;
/// Tags that leave the same remainder share a channel, so a program that numbers its messages fills no table.
pub const TAG_CLASSES: i32 = 1021;
/// A wildcard, as a peer or a tag.
pub const ANY: i32 = -1;

/// The bits of [`Checks::gaps`].
pub mod gaps {
    /// A call was never seen to end, so none of the rank's counts can be trusted.
    pub const LOST_COUNT: u32 = 1;
    /// A table of messages was full.
    pub const MESSAGES: u32 = 2;
    /// The table of communicators was full.
    pub const COMMUNICATORS: u32 = 4;
    /// A communicator has no name that its other members know.
    pub const UNNAMED: u32 = 8;
}

#[repr(C)]
pub struct Checks {
    /// The proxy sets these four before the first call. The names are those of `MPI_COMM_WORLD` and of the
    /// intercommunicator with the parents.
    pub world_name: AtomicU64,
    pub parent_name: AtomicU64,
    pub world_rank: AtomicU32,
    pub world_size: AtomicU32,
    /// Grows with every change of the tables, and is odd during one.
    pub version: AtomicU64,
    /// The name of the intercommunicator that the rank is spawning, or zero.
    pub spawning: AtomicU64,
    /// Not zero if only one thread at a time may call MPI.
    pub is_serial: AtomicU32,
    /// One more than the site of `MPI_Finalize`, once that has run the program's callbacks.
    pub finalized_at: AtomicU32,
    /// The same for `MPI_Session_finalize`, if that was the last call to make or end anything.
    pub session_ended_at: AtomicU32,
    pub gaps: AtomicU32,
    /// The value of `MPI_REQUEST_NULL`.
    pub null_request: AtomicU64,
    /// By site, the objects that were made there and have not been freed. Requests are among the operations.
    pub unfreed: [AtomicU32; MAX_SITES],
    pub incidents: Table<Incident, 256>,
    pub communicators: Table<Communicator, MAX_COMMUNICATORS>,
    /// A ring of the latest collectives.
    pub recent: Table<Round, 2048>,
    /// The first collective of each kind, which is where a mistake most often is.
    pub firsts: Table<First, MAX_FIRSTS>,
    pub steps: Table<Step, 2048>,
    pub operations: Table<Operation, MAX_OPERATIONS>,
    pub channels: Table<Channel, MAX_CHANNELS>,
    pub lanes: Table<Lane, { 2 * MAX_CHANNELS }>,
    pub callers: [Caller; MAX_THREADS],
}

/// What one thread is doing. Only that thread writes it.
#[repr(C, align(64))]
pub struct Caller {
    /// One more than the site of its innermost call, or zero outside MPI.
    pub site: AtomicU32,
    pub(super) is_in_file_call: AtomicU32,
    /// Its id in its own pid namespace.
    pub thread_id: AtomicU32,
    /// Zero unless it waits for its own operations, or for `requests`.
    pub waits_for: AtomicU32,
    pub request_count: AtomicU32,
    /// The site of the last call that returned.
    pub last_site: AtomicU32,
    pub requests: [AtomicU64; 1024],
}

impl Caller {
    pub const ALL: u32 = 1;
    pub const ANY: u32 = 2;
}

/// Declares structs of integers, each with the constants that its fields use.
macro_rules! plain {
    ($($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ty,)* }
        $(with { $($(#[$constant_doc:meta])* $constant:ident = $value:expr;)* })?;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq)]
        #[repr(C)]
        pub struct $name { $($(#[$field_doc])* pub $field: $type,)* }

        // SAFETY: every field is an integer, or another such struct.
        unsafe impl Plain for $name {}

        $(impl $name { $($(#[$constant_doc])* pub const $constant: u16 = $value;)* })?
    )*};
}

plain! {
    /// A count and a datatype.
    Amount {
        /// Equal for datatypes whose endless repetitions have the same type signature. Zero if it matches any other.
        pattern: u64,
        /// In bytes, of one element.
        size: u64,
        count: u64,
        /// One more than the index in `DATATYPES`, or zero for a derived datatype.
        name: u16,
        flags: u16,
        /// One more than the rank's own number for the layout of a vector with gaps, or zero.
        layout: u16,
    } with {
        SIZED = 1;
        /// Its elements fill their memory from the buffer's address on, with no gaps.
        DENSE = 2;
        /// It holds more than one basic type.
        MIXED = 4;
        /// The count is the sum over an array of counts.
        TOTAL = 8;
        /// The call has such an argument, and it is significant on this rank.
        GIVEN = 16;
    };

    /// A member's collectives on one communicator, up to some count.
    Progress {
        count: u64,
        /// A hash of the calls, roots and operations, which is the same on every member.
        calls: u64,
        /// The same for the groups passed to `MPI_Comm_create`, which may rightly differ.
        groups: u64,
        /// Over all members, these add up to zero if each received the sizes and types that it was sent.
        bytes: u64,
        types: u64,
        /// Those of every [`Round`].
        flags: u16,
    };

    Communicator {
        /// Every member works out the same name, without a message.
        name: u64,
        member: u32,
        size: u32,
        /// The size of an intercommunicator's first group, or zero.
        first_group: u32,
        made_at: u32,
        /// One more than the site that freed it, or zero.
        freed_at: u32,
        flags: u16,
        now: Progress,
        /// As `now` was at the last round number. Running members are likely to have passed the same one last.
        mark: Progress,
    } with {
        WORLD = 1;
        OWN = 2;
        PARENT = 4;
        /// Its channels may lack messages.
        UNCOUNTED = 8;
        /// A collective has failed, and may not have taken place.
        DISTURBED = 16;
    };

    /// One member's call of a collective.
    Round {
        communicator: u64,
        /// Counts the communicator's collectives, from one.
        number: u64,
        /// [`Progress::calls`] without this one.
        calls_before: u64,
        /// Its share of [`Progress::bytes`] and [`Progress::types`].
        bytes: u64,
        types: u64,
        /// A hash of the members of the group that was passed, or zero.
        group: u64,
        group_size: u32,
        site: u32,
        /// A rank in its own group.
        root: i32,
        /// Calls that match each other have the same.
        call: u16,
        /// One more than the index in `OPERATORS`, or `OWN_OPERATOR`, or zero.
        operator: u16,
        flags: u16,
        sent: Amount,
        received: Amount,
    } with {
        ROOTED = 1;
        ROOT_IN_SECOND_GROUP = 2;
        /// Every amount of every member must have the same type signature.
        UNIFORM = 4;
        UNSIZED = 8;
        UNTYPED = 16;
        /// The caller is not in the group that it passed.
        OUTSIDER = 32;
        /// Every member must pass `MPI_IN_PLACE` if one does.
        MAY_BE_IN_PLACE = 64;
        IN_PLACE = 128;
        OWN_OPERATOR = u16::MAX;
    };

    First {
        round: Round,
        /// The number of the latest collective of the same kind.
        last: u64,
    };

    /// The messages to or from one member, with one class of tags.
    Channel {
        communicator: u64,
        begun: u64,
        /// Of receives only.
        completed: u64,
        /// Of the sends that have begun, or the receives that have completed.
        tag_sum: u64,
        /// Of the latest receive that has a number.
        serial: u64,
        peer: u32,
        /// The first.
        tag: i32,
        /// One more than the index of the newest lane.
        lanes: u32,
        last_site: u32,
        thread: u16,
        flags: u16,
    } with {
        RECEIVES = 1;
        MIXED_TAGS = 2;
        /// The numbers of its messages may differ from those at the other end.
        UNORDERED = 4;
    };

    /// A channel's messages of one site and datatype. Empty messages are left out, since they match any type.
    Lane {
        /// Of the first.
        amount: Amount,
        count: u64,
        /// The lowest and highest number among them.
        first: u64,
        last: u64,
        site: u32,
        /// As [`Channel::lanes`].
        next: u32,
    };

    /// A request, or what a blocking call waits for.
    Operation {
        /// Zero in an unused entry.
        kind: u16,
        flags: u16,
        /// One more than the index of the thread whose blocking call it is, or zero.
        thread: u16,
        site: u32,
        /// The communicator's index, which is stale if it has another name by now.
        slot: u32,
        communicator: u64,
        /// A member, or [`ANY`].
        peer: i32,
        tag: i32,
        channel: u32,
        /// One more than the index of the operation that shares its request.
        partner: u32,
        /// Among the channel's messages, or the communicator's collectives.
        number: u64,
        /// Orders the rank's operations by when they began.
        serial: u64,
        request: u64,
        /// Where the program had the request written.
        variable: u64,
        buffer: u64,
        /// For a send, a checksum of the buffer. For a receive, the bytes that it can take before it reaches another.
        watch: u64,
        /// The site of the operation that has that other buffer.
        rival: u32,
        amount: Amount,
    } with {
        SEND = 1;
        RECEIVE = 2;
        PROBE = 3;
        COLLECTIVE = 4;
        /// It is complete from the start, as with `MPI_PROC_NULL`.
        EMPTY = 5;
        /// There is no telling what it waits for.
        OTHER = 6;
        /// A probe has taken the message, and `MPI_Mrecv` has yet to name a datatype. `watch` is its size.
        MATCHED = 7;

        ACTIVE = 1;
        PERSISTENT = 2;
        /// A send that never waits for its receiver.
        BUFFERED = 4;
        CANCELLED = 8;
        /// Another operation has had the same request at the same time.
        AMBIGUOUS = 16;
        TRACED = 32;
        /// `watch` is in use.
        WATCHED = 64;
        FULL_CHECKSUM = 128;
        /// It was begun within another call, perhaps by the library itself.
        NESTED = 256;
        /// Its status cannot be trusted.
        STATUSLESS = 512;
        /// A probe that has taken a message, whose handle is in `request`.
        MATCHES = 1024;
    };

    /// The rank has begun an operation, or has waited for one to complete.
    Step {
        communicator: u64,
        number: u64,
        site: u32,
        channel: u32,
        /// As [`Operation::kind`].
        kind: u16,
        is_end: u16,
    };

    /// Something wrong that a rank can see by itself.
    Incident {
        kind: u16,
        site: u32,
        /// One more than the site of the call that it conflicts with, or zero.
        other: u32,
        /// The library's words for an error, ended by a NUL unless they fill it.
        text: [[u8; 32]; 2],
    } with {
        SEND_BUFFER_CHANGED = 1;
        BUFFERS_OVERLAP = 2;
        OUTSIDE_EPOCH = 3;
        EPOCH_LEFT_OPEN = 4;
        GROUP_NOT_SUBSET = 5;
        ERROR_RETURNED = 6;
    };
}

impl Amount {
    #[inline(always)]
    pub fn bytes(&self) -> Option<u64> {
        (self.count == 0 || self.flags & Self::SIZED != 0).then(|| self.count.wrapping_mul(self.size))
    }
}

impl Communicator {
    /// The members that the ranks in a call's arguments stand for.
    #[inline(always)]
    pub fn peers(&self) -> Range<u32> {
        match self.first_group {
            0 => 0..self.size,
            first if self.member < first => first..self.size,
            first => 0..first,
        }
    }

    #[inline(always)]
    pub fn peer(&self, rank: i32) -> Option<u32> {
        self.peers().nth(usize::try_from(rank).ok()?)
    }
}

impl Operation {
    #[inline(always)]
    pub fn has(&self, flags: u16) -> bool {
        self.flags & flags != 0
    }

    #[inline(always)]
    pub fn is_wildcard(&self) -> bool {
        self.peer == ANY || self.tag == ANY
    }
}

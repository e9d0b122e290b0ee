//! Who sends what to whom in a collective.
//!
//! Each pair of members has a weight. A member adds the weighted sizes of what it sends, and subtracts those of what it
//! receives, so the sums of all members cancel if every pair agrees. The weights of a range of members add up to a
//! difference of two hashes, so only the calls with arrays of counts need a loop.

use core::ops::Range;

use super::checker::Checker;
use super::index::mix;
use super::objects::Kind;
use super::records::{Amount, Communicator, Round};
use crate::calls::{Call, Invocation};

/// Where one side of a call has its counts and datatypes.
#[derive(Clone, Copy)]
enum Side {
    /// One count for every peer.
    One(usize, usize),
    /// An array of counts.
    Counts(usize, usize),
    /// Arrays of both.
    Types(usize, usize),
    /// The caller's own entry in an array of counts, for every peer.
    Own(usize, usize),
}

#[derive(Clone, Copy, PartialEq)]
enum Shape {
    FromRoot,
    ToRoot,
    AllToAll,
}

struct Arguments {
    shape: Shape,
    sent: Side,
    received: Side,
    /// What is sent if the buffer is `MPI_IN_PLACE`, or received for a scatter.
    in_place: Side,
    operator: Option<usize>,
}

#[inline(always)]
fn arguments(call: Call) -> Option<Arguments> {
    use Shape::*;
    use Side::*;
    let (shape, sent, received, in_place, operator) = match call {
        Call::Bcast => (FromRoot, One(1, 2), One(1, 2), One(1, 2), None),
        Call::Scatter => (FromRoot, One(1, 2), One(4, 5), One(1, 2), None),
        Call::Scatterv => (FromRoot, Counts(1, 3), One(5, 6), Own(1, 3), None),
        Call::Gather => (ToRoot, One(1, 2), One(4, 5), One(4, 5), None),
        Call::Gatherv => (ToRoot, One(1, 2), Counts(4, 6), Own(4, 6), None),
        Call::Reduce => (ToRoot, One(2, 3), One(2, 3), One(2, 3), Some(4)),
        Call::Allgather | Call::Alltoall => (AllToAll, One(1, 2), One(4, 5), One(4, 5), None),
        Call::Allgatherv => (AllToAll, One(1, 2), Counts(4, 6), Own(4, 6), None),
        Call::Alltoallv => (AllToAll, Counts(1, 3), Counts(5, 7), Counts(5, 7), None),
        Call::Alltoallw => (AllToAll, Types(1, 3), Types(5, 7), Types(5, 7), None),
        Call::Reduce_scatter => (AllToAll, Counts(2, 3), Own(2, 3), Counts(2, 3), Some(4)),
        Call::Allreduce | Call::Scan | Call::Exscan | Call::Reduce_scatter_block => {
            (AllToAll, One(2, 3), One(2, 3), One(2, 3), Some(4))
        }
        _ => return None,
    };
    Some(Arguments { shape, sent, received, in_place, operator })
}

/// The weight of the messages from each of `senders` to each of `receivers`.
#[inline(always)]
pub fn weight(senders: Range<u32>, receivers: Range<u32>) -> u64 {
    let sum = |range: Range<u32>, salt: u64| {
        mix(u64::from(range.end) | salt).wrapping_sub(mix(u64::from(range.start) | salt))
    };
    sum(senders, 0).wrapping_mul(sum(receivers, 1 << 32))
}

impl Checker {
    /// Fills in the root, the operator and the amounts. Arguments that mean nothing on this rank are never read.
    #[inline(always)]
    pub fn describe_transfers(&mut self, call: &Invocation, communicator: &Communicator, round: &mut Round) {
        let blocking = call.call.blocking();
        let Some(Arguments { shape, mut sent, mut received, in_place, operator }) = arguments(blocking) else { return };
        let (member, is_inter) = (communicator.member, communicator.first_group != 0);
        let root = if shape == Shape::AllToAll { None } else { Some(call.int(blocking.arity() - 2)) };
        if is_inter && root == Some(self.abi.proc_null) {
            return;
        }
        if let Some(argument) = operator {
            let known = self.own.objects.get(Kind::Operator, call.handle(argument)).map_or(0, |it| it.slot as u16);
            round.operator = if known == 0 { Round::OWN_OPERATOR } else { known };
        }
        // The two groups of an intercommunicator split the result in different ways.
        if is_inter && matches!(blocking, Call::Reduce_scatter | Call::Reduce_scatter_block) {
            return;
        }
        let (mut receivers, mut senders) = (communicator.peers(), communicator.peers());
        if let Some(rank) = root {
            let root = if is_inter && rank == self.abi.root { Some(member) } else { communicator.peer(rank) };
            let first_group = root.filter(|&root| root >= communicator.first_group).map(|_| communicator.first_group);
            round.root = root.map_or(rank, |root| (root - first_group.unwrap_or(0)) as i32);
            round.flags |= Round::ROOTED | if first_group > Some(0) { Round::ROOT_IN_SECOND_GROUP } else { 0 };
            let Some(root) = root else { return round.flags |= Round::UNSIZED };
            let with_others = if member == root { communicator.peers() } else { 0..0 };
            let with_root = if member == root && is_inter { 0..0 } else { root..root + 1 };
            (receivers, senders) =
                if shape == Shape::FromRoot { (with_others, with_root) } else { (with_root, with_others) };
        }
        let is_in_place = |buffer: usize| !is_inter && call.arguments[buffer] == self.abi.in_place;
        match blocking {
            Call::Scatter if !receivers.is_empty() && is_in_place(3) => received = in_place,
            Call::Scatterv if !receivers.is_empty() && is_in_place(4) => received = in_place,
            _ if shape != Shape::FromRoot && !senders.is_empty() && is_in_place(0) => sent = in_place,
            _ => {}
        }
        if shape == Shape::AllToAll && !is_inter && !matches!(blocking, Call::Scan | Call::Exscan) {
            round.flags |= Round::MAY_BE_IN_PLACE | if is_in_place(0) { Round::IN_PLACE } else { 0 };
        }
        let is_rooted_v = matches!(blocking, Call::Gatherv | Call::Scatterv);
        if !is_inter && !is_rooted_v && matches!((sent, received), (Side::One(..), Side::One(..))) {
            round.flags |= Round::UNIFORM;
        }
        let own = member..member + 1;
        round.sent = self.add_side(call, sent, member, receivers, round, |peers| weight(own.clone(), peers));
        round.received =
            self.add_side(call, received, member, senders, round, |peers| weight(peers, own.clone()).wrapping_neg());
    }

    #[inline(always)]
    fn add_side(
        &mut self,
        call: &Invocation,
        side: Side,
        member: u32,
        peers: Range<u32>,
        round: &mut Round,
        weight_of: impl Fn(Range<u32>) -> u64,
    ) -> Amount {
        let amount = match side {
            _ if peers.is_empty() => return Amount::default(),
            Side::One(count, datatype) => self.amount(call.count(count), call.handle(datatype)),
            Side::Own(counts, datatype) => self.amount(count_in(call, counts, member), call.handle(datatype)),
            Side::Counts(..) | Side::Types(..) => return self.add_arrays(call, side, peers, round, weight_of),
        };
        round.add(amount, weight_of(peers));
        amount
    }

    fn add_arrays(
        &mut self,
        call: &Invocation,
        side: Side,
        peers: Range<u32>,
        round: &mut Round,
        weight_of: impl Fn(Range<u32>) -> u64,
    ) -> Amount {
        let (Side::Counts(counts, types)
        | Side::Types(counts, types)
        | Side::One(counts, types)
        | Side::Own(counts, types)) = side;
        let has_types = matches!(side, Side::Types(..));
        let common = if has_types { Amount::default() } else { self.amount(0, call.handle(types)) };
        let mut total = Amount { flags: common.flags | Amount::GIVEN | Amount::TOTAL, ..common };
        for (rank, peer) in (0..).zip(peers) {
            let amount = match count_in(call, counts, rank) {
                0 => continue,
                count @ 1.. if has_types && call.arguments[types] != 0 => {
                    // SAFETY: the array has a datatype for each peer.
                    self.amount(count, unsafe { call.handle_in(types, rank as usize) })
                }
                count @ 1.. => Amount { count: count as u64, ..common },
                _ => Amount { count: 1, ..Amount::default() },
            };
            round.add(amount, weight_of(peer..peer + 1));
            total.count = total.count.wrapping_add(amount.count);
        }
        total
    }
}

/// Negative if there is no array.
#[inline(always)]
fn count_in(call: &Invocation, argument: usize, rank: u32) -> i64 {
    // SAFETY: the array is significant on this rank, so it has a count for each peer.
    if call.arguments[argument] == 0 { -1 } else { unsafe { call.count_in(argument, rank as usize) } }
}

impl Round {
    #[inline(always)]
    fn add(&mut self, amount: Amount, weight: u64) {
        match amount.bytes() {
            None => self.flags |= Self::UNSIZED | Self::UNTYPED,
            Some(0) => {}
            Some(bytes) => {
                self.bytes = self.bytes.wrapping_add(weight.wrapping_mul(bytes));
                self.types = self.types.wrapping_add(weight.wrapping_mul(amount.pattern));
                self.flags |= if amount.pattern == 0 { Self::UNTYPED } else { 0 };
            }
        }
    }
}

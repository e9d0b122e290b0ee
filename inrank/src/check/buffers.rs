//! Buffers that are in use: a send's must not change, and a receive's must not reach another.

use core::ops::Range;

use super::checker::{Checker, SERIAL};
use super::index::mix;
use super::records::{Amount, Incident, Operation};
use crate::c;

/// A buffer of up to this size is read whole. Of a larger one, pieces are read that add up to it.
const SAMPLE_SIZE: usize = 512;
const PIECE_SIZE: usize = 64;
/// The first few buffers of each site are read whole up to this size.
const LARGEST_READ: u64 = 16 << 20;
/// A vector is watched only in the first few calls of a site, and only if it has no more blocks than this.
const MOST_BLOCKS: u64 = 1 << 16;
/// Buffers beyond this many are compared with the others, but not the others with them.
const MOST_CLAIMS: usize = 32;
/// Memory is taken to be readable in regions of this many bits. A device's memory lies in regions of its own.
const REGION_BITS: u32 = 21;
/// `free` may unmap a buffer of this size, and any buffer may be gone after this many operations.
const UNMAPPED_FROM: u64 = 64 << 10;
const LONG_AGO: u64 = 4096;

pub struct Buffers {
    /// The start and end of each buffer in use, and the index of its operation.
    claims: [(u64, u64, u32); MOST_CLAIMS],
    claim_count: usize,
    /// A cache of regions. The lowest bit says whether one is readable, and the next that the entry is in use.
    regions: [u64; 256],
}

/// Blocks of one size at one distance. A buffer without gaps is one block.
#[derive(Clone, Copy)]
struct Blocks {
    start: u64,
    size: u64,
    stride: u64,
    count: u64,
}

impl Checker {
    /// `is_new` is set for the first few calls of a site.
    #[inline(always)]
    pub fn watch_send(&mut self, send: &mut Operation, is_new: bool) {
        let Some(blocks) = self.blocks_of(send).filter(|blocks| blocks.count == 1 || is_new) else { return };
        let memory = blocks.span();
        if self.own.buffers.is_readable(memory.start) && self.own.buffers.is_readable(memory.end - 1) {
            let is_whole = is_new && memory.end - memory.start <= LARGEST_READ;
            send.flags |= Operation::WATCHED | if is_whole { Operation::FULL_CHECKSUM } else { 0 };
            // SAFETY: the library is about to read the same memory, and it is the processor's.
            send.watch = unsafe { blocks.checksum(is_whole) };
        }
    }

    /// The program has not yet been told that the send is complete.
    #[inline(always)]
    pub fn check_send(&mut self, send: &Operation) {
        let Some(blocks) = send.has(Operation::WATCHED).then(|| self.blocks_of(send)).flatten() else { return };
        let memory = blocks.span();
        let age = SERIAL.load(core::sync::atomic::Ordering::Relaxed) - send.serial;
        let may_be_gone = memory.end - memory.start >= UNMAPPED_FROM || age >= LONG_AGO;
        let is_gone = may_be_gone && !(c::can_read(memory.start) && c::can_read(memory.end - 1));
        // SAFETY: the memory was readable, and the program must leave it so until now.
        if is_gone || unsafe { blocks.checksum(send.has(Operation::FULL_CHECKSUM)) } != send.watch {
            self.report(Incident::SEND_BUFFER_CHANGED, send.site, Some(self.site));
        }
    }

    /// Compares the buffer of a send or a receive with those in use, and lists it if it stays in use after the call.
    #[inline(always)]
    pub fn claim_buffer(&mut self, operation: &mut Operation, index: u32, is_new: bool) {
        let is_cheap = |blocks: &Blocks| blocks.count == 1 && operation.kind == Operation::RECEIVE;
        let Some(blocks) = self.blocks_of(operation).filter(|blocks| is_new || is_cheap(blocks)) else { return };
        let memory = blocks.span();
        for &(start, end, other) in self.own.buffers.claims.iter().take(self.own.buffers.claim_count) {
            if start < memory.end && memory.start < end {
                self.keep_claims_apart(operation, blocks, other);
            }
        }
        let buffers = &mut self.own.buffers;
        if operation.thread == 0
            && let Some(entry) = buffers.claims.get_mut(buffers.claim_count)
        {
            *entry = (memory.start, memory.end, index);
            buffers.claim_count += 1;
        }
    }

    /// A receive's count is often only an upper bound, so this notes how long its message must be to reach the other
    /// buffer. Of two receives, it is the one that begins first that could run into the other.
    #[cold]
    fn keep_claims_apart(&self, operation: &mut Operation, ours: Blocks, other: u32) -> Option<()> {
        let slot = self.checks.operations.at(other);
        let (theirs, they_receive) = (self.blocks_of(&slot.get())?, slot.get().kind == Operation::RECEIVE);
        let we_receive = operation.kind == Operation::RECEIVE;
        if they_receive && (!we_receive || theirs.start < ours.start) {
            let bytes = theirs.bytes_before(ours)?;
            slot.update(|other| limit(other, bytes, operation.site));
        } else if we_receive {
            limit(operation, ours.bytes_before(theirs)?, slot.get().site);
        }
        Some(())
    }

    /// `None` if the operation uses no memory, or it is not known which.
    #[inline(always)]
    fn blocks_of(&self, operation: &Operation) -> Option<Blocks> {
        if let Some(Range { start, end }) = memory_of(operation) {
            return Some(Blocks { start, size: end - start, stride: end - start, count: 1 });
        }
        let is_one = operation.amount.count == 1 && operation.buffer != 0;
        let (size, stride) = self.own.shapes.layout(operation.amount.layout).filter(|_| is_one)?;
        let count = operation.amount.size.checked_div(size).filter(|count| (1..=MOST_BLOCKS).contains(count))?;
        operation.buffer.checked_add(count.checked_mul(stride)?)?;
        Some(Blocks { start: operation.buffer, size, stride, count })
    }

    #[inline(always)]
    pub fn check_receive(&mut self, receive: &Operation, bytes: u64) {
        if receive.has(Operation::WATCHED) && bytes > receive.watch {
            self.report(Incident::BUFFERS_OVERLAP, receive.site, Some(receive.rival));
        }
    }

    /// Other operations may use the buffer of this one from now on.
    #[inline(always)]
    pub fn drop_claim(&mut self, index: u32) {
        let buffers = &mut self.own.buffers;
        let count = buffers.claim_count.min(MOST_CLAIMS);
        if let Some(place) = buffers.claims[..count].iter().position(|entry| entry.2 == index) {
            buffers.claims[place] = buffers.claims[count - 1];
            buffers.claim_count = count - 1;
        }
    }
}

/// The two halves of `MPI_Sendrecv` must not share memory either.
#[inline(always)]
pub fn keep_apart(receive: &mut Operation, send: &Operation) {
    if let (Some(ours), Some(theirs)) = (memory_of(receive), memory_of(send))
        && send.kind == Operation::SEND
        && theirs.start < ours.end
        && ours.start < theirs.end
    {
        limit(receive, theirs.start.saturating_sub(ours.start), send.site);
    }
}

fn limit(receive: &mut Operation, bytes: u64, rival: u32) {
    if !receive.has(Operation::WATCHED) || bytes < receive.watch {
        (receive.watch, receive.rival) = (bytes, rival);
        receive.flags |= Operation::WATCHED;
    }
}

/// `None` unless the operation uses every byte of a range that is not empty.
#[inline(always)]
fn memory_of(operation: &Operation) -> Option<Range<u64>> {
    let bytes = operation.amount.bytes().filter(|&bytes| bytes > 0 && operation.amount.flags & Amount::DENSE != 0)?;
    Some(operation.buffer..operation.buffer.checked_add(bytes)?).filter(|_| operation.buffer != 0)
}

impl Blocks {
    #[inline(always)]
    fn block(self, index: u64) -> Range<u64> {
        let start = self.start + index * self.stride;
        start..start + self.size
    }

    #[inline(always)]
    fn span(self) -> Range<u64> {
        self.start..self.block(self.count - 1).end
    }

    /// How many bytes fit into these blocks before one would land in the others.
    fn bytes_before(self, others: Self) -> Option<u64> {
        (0..self.count).find_map(|index| {
            let ours = self.block(index);
            let nearest = ours.start.saturating_sub(others.start) / others.stride;
            let mut theirs = (nearest..others.count).take(2).map(|index| others.block(index));
            let hit = theirs.find(|theirs| theirs.start < ours.end && ours.start < theirs.end)?;
            Some(index * self.size + hit.start.saturating_sub(ours.start))
        })
    }

    /// # Safety
    ///
    /// The blocks must be readable.
    #[inline(always)]
    unsafe fn checksum(self, is_whole: bool) -> u64 {
        // SAFETY: the caller vouches for each block.
        (0..self.count).fold(0, |sum: u64, index| sum.rotate_left(7) ^ unsafe { checksum(self.block(index), is_whole) })
    }
}

impl Buffers {
    #[inline(always)]
    fn is_readable(&mut self, address: u64) -> bool {
        let region = address >> REGION_BITS;
        let entry = &mut self.regions[region as usize % 256];
        if *entry >> 1 != region << 1 | 1 {
            *entry = region << 2 | 2 | u64::from(c::can_read(address));
        }
        *entry & 1 == 1
    }
}

/// # Safety
///
/// The memory must be readable.
unsafe fn checksum(memory: Range<u64>, is_whole: bool) -> u64 {
    let (start, length) = (memory.start as usize, (memory.end - memory.start) as usize);
    let of_piece = |offset: usize, length: usize| {
        let piece = (start + offset) as *const u8;
        // SAFETY: the piece lies within the memory.
        let words = (0..length / 8).map(|index| unsafe { piece.cast::<u64>().add(index).read_unaligned() });
        // SAFETY: as above.
        let rest = (length / 8 * 8..length).map(|index| u64::from(unsafe { piece.add(index).read() }));
        // A change of any one word changes this sum, and so does a change of their order.
        let add = |sum: u64, word: u64| sum.rotate_left(5).wrapping_add(word);
        rest.fold(words.fold(0, add), add)
    };
    if is_whole || length <= SAMPLE_SIZE {
        return of_piece(0, length);
    }
    let last = SAMPLE_SIZE / PIECE_SIZE - 1;
    (0..=last).fold(0, |sum, piece| mix(sum) ^ of_piece((length - PIECE_SIZE) * piece / last, PIECE_SIZE))
}

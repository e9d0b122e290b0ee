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
/// Receives beyond this many are compared with the others, but not the others with them.
const MOST_RECEIVING: usize = 32;
/// Memory is taken to be readable in regions of this many bits. A device's memory lies in regions of its own.
const REGION_BITS: u32 = 21;
/// `free` may unmap a buffer of this size, and any buffer may be gone after this many operations.
const UNMAPPED_FROM: u64 = 64 << 10;
const LONG_AGO: u64 = 4096;

pub struct Buffers {
    /// The start and end of each, and the index of its operation.
    receiving: [(u64, u64, u32); MOST_RECEIVING],
    receiving_count: usize,
    /// A cache of regions. The lowest bit says whether one is readable, and the next that the entry is in use.
    regions: [u64; 256],
}

impl Checker {
    /// `is_new` is set for the first few calls of a site.
    #[inline(always)]
    pub fn watch_send(&mut self, send: &mut Operation, is_new: bool) {
        let Some(memory) = memory_of(send) else { return };
        if self.own.buffers.is_readable(memory.start) && self.own.buffers.is_readable(memory.end - 1) {
            let is_whole = is_new && memory.end - memory.start <= LARGEST_READ;
            send.flags |= Operation::WATCHED | if is_whole { Operation::FULL_CHECKSUM } else { 0 };
            // SAFETY: the library is about to read the same memory, and it is the processor's.
            send.watch = unsafe { checksum(memory, is_whole) };
        }
    }

    /// The program has not yet been told that the send is complete.
    #[inline(always)]
    pub fn check_send(&mut self, send: &Operation) {
        let Some(memory) = memory_of(send).filter(|_| send.has(Operation::WATCHED)) else { return };
        let age = SERIAL.load(core::sync::atomic::Ordering::Relaxed) - send.serial;
        let may_be_gone = memory.end - memory.start >= UNMAPPED_FROM || age >= LONG_AGO;
        let is_gone = may_be_gone && !(c::can_read(memory.start) && c::can_read(memory.end - 1));
        // SAFETY: the memory was readable, and the program must leave it so until now.
        if is_gone || unsafe { checksum(memory, send.has(Operation::FULL_CHECKSUM)) } != send.watch {
            self.report(Incident::SEND_BUFFER_CHANGED, send.site, Some(self.site));
        }
    }

    /// A count is often only an upper bound, so this notes how long a message must be to reach another buffer.
    #[inline(always)]
    pub fn watch_receive(&mut self, receive: &mut Operation, index: u32) {
        let Some(memory) = memory_of(receive) else { return };
        let buffers = &mut self.own.buffers;
        for &(start, end, other) in buffers.receiving.iter().take(buffers.receiving_count) {
            if start < memory.end && memory.start < end {
                let other = self.checks.operations.at(other);
                if start < memory.start {
                    other.update(|other| limit(other, memory.start - start, receive.site));
                } else {
                    limit(receive, start - memory.start, other.get().site);
                }
            }
        }
        if receive.thread == 0
            && let Some(entry) = buffers.receiving.get_mut(buffers.receiving_count)
        {
            *entry = (memory.start, memory.end, index);
            buffers.receiving_count += 1;
        }
    }

    #[inline(always)]
    pub fn check_receive(&mut self, receive: &Operation, bytes: u64) {
        if receive.has(Operation::WATCHED) && bytes > receive.watch {
            self.report(Incident::BUFFERS_OVERLAP, receive.site, Some(receive.rival));
        }
    }

    /// Other receives may use the buffer of this one from now on.
    #[inline(always)]
    pub fn forget_receive(&mut self, index: u32) {
        let buffers = &mut self.own.buffers;
        let count = buffers.receiving_count.min(MOST_RECEIVING);
        if let Some(place) = buffers.receiving[..count].iter().position(|entry| entry.2 == index) {
            buffers.receiving[place] = buffers.receiving[count - 1];
            buffers.receiving_count = count - 1;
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

//! Has a thread finish a system call that our stop cut short after it had moved some of its bytes.
//!
//! The kernel restarts only a call that has done nothing yet. A large `write` to a pipe would return a short count,
//! which many programs never expect. So the thread makes further calls for the rest, and gets the sum as its result.

use std::io::IoSliceMut;
use std::mem::offset_of;

use libc::user_regs_struct;
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use rankrun_protocol::Pid;

use super::{Call, native};
use crate::sys::proc;

const MOST_BUFFERS: u64 = libc::UIO_MAXIOV as u64;

pub struct Transfer {
    /// The call that the program made.
    pub call: Call,
    /// The registers with which it returned.
    cut_short: user_regs_struct,
}

impl Transfer {
    /// If this returns a transfer, resume the thread until its next system call, and then until the end of that.
    pub fn go_on(thread: Pid, call: Call, raw: &user_regs_struct) -> Option<Self> {
        let done = u64::try_from(native::result(raw)).ok().filter(|&done| done > 0)?;
        native::call_again(thread, raw, next_call(thread, call, done)?).ok()?;
        Some(Self { call, cut_short: *raw })
    }

    /// Makes the two calls look like one. `second` has the registers at the end of the second, if it came that far.
    /// Returns the registers as the program knows them, and whether the second call moved anything.
    pub fn end(self, thread: Pid, second: Option<&user_regs_struct>) -> (user_regs_struct, bool) {
        let more = second.map_or(0, |second| native::result(second).max(0));
        (native::return_from_call(thread, &self.cut_short, native::result(&self.cut_short) + more), more > 0)
    }
}

/// If `call` would have moved more than `done` bytes but for our stop, a call that moves more of them.
fn next_call(thread: Pid, call: Call, done: u64) -> Option<Call> {
    let [first, second, third, fourth] = call.arguments;
    let file = || proc::path(thread, &format!("fd/{}", first as i32));
    let is_endless = || {
        std::fs::read_link(file())
            .is_ok_and(|file| ["/dev/zero", "/dev/urandom", "/dev/random"].iter().any(|device| file == **device))
    };
    let waits_for_all = || fourth as i32 == libc::MSG_WAITALL && proc::network::is_stream_socket(&file());
    let on_file =
        |number, [address, length]: [u64; 2], flags| Some(Call { number, arguments: [first, address, length, flags] });
    let rest = || first_unmoved(&[[second, third]], done);
    match call.number {
        number @ (libc::SYS_write | libc::SYS_sendto) => on_file(number, rest()?, fourth),
        libc::SYS_read => on_file(libc::SYS_read, rest().filter(|_| is_endless())?, 0),
        libc::SYS_recvfrom => on_file(libc::SYS_recvfrom, rest().filter(|_| waits_for_all())?, fourth),
        libc::SYS_writev => on_file(libc::SYS_write, first_unmoved(&pairs(thread, second, third)?, done)?, 0),
        libc::SYS_sendmsg => {
            let [list, count] = pairs(thread, second.checked_add(offset_of!(libc::msghdr, msg_iov) as u64)?, 1)?[0];
            on_file(libc::SYS_sendto, first_unmoved(&pairs(thread, list, count)?, done)?, third)
        }
        libc::SYS_getrandom => {
            let [address, length] = first_unmoved(&[[first, second]], done)?;
            Some(Call { number: libc::SYS_getrandom, arguments: [address, length, third, 0] })
        }
        _ => None,
    }
}

/// What is left of the first buffer that `done` bytes do not use up. A buffer is an address and a length.
fn first_unmoved(buffers: &[[u64; 2]], mut done: u64) -> Option<[u64; 2]> {
    for &[address, length] in buffers {
        if done < length {
            return Some([address.checked_add(done)?, length - done]);
        }
        done -= length;
    }
    None
}

/// Reads pairs of words, such as a list of `iovec`. The kernel has just read them, so no file has to be waited for.
fn pairs(thread: Pid, address: u64, count: u64) -> Option<Vec<[u64; 2]>> {
    let mut bytes = vec![0; 16 * count.min(MOST_BUFFERS) as usize];
    let remote = [RemoteIoVec { base: address as usize, len: bytes.len() }];
    process_vm_readv(thread, &mut [IoSliceMut::new(&mut bytes)], &remote).ok().filter(|&read| read == remote[0].len)?;
    let words: Vec<_> = bytes.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word)).collect();
    Some(words.as_chunks().0.to_vec())
}

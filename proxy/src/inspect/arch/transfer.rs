//! Has a thread finish a system call that our stop cut short after it had moved some of its bytes.
//!
//! The kernel restarts only a call that has done nothing yet. A large `write` to a pipe would return a short count,
//! which many programs never expect. So the thread makes further calls for the rest, and gets the sum as its result.

use std::io::IoSliceMut;
use std::mem::offset_of;

use libc::user_regs_struct;
use nix::sys::ptrace::setregs;
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use rankrun_protocol::Pid;

use crate::sys::proc;

/// The length of the `syscall` instruction.
const INSTRUCTION: u64 = 2;
const MOST_BUFFERS: u64 = libc::UIO_MAXIOV as u64;

pub struct Transfer {
    /// The registers with which the call returned.
    cut_short: user_regs_struct,
}

impl Transfer {
    /// If this returns a transfer, resume the thread until its next system call, and then until the end of that.
    pub fn go_on(thread: Pid, raw: &user_regs_struct) -> Option<Self> {
        let (number, [rdi, rsi, rdx, r10]) = next_call(thread, raw)?;
        let (rax, rip) = (number as u64, raw.rip - INSTRUCTION);
        setregs(thread, user_regs_struct { rax, rip, rdi, rsi, rdx, r10, r8: 0, r9: 0, ..outside_system_call(raw) })
            .ok()?;
        Some(Self { cut_short: *raw })
    }

    /// Makes the two calls look like one. `second` has the registers at the end of the second, if it came that far.
    /// Returns the registers as the program knows them, and whether the second call moved anything.
    pub fn end(self, thread: Pid, second: Option<&user_regs_struct>) -> (user_regs_struct, bool) {
        let more = second.map_or(0, |second| (second.rax as i64).max(0) as u64);
        let raw = user_regs_struct { rax: self.cut_short.rax + more, ..self.cut_short };
        let _ = setregs(thread, outside_system_call(&raw));
        (raw, more > 0)
    }
}

/// If the system call that has just returned moved only some of the bytes that it otherwise would have, the number
/// and the arguments of a call that moves more of them.
fn next_call(thread: Pid, raw: &user_regs_struct) -> Option<(i64, [u64; 4])> {
    let done = Some(raw.rax).filter(|&done| done as i64 > 0)?;
    let file = || proc::path(thread, &format!("fd/{}", raw.rdi as i32));
    let is_endless = || {
        std::fs::read_link(file())
            .is_ok_and(|file| ["/dev/zero", "/dev/urandom", "/dev/random"].iter().any(|device| file == **device))
    };
    let waits_for_all = || raw.r10 as i32 == libc::MSG_WAITALL && proc::network::is_stream_socket(&file());
    let on_file = |number, [address, length]: [u64; 2], flags| Some((number, [raw.rdi, address, length, flags]));
    let rest = || first_unmoved(&[[raw.rsi, raw.rdx]], done);
    match raw.orig_rax as i64 {
        number @ (libc::SYS_write | libc::SYS_sendto) => on_file(number, rest()?, raw.r10),
        libc::SYS_read => on_file(libc::SYS_read, rest().filter(|_| is_endless())?, 0),
        libc::SYS_recvfrom => on_file(libc::SYS_recvfrom, rest().filter(|_| waits_for_all())?, raw.r10),
        libc::SYS_writev => on_file(libc::SYS_write, first_unmoved(&pairs(thread, raw.rsi, raw.rdx)?, done)?, 0),
        libc::SYS_sendmsg => {
            let [list, count] = pairs(thread, raw.rsi.checked_add(offset_of!(libc::msghdr, msg_iov) as u64)?, 1)?[0];
            on_file(libc::SYS_sendto, first_unmoved(&pairs(thread, list, count)?, done)?, raw.rdx)
        }
        libc::SYS_getrandom => {
            let [address, length] = first_unmoved(&[[raw.rdi, raw.rsi]], done)?;
            Some((libc::SYS_getrandom, [address, length, raw.rdx, 0]))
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

/// Keeps the kernel from beginning or restarting the system call that a thread is stopped at.
fn outside_system_call(raw: &user_regs_struct) -> user_regs_struct {
    user_regs_struct { orig_rax: u64::MAX, ..*raw }
}

//! Starting ranks with `clone(CLONE_VM)`, several at once.
//!
//! `fork` costs more the larger the proxy is. `posix_spawn` cannot set a parent-death signal, a
//! tracer or a binding, and waits for each `exec` in turn, which leaves all other cores idle. A child
//! runs in our memory until it executes, beside us, so it must neither allocate nor touch `errno`.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_ulong, c_void};
use std::os::fd::RawFd;
use std::ptr;
use std::rc::Rc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};

use nix::errno::Errno;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::sys::{ptrace, signal::Signal};
use nix::unistd::Pid;

use super::raw::syscall;

/// Where a rank finds its PMI socket: one digit, as `dash` requires, and not the 3 or 9 that
/// scripts like to take.
pub const PMI_FD: RawFd = 6;
/// Room for a signal handler too, should one run in the moment before `exec`.
const STACK: usize = 64 << 10;

pub struct Command {
    pub path: CString,
    pub args: Vec<CString>,
    pub env: Vec<Arc<CStr>>,
    pub directory: Option<CString>,
    /// These and `pmi` may be closed as soon as [`begin`] returns.
    pub stdio: [RawFd; 3],
    pub pmi: Option<RawFd>,
    /// The soft and hard limits on descriptors from before we raised ours.
    pub descriptor_limit: [u64; 2],
    pub cpus: Option<Vec<usize>>,
    /// A mode and nodes for `set_mempolicy`.
    pub memory: Option<(c_int, Vec<usize>)>,
    /// Leave the rank stopped, untraced, before its first instruction.
    pub hold: bool,
    /// Otherwise the rank leads only a process group, in our session.
    pub own_session: bool,
}

/// The step that the child could not take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Create,
    Directory,
    Bind,
    Hold,
    Execute,
}

pub type Failure = (Step, Errno);

/// A child that may not have executed yet. Dropping it waits for that, since the child uses its memory.
pub struct Pending {
    pid: Pid,
    shared: Rc<Shared>,
    _stack: Vec<u128>,
}

/// What the child reads and writes, all made beforehand.
struct Shared {
    command: Command,
    argv: Vec<*const c_char>,
    /// For a file that has no `#!`.
    shell_argv: Vec<*const c_char>,
    envp: Vec<*const c_char>,
    cpus: Option<Vec<c_ulong>>,
    memory: Option<(c_int, Vec<c_ulong>)>,
    parent: Pid,
    /// The kernel clears this when the child has executed or exited.
    borrowed: AtomicU32,
    failure: OnceLock<Failure>,
}

/// The rank leads a new process group, and is killed if the calling thread ends. With `more`, the caller
/// has others to begin before it waits for this one.
pub fn begin(command: Command, more: bool) -> Result<Pending, Failure> {
    fn pointers<'a>(texts: impl Iterator<Item = &'a CStr>) -> Vec<*const c_char> {
        texts.map(CStr::as_ptr).chain([ptr::null()]).collect()
    }
    let args = || command.args.iter().map(CString::as_c_str);
    let shared = Rc::new(Shared {
        argv: pointers(args()),
        shell_argv: pointers([c"sh", &command.path].into_iter().chain(args().skip(1))),
        envp: pointers(command.env.iter().map(Arc::as_ref)),
        cpus: command.cpus.as_deref().map(mask),
        memory: command.memory.as_ref().map(|(mode, nodes)| (*mode, mask(nodes))),
        parent: Pid::this(),
        borrowed: AtomicU32::new(1),
        failure: OnceLock::new(),
        command,
    });
    let mut stack = Vec::<u128>::with_capacity(STACK / size_of::<u128>());
    let top = stack.spare_capacity_mut().as_mut_ptr_range().end;
    let clone = |flags| {
        let (argument, unused) = (Rc::as_ptr(&shared).cast_mut().cast(), ptr::null_mut::<c_void>());
        let flags = flags | libc::CLONE_VM | libc::SIGCHLD;
        // SAFETY: `Pending` keeps the stack and `shared` until the child has done with them.
        Errno::result(unsafe { libc::clone(child, top.cast(), flags, argument, unused, unused, &shared.borrowed) })
    };
    // Emulators know only the kind of `clone` that waits.
    let pid = match (more && !is_under_valgrind()).then(|| clone(libc::CLONE_CHILD_CLEARTID)) {
        None | Some(Err(Errno::EINVAL)) => {
            clone(libc::CLONE_VFORK).inspect(|_| shared.borrowed.store(0, Ordering::Release))
        }
        Some(result) => result,
    };
    Ok(Pending { pid: Pid::from_raw(pid.map_err(|errno| (Step::Create, errno))?), shared, _stack: stack })
}

/// Valgrind does not refuse a `clone` that it lacks, but ends the process.
fn is_under_valgrind() -> bool {
    std::env::var("LD_PRELOAD").is_ok_and(|libraries| libraries.contains("vgpreload"))
}

impl Pending {
    pub fn finish(self) -> Result<Pid, Failure> {
        self.await_exec();
        if let Some(&failure) = self.shared.failure.get() {
            let _ = waitpid(self.pid, None);
            return Err(failure);
        }
        if self.shared.command.hold {
            let Ok(WaitStatus::Stopped(..)) = waitpid(self.pid, None) else { return Err((Step::Hold, Errno::ESRCH)) };
            ptrace::detach(self.pid, Signal::SIGSTOP).map_err(|errno| (Step::Hold, errno))?;
        }
        Ok(self.pid)
    }

    fn await_exec(&self) {
        let borrowed = &self.shared.borrowed;
        while borrowed.load(Ordering::Acquire) != 0 {
            // SAFETY: waits on a live word, with no time limit.
            let _ = unsafe { syscall(libc::SYS_futex, [borrowed.as_ptr() as usize, libc::FUTEX_WAIT as usize, 1, 0]) };
        }
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.await_exec();
    }
}

extern "C" fn child(shared: *mut c_void) -> c_int {
    // SAFETY: `begin` passes a `Shared` that outlives our use of it.
    let shared = unsafe { &*shared.cast::<Shared>() };
    let failure = set_up(shared).err().unwrap_or_else(|| (Step::Execute, execute(shared)));
    let _ = shared.failure.set(failure);
    127
}

fn set_up(shared: &Shared) -> Result<(), Failure> {
    let command = &shared.command;
    // SAFETY: each call below takes numbers, and pointers to memory that `Shared` or this frame keeps alive.
    let call = |step, number, args| unsafe { syscall(number, args) }.map(drop).map_err(|errno| (step, errno));
    call(Step::Create, if command.own_session { libc::SYS_setsid } else { libc::SYS_setpgid }, [0; 4])?;
    call(Step::Create, libc::SYS_prctl, [libc::PR_SET_PDEATHSIG as usize, libc::SIGKILL as usize, 0, 0])?;
    // Under Yama this admits the debuggers that the proxy starts. Without Yama it fails harmlessly.
    let _ = call(Step::Create, libc::SYS_prctl, [libc::PR_SET_PTRACER as usize, shared.parent.as_raw() as usize, 0, 0]);
    // Rust ignores SIGPIPE, and an ignored signal would stay so across `exec`.
    let default_action = [0usize; 4];
    call(Step::Create, libc::SYS_rt_sigaction, [libc::SIGPIPE as usize, default_action.as_ptr() as usize, 0, 8])?;
    // The PMI socket comes last, since its place may be one of the other sources.
    for (&source, target) in command.stdio.iter().zip(0..).chain(command.pmi.iter().zip([PMI_FD])) {
        match source == target {
            true => call(Step::Create, libc::SYS_fcntl, [source as usize, libc::F_SETFD as usize, 0, 0])?,
            false => call(Step::Create, libc::SYS_dup3, [source as usize, target as usize, 0, 0])?,
        }
    }
    let limit = command.descriptor_limit.as_ptr() as usize;
    call(Step::Create, libc::SYS_prlimit64, [0, libc::RLIMIT_NOFILE as usize, limit, 0])?;
    if let Some(directory) = &command.directory {
        call(Step::Directory, libc::SYS_chdir, [directory.as_ptr() as usize, 0, 0, 0])?;
    }
    if let Some(cpus) = &shared.cpus {
        call(Step::Bind, libc::SYS_sched_setaffinity, [0, size_of_val(&cpus[..]), cpus.as_ptr() as usize, 0])?;
    }
    if let Some((mode, nodes)) = &shared.memory {
        let bits = 8 * size_of_val(&nodes[..]) + 1;
        call(Step::Bind, libc::SYS_set_mempolicy, [*mode as usize, nodes.as_ptr() as usize, bits, 0])?;
    }
    if command.hold {
        call(Step::Hold, libc::SYS_ptrace, [libc::PTRACE_TRACEME as usize, 0, 0, 0])?;
    }
    Ok(())
}

/// Returns only if that fails.
fn execute(shared: &Shared) -> Errno {
    let execve = |path: &CStr, argv: &[*const c_char]| {
        let args = [path.as_ptr() as usize, argv.as_ptr() as usize, shared.envp.as_ptr() as usize, 0];
        // SAFETY: both lists end with a null, and point to texts that `Shared` keeps alive.
        unsafe { syscall(libc::SYS_execve, args) }.err().unwrap_or(Errno::EINVAL)
    };
    match execve(&shared.command.path, &shared.argv) {
        Errno::ENOEXEC if !is_binary(&shared.command.path) => execve(c"/bin/sh", &shared.shell_argv),
        errno => errno,
    }
}

/// A script without `#!` runs under `sh`, but a program for another processor must not.
fn is_binary(path: &CStr) -> bool {
    let mut magic = [0; 4];
    let open = [libc::AT_FDCWD as usize, path.as_ptr() as usize, (libc::O_RDONLY | libc::O_CLOEXEC) as usize, 0];
    // SAFETY: reads into a buffer of that size. The descriptor goes at `exec` or exit.
    let _ = unsafe {
        syscall(libc::SYS_openat, open).and_then(|fd| syscall(libc::SYS_read, [fd, magic.as_mut_ptr() as usize, 4, 0]))
    };
    magic == *b"\x7fELF"
}

fn mask(bits: &[usize]) -> Vec<c_ulong> {
    const WIDTH: usize = c_ulong::BITS as usize;
    let mut mask = vec![0; bits.iter().max().map_or(1, |last| last / WIDTH + 1)];
    for bit in bits.iter() {
        mask[bit / WIDTH] |= 1 << (bit % WIDTH);
    }
    mask
}

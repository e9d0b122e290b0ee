//! Starting a rank with `clone(CLONE_VM | CLONE_VFORK)`.
//!
//! `fork` costs more the larger the proxy is, and `posix_spawn` cannot set a parent-death signal, a
//! tracer or a binding. The child borrows our memory until it executes, so it must not allocate.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_ulong, c_void};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::ptr;

use nix::errno::Errno;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::sys::{ptrace, signal::Signal};
use nix::unistd::Pid;

/// Where a rank finds its PMI socket: one digit, as `dash` requires, and not the 3 or 9 that
/// scripts like to take.
pub const PMI_FD: RawFd = 6;

pub struct Command<'a> {
    pub path: &'a CStr,
    pub args: Vec<&'a CStr>,
    pub env: Vec<&'a CStr>,
    pub directory: Option<&'a CStr>,
    pub stdio: [BorrowedFd<'a>; 3],
    pub pmi: Option<BorrowedFd<'a>>,
    /// The soft and hard limits on descriptors from before we raised ours.
    pub descriptor_limit: (u64, u64),
    pub cpus: Option<&'a [usize]>,
    /// A mode and nodes for `set_mempolicy`.
    pub memory: Option<(c_int, &'a [usize])>,
    /// Leave the rank stopped, untraced, before its first instruction.
    pub hold: bool,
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

/// What the child reads and writes, all made beforehand.
struct Shared<'a> {
    command: &'a Command<'a>,
    /// `sh`, then the arguments: the second half of the list serves unless the file has no `#!`.
    argv: Vec<*const c_char>,
    envp: Vec<*const c_char>,
    cpus: Option<Vec<c_ulong>>,
    memory: Option<(c_int, Vec<c_ulong>)>,
    parent: libc::pid_t,
    failure: Option<(Step, Errno)>,
}

/// The rank leads a new session, and is killed if the calling thread ends.
pub fn spawn(command: &Command) -> Result<Pid, (Step, Errno)> {
    let pointers = |head: &[&CStr], rest: &[&CStr]| -> Vec<_> {
        head.iter().chain(rest).map(|text| text.as_ptr()).chain([ptr::null()]).collect()
    };
    let mut shared = Shared {
        command,
        argv: pointers(&[c"sh"], &command.args),
        envp: pointers(&[], &command.env),
        cpus: command.cpus.map(mask),
        memory: command.memory.map(|(mode, nodes)| (mode, mask(nodes))),
        parent: Pid::this().as_raw(),
        failure: None,
    };
    // Room for a signal handler too, should one run in the moment before `exec`.
    let mut stack = std::mem::MaybeUninit::<[u128; 4096]>::uninit();
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
    // SAFETY: this thread sleeps until the child has executed or exited, so the stack and `shared`
    // outlive the child's use of them, and nothing else touches them meanwhile.
    let pid = unsafe { libc::clone(child, stack.as_mut_ptr().add(1).cast(), flags, (&raw mut shared).cast()) };
    let pid = Pid::from_raw(Errno::result(pid).map_err(|errno| (Step::Create, errno))?);
    if let Some(failure) = shared.failure {
        let _ = waitpid(pid, None);
        return Err(failure);
    }
    if command.hold {
        let Ok(WaitStatus::Stopped(..)) = waitpid(pid, None) else { return Err((Step::Hold, Errno::ESRCH)) };
        ptrace::detach(pid, Signal::SIGSTOP).map_err(|errno| (Step::Hold, errno))?;
    }
    Ok(pid)
}

extern "C" fn child(shared: *mut c_void) -> c_int {
    // SAFETY: `spawn` passes its own `Shared`, and sleeps while we use it.
    let shared = unsafe { &mut *shared.cast::<Shared>() };
    let step = become_rank(shared);
    shared.failure = Some((step, Errno::last()));
    127
}

/// Returns only if a step fails, with `errno` still telling why.
fn become_rank(shared: &mut Shared) -> Step {
    let command = shared.command;
    let (rlim_cur, rlim_max) = command.descriptor_limit;
    // SAFETY: each is a plain system call on descriptors, and on memory that `Shared` keeps alive.
    unsafe {
        libc::setsid();
        libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as c_ulong);
        // Under Yama this admits the debuggers that the proxy starts. Without Yama it fails harmlessly.
        libc::prctl(libc::PR_SET_PTRACER, shared.parent as c_ulong);
        // Rust ignores SIGPIPE, and an ignored signal would stay so across `exec`.
        libc::signal(libc::SIGPIPE, libc::SIG_DFL);
        // The PMI socket comes last, since its place may be one of the other sources.
        for (source, target) in command.stdio.iter().zip(0..).chain(command.pmi.iter().zip([PMI_FD])) {
            let source = source.as_raw_fd();
            let result =
                if source == target { libc::fcntl(source, libc::F_SETFD, 0) } else { libc::dup2(source, target) };
            if result < 0 {
                return Step::Create;
            }
        }
        libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur, rlim_max });
        if command.directory.is_some_and(|directory| libc::chdir(directory.as_ptr()) < 0) {
            return Step::Directory;
        }
        if let Some(cpus) = &shared.cpus
            && libc::syscall(libc::SYS_sched_setaffinity, 0, size_of_val(&cpus[..]), cpus.as_ptr()) < 0
        {
            return Step::Bind;
        }
        if let Some((mode, nodes)) = &shared.memory
            && libc::syscall(libc::SYS_set_mempolicy, *mode, nodes.as_ptr(), 8 * size_of_val(&nodes[..]) + 1) < 0
        {
            return Step::Bind;
        }
        if command.hold && libc::ptrace(libc::PTRACE_TRACEME, 0, 0, 0) < 0 {
            return Step::Hold;
        }
        libc::execve(command.path.as_ptr(), shared.argv[1..].as_ptr(), shared.envp.as_ptr());
        if Errno::last() == Errno::ENOEXEC && !is_binary(command.path) {
            shared.argv[1] = command.path.as_ptr();
            libc::execve(c"/bin/sh".as_ptr(), shared.argv.as_ptr(), shared.envp.as_ptr());
        }
    }
    Step::Execute
}

/// A script without `#!` runs under `sh`, but a program for another processor must not.
fn is_binary(path: &CStr) -> bool {
    let mut magic = [0; 4];
    // SAFETY: reads into a buffer of that size. The descriptor goes at `exec` or exit.
    unsafe { libc::read(libc::open(path.as_ptr(), libc::O_RDONLY | libc::O_CLOEXEC), magic.as_mut_ptr().cast(), 4) };
    Errno::ENOEXEC.set();
    magic == *b"\x7fELF"
}

fn mask(bits: &[usize]) -> Vec<c_ulong> {
    const WIDTH: usize = c_ulong::BITS as usize;
    let mut mask = vec![0; bits.iter().max().map_or(1, |last| last / WIDTH + 1)];
    bits.iter().for_each(|bit| mask[bit / WIDTH] |= 1 << (bit % WIDTH));
    mask
}

//! What the node allows a debugger: whether it has the tool, and whether the kernel lets it attach.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use nix::sys::signal::{self, Signal};
use nix::unistd::{self, AccessFlags, Pid};
use rankrun_protocol::debug::{Hold, Refusal, Tool};
use rankrun_protocol::stack::Fatal;

use crate::inspect::permission;
use crate::sys::proc::{self, Stat, Status};

/// Looks on the rank's `PATH` first: a gdb that the user loaded as a module is not on a login's.
pub fn find(tool: Tool, pid: Pid) -> Option<PathBuf> {
    let paths = [proc::environment(pid).remove(OsStr::new("PATH")), std::env::var_os("PATH")];
    let directories = paths.iter().flatten().flat_map(std::env::split_paths).filter(|path| path.is_absolute());
    rankrun_link::find_program(tool.name(), Some(&std::env::join_paths(directories).ok()?), Path::new("/")).ok()
}

/// Finds the refusals that can be known without trying.
pub fn check_attachable(pid: Pid) -> Result<(), Refusal> {
    if !Stat::of(pid).is_some_and(|stat| stat.is_alive()) {
        return Err(Refusal::NotRunning);
    }
    permission::check(pid).map_err(Refusal::CannotTrace)
}

/// Under Yama, lets any process of our user trace this one, or none again. A helper that a second
/// login started is no ancestor of the proxy.
#[allow(unsafe_code)]
pub fn admit_debuggers(admit: bool) {
    // SAFETY: takes only integers. Without Yama it fails, and is not needed.
    unsafe { libc::prctl(libc::PR_SET_PTRACER, if admit { libc::PR_SET_PTRACER_ANY } else { 0 }) };
}

pub fn tracer_of(pid: Pid) -> Option<Pid> {
    Status::of(pid)?.tracer()
}

/// Whether the tracer is in the process group `group`, as it is also when `gdb` is a site's script.
pub fn is_traced_under(pid: Pid, group: Pid) -> bool {
    tracer_of(pid).is_some_and(|tracer| unistd::getpgid(Some(tracer)) == Ok(group))
}

pub fn directory_of(pid: Pid) -> Option<PathBuf> {
    proc::working_directory(pid).filter(|path| unistd::access(path, AccessFlags::X_OK).is_ok())
}

/// A process that has just ended is no error.
pub fn signal(pid: Pid, signal: Signal) {
    let _ = signal::kill(pid, signal);
}

/// Undoes a SIGSTOP of ours. A crashed thread gets back the signal that was kept from it.
#[allow(unsafe_code)]
pub fn resume(pid: Pid, hold: Option<Hold>) {
    if let Some(Hold::Crashed { thread, cause: Fatal::Signal(signal) }) = hold {
        // SAFETY: takes only integers.
        unsafe { libc::syscall(libc::SYS_tgkill, pid.as_raw(), thread, signal) };
    }
    signal(pid, Signal::SIGCONT);
}

pub fn signal_group(group: Pid, signal: Signal) {
    let _ = signal::killpg(group, signal);
}

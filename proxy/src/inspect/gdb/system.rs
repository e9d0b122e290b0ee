//! What the node allows a debugger: whether it has the tool, and whether the kernel lets it attach.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use nix::sys::signal::{self, Signal};
use nix::unistd::{self, AccessFlags, Pid};
use rankrun_protocol::debug::{Hold, Refusal, Tool};

use crate::sys::procfs::{Status, yama_scope};

/// Looks on the rank's `PATH` first: a gdb that the user loaded as a module is not on a login's.
pub fn find(tool: Tool, pid: Pid) -> Option<PathBuf> {
    let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
    let of_rank = environment.split(|&byte| byte == 0).find_map(|entry| entry.strip_prefix(b"PATH="));
    let paths: [Option<OsString>; 2] = [of_rank.map(|path| OsStr::from_bytes(path).into()), std::env::var_os("PATH")];
    let directories = paths.iter().flatten().flat_map(std::env::split_paths).filter(|path| path.is_absolute());
    directories
        .map(|directory| directory.join(tool.name()))
        .find(|path| path.is_file() && unistd::access(path, AccessFlags::X_OK).is_ok())
}

/// Finds the refusals that can be known without trying.
pub fn check_attachable(pid: Pid) -> Result<(), Refusal> {
    if let Some(tracer) = tracer_of(pid) {
        let status = Status::of(tracer.as_raw());
        let name = status.as_ref().map_or("a debugger", Status::name);
        return Err(Refusal::Traced { by: format!("{name} (pid {tracer})") });
    }
    // Opening this file takes the same permission as attaching does.
    match fs::File::open(format!("/proc/{pid}/mem")) {
        Ok(_) => Ok(()),
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Err(Refusal::Forbidden { yama: yama_scope() }),
        Err(_) => Err(Refusal::NotRunning),
    }
}

/// Under Yama, lets any process of our user trace this one, or none again. A helper that a second
/// login started is no ancestor of the proxy.
#[allow(unsafe_code)]
pub fn admit_debuggers(admit: bool) {
    // SAFETY: takes only integers. Without Yama it fails, and is not needed.
    unsafe { libc::prctl(libc::PR_SET_PTRACER, if admit { libc::PR_SET_PTRACER_ANY } else { 0 }) };
}

pub fn tracer_of(pid: Pid) -> Option<Pid> {
    Status::of(pid.as_raw())?.tracer().map(Pid::from_raw)
}

/// Whether the tracer is in the process group `group`, as it is also when `gdb` is a site's script.
pub fn is_traced_under(pid: Pid, group: Pid) -> bool {
    tracer_of(pid).is_some_and(|tracer| unistd::getpgid(Some(tracer)) == Ok(group))
}

pub fn directory_of(pid: Pid) -> Option<PathBuf> {
    fs::read_link(format!("/proc/{pid}/cwd")).ok().filter(|path| unistd::access(path, AccessFlags::X_OK).is_ok())
}

/// The number on the line that starts with `key`, in a file such as `/proc/meminfo`.
pub fn number_after(table: &[u8], key: &str) -> Option<u64> {
    String::from_utf8_lossy(table)
        .lines()
        .find_map(|line| line.strip_prefix(key))?
        .split_whitespace()
        .next()?
        .parse()
        .ok()
}

/// A process that has just ended is no error.
pub fn signal(pid: Pid, signal: Signal) {
    let _ = signal::kill(pid, signal);
}

/// Undoes a SIGSTOP of ours. A crashed thread gets back the signal that was kept from it.
#[allow(unsafe_code)]
pub fn resume(pid: Pid, hold: Option<Hold>) {
    if let Some(Hold::Crashed { thread, signal }) = hold {
        // SAFETY: takes only integers.
        unsafe { libc::syscall(libc::SYS_tgkill, pid.as_raw(), thread, signal) };
    }
    signal(pid, Signal::SIGCONT);
}

pub fn signal_group(group: Pid, signal: Signal) {
    let _ = signal::killpg(group, signal);
}

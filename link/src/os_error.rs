//! The system's errors in words for a user.

use std::io;

use nix::errno::Errno;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

/// The system's words for an error, without its number. An error that comes from a limit names that limit.
///
/// `EAGAIN` is taken to mean that no process or thread could start. From a descriptor it only means
/// "try again", which is never reported to a user.
pub fn reason(error: &io::Error) -> String {
    let Some(errno) = error.raw_os_error().map(Errno::from_raw) else { return error.to_string() };
    let limit = |resource| getrlimit(resource).ok().map(|(soft, _)| soft).filter(|&soft| soft != RLIM_INFINITY);
    match errno {
        Errno::EAGAIN => match limit(Resource::RLIMIT_NPROC) {
            Some(limit) => format!("no more processes or threads can start (ulimit -u is {limit})"),
            None => "no more processes or threads can start (see the control group's pids.max)".into(),
        },
        Errno::EMFILE => match limit(Resource::RLIMIT_NOFILE) {
            Some(limit) => format!("{} (ulimit -n is {limit})", errno.desc()),
            None => errno.desc().into(),
        },
        _ => errno.desc().into(),
    }
}

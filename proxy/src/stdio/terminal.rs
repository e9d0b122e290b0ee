//! The pseudo-terminal that is a rank's stdout under `--pty`, so that C's stdio writes each line at once.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use nix::fcntl::OFlag;
use nix::pty::{grantpt, posix_openpt, ptsname_r, unlockpt};
use nix::sys::stat::Mode;
use nix::sys::termios::{OutputFlags, SetArg, tcgetattr, tcsetattr};

/// Most tools start the pager that `PAGER` names. The others override it, or a setting in a tool's own files.
const PAGERS: [&str; 7] = ["PAGER", "GIT_PAGER", "MANPAGER", "SYSTEMD_PAGER", "PSQL_PAGER", "AWS_PAGER", "BAT_PAGER"];

pub struct Terminal {
    pub ours: OwnedFd,
    pub theirs: OwnedFd,
    /// The path of the rank's end.
    pub name: PathBuf,
}

impl Terminal {
    /// Opens a terminal that passes bytes unchanged, without adding carriage returns.
    pub fn open() -> nix::Result<Self> {
        let flags = OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC;
        let ours = posix_openpt(flags)?;
        grantpt(&ours)?;
        unlockpt(&ours)?;
        let name = PathBuf::from(ptsname_r(&ours)?);
        let theirs = nix::fcntl::open(&name, flags, Mode::empty())?;
        let mut modes = tcgetattr(&theirs)?;
        modes.output_flags.remove(OutputFlags::OPOST);
        tcsetattr(&theirs, SetArg::TCSANOW, &modes)?;
        Ok(Self { ours: ours.into(), theirs, name })
    }
}

/// The variables for a rank whose stdout is a terminal. That terminal has no keyboard, so a pager would show its
/// first page and then drop the rest.
pub fn pager_variables() -> impl Iterator<Item = (OsString, OsString)> {
    PAGERS.into_iter().map(|name| (name.into(), "cat".into()))
}

//! The far side of a transport: how a new process finds its link.
//!
//! The first word after [`PEER_FLAG`] names the mode:
//!
//! | Words | The link is |
//! |---|---|
//! | `stdio BUILD [ROLE]` | Descriptors 0 and 1 |
//! | `probe BUILD [ROLE]` | The same, once the starting command has shown that it passes stdin on |
//! | `from-daemon` | The socket that is descriptor 0, with no greeting |
//! | `call OPTIONS` | A connection that this process opens; call [`depart`](super::depart) before exiting |

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::AsFd;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::unistd::{dup2_stdin, dup2_stdout};

use super::bootstrap::greeting::{GO, HandshakeLine, PROBE, STDIO};
use super::bootstrap::search::PEER_FLAG;
use super::callback::{self, CallError, CallbackArgs};
use super::daemon::FROM_DAEMON;
use crate::build_id::build_id;
use crate::endpoint::Endpoint;
use crate::os_error::reason;

#[derive(Debug, thiserror::Error)]
pub enum ArriveError {
    #[error("{PEER_FLAG} is for rankrun's own use")]
    Usage,
    #[error("this rankrun is another build than the one that started it")]
    OtherBuild,
    #[error("the link cannot run over a terminal")]
    Terminal,
    #[error("the link closed before it was used")]
    Closed,
    #[error(transparent)]
    Call(#[from] CallError),
    #[error("cannot set up the link: {}", reason(.0))]
    Io(#[from] io::Error),
}

/// Finds the link to whoever started this process. `args` are the words after `PEER_FLAG`.
pub fn arrive(args: &[OsString]) -> Result<Endpoint, ArriveError> {
    match args {
        [mode, build, ..] if mode == STDIO || mode == PROBE => over_stdio(build == build_id(), mode == PROBE),
        [mode] if mode == FROM_DAEMON => Ok(from_daemon()?),
        [mode, words @ ..] if mode == callback::MODE => {
            Ok(callback::call(CallbackArgs::parse(words).ok_or(ArriveError::Usage)?)?)
        }
        _ => Err(ArriveError::Usage),
    }
}

/// What this process was started for, if not to be a proxy. `args` are the words after `PEER_FLAG`.
pub fn role(args: &[OsString]) -> Option<&str> {
    match args {
        [mode, _, role] if mode == STDIO || mode == PROBE => role.to_str(),
        _ => None,
    }
}

fn from_daemon() -> io::Result<Endpoint> {
    let read = io::stdin().as_fd().try_clone_to_owned()?;
    release_stdio()?;
    // A daemon starts its next proxy ahead of time, so the first message may be days away.
    while poll(&mut [PollFd::new(read.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE) == Err(Errno::EINTR) {}
    Endpoint::of_socket(read)
}

/// From here on, a stray `println!` reaches the console instead of breaking a frame.
fn release_stdio() -> io::Result<()> {
    dup2_stdin(File::open("/dev/null")?)?;
    Ok(dup2_stdout(io::stderr())?)
}

fn over_stdio(same_build: bool, probe: bool) -> Result<Endpoint, ArriveError> {
    let mut read = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut write = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    release_stdio()?;

    // `srun --unbuffered` makes stdout alone a terminal, and one that changes no byte.
    let on_terminal = read.is_terminal() && write.is_terminal();
    let mut say = |line: HandshakeLine| write.write_all(line.text().as_bytes());
    let mut told_to_go = || {
        let mut byte = [0];
        read.read_exact(&mut byte).is_ok() && byte == GO
    };
    if on_terminal {
        say(HandshakeLine::Terminal)?;
        return Err(ArriveError::Terminal);
    }
    if probe && same_build {
        say(HandshakeLine::Probe)?;
        if !told_to_go() {
            say(HandshakeLine::NoStdin)?;
            return Err(ArriveError::Closed);
        }
    }
    say(HandshakeLine::Ready(build_id().into()))?;
    if !same_build {
        return Err(ArriveError::OtherBuild);
    }
    if !told_to_go() {
        return Err(ArriveError::Closed);
    }
    Ok(Endpoint::new(read, write))
}

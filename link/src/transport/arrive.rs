//! The far side of a transport: how a new process finds its link.
//!
//! The first word after [`PEER_FLAG`](super::PEER_FLAG) names the way:
//!
//! | Words | The link is |
//! |---|---|
//! | `stdio BUILD [ERRAND]` | Descriptors 0 and 1 |
//! | `probe BUILD [ERRAND]` | The same, once the starting command has shown that it passes stdin on |
//! | `from-daemon` | The socket that is descriptor 0, with no greeting |
//! | `call OPTIONS` | A line that this process opens; call [`depart`](super::depart) before exiting |

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::AsFd;

use nix::unistd::{dup2_stdin, dup2_stdout};

use super::Endpoint;
use super::callback::{self, CallError, Invitation};
use super::greeting::{GO, PROBE, Remark, STDIO};
use crate::build_id;

pub const FROM_DAEMON: &str = "from-daemon";

#[derive(Debug, thiserror::Error)]
pub enum ArriveError {
    #[error("{} is for rankrun's own use", super::PEER_FLAG)]
    Usage,
    #[error("this rankrun is another build than the one that started it")]
    OtherBuild,
    #[error("the link cannot run over a terminal")]
    Terminal,
    #[error("the link closed before it was used")]
    Closed,
    #[error(transparent)]
    Call(#[from] CallError),
    #[error("cannot set up the link: {0}")]
    Io(#[from] io::Error),
}

/// Finds the link to whoever started this process. `args` are the words after `PEER_FLAG`.
pub fn arrive(args: &[OsString]) -> Result<Endpoint, ArriveError> {
    match args {
        [way, build, ..] if way == STDIO || way == PROBE => over_stdio(build == build_id(), way == PROBE),
        [way] if way == FROM_DAEMON => Ok(from_daemon()?),
        [way, words @ ..] if way == callback::WAY => {
            Ok(callback::call(Invitation::parse(words).ok_or(ArriveError::Usage)?)?)
        }
        _ => Err(ArriveError::Usage),
    }
}

/// What this process was started for, if not to be a proxy. `args` are the words after `PEER_FLAG`.
pub fn errand(args: &[OsString]) -> Option<&str> {
    match args {
        [way, _, errand] if way == STDIO || way == PROBE => errand.to_str(),
        _ => None,
    }
}

fn from_daemon() -> io::Result<Endpoint> {
    let read = io::stdin().as_fd().try_clone_to_owned()?;
    release_stdio()?;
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
    let mut say = |remark: Remark| write.write_all(remark.line().as_bytes());
    let mut told_to_go = || {
        let mut byte = [0];
        read.read_exact(&mut byte).is_ok() && byte == GO
    };
    if on_terminal {
        say(Remark::Terminal)?;
        return Err(ArriveError::Terminal);
    }
    if probe && same_build {
        say(Remark::Probe)?;
        if !told_to_go() {
            say(Remark::NoStdin)?;
            return Err(ArriveError::Closed);
        }
    }
    say(Remark::Ready(build_id().into()))?;
    if !same_build {
        return Err(ArriveError::OtherBuild);
    }
    if !told_to_go() {
        return Err(ArriveError::Closed);
    }
    Ok(Endpoint::new(read, write))
}

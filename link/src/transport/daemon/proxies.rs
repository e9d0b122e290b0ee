//! The proxies that a daemon starts. One is started ahead of its job, because loading the binary and
//! forking keeper and proxy take longer than all the rest of a start.

use std::cell::RefCell;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Stdio;

use tokio::process::{Child, Command};

use crate::transport::bootstrap::search::PEER_FLAG;
use crate::transport::bootstrap::self_copy::own_binary;

/// The word after `PEER_FLAG` for a proxy whose link is the socket on its stdin.
pub const FROM_DAEMON: &str = "from-daemon";

/// A proxy needs no watching: however the daemon ends, the link closes and the proxy cleans up.
pub struct Proxy {
    pub keeper: Child,
    pub link: tokio::net::UnixStream,
}

#[derive(Default)]
pub struct Proxies {
    /// It has been sent nothing, and serves one job like any other proxy.
    idle: RefCell<Option<Proxy>>,
}

impl Proxies {
    /// The idle proxy if it is still alive, or else a new one.
    pub fn take(&self) -> io::Result<Proxy> {
        if let Some(mut proxy) = self.idle.take()
            && matches!(proxy.keeper.try_wait(), Ok(None))
        {
            return Ok(proxy);
        }
        spawn()
    }

    /// Makes sure that a proxy waits for the next job. If none can start, that job tries again and reports why.
    pub fn prepare(&self) {
        self.idle.replace(self.take().ok());
    }

    pub fn end_idle(&self) {
        self.idle.take();
    }
}

fn spawn() -> io::Result<Proxy> {
    let (ours, theirs) = UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    let mut command = Command::new(own_binary());
    command.args([PEER_FLAG, FROM_DAEMON]).stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::piped());
    Ok(Proxy { keeper: command.spawn()?, link: ours.try_into()? })
}

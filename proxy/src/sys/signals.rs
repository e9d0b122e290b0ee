//! Signals as events of a `mio` loop.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use nix::sys::signal::{SigSet, Signal};
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::SignalOnly;

/// The signals that reach the ranks when they are sent to the launcher, a proxy or its keeper.
pub const FORWARDED: [Signal; 6] =
    [Signal::SIGINT, Signal::SIGTERM, Signal::SIGQUIT, Signal::SIGUSR1, Signal::SIGUSR2, Signal::SIGALRM];

pub struct Signals(SignalDelivery<UnixStream, SignalOnly>);

impl Signals {
    /// Catches [`FORWARDED`] and `more`. It also clears the signal mask that we inherited, so that ranks do not inherit
    /// it in turn.
    pub fn new(more: &[Signal], registry: &Registry, token: Token) -> io::Result<Self> {
        let (read, write) = UnixStream::pair()?;
        registry.register(&mut SourceFd(&read.as_raw_fd()), token, Interest::READABLE)?;
        let numbers = FORWARDED.iter().chain(more).map(|&signal| signal as i32);
        let delivery = SignalDelivery::with_pipe(read, write, SignalOnly, numbers)?;
        SigSet::empty().thread_set_mask()?;
        Ok(Self(delivery))
    }

    pub fn take(&mut self) -> Vec<Signal> {
        self.0.pending().filter_map(|number| Signal::try_from(number).ok()).collect()
    }
}

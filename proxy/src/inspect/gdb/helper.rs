//! The far end of the second link that `--proxy` opens: it runs gdb or gdbserver on the proxy beside it.

use std::error::Error;
use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::sync::mpsc;

use mio::{Events, Poll, Waker};
use nix::sys::signal::Signal;
use rankrun_link::length_prefixed;
use rankrun_link::transport::{self, Endpoint};
use rankrun_protocol::debug::{News, Request};
use rankrun_protocol::{ClientId, Instant, Pid};
use rankrun_tree::Clock;
use rankrun_tree::token::Source;

use crate::inspect::gdb::{Debuggers, Found};
use crate::sys::reap;
use crate::sys::signals::Signals;

pub const ROLE: &str = "debug";

/// Each message from the client is the proxy's process id and a request. The helper exits once the client has
/// gone and gdb has let go of the proxy.
pub fn run_role(args: &[OsString]) -> Result<u8, Box<dyn Error>> {
    let Endpoint { read, write, .. } = transport::arrive(args)?;
    let (mut read, mut write) = (File::from(read), File::from(write));
    let (mut poll, mut events) = (Poll::new()?, Events::with_capacity(4));
    let mut debuggers = Debuggers::default();
    // Signals that would end the helper are caught too, because gdb must first detach from the proxy.
    let mut signals = Signals::new(&[Signal::SIGCHLD, Signal::SIGHUP], poll.registry(), Source::Signals.token(0))?;
    let waker = std::sync::Arc::new(Waker::new(poll.registry(), Source::Waker.token(0))?);

    let (sender, requests) = mpsc::sync_channel(16);
    let wake = waker.clone();
    std::thread::Builder::new().spawn(move || {
        let next = || postcard::from_bytes::<(i32, Request)>(&length_prefixed::read(&mut read).ok()??).ok();
        for request in std::iter::from_fn(next).chain([(0, Request::Close)]) {
            let _ = (sender.send(request), wake.wake());
        }
    })?;

    let (mut leaving, clock) = (false, Clock::start());
    while !leaving || !debuggers.is_idle() {
        let deadline = debuggers.deadline().unwrap_or(Instant::MAX);
        rankrun_tree::wait(&mut poll, &mut events, deadline - clock.now())?;
        let now = clock.now();
        let told_to_end = signals.take().iter().any(|signal| [Signal::SIGTERM, Signal::SIGHUP].contains(signal));
        for (pid, request) in requests.try_iter().chain(told_to_end.then_some((0, Request::Close))) {
            leaving |= request == Request::Close;
            debuggers.handle(now, ClientId(0), request, |_| Found::Free(Pid::from_raw(pid)));
        }
        while let Some((pid, status)) = reap::poll_child() {
            if let Some(exit) = reap::exit_of(status) {
                debuggers.reaped(pid, exit);
            }
        }
        debuggers.advance(now, poll.registry());
        while let Some(News::Reply { reply, .. }) = debuggers.poll_news() {
            // If the client has gone, the reading thread notices that.
            let _ = write.write_all(&length_prefixed::frame(&rankrun_link::encode(&reply)));
        }
    }
    Ok(0)
}

//! The far end of the second link that `--proxy` opens: it runs gdb or gdbserver on the proxy beside it.

use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::sync::mpsc;

use mio::{Events, Poll, Waker};
use nix::sys::signal::Signal;
use rankrun_link::transport::{self, Endpoint};
use rankrun_protocol::debug::{News, Request};
use rankrun_protocol::{ClientId, Instant, Pid};
use rankrun_proxy::inspect::gdb::{Debuggers, Found};
use rankrun_proxy::sys::reap;
use rankrun_proxy::sys::signals::Signals;
use rankrun_tree::Clock;
use rankrun_tree::token::Source;

use crate::control;
use crate::terminal::Outcome;

pub const ROLE: &str = "debug";

/// Reads a process id and a request at a time, and leaves when its client has and the proxy is free.
pub fn run_role(args: &[OsString]) -> Outcome {
    let Endpoint { read, write, .. } = transport::arrive(args)?;
    let (mut read, mut write) = (File::from(read), File::from(write));
    let (mut poll, mut events) = (Poll::new()?, Events::with_capacity(4));
    let mut debuggers = Debuggers::default();
    // Signals that would end us are caught as well, since gdb must be seen out first.
    let mut signals = Signals::new(&[Signal::SIGCHLD, Signal::SIGHUP], poll.registry(), Source::Signals.token(0))?;
    let waker = std::sync::Arc::new(Waker::new(poll.registry(), Source::Waker.token(0))?);

    let (sender, requests) = mpsc::sync_channel(16);
    let wake = waker.clone();
    std::thread::Builder::new().spawn(move || {
        let next = || postcard::from_bytes::<(i32, Request)>(&control::read_frame(&mut read).ok()??).ok();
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
            reap::exit_of(status).into_iter().for_each(|exit| debuggers.reaped(pid, exit));
        }
        debuggers.advance(now, poll.registry());
        while let Some(News::Reply { reply, .. }) = debuggers.poll_news() {
            // A client that has gone is heard of by the reader.
            let _ = write.write_all(&control::frame(&rankrun_link::encode(&reply)));
        }
    }
    Ok(0)
}

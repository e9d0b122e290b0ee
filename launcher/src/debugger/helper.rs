//! The far end of the second link that `--proxy` opens: it runs gdb or gdbserver on the proxy beside it.

use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::sync::mpsc;
use std::time::Instant;

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token, Waker};
use nix::sys::signal::Signal;
use rankrun_link::transport::{self, Endpoint};
use rankrun_proxy::debug::message::{ClientId, News, Request};
use rankrun_proxy::debug::{Debuggers, Found};
use rankrun_proxy::sys::reap;
use rankrun_proxy::sys::signals::Signals;

use crate::commands::Outcome;
use crate::control;

pub const ERRAND: &str = "debug";

/// Reads a process id and a request at a time, and leaves when its client has and the proxy is free.
pub fn run_errand(args: &[OsString]) -> Outcome {
    let Endpoint { read, write } = transport::arrive(args)?;
    let (mut read, mut write) = (File::from(read), File::from(write));
    let (mut poll, mut events) = (Poll::new()?, Events::with_capacity(4));
    let mut debuggers = Debuggers::new()?;
    poll.registry().register(&mut SourceFd(&debuggers.as_raw_fd()), Token(0), Interest::READABLE)?;
    // Signals that would end us are caught as well, since gdb must be seen out first.
    let mut signals = Signals::new(&[Signal::SIGCHLD, Signal::SIGHUP], poll.registry(), Token(1))?;
    let waker = std::sync::Arc::new(Waker::new(poll.registry(), Token(2))?);

    let (sender, requests) = mpsc::sync_channel(16);
    let wake = waker.clone();
    std::thread::Builder::new().spawn(move || {
        let next = || postcard::from_bytes::<(u32, Request)>(&control::read_frame(&mut read).ok()??).ok();
        for request in std::iter::from_fn(next).chain([(0, Request::Close)]) {
            let _ = (sender.send(request), wake.wake());
        }
    })?;

    let mut leaving = false;
    while !leaving || !debuggers.is_idle() {
        let timeout = debuggers.deadline().map(|deadline| deadline.saturating_duration_since(Instant::now()));
        // An error here is a signal's interruption.
        let _ = poll.poll(&mut events, timeout);
        let told_to_end = signals.take().iter().any(|signal| [Signal::SIGTERM, Signal::SIGHUP].contains(signal));
        for (pid, request) in requests.try_iter().chain(told_to_end.then_some((0, Request::Close))) {
            leaving |= request == Request::Close;
            debuggers.handle(ClientId(0), request, |_| Found::Free(pid));
        }
        while let Some((pid, status)) = reap::poll_child() {
            reap::exit_of(status).into_iter().for_each(|exit| debuggers.reaped(pid.as_raw().cast_unsigned(), exit));
        }
        debuggers.advance();
        while let Some(News::Reply { reply, .. }) = debuggers.poll_news() {
            // A client that has gone is heard of by the reader.
            let _ = write.write_all(&control::frame(&rankrun_link::encode(&reply)));
        }
    }
    Ok(0)
}

//! Starts a proxy under a keeper, which is a small parent process that cleans up if the proxy dies.
//!
//! Keeper and proxy are both subreapers, and when one dies the other kills every descendant: a
//! parent-death signal alone would miss the ranks' children.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::socket::{setsockopt, sockopt};
use nix::unistd::{Pid, dup2_stdin, dup2_stdout, getppid};
use rankrun_link::shared_buffers::SharedBuffers;
use rankrun_link::transport::{self, Endpoint};
use rankrun_protocol::report::Exit;
use rankrun_protocol::spec::Yield;

use crate::serve::{SETUP_TIMEOUT, serve};
use crate::stop_limit::StopLimit;
use crate::sys::fork::{close_all_but, fork_with};
use crate::sys::proc::Stat;
use crate::sys::scratch::Scratch;
use crate::sys::{reap, session, signals, tuning};

/// How often the keeper checks on a proxy that is stopped.
const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// The far end of a link: `args` are the words after [`transport::PEER_FLAG`].
pub fn main(args: &[OsString]) -> u8 {
    status_of(keep(args))
}

fn keep(args: &[OsString]) -> io::Result<u8> {
    // If the launcher is on this machine, we leave its process group, so that Ctrl-C reaches the ranks only once.
    session::start_own();
    close_all_but(None);
    reap::adopt_orphans()?;
    let awaited: SigSet = signals::FORWARDED.into_iter().chain([Signal::SIGCHLD]).collect();
    awaited.thread_block()?;
    // An ignored SIGCHLD, which we may have inherited, would never be pending.
    signal_hook::flag::register(libc::SIGCHLD, std::sync::Arc::<std::sync::atomic::AtomicBool>::default())?;
    let (keeper, scratch) = (Pid::this(), Scratch::choose());
    let link_on_stdin = !stdin_has_hung_up(Duration::ZERO);
    let limit = StopLimit::new(SETUP_TIMEOUT)?;

    let proxy = fork_with(|| {
        status_of((|| {
            prctl::set_pdeathsig(Signal::SIGHUP)?;
            if getppid() != keeper {
                return Ok(1);
            }
            // Until there are ranks to pass a signal to, a signal may end the proxy.
            SigSet::empty().thread_set_mask()?;
            tuning::reserve_descriptors();
            let endpoint = transport::arrive(args).map_err(io::Error::other)?;
            session::start_own();
            serve(endpoint, scratch.clone(), None, Some(&limit))
        })())
    })?;

    let exit = watch(proxy, &awaited, link_on_stdin, &limit)?;
    if exit != Exit::Code(0) {
        reap::kill_descendants(&[]);
        scratch.remove();
    }
    Ok(match exit {
        Exit::Code(code) => code,
        Exit::Signal { number, .. } => 128 + number as u8,
    })
}

fn watch(proxy: Pid, awaited: &SigSet, link_on_stdin: bool, limit: &StopLimit) -> io::Result<Exit> {
    loop {
        match awaited.wait()? {
            Signal::SIGCHLD => {}
            signal => kill(proxy, signal)?,
        }
        while let Some((pid, status)) = reap::poll_child() {
            if let (true, Some(exit)) = (pid == proxy, reap::exit_of(status)) {
                return Ok(exit);
            }
        }
        // A stopped proxy cannot see its link close, and its ranks would run for ever.
        // The time is counted in polls, because a batch system that suspends the job stops us too.
        let mut stopped = Duration::ZERO;
        while Stat::of(proxy).is_some_and(|stat| stat.state == 'T') {
            if (link_on_stdin && stdin_has_hung_up(POLL_INTERVAL)) || limit.is_exceeded_by(stopped) {
                kill(proxy, Signal::SIGKILL)?;
                break;
            } else if !link_on_stdin {
                std::thread::sleep(POLL_INTERVAL);
            }
            stopped += POLL_INTERVAL;
        }
    }
}

fn stdin_has_hung_up(timeout: Duration) -> bool {
    let timeout = PollTimeout::try_from(timeout).unwrap_or(PollTimeout::MAX);
    let stdin = io::stdin();
    let flags = PollFlags::from_bits_retain(libc::POLLRDHUP);
    poll(&mut [PollFd::new(stdin.as_fd(), flags)], timeout) == Ok(1)
}

/// The proxy of the launcher's own node, which is a plain fork with the launcher as its keeper.
pub struct LocalProxy {
    pid: Pid,
    scratch: Scratch,
    /// The processes that the launcher had below it from the start, such as the `tee` of a script that executed it.
    unrelated: Vec<Pid>,
}

impl LocalProxy {
    /// Must come before any thread. With `lend_stdin`, rank 0 reads the launcher's own stdin.
    pub fn fork(lend_stdin: bool, yields: Yield) -> io::Result<(Self, Endpoint)> {
        reap::adopt_orphans()?;
        let unrelated = reap::descendants(&[]).into_iter().map(|stat| stat.pid).collect();
        let scratch = Scratch::choose();
        let (ours, theirs) = UnixStream::pair()?;
        // Room for all the output that has credit.
        let _ = setsockopt(&theirs, sockopt::SndBuf, &rankrun_link::channel::WINDOW);
        // Without this memory, all output goes through the socket.
        let shared = SharedBuffers::new().ok();
        let pid = fork_with(|| {
            status_of((|| {
                close_all_but(Some(theirs.as_raw_fd()));
                let stdin = lend_stdin.then(|| io::stdin().as_fd().try_clone_to_owned()).transpose()?;
                dup2_stdin(File::open("/dev/null")?)?;
                dup2_stdout(io::stderr())?;
                if yields == Yield::Always {
                    session::leave_terminal_only()
                } else {
                    session::start_own()
                }
                serve(endpoint(theirs.into(), shared.clone())?, scratch.clone(), stdin, None)
            })())
        })?;
        Ok((Self { pid, scratch, unrelated }, endpoint(ours.into(), shared)?))
    }

    pub fn pid(&self) -> Pid {
        self.pid
    }

    /// Call with the link closed. A proxy that had finished its work is waited for; after any other
    /// end, all that it started is killed.
    pub fn end(self, finished: bool) {
        if !(finished && matches!(reap::wait(self.pid, libc::WUNTRACED), Some((_, 0)))) {
            reap::kill_descendants(&self.unrelated);
            self.scratch.remove();
        }
    }
}

fn endpoint(socket: OwnedFd, shared: Option<SharedBuffers>) -> io::Result<Endpoint> {
    Ok(Endpoint { direct: true, shared, ..Endpoint::of_socket(socket)? })
}

fn status_of(result: io::Result<u8>) -> u8 {
    result.unwrap_or_else(|error| {
        eprintln!("rankrun: the proxy cannot run: {}", rankrun_link::reason(&error));
        1
    })
}

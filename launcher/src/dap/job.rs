//! The adapter's link to a job: a launcher that it starts, or the control socket of one that runs.
//!
//! A launcher that is started here has its end of a socket pair as its stdin, and ends the job when that socket
//! closes. So no launched job outlives the adapter, even one that is killed.

use std::io::{self, BufRead, BufReader, Read};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;
use rankrun_pmi::NodeId;
use rankrun_protocol::Ranks;
use rankrun_protocol::debug::Request;
use rankrun_protocol::report::Stream;

use super::adapter::Input;
use super::target::{Job, Launch};
use crate::control::debug::{DebugError, Incoming, Route};
use crate::control::{self, Client, JobName};
use crate::debugger::wire::{Ask, Parting, Tell};
use crate::render::{debugger, words};

/// The first word of the launcher's command line.
pub const LAUNCHER_FLAG: &str = "--rankrun-for-editor";

/// How long the launcher's last output may take after its end. A program that it started may hold its pipes open.
const LAST_OUTPUT: Duration = Duration::from_secs(2);

/// What the threads of one job tell the adapter's loop.
pub enum News {
    Connected(Box<Route>),
    /// The launcher has exited, and is yet to be waited for.
    Exited,
    Input(Input),
}

/// Returns false once nobody listens any more.
pub trait Messenger: Fn(News) -> bool + Clone + Send + 'static {}
impl<T: Fn(News) -> bool + Clone + Send + 'static> Messenger for T {}

#[derive(Default)]
pub struct Link {
    route: Option<Box<Route>>,
    launcher: Option<(Child, UnixStream)>,
}

impl Link {
    pub fn open(job: Job, tell: impl Messenger) -> Result<Self, String> {
        let result = match job {
            Job::Launch(launch) => Self::launch(&launch, tell),
            Job::Attach(name) => spawn("attach", move || attach(name, tell)).map(|()| Self::default()),
        };
        result.map_err(|error| format!("cannot start the job: {}", words::os_error(&error)))
    }

    /// Returns what the adapter is to hear of it.
    pub fn handle(&mut self, news: News) -> Option<Input> {
        match news {
            News::Connected(route) => Some(Input::Job(Tell::Layout(self.route.insert(route).layout.clone()))),
            News::Exited => {
                let status = self.launcher.take()?.0.wait().ok()?;
                Some(Input::Closed(status.code().or(status.signal().map(|it| 128 + it)).map(|code| code as u8)))
            }
            News::Input(input) => Some(input),
        }
    }

    pub fn send(&mut self, node: NodeId, request: Request) {
        if let Some(route) = &mut self.route {
            route.send(node, request);
        }
    }

    pub fn ask_for_pending(&mut self, ranks: Ranks) {
        if let Some(route) = &mut self.route {
            route.ask(Ask::Pending(ranks));
        }
    }

    /// Returns whether the link is over. A launcher has yet to end its job.
    pub fn close(&mut self) -> bool {
        if let Some((_, socket)) = &self.launcher {
            let _ = socket.shutdown(Shutdown::Both);
        } else if let Some(mut route) = self.route.take() {
            route.ask(Ask::Leave(Parting::Left));
        }
        self.launcher.is_none()
    }

    /// The proxies then end the ranks, as they do whenever they lose their launcher.
    pub fn kill(&mut self) {
        if let Some((child, _)) = &mut self.launcher {
            let _ = child.kill();
        }
    }

    fn launch(launch: &Launch, tell: impl Messenger) -> io::Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg0("rankrun").arg(LAUNCHER_FLAG).args(&launch.words);
        for (name, value) in &launch.environment {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        if let Some(directory) = &launch.directory {
            let named = |error| io::Error::other(format!("\"cwd\" is {directory}: {}", words::os_error(&error)));
            command.current_dir(directory).env("PWD", std::fs::canonicalize(directory).map_err(named)?);
        }
        let (ours, theirs) = UnixStream::pair()?;
        let mut child = command.stdin(OwnedFd::from(theirs)).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        // The command holds the launcher's end of the socket, which would hide the launcher's death.
        drop(command);

        let (pumping, pumped) = mpsc::channel::<()>();
        let pipes: [(Stream, Option<OwnedFd>); 2] = [
            (Stream::Stdout, child.stdout.take().map(Into::into)),
            (Stream::Stderr, child.stderr.take().map(Into::into)),
        ];
        for (stream, pipe) in pipes.into_iter().filter_map(|(stream, pipe)| Some((stream, pipe?))) {
            let (tell, pumping) = (tell.clone(), pumping.clone());
            spawn("output", move || {
                pump(std::fs::File::from(pipe), |text| tell(News::Input(Input::Text(stream, text))));
                drop(pumping);
            })?;
        }
        let (socket, of_socket) = (ours.try_clone()?, tell.clone());
        // The last findings of `--check` come over the socket, so the job's end waits for its reader too.
        let of_route = move |news| {
            let _reading = &pumping;
            of_socket(news)
        };
        spawn("connect", move || {
            // The launcher may take long to plan the job. What follows fails only when it ends, and it then says why.
            let _ = poll(&mut [PollFd::new(socket.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE);
            let job = Client::on_socket(socket).map_err(DebugError::from);
            let _ = job.and_then(Route::to_ranks).and_then(|route| follow(route, false, of_route));
        })?;
        let pid = Pid::from_raw(child.id().cast_signed());
        spawn("launcher", move || {
            // The loop reaps it, so that its process id stays ours for as long as the loop may kill it.
            let _ = waitid(Id::Pid(pid), WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT);
            let _ = pumped.recv_timeout(LAST_OUTPUT);
            tell(News::Exited);
        })?;
        Ok(Self { route: None, launcher: Some((child, ours)) })
    }
}

/// In a launcher that was started with [`LAUNCHER_FLAG`], takes the adapter's socket out of the place of stdin.
pub fn take_socket() -> io::Result<UnixStream> {
    let socket = io::stdin().as_fd().try_clone_to_owned()?;
    nix::unistd::dup2_stdin(std::fs::File::open("/dev/null")?)?;
    Ok(socket.into())
}

fn attach(name: Option<JobName>, tell: impl Messenger) {
    let route = control::connect(name.as_ref()).map_err(DebugError::from).and_then(Route::to_ranks);
    let result = route.and_then(|mut route| {
        route.follow_output();
        follow(route, true, tell.clone())
    });
    if let Err(error) = result {
        tell(News::Input(Input::Failed(error.to_string())));
    }
}

/// Hands the route to the loop, and then all that comes over it.
fn follow(route: Route, is_attached: bool, tell: impl Messenger) -> Result<(), DebugError> {
    // The listener's first message must not overtake the route.
    let (connecting, connected) = mpsc::channel::<()>();
    let of_listener = tell.clone();
    route.listen(move |incoming| {
        let _ = connected.recv();
        of_listener(News::Input(match incoming {
            Incoming::Tell(news) => Input::Job(news),
            Incoming::Output(chunk) => Input::Output(chunk),
            Incoming::Skipped(bytes) => Input::Text(Stream::Stderr, format!("rankrun: {}\n", debugger::skipped(bytes))),
            Incoming::Closed if is_attached => Input::Closed(None),
            Incoming::Closed => return false,
        }))
    })?;
    tell(News::Connected(Box::new(route)));
    drop(connecting);
    Ok(())
}

/// Delivers text as it comes, without cutting a character in two.
fn pump(pipe: impl Read, deliver: impl Fn(String) -> bool) {
    let (mut pipe, mut bytes) = (BufReader::with_capacity(64 * 1024, pipe), Vec::new());
    while let Ok(piece @ [_, ..]) = pipe.fill_buf() {
        bytes.extend_from_slice(piece);
        let length = piece.len();
        pipe.consume(length);
        let unfinished = bytes.utf8_chunks().last().map_or(0, |chunk| chunk.invalid().len());
        let whole: Vec<_> = bytes.drain(..bytes.len() - unfinished).collect();
        if !whole.is_empty() && !deliver(String::from_utf8_lossy(&whole).into()) {
            return;
        }
    }
    if !bytes.is_empty() {
        deliver(String::from_utf8_lossy(&bytes).into());
    }
}

pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    std::thread::Builder::new().name(name.into()).spawn(work).map(drop)
}

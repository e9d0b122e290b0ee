//! A client's way to the gdbs: through the launcher, or for a proxy through a link of its own.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, poll};
use rankrun_link::length_prefixed;
use rankrun_link::transport::Endpoint;
use rankrun_link::{Connector, Dialed, dial};
use rankrun_pmi::{NodeId, Placement, Process, Rank, WorldId};
use rankrun_protocol::debug::Request;
use rankrun_protocol::report::Chunk;
use rankrun_protocol::spec::{NodeSpec, WorldSpec};
use rankrun_protocol::transport::{Method, TransportConfig};
use rankrun_protocol::{Pid, Ranks};
use rankrun_proxy::inspect::gdb::helper;

use crate::control::{self, Client, ControlError};
use crate::debugger::Subject;
use crate::debugger::wire::{Ask, Tell};
use crate::job::choice::Choice;
use crate::job::layout::Layout;
use crate::render::words;

/// The place of a proxy in the layout that is made up for it.
const PROXY: Process = Process { world: WorldId(0), rank: Rank(0) };

const PROXY_TIMEOUT_MS: u16 = 15_000;
/// How long the helper has to let go of the proxy before its link is cut.
const HELPER_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Debug, thiserror::Error)]
pub enum DebugError {
    #[error(transparent)]
    Control(#[from] ControlError),
    #[error("{0}")]
    Refused(String),
    #[error("cannot run the debugger: {0}")]
    Io(#[from] std::io::Error),
}

pub struct Route {
    pub layout: Layout,
    /// While a proxy is debugged this carries nothing, but link timeouts stay paused for as long as it is open.
    job: Client,
    side: Option<SideLink>,
}

struct SideLink {
    pid: Pid,
    read: File,
    write: File,
    connector: Connector,
}

pub enum Incoming {
    Tell(Tell),
    Output(Chunk),
    Skipped(usize),
    Closed,
}

impl Route {
    /// It returns once the job has started its ranks.
    pub fn to_ranks(job: Client) -> Result<Self, DebugError> {
        Self::open(job, false)
    }

    pub fn open(mut job: Client, resident: bool) -> Result<Self, DebugError> {
        match job.ask(&control::Request::Debug(Ask::Open { resident }))? {
            control::Reply::Debug(Tell::Layout(layout)) => Ok(Self { layout, job, side: None }),
            _ => Err(ControlError::Garbled.into()),
        }
    }

    /// A stopped proxy cannot carry its own debugger, so this starts a helper beside it.
    pub fn to_proxy(job: Client, host: &str) -> Result<Self, DebugError> {
        let Self { mut layout, mut job, .. } = Self::to_ranks(job)?;
        let Some(id) = layout.nodes.iter().find(|node| node.host.name == host).map(|node| node.id) else {
            let hosts = words::hosts_of(&layout.all_ranks(), &layout);
            return Err(DebugError::Refused(format!("the job has no host {host:?}; its hosts are {hosts}")));
        };
        job.send(&control::Request::Debug(Ask::Proxy(id)))?;
        let (pid, node, transport) = loop {
            if poll(&mut [PollFd::new(job.as_fd(), PollFlags::POLLIN)], PROXY_TIMEOUT_MS) == Ok(0) {
                let remedy = "If it hangs, log in there and attach with gdb -p.";
                return Err(DebugError::Refused(words::with_remedy(
                    &format!("the proxy on {host} does not answer"),
                    remedy,
                )));
            }
            if let control::Reply::Debug(Tell::Proxy { pid, node, transport }) =
                job.receive()?.ok_or(ControlError::Ended)?
            {
                break (pid, node, transport);
            }
        };
        if node.local && !control::socket::list()?.iter().any(|address| address.pid == job.summary.pid) {
            let problem = format!("the proxy for {host} runs beside the launcher; run this command on that host");
            return Err(DebugError::Refused(problem));
        }
        let (connector, Endpoint { read, write, .. }) = start_helper(*node, *transport)?;
        let mut placement = Placement::default();
        placement.push(id, 1);
        layout.worlds = vec![WorldSpec { placement, ..WorldSpec::clone(&layout.worlds[0]) }.into()];
        Ok(Self { layout, job, side: Some(SideLink { pid, read: read.into(), write: write.into(), connector }) })
    }

    pub fn resolve(&self, choice: &Choice) -> Result<Ranks, DebugError> {
        choice.resolve(&self.layout).map_err(|unknown| DebugError::Refused(words::unknown_ranks(&unknown)))
    }

    pub fn subject(&self) -> Subject {
        if self.side.is_some() { Subject::Proxy } else { Subject::Ranks }
    }

    /// A failure shows as [`Incoming::Closed`].
    pub fn send(&mut self, node: NodeId, request: Request) {
        match &mut self.side {
            Some(side) => {
                let _ =
                    side.write.write_all(&length_prefixed::frame(&rankrun_link::encode(&(side.pid.as_raw(), request))));
            }
            None => self.ask(Ask::Node(node, request)),
        }
    }

    pub fn ask(&mut self, ask: Ask) {
        let _ = self.job.send(&control::Request::Debug(ask));
    }

    /// Has the ranks' output sent along, from now on.
    pub fn follow_output(&mut self) {
        let _ = self.job.send(&control::Request::Debug(Ask::Output));
    }

    /// Gives `deliver` all that arrives, on a thread, for as long as it returns true.
    pub fn listen(&self, mut deliver: impl FnMut(Incoming) -> bool + Send + 'static) -> io::Result<()> {
        let mut next: Box<dyn FnMut() -> Option<control::Reply> + Send> = match &self.side {
            Some(side) => {
                let mut read = side.read.try_clone()?;
                Box::new(move || {
                    let reply = postcard::from_bytes(&length_prefixed::read(&mut read).ok()??).ok()?;
                    Some(control::Reply::Debug(Tell::Reply(PROXY, reply)))
                })
            }
            None => {
                let mut job = self.job.try_clone()?;
                Box::new(move || job.receive().ok()?)
            }
        };
        std::thread::Builder::new().name("replies".into()).spawn(move || {
            while let Some(reply) = next() {
                let wanted = match reply {
                    control::Reply::Debug(tell) => deliver(Incoming::Tell(tell)),
                    control::Reply::Output(chunk) => deliver(Incoming::Output(chunk)),
                    control::Reply::Skipped { bytes } => deliver(Incoming::Skipped(bytes)),
                    _ => true,
                };
                if !wanted {
                    return;
                }
            }
            deliver(Incoming::Closed);
        })?;
        Ok(())
    }

    /// Waits for the helper to let go of the proxy first, so that link timeouts stay paused until then.
    pub fn close(mut self) {
        if self.side.is_some() {
            self.send(NodeId(0), Request::Close);
        }
        if let Some(SideLink { connector, read, write, .. }) = self.side {
            drop((read, write));
            connector.finish(HELPER_TIMEOUT);
        }
    }
}

fn start_helper(node: NodeSpec, mut transport: TransportConfig) -> Result<(Connector, Endpoint), DebugError> {
    if node.local {
        transport.method = Method::Local;
    }
    let Dialed { endpoint, connector, text } = dial(&transport, &node.host, helper::ROLE).map_err(|error| {
        let problem = format!("cannot open a second link to {}: {}", node.host.name, error.problem);
        DebugError::Refused(words::with_remedy(&problem, &error.remedy))
    })?;
    let _ = io::stderr().write_all(&text);
    Ok((connector, endpoint))
}

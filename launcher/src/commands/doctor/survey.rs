//! Starts a proxy on every host as a job would, and asks each for its facts instead of ranks.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use rankrun_link::Connector;
use rankrun_link::encode;
use rankrun_link::transport::{Event, Target, has_login_text};
use rankrun_protocol::Problem;
use rankrun_protocol::doctor::{Facts, Request};
use rankrun_protocol::message::{Down, Up};
use rankrun_protocol::traffic::Class;
use rankrun_protocol::transport::{Method, TransportConfig};
use rankrun_tree::polled_link::PolledLink;

use crate::plan::Hosts;

const ANSWER_LIMIT: Duration = Duration::from_secs(60);
const PARTING: Duration = Duration::from_secs(1);
const CONNECTOR: Token = Token(usize::MAX);

pub struct Visit {
    pub host: String,
    pub facts: Result<Facts, Problem>,
    /// Whether the login printed anything.
    pub noisy: bool,
}

pub fn visit(hosts: &Hosts, request: &Request) -> io::Result<Vec<Visit>> {
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;
    let (mut poll, mut events) = (Poll::new()?, Events::with_capacity(256));
    let mut connector = Connector::new()?;
    poll.registry().register(&mut SourceFd(&connector.as_raw_fd()), CONNECTOR, Interest::READABLE)?;
    for (local, method) in [(true, Method::Local), (false, hosts.transport.method.clone())] {
        let nodes = hosts.nodes.iter().filter(|node| node.local == local);
        let mut targets: Vec<_> = nodes.map(|node| Target { id: node.id.0, host: node.host.clone() }).collect();
        if !targets.is_empty() {
            let transport = TransportConfig { method, ..hosts.transport.clone() };
            connector.expect(&transport, &mut targets, false);
            connector.connect(&transport, targets);
        }
    }

    let (mut asked, mut answers) = (BTreeMap::new(), BTreeMap::new());
    let mut noisy = vec![false; hosts.nodes.len()];
    while answers.len() < hosts.nodes.len() {
        rankrun_tree::wait(&mut poll, &mut events, Duration::from_secs(1))?;
        while let Some(event) = connector.try_next() {
            match event {
                Event::Arrived { id, stream } => {
                    let mut peer = PolledLink::new(Token(id as usize));
                    peer.attach(poll.registry(), stream)?;
                    peer.link.channel.send(Class::Control, encode(&Down::Examine(request.clone())));
                    asked.insert(id, (peer, Instant::now()));
                }
                Event::Failed { id, error } => drop(answers.insert(id, Err(error))),
                Event::Text { id, bytes } => noisy[id as usize] |= has_login_text(&bytes) && !answers.contains_key(&id),
            }
        }
        asked.retain(|&id, (peer, since)| {
            let Some(answer) = listen(peer, *since, &poll) else { return true };
            answers.insert(id, answer);
            false
        });
    }
    connector.finish(PARTING);
    let visits = hosts.nodes.iter().zip(answers.into_values()).zip(noisy);
    Ok(visits.map(|((node, facts), noisy)| Visit { host: node.host.name.clone(), facts, noisy }).collect())
}

/// `None` while the answer may still come.
fn listen(peer: &mut PolledLink, since: Instant, poll: &Poll) -> Option<Result<Facts, Problem>> {
    let mut messages = Vec::new();
    peer.handle_ready();
    let link = peer.write(poll.registry()).and(peer.read(&mut messages));
    let (problem, remedy) = match (messages.pop(), link) {
        (Some(Up::Examined(facts)), _) => return Some(Ok(*facts)),
        (_, Err(error)) => (format!("the proxy started, and then: {error}"), "Run `true` there to see its last words."),
        _ if since.elapsed() < ANSWER_LIMIT => return None,
        _ => (
            format!("the proxy started, but did not finish its checks in {} s", ANSWER_LIMIT.as_secs()),
            "Look for a file system or a name server that hangs.",
        ),
    };
    Some(Err(Problem::new(problem, remedy)))
}

//! Starts a proxy on every host as a job would, and has each check its host in place of running ranks.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use rankrun_link::transport::{Event, Target, has_login_text};
use rankrun_link::{Connector, encode};
use rankrun_pmi::NodeId;
use rankrun_protocol::Problem;
use rankrun_protocol::doctor::{Answer, Request, Step};
use rankrun_protocol::message::{Down, Up};
use rankrun_protocol::traffic::Class;
use rankrun_protocol::transport::{Method, TransportConfig};
use rankrun_tree::polled_link::PolledLink;

use crate::analysis::doctor::Visit;
use crate::analysis::doctor::connections::{self, Attempt, Route};
use crate::plan::Hosts;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
/// How long the transports get to close their connections at the end.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_secs(1);
const CONNECTOR: Token = Token(usize::MAX);

type Answers = BTreeMap<NodeId, Result<Answer, Problem>>;

/// The links to the hosts' proxies, each of which answers one step at a time.
struct Proxies {
    poll: Poll,
    events: Events,
    links: BTreeMap<NodeId, PolledLink>,
    /// When each proxy that owes an answer was asked.
    asked: BTreeMap<NodeId, Instant>,
}

/// Asks for connections between the hosts to be tried too.
pub struct NetworkTest {
    /// The lowest port at which the MPI library has been told to listen.
    pub lowest_port: Option<u16>,
}

/// Returns a visit for each of `hosts`, in their order.
pub fn visit(hosts: &Hosts, request: &Request, network: Option<NetworkTest>) -> io::Result<Vec<Visit>> {
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;
    let (poll, events) = (Poll::new()?, Events::with_capacity(256));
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
    let mut proxies = Proxies { poll, events, links: BTreeMap::new(), asked: BTreeMap::new() };
    let mut visits = examine(&mut proxies, &mut connector, hosts.nodes.len(), request)?;
    if let Some(NetworkTest { lowest_port }) = network {
        try_connections(&mut proxies, &mut visits, lowest_port)?;
    }
    drop(proxies);
    connector.finish(CLOSE_TIMEOUT);
    Ok(visits)
}

/// Asks each of `count` proxies for its host's facts as soon as it has started.
fn examine(
    proxies: &mut Proxies,
    connector: &mut Connector,
    count: usize,
    request: &Request,
) -> io::Result<Vec<Visit>> {
    let mut answers = Answers::new();
    let mut noisy = vec![false; count];
    while answers.len() < count {
        proxies.wait()?;
        while let Some(event) = connector.try_next() {
            match event {
                Event::Arrived { id, stream } => {
                    let mut link = PolledLink::new(Token(id as usize));
                    link.attach(proxies.poll.registry(), stream)?;
                    proxies.links.insert(NodeId(id), link);
                    proxies.ask(NodeId(id), Step::Examine(request.clone()));
                }
                Event::Failed { id, error } => {
                    answers.insert(NodeId(id), Err(error));
                }
                Event::Text { id, bytes } => {
                    noisy[id as usize] |= has_login_text(&bytes) && !answers.contains_key(&NodeId(id));
                }
            }
        }
        proxies.collect(&mut answers);
    }
    let visit = |(answer, noisy)| {
        let facts = match answer {
            Ok(Answer::Facts(facts)) => Ok(*facts),
            other => Err(unexpected(other)),
        };
        Visit { facts, noisy, attempts: Ok(Vec::new()) }
    };
    Ok(answers.into_values().zip(noisy).map(visit).collect())
}

/// Has hosts listen and others connect to them, and records the attempts in the visits of the former.
fn try_connections(proxies: &mut Proxies, visits: &mut [Visit], lowest_port: Option<u16>) -> io::Result<()> {
    let routes = connections::routes(visits);
    let mut ports = BTreeMap::new();
    for (node, answer) in
        proxies.ask_all(routes.iter().map(|route| (route.to, Step::Listen { lowest_port })).collect())?
    {
        match answer {
            Ok(Answer::Listening(Ok(port))) => {
                ports.insert(node, port);
            }
            Ok(Answer::Listening(Err(error))) => visits[node.0 as usize].attempts = Err(error),
            other => visits[node.0 as usize].attempts = Err(unexpected(other).problem),
        }
    }
    let mut calls = BTreeMap::<NodeId, Vec<Route>>::new();
    for route in routes.into_iter().filter(|route| ports.contains_key(&route.to)) {
        calls.entry(route.from).or_default().push(route);
    }
    let address = |route: &Route| SocketAddr::new(route.interface.address, ports[&route.to]);
    let steps = calls.iter().map(|(&node, routes)| (node, Step::Connect(routes.iter().map(address).collect())));
    for (node, answer) in proxies.ask_all(steps.collect())? {
        let Ok(Answer::Connections(errors)) = answer else {
            visits[node.0 as usize].attempts = Err(unexpected(answer).problem);
            continue;
        };
        for (route, errno) in calls[&node].iter().zip(errors) {
            if let Ok(attempts) = &mut visits[route.to.0 as usize].attempts {
                attempts.push(Attempt { route: route.clone(), errno });
            }
        }
    }
    Ok(())
}

fn unexpected(answer: Result<Answer, Problem>) -> Problem {
    answer.err().unwrap_or_else(|| Problem::new("the proxy answered another question than it was asked", ""))
}

impl Proxies {
    fn ask(&mut self, node: NodeId, step: Step) {
        if let Some(link) = self.links.get_mut(&node) {
            link.link.channel.send(Class::Control, encode(&Down::Examine(step)));
            self.asked.insert(node, Instant::now());
        }
    }

    /// A proxy that has failed an earlier step is not asked, and has no answer in the result.
    fn ask_all(&mut self, steps: BTreeMap<NodeId, Step>) -> io::Result<Answers> {
        for (node, step) in steps {
            self.ask(node, step);
        }
        let mut answers = Answers::new();
        self.collect(&mut answers);
        while !self.asked.is_empty() {
            self.wait()?;
            self.collect(&mut answers);
        }
        Ok(answers)
    }

    fn wait(&mut self) -> io::Result<()> {
        rankrun_tree::wait(&mut self.poll, &mut self.events, TICK)
    }

    /// Adds the answers that have come, and a problem for each proxy whose answer will not come.
    fn collect(&mut self, answers: &mut Answers) {
        self.asked.retain(|node, since| {
            let Some(link) = self.links.get_mut(node) else { return false };
            let Some(answer) = answer_of(link, *since, &self.poll) else { return true };
            if answer.is_err() {
                self.links.remove(node);
            }
            answers.insert(*node, answer);
            false
        });
    }
}

/// Returns `None` while the answer may still come.
fn answer_of(link: &mut PolledLink, since: Instant, poll: &Poll) -> Option<Result<Answer, Problem>> {
    let mut messages = Vec::new();
    link.handle_ready();
    let health = link.write(poll.registry()).and(link.read(&mut messages));
    let (problem, remedy) = match (messages.pop(), health) {
        (Some(Up::Examined(answer)), _) => return Some(Ok(answer)),
        (_, Err(error)) => (format!("the proxy started, and then: {error}"), "Run `true` there to see its last words."),
        _ if since.elapsed() < ANSWER_TIMEOUT => return None,
        _ => (
            format!("the proxy started, but did not finish its checks in {} s", ANSWER_TIMEOUT.as_secs()),
            "Look for a file system or a name server that hangs.",
        ),
    };
    Some(Err(Problem::new(problem, remedy)))
}

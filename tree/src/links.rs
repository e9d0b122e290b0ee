//! A [`Relay`] with its children's links: the half of the loop that launcher and proxy share.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Interest, Registry};
use nix::sys::signal::{Signal, raise};
use rankrun_link::Connector;
use rankrun_link::transport::{self, Endpoint, Target};
use rankrun_link::{LinkError, encode};
use rankrun_pmi::NodeId;
use rankrun_protocol::Instant;
use rankrun_protocol::message::{Down, Up};
use rankrun_protocol::report::Loss;
use rankrun_protocol::spec::{NodeSpec, Settings};
use rankrun_protocol::traffic::Class;
use rankrun_protocol::transport::{Method, TransportConfig};
use tracing::debug;

use crate::polled_link::PolledLink;
use crate::relay::{Action, Relay};
use crate::token::Source;

/// How long the transports get to deliver their last text and close.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(500);

/// Each turn of the loop: [`handle_ready`](Self::handle_ready) for its tokens, [`read`](Self::read),
/// [`poll`](Self::poll) until it yields nothing, then [`write`](Self::write).
pub struct Tree {
    pub relay: Relay,
    is_root: bool,
    fanout: u32,
    transport: TransportConfig,
    registry: Registry,
    children: BTreeMap<NodeId, PolledLink>,
    /// Started with the first child that needs it, since it costs a thread and a runtime.
    connector: Option<Connector>,
    /// A link to a proxy that already runs on this machine, for the first local node.
    local_link: Option<Endpoint>,
    /// The node that took the local link, until it has sent [`Up::Done`].
    local_node: Option<NodeId>,
    next_tick: Instant,
}

pub enum Delivery {
    Local(Down),
    Up(Up),
}

impl Tree {
    pub fn new(me: Option<NodeId>, settings: Arc<Settings>, registry: Registry, local_link: Option<Endpoint>) -> Self {
        let (transport, fanout) = (settings.transport.clone(), settings.fanout);
        let relay = Relay::new(me, settings);
        let next_tick = Instant::at(relay.link_timeout().period());
        Self {
            relay,
            is_root: me.is_none(),
            fanout,
            transport,
            registry,
            children: BTreeMap::new(),
            connector: None,
            local_link,
            local_node: None,
            next_tick,
        }
    }

    pub fn send_down(&mut self, now: Instant, mut message: Down) {
        if let (Down::Adopt(nodes), true) = (&mut message, self.is_root) {
            self.expect(nodes);
        }
        if self.relay.link_timeout().observe(&message) {
            for child in self.children.values_mut() {
                child.link.channel.forget_silence();
            }
            self.next_tick = now;
        }
        self.relay.handle_down(message);
    }

    /// For [`Source::Child`] and [`Source::Connector`].
    pub fn handle_ready(&mut self, now: Instant, source: Source, index: usize) {
        if source == Source::Child {
            self.children.entry(NodeId(index as u32)).and_modify(PolledLink::handle_ready);
        }
        while source == Source::Connector
            && let Some(event) = self.connector.as_mut().and_then(Connector::try_next)
        {
            self.handle_transport(now, event);
        }
    }

    /// Reads the children, and returns the period of the tick if one has come.
    pub fn read(&mut self, now: Instant) -> Option<Duration> {
        let mut messages = Vec::new();
        for (&id, child) in self.children.iter_mut().filter(|(_, child)| child.is_readable()) {
            let result = child.read(&mut messages);
            for message in messages.drain(..) {
                self.local_node.take_if(|local_link| *local_link == id && message == Up::Done);
                self.relay.handle_up(now, id, message);
            }
            match result {
                Ok(()) => {}
                Err(LinkError::Closed) => self.relay.handle_lost(id, Loss::Closed),
                Err(error) => self.relay.handle_lost(id, Loss::Garbled(error.to_string())),
            }
        }
        self.relay.handle_time(now);
        (now >= self.next_tick).then(|| self.tick(now))
    }

    pub fn poll(&mut self) -> Option<Delivery> {
        loop {
            match self.relay.poll_action()? {
                Action::Connect(nodes) => self.connect(nodes),
                Action::Send { children, message } => {
                    let bytes = encode(&message);
                    for child in children {
                        self.children
                            .entry(child)
                            .and_modify(|child| child.link.channel.send(message.class(), bytes.clone()));
                    }
                }
                Action::Close(child) => {
                    self.children.remove(&child);
                }
                Action::Local(message) => return Some(Delivery::Local(message)),
                Action::Up(message) => return Some(Delivery::Up(message)),
            }
        }
    }

    /// Gives the children new credit for `class`, because what they sent in it has been passed on.
    pub fn release(&mut self, class: Class) {
        for child in self.children.values_mut() {
            child.link.channel.release(class);
        }
    }

    /// The longest queue of `class` among the children, in bytes.
    pub fn backlog(&self, class: Class) -> usize {
        self.children.values().map(|child| child.link.channel.backlog(class)).max().unwrap_or(0)
    }

    pub fn write(&mut self) {
        for child in self.children.values_mut() {
            // The next read delivers what the link still holds, and then reports its end.
            if child.write(&self.registry).is_err() {
                child.handle_ready();
            }
        }
    }

    pub fn next_deadline(&self) -> Instant {
        if self.children.values().any(PolledLink::is_readable) {
            return Instant::ZERO;
        }
        self.relay.next_deadline().map_or(self.next_tick, |due| due.min(self.next_tick))
    }

    /// Whether the proxy behind the local link has sent [`Up::Done`], or was never given work.
    pub fn local_proxy_has_finished(&self) -> bool {
        self.local_node.is_none()
    }

    /// Stops this process until someone continues it. Its links survive.
    pub fn stop_process(&self) {
        match &self.connector {
            Some(connector) => connector.stop_process(),
            None => {
                let _ = raise(Signal::SIGSTOP);
            }
        }
    }

    /// Closes every link, and ends the transports with the processes that they started. Their last
    /// text is left for [`poll`](Self::poll).
    pub fn close(&mut self, now: Instant) {
        self.children.clear();
        self.local_link = None;
        let finish = if self.relay.is_drained() { Connector::finish_drained } else { Connector::finish };
        for event in self.connector.take().into_iter().flat_map(|connector| finish(connector, CLOSE_TIMEOUT)) {
            self.handle_transport(now, event);
        }
    }

    fn tick(&mut self, now: Instant) -> Duration {
        let period = self.relay.link_timeout().period();
        self.next_tick = now + period;
        for (&id, child) in self.children.iter_mut().filter(|(_, child)| child.link.descriptors().is_some()) {
            self.relay.handle_silence(id, child.link.channel.tick(period));
        }
        period
    }

    /// Some transports start all proxies at once, or give a proxy what it needs to reach its children.
    fn expect(&mut self, nodes: &mut [NodeSpec]) {
        let far: Vec<_> = nodes.iter_mut().filter(|node| !node.local).collect();
        let mut targets: Vec<_> = far.iter().map(|node| Target { id: node.id.0, host: node.host.clone() }).collect();
        let (transport, through_proxies) = (self.transport.clone(), far.len() > self.fanout as usize);
        // If the connector cannot start, `connect` reports that for each node.
        if !far.is_empty()
            && let Ok(connector) = self.connector()
        {
            connector.expect(&transport, &mut targets, through_proxies);
            for (node, target) in far.into_iter().zip(targets) {
                node.host = target.host;
            }
        }
    }

    fn connect(&mut self, nodes: Vec<NodeSpec>) {
        let (mut near, mut far) = (Vec::new(), Vec::new());
        for NodeSpec { id, host, local, .. } in nodes {
            debug!(%id, host = host.name, "starting a proxy");
            self.children.insert(id, PolledLink::new(Source::Child.token(id.0 as usize)));
            match self.local_link.take_if(|_| local) {
                Some(endpoint) => {
                    self.local_node = Some(id);
                    self.attach(id, endpoint);
                }
                None => (if local { &mut near } else { &mut far }).push(Target { id: id.0, host }),
            }
        }
        for (method, targets) in [(self.transport.method.clone(), far), (Method::Local, near)] {
            if targets.is_empty() {
                continue;
            }
            let transport = TransportConfig { method, ..self.transport.clone() };
            match self.connector() {
                Ok(connector) => connector.connect(&transport, targets),
                Err(error) => targets.iter().for_each(|target| self.fail(NodeId(target.id), &error)),
            }
        }
    }

    fn connector(&mut self) -> io::Result<&mut Connector> {
        let connector = match self.connector.take() {
            Some(connector) => connector,
            None => {
                let connector = if self.is_root { Connector::new() } else { Connector::for_proxy() }?;
                let source = &mut SourceFd(&connector.as_raw_fd());
                self.registry.register(source, Source::Connector.token(0), Interest::READABLE)?;
                connector
            }
        };
        Ok(self.connector.insert(connector))
    }

    fn handle_transport(&mut self, now: Instant, event: transport::Event) {
        match event {
            transport::Event::Arrived { id, stream } => self.attach(NodeId(id), stream),
            transport::Event::Failed { id, error } => self.relay.handle_unreachable(NodeId(id), error),
            transport::Event::Text { id, bytes } => {
                self.relay.handle_up(now, NodeId(id), Up::Text { node: NodeId(id), text: bytes.into() });
            }
        }
    }

    fn attach(&mut self, id: NodeId, endpoint: Endpoint) {
        debug!(%id, "a proxy has arrived");
        match self.children.get_mut(&id).map(|child| child.attach(&self.registry, endpoint)) {
            Some(Ok(())) => self.relay.handle_arrived(id),
            Some(Err(error)) => self.fail(id, &error),
            None => {}
        }
    }

    fn fail(&mut self, id: NodeId, error: &io::Error) {
        self.relay.handle_unreachable(id, transport::resources(error));
    }
}

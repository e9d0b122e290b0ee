//! The launcher's part in debugging, without I/O: it routes between clients and nodes, and knows when
//! the job's clocks must stand still.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use rankrun_pmi::{NodeId, NodeSet, Process, WorldId};
use rankrun_protocol::debug::{News, Reply, Request};
use rankrun_protocol::spec::DebugPlan;
use rankrun_protocol::stack::Fatal;
use rankrun_protocol::transport::TransportConfig;
use rankrun_protocol::{ClientId, Ranks};

use crate::debugger::Ending;
use crate::debugger::wire::{Ask, Parting, Tell};
use crate::job::choice::Choice;
use crate::job::event::Event;
use crate::job::layout::Layout;

#[derive(Clone, Debug, PartialEq)]
pub enum HubAction {
    Tell(ClientId, Tell),
    Send(NodeId, ClientId, Request),
    /// Whether a debugger holds a rank or a proxy, so that timeouts and hang detection must pause.
    Holding(bool),
    OpenConsole {
        focus: Choice,
        owns_job: bool,
    },
    /// The console of `--gdb` has quit, or `failed` to debug any rank.
    EndJob {
        failed: bool,
    },
}

pub struct Hub {
    plan: Option<DebugPlan>,
    transport: TransportConfig,
    resident: Resident,
    /// The debug adapter that has launched the job. It stands in for the resident console, and the job ends with it.
    editor: Option<ClientId>,
    clients: BTreeMap<ClientId, Client>,
    started: bool,
    ended: BTreeMap<Ending, Ranks>,
    crashed: BTreeMap<Process, Fatal>,
    holding: bool,
    actions: VecDeque<HubAction>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Resident {
    Unopened,
    Opening,
    Open(ClientId),
    Closed,
}

#[derive(Default)]
struct Client {
    /// The nodes that must be told when this client leaves.
    nodes: NodeSet,
    held: BTreeSet<Process>,
    proxy: Option<NodeId>,
}

impl Hub {
    pub fn new(plan: Option<DebugPlan>, transport: TransportConfig) -> Self {
        let (clients, ended, crashed, actions) = Default::default();
        let resident = Resident::Unopened;
        Self {
            plan,
            transport,
            resident,
            editor: None,
            clients,
            started: false,
            ended,
            crashed,
            holding: false,
            actions,
        }
    }

    pub fn set_editor(&mut self, id: ClientId) {
        self.editor = Some(id);
    }

    pub fn handle_event(&mut self, event: &Event, layout: &Layout) {
        match event {
            Event::Started(_) => {
                self.started = true;
                self.tell_all(|| Tell::Layout(layout.clone()));
                if let Some(DebugPlan::AtMain(ranks)) = &self.plan {
                    self.open_console(Ranks::of(WorldId(0), ranks.clone()), true);
                }
            }
            Event::Ended(ended) => {
                let (ranks, ending) = (Ranks::of(ended.world, ended.ranks.clone()), Ending::from(ended.fate));
                self.ended.entry(ending).or_default().merge(&ranks);
                self.tell_all(|| Tell::Ended(ranks, ending));
            }
            Event::Found(mistake) => self.tell_all(|| Tell::Found(mistake.clone())),
            _ => {}
        }
    }

    pub fn handle_ask(&mut self, id: ClientId, ask: Ask, layout: &Layout) {
        let is_node = |node: NodeId| (node.0 as usize) < layout.nodes.len();
        match (ask, self.clients.get_mut(&id)) {
            (Ask::Open { resident }, None) => {
                self.clients.insert(id, Client::default());
                if self.started {
                    self.tell(id, Tell::Layout(layout.clone()));
                    for (ending, ranks) in self.ended.clone() {
                        self.tell(id, Tell::Ended(ranks, ending));
                    }
                }
                if (resident || self.editor == Some(id)) && self.resident == Resident::Opening {
                    self.seat_resident(id);
                }
            }
            (Ask::Node(node, request), Some(client)) if is_node(node) => {
                client.nodes.insert(node);
                self.actions.push_back(HubAction::Send(node, id, request));
            }
            (Ask::Proxy(node), Some(client)) if is_node(node) => {
                client.nodes.insert(node);
                client.proxy = Some(node);
                // The proxy passes this on to its children before it answers what follows.
                self.update_clocks();
                self.actions.push_back(HubAction::Send(node, id, Request::Expose));
            }
            (Ask::Leave(parting @ (Parting::EndJob | Parting::Failed)), _) if self.resident == Resident::Open(id) => {
                // The job is about to be killed, so its ranks stay stopped. Released, they would run on for a moment.
                self.resident = Resident::Closed;
                self.actions.push_back(HubAction::EndJob { failed: parting == Parting::Failed });
            }
            (Ask::Leave(_), _) => self.handle_gone(id, layout),
            _ => {}
        }
    }

    pub fn handle_gone(&mut self, id: ClientId, layout: &Layout) {
        if self.editor == Some(id) {
            // The ranks are not let go, or they would run on for a moment.
            return self.actions.push_back(HubAction::EndJob { failed: false });
        }
        let nodes = self.clients.remove(&id).map(|client| client.nodes).unwrap_or_default();
        self.actions.extend(nodes.iter().map(|node| HubAction::Send(node, id, Request::Close)));
        if self.resident == Resident::Open(id) {
            self.give_up_console(layout);
        }
        self.update_clocks();
    }

    /// The resident console has closed or cannot open, so the ranks that wait for it go on.
    pub fn give_up_console(&mut self, layout: &Layout) {
        self.resident = Resident::Closed;
        self.actions.extend(layout.nodes.iter().map(|node| HubAction::Send(node.id, ClientId(0), Request::LetGo)));
        self.update_clocks();
    }

    pub fn handle_news(&mut self, news: News, layout: &Layout) {
        match news {
            News::Reply { client: id, process, reply } => {
                let Some(client) = self.clients.get_mut(&id) else { return };
                match reply {
                    Reply::Started { .. } => {
                        client.held.insert(process);
                    }
                    Reply::Closed { .. } => {
                        client.held.remove(&process);
                    }
                    _ => {}
                }
                self.tell(id, Tell::Reply(process, reply));
                self.update_clocks();
            }
            News::Exposed { client, pid } => {
                let node = self.clients.get(&client).and_then(|client| layout.nodes.get(client.proxy?.0 as usize));
                if let Some(node) = node {
                    self.tell(
                        client,
                        Tell::Proxy { pid, node: node.clone().into(), transport: self.transport.clone().into() },
                    );
                }
            }
            News::Crashed { process, cause } => {
                self.crashed.insert(process, cause);
                match (self.resident, layout.node_of(process)) {
                    (Resident::Open(id), _) => self.tell(id, Tell::Crashed { process, cause }),
                    (Resident::Closed, Some(node)) => {
                        self.actions.push_back(HubAction::Send(node, ClientId(0), Request::LetGo))
                    }
                    _ => self.open_console(Ranks::from_iter([process]), false),
                }
            }
        }
    }

    pub fn clients(&self) -> impl Iterator<Item = ClientId> {
        self.clients.keys().copied()
    }

    pub fn poll_action(&mut self) -> Option<HubAction> {
        self.actions.pop_front()
    }

    fn open_console(&mut self, focus: Ranks, owns_job: bool) {
        if self.resident == Resident::Unopened {
            self.resident = Resident::Opening;
            match self.editor {
                Some(id) if self.clients.contains_key(&id) => self.seat_resident(id),
                Some(_) => {}
                None => self.actions.push_back(HubAction::OpenConsole { focus: Choice::Named(focus), owns_job }),
            }
            self.update_clocks();
        }
    }

    fn seat_resident(&mut self, id: ClientId) {
        self.resident = Resident::Open(id);
        let crashed = self.crashed.iter().map(|(&process, &cause)| Tell::Crashed { process, cause });
        self.actions.extend(crashed.map(|tell| HubAction::Tell(id, tell)));
    }

    fn update_clocks(&mut self) {
        let holding = matches!(self.resident, Resident::Opening | Resident::Open(_))
            || self.clients.values().any(|client| client.proxy.is_some() || !client.held.is_empty());
        if std::mem::replace(&mut self.holding, holding) != holding {
            self.actions.push_back(HubAction::Holding(holding));
        }
    }

    fn tell(&mut self, client: ClientId, tell: Tell) {
        self.actions.push_back(HubAction::Tell(client, tell));
    }

    /// Leaves out the clients that debug a proxy, since they no longer read this connection.
    fn tell_all(&mut self, tell: impl FnOnce() -> Tell) {
        let listeners: Vec<_> = self.clients.iter().filter(|(_, it)| it.proxy.is_none()).map(|(&id, _)| id).collect();
        if self.started && !listeners.is_empty() {
            let tell = tell();
            for id in listeners {
                self.tell(id, tell.clone());
            }
        }
    }
}

//! One vertex of the launch tree, without I/O. The launcher runs the root, and each proxy runs one.
//!
//! It routes [`Down`] messages to the children that they concern, and merges [`Up`] messages. A tree
//! of relays is tested in the launcher's simulator (`examples/simulate`).

mod blocks;
mod children;
mod dedup;
mod gather;
mod silence;
mod validate;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use rankrun_pmi::{Fence, NodeId, NodeSet, RangeSet, RankSet, WorldId};
use rankrun_protocol::Instant;
use rankrun_protocol::message::{Down, Part, Up};
use rankrun_protocol::report::Loss;
use rankrun_protocol::spec::{NodeSpec, Settings, WorldSpec};

use self::blocks::Blocks;
use self::children::Child;
use self::dedup::Dedup;
pub use self::gather::merge_sets;
use self::gather::{Gathers, Key};
pub use self::silence::LinkTimeout;
use crate::fold::Folder;

/// Call a `handle_*` method, then [`poll_action`](Self::poll_action) until it yields nothing.
/// Call [`handle_time`](Self::handle_time) when [`next_deadline`](Self::next_deadline) has come.
pub struct Relay {
    /// `None` at the root.
    me: Option<NodeId>,
    settings: Arc<Settings>,
    children: BTreeMap<NodeId, Child>,
    worlds: BTreeMap<WorldId, World>,
    /// The worlds that have been retired, and the size of the largest. Their output may still be on its way.
    retired: (RangeSet<WorldId>, u32),
    /// The root keeps every node's spec, so that it can start a node that a proxy failed to reach.
    specs: BTreeMap<NodeId, NodeSpec>,
    gathers: Gathers,
    blocks: Blocks,
    folder: Folder,
    dedup: Dedup,
    /// Nodes further down whose silence was passed on.
    silent: NodeSet,
    suspended: bool,
    ending: bool,
    link_timeout: LinkTimeout,
    actions: VecDeque<Action>,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    /// Start these nodes' proxies. Messages for them may follow before they arrive.
    Connect(Vec<NodeSpec>),
    Send {
        children: Vec<NodeId>,
        message: Down,
    },
    Close(NodeId),
    /// For this node's own ranks.
    Local(Down),
    /// For the parent, or at the root for the job.
    Up(Up),
}

struct World {
    spec: Arc<WorldSpec>,
    size: u32,
    /// The nodes with a rank that is not known to be dead.
    nodes: NodeSet,
    dead: RankSet,
    started: bool,
}

impl Relay {
    pub fn new(me: Option<NodeId>, settings: Arc<Settings>) -> Self {
        Self {
            me,
            link_timeout: LinkTimeout::new(&settings),
            folder: Folder::new(me.is_none() && !settings.pty),
            settings,
            children: BTreeMap::new(),
            worlds: BTreeMap::new(),
            retired: (RangeSet::new(), 0),
            specs: BTreeMap::new(),
            gathers: Gathers::default(),
            blocks: Blocks::default(),
            dedup: Dedup::default(),
            silent: NodeSet::new(),
            suspended: false,
            ending: false,
            actions: VecDeque::new(),
        }
    }

    /// A message from the parent, or at the root from the job.
    pub fn handle_down(&mut self, message: Down) {
        self.link_timeout.observe(&message);
        let nodes = match &message {
            Down::Setup { .. } | Down::Examine(_) => return,
            Down::Adopt(nodes) => return self.adopt(nodes, self.settings.fanout as usize),
            Down::Prepare(spec) => self.prepare(spec),
            Down::FilePiece { nodes, .. } | Down::Outline { nodes, .. } => nodes.clone(),
            Down::Start(world) => {
                self.worlds.entry(*world).and_modify(|world| world.started = true);
                self.await_nodes(Key::Ended(*world), self.nodes_of(*world))
            }
            Down::Release { fence, release } => {
                self.blocks.handle_release(fence, release);
                self.members(fence)
            }
            Down::Retire(world) => {
                self.retire(*world);
                // A node that has connected to the world knows of it too.
                NodeSet::everything()
            }
            Down::Blocks(blocks) => {
                self.blocks.handle_answer(blocks);
                return self.serve_blocks();
            }
            Down::Dead { world, ranks } => {
                // Announce the deaths first, since they may complete a fence.
                self.route(&NodeSet::everything(), message.clone());
                return self.handle_dead(*world, ranks);
            }
            Down::Stdin(_) => match self.worlds.get(&WorldId(0)) {
                Some(world) => world.spec.placement.nodes_of(&self.settings.stdin),
                None => return,
            },
            Down::Query { id, nodes, .. } => self.await_nodes(Key::Answer(*id), nodes.clone()),
            Down::Cancel { id, nodes } => {
                self.gathers.close(&Key::Answer(*id));
                nodes.clone()
            }
            Down::To { node, .. } => NodeSet::one(*node),
            Down::Kill | Down::Finish { .. } => {
                self.ending = true;
                let absent = self.children.iter().filter(|(_, child)| !child.arrived).map(|(id, _)| *id);
                for child in absent.collect::<Vec<_>>() {
                    self.remove(child);
                }
                NodeSet::everything()
            }
            Down::Suspend(suspend) => {
                self.suspended = *suspend;
                NodeSet::everything()
            }
            Down::Departed { .. } | Down::FabricFound | Down::Signal(_) | Down::PauseTimeouts(_) => {
                NodeSet::everything()
            }
        };
        self.route(&nodes, message);
    }

    /// A message from the child `from`, or from this node itself.
    pub fn handle_up(&mut self, now: Instant, from: NodeId, message: Up) {
        match message {
            _ if !self.is_valid(&message) => {
                self.handle_lost(from, Loss::Garbled("a message about ranks or hosts that the job lacks".into()));
            }
            Up::Part { nodes, part } => {
                if let Part::Fence { fence, .. } = &part
                    && !self.gathers.is_open(&Key::of(&part))
                {
                    self.await_nodes(Key::of(&part), self.members(fence));
                }
                let complete = self.gathers.add(now, nodes, part);
                self.pass_on(complete);
            }
            Up::Fetch(blocks) => {
                self.blocks.handle_request(from, blocks);
                self.serve_blocks();
            }
            // A host that was itself cut off takes all its children for silent, so its reports are dropped.
            Up::Silent { .. } if self.children.get(&from).is_some_and(|child| child.warned) => {}
            Up::Silent { node, .. } => {
                self.silent.insert(node);
                self.up(message);
            }
            Up::Heard { node } if !self.silent.contains(node) => {}
            Up::Heard { node } => {
                self.silent.remove(node);
                self.up(message);
            }
            Up::HandBack(nodes) => {
                self.unroute(from, &nodes);
                self.hand_back(nodes);
            }
            Up::Lost { node, ref below, .. } => {
                let mut nodes = below.clone();
                nodes.insert(node);
                self.up(message);
                self.unroute(from, &nodes);
                self.stop_waiting_for(&nodes);
            }
            Up::Output(chunk) if self.settings.fold => {
                for chunk in self.folder.push(now, chunk) {
                    self.up(Up::Output(chunk));
                }
            }
            Up::To { node, message } if self.me.is_none() => self.handle_down(Down::To { node, message }),
            Up::Done => self.remove(from),
            _ if self.dedup.is_news(now, &message) => self.up(message),
            _ => {}
        }
    }

    pub fn handle_time(&mut self, now: Instant) {
        let due = self.gathers.take_due(now);
        self.pass_on(due);
        if self.fold_due().is_some_and(|due| due <= now) {
            for chunk in self.folder.take() {
                self.up(Up::Output(chunk));
            }
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.gathers.next_due().into_iter().chain(self.fold_due()).min()
    }

    /// Once the last child has finished, there is nothing more to wait for.
    fn fold_due(&self) -> Option<Instant> {
        self.folder.due().map(|due| if self.ending && self.children.is_empty() { Instant::ZERO } else { due })
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    pub fn is_suspended(&self) -> bool {
        self.suspended
    }

    pub fn link_timeout(&self) -> LinkTimeout {
        self.link_timeout
    }

    /// Whether the job is ending, and every child has sent [`Up::Done`] or been given up.
    pub fn is_drained(&self) -> bool {
        self.ending && self.children.is_empty() && self.actions.is_empty() && self.folder.due().is_none()
    }

    fn prepare(&mut self, spec: &Arc<WorldSpec>) -> NodeSet {
        let nodes = spec.placement.nodes();
        let world =
            World { spec: spec.clone(), size: spec.size(), nodes: nodes.clone(), dead: RankSet::new(), started: false };
        self.worlds.insert(spec.id, world);
        self.await_nodes(Key::Ready(spec.id), nodes)
    }

    /// Fences stop waiting for nodes whose members have all died.
    fn handle_dead(&mut self, world: WorldId, ranks: &RankSet) {
        let Some(world) = self.worlds.get_mut(&world) else { return };
        world.dead.merge(ranks);
        world.nodes = world.spec.placement.nodes_of(&world.spec.ranks().difference(&world.dead));
        let mut gathers = std::mem::take(&mut self.gathers);
        let complete = gathers.stop_waiting_for(|key| match key {
            Key::Fence(fence) => NodeSet::everything().difference(&self.members(fence)),
            _ => NodeSet::new(),
        });
        self.gathers = gathers;
        self.pass_on(complete);
    }

    fn retire(&mut self, id: WorldId) {
        if let Some(world) = self.worlds.remove(&id) {
            self.retired.0.insert(id);
            self.retired.1 = self.retired.1.max(world.size);
            self.blocks.retire(id);
        }
    }

    fn serve_blocks(&mut self) {
        self.actions.extend(self.blocks.poll_request().map(|blocks| Action::Up(Up::Fetch(blocks))));
        for (asker, blocks) in self.blocks.take_answers() {
            let message = Down::Blocks(blocks);
            self.actions.push_back(match self.me == Some(asker) {
                true => Action::Local(message),
                false => Action::Send { children: vec![asker], message },
            });
        }
    }

    fn pass_on(&mut self, parts: impl IntoIterator<Item = (NodeSet, Part)>) {
        for (nodes, part) in parts {
            match part {
                Part::Fence { fence, data } if self.me.is_none() => {
                    let release = self.blocks.publish(&fence, data);
                    self.route(&nodes, Down::Release { fence, release });
                }
                part => self.up(Up::Part { nodes, part }),
            }
        }
    }

    /// Opens a gather on those of `nodes` that are in this subtree, and returns them.
    fn await_nodes(&mut self, key: Key, nodes: NodeSet) -> NodeSet {
        let mut subtree: NodeSet = self.me.into_iter().collect();
        for child in self.children.values() {
            subtree.merge(&child.nodes);
        }
        let nodes = nodes.intersection(&subtree);
        self.gathers.open(key, nodes.clone());
        nodes
    }

    fn members(&self, fence: &Fence) -> NodeSet {
        let mut nodes = NodeSet::new();
        for (world, ranks) in &fence.members {
            if let Some(world) = self.worlds.get(world) {
                nodes.merge(&world.spec.placement.nodes_of(&ranks.difference(&world.dead)));
            }
        }
        nodes
    }

    fn nodes_of(&self, world: WorldId) -> NodeSet {
        self.worlds.get(&world).map(|world| world.nodes.clone()).unwrap_or_default()
    }

    fn route(&mut self, nodes: &NodeSet, message: Down) {
        let children = self.children.iter().filter(|(_, child)| child.nodes.intersects(nodes));
        let children: Vec<_> = children.map(|(id, _)| *id).collect();
        if !children.is_empty() {
            self.actions.push_back(Action::Send { children, message: message.clone() });
        }
        if self.me.is_some_and(|me| nodes.contains(me)) {
            self.actions.push_back(Action::Local(message));
        }
    }

    /// Completes the gathers that only waited for `nodes`, which are gone. Fences keep waiting, because a
    /// release would tell the ranks that everyone has arrived.
    fn stop_waiting_for(&mut self, nodes: &NodeSet) {
        let complete = self.gathers.stop_waiting_for(|key| match key {
            Key::Fence(_) => NodeSet::new(),
            _ => nodes.clone(),
        });
        self.pass_on(complete);
    }

    fn up(&mut self, message: Up) {
        self.actions.push_back(Action::Up(message));
    }
}

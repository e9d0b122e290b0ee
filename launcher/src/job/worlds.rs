//! Each world's way from its description to its last rank's end. A world starts whole or not at all.

use std::sync::Arc;
use std::time::Duration;

use rankrun_pmi::{NodeId, NodeSet, Process, RankSet, WorldId};
use rankrun_protocol::message::{Directed, Down};
use rankrun_protocol::query::Query;
use rankrun_protocol::report::{Fate, Obstacle};
use rankrun_protocol::spec::{NodeSpec, WorldSpec};
use rankrun_protocol::{Instant, Problem};
use rankrun_tree::relay::merge_sets;

use super::event::{Cause, Ended, Event, Note};
use super::queries::Asker;
use super::wiring::Wiring;
use super::{Job, Phase};

/// When a slow start first says which hosts it waits for, and how often after that.
const SLOW_START: Duration = Duration::from_secs(2);
const STILL_SLOW: Duration = Duration::from_secs(15);
/// After one host has failed, we wait this long for others, so that one report names all that fail alike.
const OTHER_HOSTS: Duration = Duration::from_millis(500);
/// How long we wait before telling the proxies that ranks have ended. Most jobs are over by then, which saves the
/// messages.
const DEPARTURE_DELAY: Duration = Duration::from_millis(100);
/// How long a spawned world is kept after its end. Meanwhile its departure is announced, so that a parent which still
/// waits for it in a barrier is noticed.
const RETIREMENT_DELAY: Duration = Duration::from_millis(300);

pub struct World {
    /// The rank that spawned it.
    pub asker: Option<Process>,
    pub wiring: Wiring,
    /// `None` once it has started, or has been given up.
    start: Option<Start>,
    /// Ranks that have yet to end.
    pub running: RankSet,
    /// Ranks that have ended since the proxies were last told, and when to tell them.
    departed: Option<(RankSet, Instant)>,
    retire_at: Option<Instant>,
}

struct Start {
    awaited: NodeSet,
    obstacles: Vec<(Obstacle, NodeSet)>,
    unreachable: Vec<(Problem, NodeSet)>,
    notice_at: Instant,
    give_up_at: Option<Instant>,
}

impl Job {
    /// `nodes` are those that the job has not used before.
    pub fn add_world(&mut self, now: Instant, nodes: Vec<NodeSpec>, spec: WorldSpec, asker: Option<Process>) {
        let (id, awaited) = (spec.id, spec.placement.nodes());
        if let (Some(asker), Some(node)) = (asker, awaited.intersection(&self.gone).first()) {
            return self.refuse_spawn(asker, Note::SpawnNeedsLostNode { asker, node });
        }
        if !nodes.is_empty() {
            self.layout.nodes.extend_from_slice(&nodes);
            self.send(Down::Adopt(nodes));
        }
        let spec = Arc::new(spec);
        self.layout.worlds.push(spec.clone());
        self.send(Down::Prepare(spec.clone()));
        if self.starts_unasked(&spec, asker) {
            self.send(Down::Start(id));
        }
        let (obstacles, unreachable) = (Vec::new(), Vec::new());
        let start = Start { awaited, obstacles, unreachable, notice_at: now + SLOW_START, give_up_at: None };
        self.worlds.insert(
            id,
            World {
                retire_at: None,
                asker,
                wiring: Wiring::default(),
                start: Some(start),
                running: spec.ranks(),
                departed: None,
            },
        );
    }

    pub fn refuse_spawn(&mut self, asker: Process, why: Note) {
        self.emit(Event::Note(why));
        self.tell(asker, Directed::Spawned { asker, world: None });
    }

    /// Sends a message to the node of `process`.
    pub fn tell(&mut self, process: Process, message: Directed) {
        if let Some(node) = self.layout.node_of(process) {
            self.send(Down::To { node, message });
        }
    }

    pub fn has_started(&self) -> bool {
        self.worlds[&WorldId(0)].start.is_none()
    }

    /// The ranks of a world that have yet to end. `None` if it has been retired.
    pub fn running(&self, world: WorldId) -> Option<&RankSet> {
        self.worlds.get(&world).map(|world| &world.running)
    }

    /// How many ranks have yet to end, by node id.
    pub fn load(&self) -> Vec<u32> {
        let mut load = vec![0; self.layout.nodes.len()];
        for (id, world) in &self.worlds {
            let spec = &self.layout.worlds[id.0 as usize];
            for (node, ranks) in spec.placement.runs() {
                load[node.0 as usize] += world.running.overlapping(ranks).map(|run| run.len() as u32).sum::<u32>();
            }
        }
        load
    }

    pub(super) fn handle_ready(&mut self, now: Instant, id: WorldId, nodes: &NodeSet, found: Vec<(Obstacle, NodeSet)>) {
        let Some(start) = self.worlds.get_mut(&id).and_then(|world| world.start.as_mut()) else { return };
        start.awaited = start.awaited.difference(nodes);
        merge_sets(&mut start.obstacles, found);
        self.advance_start(now, id);
    }

    pub(super) fn handle_unreachable(&mut self, now: Instant, node: NodeId, mut nodes: NodeSet, error: Problem) {
        nodes.insert(node);
        self.gone.merge(&nodes);
        for id in self.world_ids() {
            let start = self.worlds.get_mut(&id).and_then(|world| world.start.as_mut());
            let Some(start) = start.filter(|start| start.awaited.intersects(&nodes)) else { continue };
            start.awaited = start.awaited.difference(&nodes);
            merge_sets(&mut start.unreachable, [(error.clone(), NodeSet::one(node))]);
            self.advance_start(now, id);
        }
    }

    pub(super) fn handle_ended(&mut self, now: Instant, id: WorldId, fates: Vec<(Fate, RankSet)>) {
        for (fate, ranks) in fates {
            let goes_on = self.goes_on_without(fate);
            let (Some(world), Some(rank)) = (self.worlds.get_mut(&id), ranks.first()) else { return };
            world.running = world.running.difference(&ranks);
            if goes_on {
                self.send(Down::Dead { world: id, ranks: ranks.clone() });
            } else {
                world.departed.get_or_insert((RankSet::new(), now + DEPARTURE_DELAY)).0.merge(&ranks);
            }
            match self.ended.iter_mut().rev().take(64).find(|ended| ended.world == id && ended.fate == fate) {
                Some(ended) => ended.ranks.merge(&ranks),
                None => self.ended.push(Ended { world: id, ranks: ranks.clone(), fate }),
            }
            self.emit(Event::Ended(Ended { world: id, ranks, fate }));
            self.handle_rank_ended(now, Process { world: id, rank }, fate);
        }
        if self.running(id).is_some_and(RankSet::is_empty) {
            self.departures.handle_world_ended(id);
        }
        self.schedule_retirement(now, id);
        self.finish_if_over();
    }

    pub(super) fn watch_worlds(&mut self, now: Instant) {
        if !self.is_running() {
            return;
        }
        for id in self.world_ids() {
            let Some(world) = self.worlds.get_mut(&id) else { continue };
            if let Some((ranks, _)) = world.departed.take_if(|(_, at)| *at <= now) {
                self.send(Down::Departed { world: id, ranks });
            }
            if let Some(start) =
                self.worlds.get_mut(&id).and_then(|world| world.start.as_mut()).filter(|start| start.notice_at <= now)
            {
                start.notice_at = now + STILL_SLOW;
                let awaited = self.staging.holding_up(&start.awaited);
                self.emit(Event::WaitingFor(awaited));
            }
            self.advance_start(now, id);
        }
        let is_due = |world: &World| world.retire_at.is_some_and(|at| at <= now);
        let due: Vec<_> = self.worlds.extract_if(.., |_, world| is_due(world)).map(|(id, _)| id).collect();
        for id in due {
            self.layout.retire(id);
            self.send(Down::Retire(id));
        }
    }

    pub(super) fn worlds_deadline(&self) -> Option<Instant> {
        let deadlines = self.worlds.values().filter(|_| self.is_running()).flat_map(|world| {
            let start = world.start.as_ref();
            let departed = world.departed.as_ref().map(|(_, at)| *at);
            [start.map(|start| start.notice_at), start.and_then(|start| start.give_up_at), world.retire_at, departed]
        });
        deadlines.flatten().min()
    }

    fn world_ids(&self) -> Vec<WorldId> {
        self.worlds.keys().copied().collect()
    }

    /// The first world is kept for the life of the job.
    fn schedule_retirement(&mut self, now: Instant, id: WorldId) {
        if let Some(world) = self.worlds.get_mut(&id).filter(|world| world.asker.is_some() && world.running.is_empty())
        {
            world.retire_at = Some(now + RETIREMENT_DELAY);
        }
    }

    /// A lone node has no one to wait for, and ignores `Start` if it is not ready. That saves a round trip.
    fn starts_unasked(&self, spec: &WorldSpec, asker: Option<Process>) -> bool {
        spec.placement.nodes().len() == 1 && asker.is_none() && !self.settings.staging
    }

    pub(super) fn advance_starts(&mut self, now: Instant) {
        for id in self.world_ids() {
            self.advance_start(now, id);
        }
    }

    fn advance_start(&mut self, now: Instant, id: WorldId) {
        let Some(world) = self.worlds.get_mut(&id) else { return };
        let Some(start) = &mut world.start else { return };
        if let Some((problem, nodes)) = self.staging.advance(&start.awaited) {
            start.awaited = start.awaited.difference(&nodes);
            start.obstacles.push((Obstacle::Other(problem), nodes));
        }
        let doomed = !start.obstacles.is_empty() || !start.unreachable.is_empty();
        let given_up = doomed && *start.give_up_at.get_or_insert(now + OTHER_HOSTS) <= now;
        let Some(start) = world.start.take_if(|start| given_up || start.awaited.is_empty()) else { return };
        let asker = world.asker;
        if doomed {
            world.running = RankSet::new();
            self.schedule_retirement(now, id);
            return self.give_up(start, asker);
        }
        let spec = self.layout.worlds[id.0 as usize].clone();
        if !self.starts_unasked(&spec, asker) {
            if !self.is_running() {
                return;
            }
            if let Some(asker) = asker.filter(|_| spec.is_spawned_through_pmix()) {
                self.send_outlines(&[id, asker.world]);
            }
            if self.fabric_found {
                self.send(Down::FabricFound);
            }
            self.send(Down::Start(id));
        }
        self.emit(Event::Started(id));
        self.check_nodes(now, &spec.placement.nodes());
        self.wants_profile |= self.settings.summary && asker.is_none() && self.is_running();
        let Some(asker) = asker else { return self.schedule_memory_reading(now) };
        let parents = self.layout.worlds[asker.world.0 as usize].placement.nodes();
        if spec.is_spawned_through_pmix() && parents.len() > 1 {
            // The asker tells its peers through MPI, which can overtake `Start`. A peer that then enters a
            // fence before its `libpmix` knows the children leaves those of its node out, for ever.
            self.ask_for(now, Asker::Spawn(asker, id), Query::Ping, parents, self.settings.link_timeout);
        } else {
            self.confirm_spawn(asker, id);
        }
    }

    pub(super) fn confirm_spawn(&mut self, asker: Process, id: WorldId) {
        // A world that has been retired already has left no name, and nothing that the asker could connect to.
        let world = self.layout.world(id).filter(|_| self.worlds.contains_key(&id)).map(|world| world.name.clone());
        self.tell(asker, Directed::Spawned { asker, world });
    }

    fn give_up(&mut self, start: Start, asker: Option<Process>) {
        let cause = match start.unreachable.is_empty() {
            true => Cause::NotReady(start.obstacles.into_iter().map(|(what, nodes)| (nodes, what)).collect()),
            false => Cause::Unreachable(start.unreachable.into_iter().map(|(why, nodes)| (nodes, why)).collect()),
        };
        let Some(asker) = asker else { return self.fail(cause) };
        self.emit(Event::SpawnFailed { asker, cause });
        self.tell(asker, Directed::Spawned { asker, world: None });
        self.finish_if_over();
    }

    fn finish_if_over(&mut self) {
        match self.phase {
            _ if self.worlds.values().any(|world| !world.running.is_empty()) => {}
            Phase::Running => {
                self.phase = Phase::Finishing;
                self.ask_for_profile();
                self.check_at_end();
                self.send(Down::Finish { success: self.causes.is_success() });
            }
            Phase::Settling(_) => self.kill(),
            _ => {}
        }
    }
}

//! Questions about who is in the job, and where.

use rankrun_pmi::{NodeId, NodeSet, Process, RankSet, WorldId};
use rankrun_protocol::Ranks;

use super::wire::Roster;
use crate::control::choice::{self, Choice};
use crate::plan::hostlist;

impl Roster {
    pub fn everyone(&self) -> Ranks {
        let mut group = Ranks::default();
        for (world, placement) in (0..).zip(&self.worlds) {
            group.merge(&Ranks::of(WorldId(world), RankSet::from_range(0..placement.size())));
        }
        group
    }

    pub fn gone(&self) -> Ranks {
        let mut group = Ranks::default();
        self.ended.iter().for_each(|ending| group.merge(&ending.ranks));
        group
    }

    pub fn resolve(&self, choice: &Choice) -> Result<Ranks, String> {
        let everyone = self.everyone();
        let Choice::Named(named) = choice else { return Ok(everyone) };
        let (mut group, all) = (Ranks::default(), choice::spell(&everyone));
        for (world, ranks) in named.worlds() {
            match self.worlds.get(world.0 as usize) {
                Some(placement) if *ranks == RankSet::everything() => {
                    group.merge(&Ranks::of(world, RankSet::from_range(0..placement.size())));
                }
                Some(_) => group.merge(&Ranks::of(world, ranks.clone())),
                None => return Err(format!("the job has no spawned world {world}; its ranks are {all}")),
            }
        }
        match group.without(&everyone) {
            strangers if strangers.is_empty() => Ok(group),
            strangers => Err(format!("the job has no {}; its ranks are {all}", super::wording::ranks(&strangers))),
        }
    }

    pub fn node_of(&self, process: Process) -> Option<NodeId> {
        self.worlds.get(process.world.0 as usize)?.node_of(process.rank)
    }

    pub fn node_named(&self, host: &str) -> Result<NodeId, String> {
        let node = (0..).zip(&self.hosts).find(|(_, name)| *name == host).map(|(node, _)| NodeId(node));
        node.ok_or_else(|| format!("the job has no host {host:?}; its hosts are {}", self.hosts_of(&self.everyone())))
    }

    /// `node[1-2]`.
    pub fn hosts_of(&self, group: &Ranks) -> String {
        let mut nodes = NodeSet::new();
        for (world, ranks) in group.worlds() {
            self.worlds.get(world.0 as usize).into_iter().for_each(|placement| nodes.merge(&placement.nodes_of(ranks)));
        }
        hostlist::fold(nodes.iter().filter_map(|node| self.hosts.get(node.0 as usize)).map(String::as_str))
    }
}

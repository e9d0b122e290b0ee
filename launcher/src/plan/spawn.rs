//! Turns a rank's request to spawn into a new world on the job's hosts.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::Path;

use rankrun_pmi::{Placement, Program, Spawn, WorldId};
use rankrun_protocol::spec::{NodeSpec, Segment, WorldSpec};

use super::access::{Access, NodeTable};
use super::placement::Dealer;
use super::slots::SlotList;
use super::{MAX_RANKS, environment};
use crate::options::Error;

/// It reads a file only for the `hostfile` key, and `/etc/hosts` only for a host that is new to the job.
#[derive(Debug)]
pub struct Spawner {
    access: Access,
    hosts: SlotList,
    /// The environment and directory of every spawned segment.
    base: Segment,
    first_name: String,
}

impl Spawner {
    pub(super) fn new(access: Access, hosts: SlotList, base: Segment, first_name: String) -> Self {
        Self { access, hosts, base, first_name }
    }

    /// The world for `request`. Hosts that the job has not used yet are appended to `nodes`, which an error
    /// leaves as it was. `running` holds the number of live ranks, by node id.
    pub fn world(
        &self,
        id: WorldId,
        parent: &WorldSpec,
        request: &Spawn,
        nodes: &mut Vec<NodeSpec>,
        running: &[u32],
    ) -> Result<WorldSpec, Error> {
        let total: u64 = request.programs.iter().map(|program| u64::from(program.count)).sum();
        if !(1..=MAX_RANKS.into()).contains(&total) {
            return Err(Error::Impossible(format!("a spawn takes 1 to {MAX_RANKS} ranks, not {total}")));
        }
        let segments = request.programs.iter().map(|program| self.segment(program)).collect::<Result<_, _>>()?;
        let known = nodes.len();
        let placement = self.place(request, NodeTable::new(&self.access, nodes), running);
        Ok(WorldSpec {
            id,
            name: format!("{}_{id}", self.first_name),
            parent: Some(parent.name.clone()),
            parent_link: request.link,
            placement: placement.inspect_err(|_| nodes.truncate(known))?,
            segments,
            preput: request.preput.clone(),
        })
    }

    fn segment(&self, program: &Program) -> Result<Segment, Error> {
        let mut segment = Segment { count: program.count, args: program.args.clone(), ..self.base.clone() };
        segment.program = program.info("path").map_or(Path::new(""), Path::new).join(&program.path).into();
        segment.env.extend_from_slice(&program.env);
        if let Some(directory) = program.info("wdir") {
            let here = self.base.directory.clone().or_else(|| std::env::current_dir().ok().map(OsString::from));
            segment.directory = Some(environment::absolute(here.as_ref().map(Path::new), directory)?);
        }
        Ok(segment)
    }

    fn place(&self, request: &Spawn, table: NodeTable, running: &[u32]) -> Result<Placement, Error> {
        let named = request.programs.iter().map(named_hosts).collect::<Result<Vec<_>, _>>()?;
        let mut dealer = Dealer::new(table);
        // As under Hydra, one program's hosts serve the whole call.
        if let Some(first) = named.iter().flatten().next() {
            for (program, own) in request.programs.iter().zip(&named) {
                dealer.cycle(own.as_ref().unwrap_or(first), program.count)?;
            }
        } else {
            let total = request.programs.iter().map(|program| program.count).sum();
            let left = self.top_up(&mut dealer, running, total)?;
            dealer.cycle(&self.hosts, left)?;
        }
        Ok(dealer.finish())
    }

    /// Fills every host to as many rounds of its slots as the busiest one has begun. Returns the ranks left over.
    fn top_up(&self, dealer: &mut Dealer, running: &[u32], mut left: u32) -> Result<u32, Error> {
        let mut hosts: HashMap<&str, (u64, u64)> = HashMap::new();
        for entry in &self.hosts.0 {
            let busy = dealer.table.find(entry).and_then(|node| running.get(node.0 as usize)).copied().unwrap_or(0);
            hosts.entry(&entry.host.name).or_insert((0, busy.into())).0 += u64::from(entry.slots);
        }
        let rounds = hosts.values().map(|&(slots, busy)| busy.div_ceil(slots)).max().unwrap_or(0);
        for entry in &self.hosts.0 {
            let Some((slots, busy)) = hosts.remove(entry.host.name.as_str()) else { continue };
            let share = (rounds.saturating_mul(slots) - busy).min(left.into()) as u32;
            dealer.give(entry, share)?;
            left -= share;
        }
        Ok(left)
    }
}

fn named_hosts(program: &Program) -> Result<Option<SlotList>, Error> {
    let Some(hosts) = program.info("host").or(program.info("hosts")) else {
        return program.info("hostfile").map(|path| SlotList::read(Path::new(path))).transpose();
    };
    let hosts = hosts.to_string_lossy();
    let blame = |problem| Error::BadOption { given: format!("the info key host={hosts:.80}"), problem };
    SlotList::parse(&hosts).map(Some).map_err(|error| blame(error.to_string()))
}

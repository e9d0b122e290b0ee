//! What PMIx clients are told about a world: `libpmix`'s job information, and their environment.

use std::collections::HashMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use rankrun_pmi::{NodeId, Placement, Process, Rank, RankSet, WorldId};
use serde::{Deserialize, Serialize};

use super::foreign::{Infos, Name, Value};
use crate::spec::WorldSpec;

/// As much of a world as a node needs to know that has none of its ranks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outline {
    pub id: WorldId,
    pub placement: Placement,
    /// How many ranks run each program.
    segments: Vec<u32>,
}

/// This node, and what holds for all its worlds.
pub struct Site {
    pub node: NodeId,
    pub hostname: String,
    /// What the job's namespaces start with.
    pub family: String,
    pub directory: PathBuf,
    pub shared_memory: Option<PathBuf>,
    pub universe_size: Option<u32>,
    /// The ranks that earlier worlds have had here.
    pub earlier_ranks: u32,
    pub oversubscribed: bool,
}

/// Open MPI reads `FAMILY@N` as job N of a family, and keeps 0 for the servers.
pub fn namespace(family: &str, world: WorldId) -> String {
    format!("{family}@{}", u64::from(world.0) + 1)
}

pub fn name_of(family: &str, process: Process) -> Name {
    Name { namespace: namespace(family, process.world), rank: Some(process.rank.0) }
}

/// `None` for a process of another job.
pub fn world_of(family: &str, name: &Name) -> Option<WorldId> {
    let number: u32 = name.namespace.strip_prefix(family)?.strip_prefix('@')?.parse().ok()?;
    number.checked_sub(1).map(WorldId)
}

pub fn infos<const N: usize>(entries: [(&str, Value); N]) -> Infos {
    entries.map(|(key, value)| (key.to_owned(), value)).into()
}

impl Outline {
    pub fn of(spec: &WorldSpec) -> Self {
        let segments = spec.segments.iter().map(|segment| segment.count).collect();
        Self { id: spec.id, placement: spec.placement.clone(), segments }
    }

    fn first_ranks(&self) -> impl Iterator<Item = u32> + '_ {
        self.segments.iter().scan(0, |next, count| Some(std::mem::replace(next, *next + count)))
    }
}

impl Site {
    pub(super) fn server_settings(&self) -> Infos {
        let directory = || Value::text(self.directory.as_os_str().as_bytes());
        infos([
            ("pmix.srv.nspace", Value::text(format!("{}@0", self.family))),
            ("pmix.srv.rank", Value::Rank(self.node.0)),
            ("pmix.hname", Value::text(&self.hostname)),
            ("pmix.nodeid", Value::U32(self.node.0)),
            ("pmix.srvr.tmpdir", directory()),
            ("pmix.sys.tmpdir", directory()),
            // Spares each rank a scan of the hardware.
            ("pmix.srvr.share", Value::Flag(true)),
        ])
    }

    pub(super) fn job_information(&self, world: &Outline) -> Infos {
        let (size, nodes) = (world.placement.size(), world.placement.nodes());
        let local = world.placement.ranks_on(self.node);
        let hosts = nodes.iter().map(|node| self.host(node));
        let ranks_by_node = nodes.iter().map(|node| list(&world.placement.ranks_on(node)));
        let directory = self.directory.as_os_str().as_bytes();
        let mut information = infos([
            ("pmix.jobid", Value::text(namespace(&self.family, world.id))),
            ("pmix.job.size", Value::U32(size)),
            ("pmix.max.size", Value::U32(self.universe_size.unwrap_or(size))),
            ("pmix.univ.size", Value::U32(self.universe_size.unwrap_or(size))),
            ("pmix.job.napps", Value::U32(world.segments.len() as u32)),
            ("pmix.num.nodes", Value::U32(nodes.len() as u32)),
            ("pmix.nmap", Value::text(join(hosts, ","))),
            ("pmix.pmap", Value::text(join(ranks_by_node, ";"))),
            ("pmix.spawned", Value::Flag(world.id != WorldId(0))),
            ("pmix.tmpdir", Value::text(directory)),
            ("pmix.nsdir", Value::text([directory, format!("/{}", world.id).as_bytes()].concat())),
            ("pmix.tdir.rmclean", Value::Flag(true)),
            ("OMPI_APP_SIZES", Value::text(join(&world.segments, " "))),
            ("OMPI_FIRST_RANKS", Value::text(join(world.first_ranks(), " "))),
        ]);
        if let Some(leader) = local.first() {
            information.extend(infos([
                ("pmix.local.size", Value::U32(local.len() as u32)),
                ("pmix.node.size", Value::U32(self.earlier_ranks + local.len() as u32)),
                ("pmix.lpeers", Value::text(list(&local))),
                ("pmix.lldr", Value::Rank(leader.0)),
            ]));
        }
        // Open MPI 5 looks only at whether this key is there.
        if self.oversubscribed {
            information.extend(infos([("pmix.ndosub", Value::Flag(true))]));
        }
        information.extend(self.ranks(world).map(|rank| ("pmix.pdata".into(), Value::List(rank))));
        information
    }

    fn ranks<'a>(&'a self, world: &'a Outline) -> impl Iterator<Item = Infos> + 'a {
        let apps = (0..).zip(&world.segments).flat_map(|(app, &count)| (0..count).map(move |rank| (app, rank)));
        let ranks = world.placement.runs().flat_map(|(node, ranks)| ranks.map(move |rank| (node, rank)));
        let mut counts = HashMap::<NodeId, u32>::new();
        ranks.zip(apps).map(move |((node, rank), (app, app_rank))| {
            let local_rank = *counts.entry(node).and_modify(|count| *count += 1).or_default();
            let mut facts = infos([
                ("pmix.rank", Value::Rank(rank)),
                ("pmix.appnum", Value::U32(app)),
                ("pmix.nodeid", Value::U32(node.0)),
                ("pmix.hname", Value::text(self.host(node))),
                ("pmix.lrank", Value::U16(local_rank as u16)),
            ]);
            if node == self.node {
                facts.extend(infos([
                    ("pmix.apprank", Value::Rank(app_rank)),
                    ("pmix.nrank", Value::U16((self.earlier_ranks + local_rank) as u16)),
                ]));
            }
            facts
        })
    }

    /// A proxy knows no other node's name, and clients need only that the names differ.
    fn host(&self, node: NodeId) -> String {
        if node == self.node { self.hostname.clone() } else { format!("rankrun-node-{node}") }
    }

    /// What Open MPI's own launcher sets, and its library or its users' scripts read.
    pub(super) fn environment(
        &self,
        size: u32,
        rank: Rank,
        local_rank: usize,
        local_size: usize,
    ) -> Vec<(OsString, OsString)> {
        let variables = [
            ("OMPI_COMM_WORLD_RANK", rank.to_string()),
            ("OMPI_COMM_WORLD_SIZE", size.to_string()),
            ("OMPI_COMM_WORLD_LOCAL_RANK", local_rank.to_string()),
            ("OMPI_COMM_WORLD_LOCAL_SIZE", local_size.to_string()),
            ("OMPI_COMM_WORLD_NODE_RANK", (self.earlier_ranks as usize + local_rank).to_string()),
            ("OMPI_UNIVERSE_SIZE", self.universe_size.unwrap_or(size).to_string()),
            // Without these, version 4 takes any launcher that it does not know for none.
            ("OMPI_MCA_schizo", "ompi".into()),
            ("OMPI_MCA_ess", "pmi".into()),
            ("OMPI_MCA_mpi_oversubscribe", u8::from(self.oversubscribed).to_string()),
        ];
        // Shared memory in a folder of ours goes however the job ends.
        let backing =
            |user| Some((format!("OMPI_MCA_{user}_backing_directory").into(), self.shared_memory.as_ref()?.into()));
        let backing = ["btl_vader", "osc_sm", "osc_rdma"].into_iter().filter_map(backing);
        variables.map(|(name, value)| (name.into(), value.into())).into_iter().chain(backing).collect()
    }
}

fn list(ranks: &RankSet) -> String {
    join(ranks.iter(), ",")
}

fn join(items: impl IntoIterator<Item = impl ToString>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

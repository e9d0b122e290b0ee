//! What PMIx clients are told about a world, as `libpmix`'s job information.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use nix::unistd::gethostname;
use rankrun_pmi::{NodeId, Process, RankSet, WorldId};
use rankrun_protocol::pmix::Outline;
use rankrun_protocol::spec::{Settings, WorldSpec};

use super::foreign::{Infos, Name, Value};
use super::locality;
use crate::bind;
use crate::sys::scratch::Scratch;
use crate::sys::tuning;
use rankrun_protocol::binding::IdSet;

/// This node, and what holds for all its worlds.
#[derive(Clone, Default)]
pub struct Site {
    pub node: NodeId,
    pub hostname: String,
    /// What the job's namespaces start with.
    pub family: String,
    /// The server's folder, which exists once the server runs.
    pub directory: PathBuf,
    pub shared_memory: Option<PathBuf>,
    pub universe_size: Option<u32>,
}

/// A world's ranks on this node.
#[derive(Default)]
pub struct Share {
    /// Their numbers among the ranks of all worlds here. Those of a world that has been retired are used again.
    pub node_ranks: Range<u32>,
    /// How many of them have yet to end.
    pub running: usize,
    /// With them, the node has more ranks than CPUs.
    pub is_oversubscribed: bool,
    /// The CPUs that each is bound to, by local rank.
    cpus: Vec<Option<IdSet>>,
}

impl Share {
    /// `others` are the shares of the worlds that are here already.
    pub fn new<'a>(cpus: Vec<Option<IdSet>>, others: impl Iterator<Item = &'a Share>) -> Self {
        let mut others: Vec<_> = others.collect();
        others.sort_by_key(|share| share.node_ranks.start);
        let (mut start, count) = (0, cpus.len() as u32);
        for Share { node_ranks: range, .. } in &others {
            if start + count > range.start {
                start = range.end;
            }
        }
        let ranks = cpus.len() + others.iter().map(|share| share.running).sum::<usize>();
        Self { node_ranks: start..start + count, running: cpus.len(), is_oversubscribed: ranks > tuning::cores(), cpus }
    }
}

/// Open MPI reads `FAMILY@N` as job N of a family, and keeps 0 for the servers.
pub fn namespace(family: &str, world: WorldId) -> String {
    format!("{family}@{}", u64::from(world.0) + 1)
}

pub fn name_of(family: &str, process: Process) -> Name {
    Name { namespace: namespace(family, process.world), rank: Some(process.rank.0) }
}

/// `None` for a process of another job.
pub fn world_of(family: &str, namespace: &str) -> Option<WorldId> {
    let number: u32 = namespace.strip_prefix(family)?.strip_prefix('@')?.parse().ok()?;
    number.checked_sub(1).map(WorldId)
}

pub fn infos<const N: usize>(entries: [(&str, Value); N]) -> Infos {
    entries.map(|(key, value)| (key.to_owned(), value)).into()
}

fn programs(world: &Outline) -> impl Iterator<Item = Infos> + '_ {
    (0..).zip(&world.segments).zip(first_ranks(world)).map(|((number, &size), first)| {
        infos([
            ("pmix.appnum", Value::U32(number)),
            ("pmix.app.size", Value::U32(size)),
            ("pmix.aldr", Value::Rank(first)),
        ])
    })
}

fn first_ranks(world: &Outline) -> impl Iterator<Item = u32> + '_ {
    world.segments.iter().scan(0, |next, count| Some(std::mem::replace(next, *next + count)))
}

impl Site {
    /// `world` is any world of the job.
    pub fn new(node: NodeId, world: &WorldSpec, settings: &Settings, scratch: &Scratch) -> Self {
        Self {
            node,
            hostname: gethostname().unwrap_or_default().to_string_lossy().into(),
            family: world.name.strip_suffix(&format!("_{}", world.id)).unwrap_or(&world.name).into(),
            directory: scratch.path().into(),
            // This cannot wait for a call, because an `mpirun` in a rank's script would use the folder too.
            shared_memory: scratch.create_in_shared_memory().ok().map(PathBuf::from),
            universe_size: settings.universe_size,
        }
    }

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

    pub(super) fn directory_of(&self, world: WorldId) -> PathBuf {
        self.directory.join(world.to_string())
    }

    pub(super) fn job_information(&self, world: &Outline, share: &Share) -> Infos {
        let (size, nodes) = (world.placement.size(), world.placement.nodes());
        let local = world.placement.ranks_on(self.node);
        let hosts = self.host_names(world);
        let ranks_by_node = nodes.iter().map(|node| list(&world.placement.ranks_on(node)));
        let directory = self.directory.as_os_str().as_bytes();
        let mut information = infos([
            ("pmix.jobid", Value::text(namespace(&self.family, world.id))),
            ("pmix.rm.name", Value::text("rankrun")),
            ("pmix.job.size", Value::U32(size)),
            ("pmix.max.size", Value::U32(self.universe_size.unwrap_or(size))),
            ("pmix.univ.size", Value::U32(self.universe_size.unwrap_or(size))),
            ("pmix.job.napps", Value::U32(world.segments.len() as u32)),
            ("pmix.num.nodes", Value::U32(nodes.len() as u32)),
            ("pmix.nmap", Value::text(join(hosts.values(), ","))),
            ("pmix.pmap", Value::text(join(ranks_by_node, ";"))),
            ("pmix.spawned", Value::Flag(world.id != WorldId(0))),
            ("pmix.tmpdir", Value::text(directory)),
            ("pmix.nsdir", Value::text(self.directory_of(world.id).as_os_str().as_bytes())),
            ("pmix.tdir.rmclean", Value::Flag(true)),
            ("OMPI_APP_SIZES", Value::text(join(&world.segments, " "))),
            ("OMPI_FIRST_RANKS", Value::text(join(first_ranks(world), " "))),
        ]);
        if let Some(leader) = local.first() {
            information.extend(infos([
                ("pmix.local.size", Value::U32(local.len() as u32)),
                ("pmix.node.size", Value::U32(share.node_ranks.end)),
                ("pmix.lpeers", Value::text(list(&local))),
                ("pmix.lldr", Value::Rank(leader.0)),
            ]));
        }
        // Open MPI 5 looks only at whether this key is there.
        if share.is_oversubscribed {
            information.extend(infos([("pmix.ndosub", Value::Flag(true))]));
        }
        information.extend(programs(world).map(|program| ("pmix.app.arr".into(), Value::List(program))));
        information.extend(self.ranks(world, share, &hosts).map(|rank| ("pmix.pdata".into(), Value::List(rank))));
        information
    }

    fn ranks(&self, world: &Outline, share: &Share, hosts: &BTreeMap<NodeId, String>) -> impl Iterator<Item = Infos> {
        let apps = (0..).zip(&world.segments).flat_map(|(app, &count)| (0..count).map(move |rank| (app, rank)));
        let ranks = world.placement.runs().flat_map(|(node, ranks)| ranks.map(move |rank| (node, rank)));
        let topology = share.cpus.iter().any(Option::is_some).then(bind::this_machine).flatten();
        let mut counts = HashMap::<NodeId, u32>::new();
        ranks.zip(apps).map(move |((node, rank), (app, app_rank))| {
            let local_rank = *counts.entry(node).and_modify(|count| *count += 1).or_default();
            let mut facts = infos([
                ("pmix.rank", Value::Rank(rank)),
                ("pmix.appnum", Value::U32(app)),
                ("pmix.nodeid", Value::U32(node.0)),
                ("pmix.hname", Value::text(&hosts[&node])),
                ("pmix.lrank", Value::U16(local_rank as u16)),
            ]);
            if node == self.node {
                facts.extend(infos([
                    ("pmix.apprank", Value::Rank(app_rank)),
                    ("pmix.nrank", Value::U16((share.node_ranks.start + local_rank) as u16)),
                ]));
                if let Some(parent) = world.parent {
                    facts.push(("pmix.parent".into(), Value::Process(name_of(&self.family, parent))));
                }
                if let (Some(topology), Some(Some(cpus))) = (&topology, share.cpus.get(local_rank as usize)) {
                    facts.push(("pmix.locstr".into(), Value::text(locality::describe(topology, cpus))));
                    facts.push(("pmix.cpuset".into(), Value::text(format!("hwloc:{cpus}"))));
                }
            }
            facts
        })
    }

    /// `libpmix` tells nodes apart by their names less the domain, so one that would pass for
    /// another is given a name of ours.
    fn host_names(&self, world: &Outline) -> BTreeMap<NodeId, String> {
        let mut taken = HashSet::from([without_domain(&self.hostname), "localhost"]);
        let names = world.hosts.iter().map(|(&node, name)| {
            if node == self.node {
                (node, self.hostname.clone())
            } else if taken.insert(without_domain(name)) {
                (node, name.clone())
            } else {
                (node, format!("rankrun-node-{node}"))
            }
        });
        names.collect()
    }
}

fn without_domain(name: &str) -> &str {
    name.split('.').next().filter(|_| name.parse::<IpAddr>().is_err()).unwrap_or(name)
}

fn list(ranks: &RankSet) -> String {
    join(ranks.iter(), ",")
}

fn join(items: impl IntoIterator<Item = impl ToString>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_world_takes_the_first_node_ranks_that_are_free() {
        let others = [5..6, 0..2, 3..4].map(|node_ranks| Share { node_ranks, ..Share::default() });
        let node_ranks = |count| Share::new(vec![None; count], others.iter()).node_ranks;
        assert_eq!((node_ranks(1), node_ranks(2)), (2..3, 6..8));
    }

    #[test]
    fn no_two_nodes_pass_for_one() {
        let listed = ["localhost", "me", "real.other", "n1.a", "n1.b", "10.0.0.1", "10.0.0.2"];
        let hosts = (0..).map(NodeId).zip(listed.map(String::from)).collect();
        let world = Outline {
            id: WorldId(0),
            placement: rankrun_pmi::Placement::default(),
            segments: vec![],
            hosts,
            parent: None,
        };
        let site = Site { node: NodeId(1), hostname: "real.site".into(), ..Site::default() };
        let names = join(site.host_names(&world).values(), " ");
        assert_eq!(names, "rankrun-node-0 real.site rankrun-node-2 n1.a rankrun-node-4 10.0.0.1 10.0.0.2");
    }
}

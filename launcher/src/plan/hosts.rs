//! Which hosts a job has: the user's, else the allocation's, else this machine.

use std::cmp::Reverse;
use std::path::Path;

use rankrun_protocol::spec::NodeSpec;
use rankrun_protocol::transport::TransportConfig;

use super::MAX_RANKS;
use super::access::{Access, NodeTable};
use super::hostlist::MAX_HOSTS;
use super::slots::SlotList;
use crate::options::given::{Given, Layer, count};
use crate::options::table::Key;
use crate::options::{Error, Request};

const DEFAULT_FANOUT: u32 = 32;

/// Hosts and the way to them, for a command that runs no job.
#[derive(Debug)]
pub struct Hosts {
    /// Each host once, indexed by id.
    pub nodes: Vec<NodeSpec>,
    pub transport: TransportConfig,
    pub fanout: u32,
    /// Why daemons must not be used, if the site or a batch allocation forbids them.
    pub no_daemons: Option<String>,
}

impl Hosts {
    pub(crate) fn resolve(request: &Request) -> Result<Self, Error> {
        let access = Access::resolve(request, &mut Vec::new())?;
        let lists = HostLists::resolve(request, &access)?;
        let mut nodes = Vec::new();
        let mut table = NodeTable::new(&access, &mut nodes);
        for entry in &lists.whole.0 {
            table.add(entry);
        }
        let transport = access.transport(request, lists.whole_allocation)?;
        Ok(Self { nodes, transport, fanout: fanout(request)?, no_daemons: access.no_daemons })
    }
}

pub fn fanout(request: &Request) -> Result<u32, Error> {
    Ok(request.options.parse(Key::Fanout, count(MAX_HOSTS as u32))?.unwrap_or(DEFAULT_FANOUT))
}

pub struct HostLists {
    /// Every host of the job.
    pub whole: SlotList,
    /// The segments that have hosts of their own, by index.
    pub own: Vec<(usize, SlotList)>,
    /// The sum of the slots as listed, before `-ppn`.
    pub listed_slots: u64,
    /// The list is the batch system's, all of it and in its order.
    pub whole_allocation: bool,
}

impl HostLists {
    pub fn resolve(request: &Request, access: &Access) -> Result<Self, Error> {
        let options = &request.options;
        let mut own = Vec::new();
        let (mut whole, mut listed) = (SlotList::default(), 0);
        // A site's default hosts are for jobs that a batch system has given none.
        let counts = |given: &&Given| access.scheduler.is_none() || given.layer < Layer::ExtraSite;
        // Scripts pass `-hosts "$HOSTS"` with nothing in it, which Hydra takes for no list.
        for given in options.nearest(Key::Hosts).filter(counts).filter(|given| !given.value().is_empty()) {
            let list = named_list(given, access)?;
            listed += list.0.len();
            if listed > MAX_HOSTS {
                return Err(given.error(format!("the segments list more than the limit of {MAX_HOSTS} hosts")));
            }
            // A list that several segments repeat adds no slots.
            if !own.iter().any(|(_, earlier)| *earlier == list) {
                whole.0.extend_from_slice(&list.0);
            }
            own.push((given.segment.unwrap_or(usize::MAX), list));
        }
        let from_allocation = own.is_empty();
        if from_allocation {
            let allocated = access.scheduler.map(|scheduler| scheduler.hosts(&request.environment)).transpose()?;
            whole = allocated.flatten().unwrap_or_else(|| SlotList::single(access.machine.name.clone()));
        } else if own.len() == 1 {
            // As under Hydra, one list holds for the whole job wherever it stands.
            own.clear();
        }
        let listed_slots = whole.slots();
        for list in own.iter_mut().map(|(_, list)| list).chain([&mut whole]) {
            adjust(list, request, access)?;
        }
        let changed =
            [Key::PerNode, Key::Order, Key::SkipLaunchNode, Key::RankMap].map(|key| options.get(key).is_some());
        Ok(Self { whole, own, listed_slots, whole_allocation: from_allocation && !changed.contains(&true) })
    }
}

fn named_list(given: &Given, access: &Access) -> Result<SlotList, Error> {
    match given.key {
        Key::Hosts => given.parse(SlotList::parse),
        _ if given.value() == "HYDRA_USE_LOCALHOST" => Ok(SlotList::single(access.machine.name.clone())),
        _ => SlotList::read(Path::new(given.value())),
    }
}

fn adjust(SlotList(entries): &mut SlotList, request: &Request, access: &Access) -> Result<(), Error> {
    let options = &request.options;
    if options.flag(Key::SkipLaunchNode)? {
        entries.retain(|entry| !access.machine.is_called(&entry.host.name));
        if entries.is_empty() {
            return Err(Error::Impossible("-skip-launch-node leaves no host; name others with -hosts".into()));
        }
    }
    if let Some(slots) = options.parse(Key::PerNode, count(MAX_RANKS))?.or(HostMapping::of(request)?.per_node()) {
        entries.iter_mut().for_each(|entry| entry.slots = slots);
    }
    match options.choice(Key::Order)? {
        Some("ascending" | "up") => entries.sort_by_key(|entry| entry.slots),
        Some(_) => entries.sort_by_key(|entry| Reverse(entry.slots)),
        None => {}
    }
    Ok(())
}

/// The values of Open MPI's `--map-by` that choose a rank's host, and not its CPUs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum HostMapping {
    /// None of them was given.
    Absent,
    /// `slot`, which is how ranks are placed anyway.
    Slot,
    /// `node`: one rank to each host in turn.
    Node,
    /// `ppr:N:node`.
    PerNode(u32),
}

impl HostMapping {
    pub fn of(request: &Request) -> Result<Self, Error> {
        let mapping = request.options.parse(Key::MapBy, |text| {
            let text = text.to_ascii_lowercase();
            match text.split(':').filter(|part| *part != "oversubscribe").collect::<Vec<_>>()[..] {
                ["slot" | ""] => Ok(Self::Slot),
                ["node"] => Ok(Self::Node),
                ["ppr", each, "node"] => count(MAX_RANKS)(each).map(Self::PerNode),
                _ => Ok(Self::Absent),
            }
        });
        Ok(mapping?.unwrap_or(Self::Absent))
    }

    fn per_node(self) -> Option<u32> {
        if let Self::PerNode(each) = self { Some(each) } else { None }
    }
}

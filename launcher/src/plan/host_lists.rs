//! Which hosts a job has: the user's, else the allocation's, else this machine.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::path::{Path, PathBuf};

use rankrun_protocol::Dialect;
use rankrun_protocol::binding::Level;

use super::access::Access;
use super::hostlist::MAX_HOSTS;
use super::slots::{Entry, SlotList, SlotSource};
use super::{MAX_RANKS, machine};
use crate::options::given::{Given, Layer, boolean, count};
use crate::options::table::Key;
use crate::options::{Error, Request, TextFile};

#[derive(Default)]
pub struct HostLists {
    /// Every host of the job.
    pub whole: SlotList,
    /// The lists of single segments, by index, and perhaps one for all other segments.
    pub own: Vec<(Option<usize>, SlotList)>,
    /// The sum of the slots as listed, before `-ppn`.
    pub listed_slots: u64,
    /// The list is the batch system's, all of it and in its order.
    pub whole_allocation: bool,
}

impl HostLists {
    pub fn resolve(request: &Request, access: &Access, notes: &mut Vec<String>) -> Result<Self, Error> {
        let options = &request.options;
        if let Some(given) = request.parameters.get(&["orte_allocation_required", "prte_allocation_required"])
            && given.parse(boolean)?
            && access.scheduler.is_none()
        {
            return Err(given.error("jobs must run inside a batch allocation here"));
        }
        let mut lists = Self::default();
        // A site's default hosts are for jobs that a batch system has given none.
        let counts = |given: &&Given| access.scheduler.is_none() || given.layer < Layer::ParameterFile;
        // Scripts pass `-hosts "$HOSTS"` with nothing in it, which Hydra takes for no list.
        let named: Vec<_> =
            options.nearest(Key::Hosts).filter(counts).filter(|given| !given.value().is_empty()).collect();
        let mut listed = 0;
        for given in &named {
            let list = named_list(given, request, access, notes)?;
            listed += list.0.len();
            if listed > MAX_HOSTS {
                return Err(given.error(format!("the segments list more than the limit of {MAX_HOSTS} hosts")));
            }
            // A list that several segments repeat adds no slots, except that Open MPI counts every `--host`.
            let always_counts = request.dialect().is_open_mpi() && given.key == Key::Hosts;
            if always_counts || !lists.own.iter().any(|(_, earlier)| *earlier == list) {
                lists.whole.0.extend_from_slice(&list.0);
            }
            lists.own.push((given.segment, list));
        }
        if named.is_empty() {
            lists.whole = default_list(request, access)?;
            let changes = [Key::PerNode, Key::Order, Key::SkipLaunchNode, Key::RankMap];
            lists.whole_allocation = changes.iter().all(|&key| options.get(key).is_none());
        } else if named.len() == 1 {
            // As under Hydra, one list holds for the whole job wherever it stands.
            lists.own.clear();
        }
        lists.listed_slots = lists.whole.slots();
        // Intel's rules for `-ppn` depend on the kind of list, so `named_list` has applied them.
        let keeps_slots = request.dialect() == Dialect::Intel && !named.is_empty();
        let per_node = if keeps_slots { None } else { per_node(request)? };
        for list in lists.own.iter_mut().map(|(_, list)| list).chain([&mut lists.whole]) {
            adjust(list, per_node, request, access)?;
        }
        Ok(lists)
    }

    pub fn own_list(&self, segment: usize) -> Option<&SlotList> {
        let find = |wanted| self.own.iter().find(|(index, _)| *index == wanted).map(|(_, list)| list);
        find(Some(segment)).or_else(|| find(None))
    }

    pub fn of_segment(&self, segment: usize) -> &SlotList {
        self.own_list(segment).unwrap_or(&self.whole)
    }
}

fn named_list(given: &Given, request: &Request, access: &Access, notes: &mut Vec<String>) -> Result<SlotList, Error> {
    let mut list = match given.key {
        Key::Hosts => given.parse(SlotList::parse)?,
        _ if given.value() == "HYDRA_USE_LOCALHOST" => SlotList::single(access.machine.name.clone()),
        _ => SlotList::read(Path::new(given.value()))?,
    };
    if request.dialect() == Dialect::Intel && given.spelling != "-machinefile" {
        let each = per_node(request)?;
        let slots = each.map_or_else(|| local_count(request, Level::Core), Ok)?;
        let is_ignored = |entry: &Entry| entry.source == SlotSource::Listed && entry.slots != slots;
        if each.is_none() && given.spelling != "-host" && list.0.iter().any(is_ignored) {
            let remedy = "-machinefile heeds them, and -ppn gives one for all";
            notes.push(format!("warning: {given}: as under Intel's launcher, the counts are ignored; {remedy}"));
        }
        for entry in &mut list.0 {
            entry.list_slots(slots.saturating_mul(entry.mentions));
        }
    } else if request.dialect().is_open_mpi() || list.0.iter().any(|entry| entry.host.name.starts_with("+n")) {
        let allocated = allocated(request, access)?.unwrap_or_default().merged();
        let slots: HashMap<_, _> = allocated.iter().map(|entry| (&entry.host.name, entry.slots)).collect();
        let in_order: Vec<_> = allocated.iter().collect();
        for entry in &mut list.0 {
            *entry = entry.relative_to(&in_order).map_err(|problem| given.error(problem))?;
            // A host file only picks among the allocation's hosts, unless it has counts of its own.
            let takes_all =
                entry.source == SlotSource::Cpus || given.key == Key::HostFile && entry.source == SlotSource::Unlisted;
            if let Some(&slots) = slots.get(&entry.host.name).filter(|_| takes_all && entry.mentions == 1) {
                entry.list_slots(slots);
            }
        }
    }
    if given.key == Key::Hosts {
        mark_as_listed(&mut list);
    }
    Ok(list)
}

/// The allocation's hosts, else those of Open MPI's default host file, else this machine.
fn default_list(request: &Request, access: &Access) -> Result<SlotList, Error> {
    if let Some(list) = allocated(request, access)? {
        return Ok(list);
    }
    if let Some(path) = default_host_file(request)? {
        return SlotList::read(&path);
    }
    let mut list = SlotList::single(access.machine.name.clone());
    if request.dialect() == Dialect::Intel {
        list.0[0].list_slots(local_count(request, Level::Core)?);
    }
    Ok(list)
}

fn allocated(request: &Request, access: &Access) -> Result<Option<SlotList>, Error> {
    let mut list = access.scheduler.map(|scheduler| scheduler.hosts(&request.environment)).transpose()?.flatten();
    if let Some(list) = &mut list {
        mark_as_listed(list);
    }
    Ok(list)
}

/// The file that Open MPI installs holds only comments, and then does not count.
fn default_host_file(request: &Request) -> Result<Option<PathBuf>, Error> {
    let mut files = Vec::new();
    if let Some(given) = request.options.get(Key::DefaultHostFile) {
        if given.value() != "none" {
            files.push(TextFile::read("host file", Path::new(given.value()))?);
        }
    } else if let Some(installation) = request.choice.installation.as_ref().filter(|_| request.dialect().is_open_mpi())
    {
        for folder in installation.configuration_folders(&request.environment) {
            for name in ["openmpi-default-hostfile", "prte-default-hostfile"] {
                files.extend(TextFile::read_if_present("host file", &folder.join(name))?);
            }
        }
    }
    Ok(files.into_iter().find(|file| file.lines().next().is_some()).map(|file| file.path))
}

/// In these lists a bare name is one slot under every dialect.
fn mark_as_listed(list: &mut SlotList) {
    for entry in &mut list.0 {
        entry.source = entry.source.max(SlotSource::Listed);
    }
}

fn per_node(request: &Request) -> Result<Option<u32>, Error> {
    let Some(given) = request.options.get(Key::PerNode) else { return Ok(None) };
    Ok(Some(match given.text()? {
        "all" => local_count(request, Level::Thread)?,
        "allcores" => local_count(request, Level::Core)?,
        _ => given.parse(count(MAX_RANKS))?,
    }))
}

/// Intel's launcher counts this machine's CPUs, and takes every host to have as many.
fn local_count(request: &Request, level: Level) -> Result<u32, Error> {
    Ok(machine::shape(request)?.count(level).max(1))
}

fn adjust(list: &mut SlotList, per_node: Option<u32>, request: &Request, access: &Access) -> Result<(), Error> {
    let (options, entries) = (&request.options, &mut list.0);
    if options.flag(Key::SkipLaunchNode)? {
        entries.retain(|entry| !access.machine.is_called(&entry.host.name));
        if entries.is_empty() {
            return Err(Error::Impossible("-skip-launch-node leaves no host; name others with -hosts".into()));
        }
    }
    if let Some(slots) = per_node {
        for entry in entries.iter_mut() {
            entry.list_slots(slots);
        }
    }
    match options.choice(Key::Order)? {
        Some("ascending" | "up") => entries.sort_by_key(|entry| entry.slots),
        Some(_) => entries.sort_by_key(|entry| Reverse(entry.slots)),
        None => {}
    }
    Ok(())
}

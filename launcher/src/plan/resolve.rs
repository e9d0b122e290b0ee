//! From a request to its plan.

use std::hash::{BuildHasher, RandomState};

use rankrun_pmi::{Placement, WorldId};
use rankrun_protocol::spec::{NodeSpec, Segment, WorldSpec};

use super::access::{Access, NodeTable};
use super::hosts::{HostLists, HostMapping};
use super::placement::{Dealer, interleave};
use super::rankmap::RankMap;
use super::slots::SlotList;
use super::{MAX_RANKS, Plan, Spawner, layers, settings};
use crate::options::given::{count, seconds};
use crate::options::table::Key;
use crate::options::{Error, Request};

/// Of all segments' arguments and environments, which every host receives.
const MAX_DESCRIPTION: usize = 256 << 20;

impl Plan {
    pub(crate) fn resolve(request: &Request) -> Result<Self, Error> {
        let options = &request.options;
        let mut notes = Vec::new();
        let access = Access::resolve(request, &mut notes)?;
        let lists = HostLists::resolve(request, &access)?;
        let singleton = settings::singleton(options)?;
        let spawned = layers::segment(request, &access, None)?;
        let (segments, nodes, placement) = if singleton.is_some() {
            singleton_world(request, &access, &lists)?
        } else {
            let segments = segments(request, &access, &lists)?;
            let mut nodes = Vec::new();
            let placement = place(request, &lists, &segments, NodeTable::new(&access, &mut nodes))?;
            (segments, nodes, placement)
        };
        let size = placement.size();
        // Keyed by the kernel's random numbers, so that neither a reused process id nor a clock repeats it.
        let name = format!("kvs_{}_{:016x}", std::process::id(), RandomState::new().hash_one(0));
        let transport = access.transport(request, lists.whole_allocation && singleton.is_none())?;
        Ok(Self {
            settings: settings::settings(request, transport, size, lists.listed_slots)?,
            nodes,
            world: WorldSpec {
                id: WorldId(0),
                name: name.clone(),
                parent: None,
                placement,
                segments,
                preput: Vec::new(),
            },
            output: settings::output(options)?,
            timeout: settings::timeout(options, &mut notes)?,
            hang_after: options.parse(Key::HangAfter, seconds)?.flatten(),
            staged: options.nearest(Key::Stage).map(|given| given.value().into()).collect(),
            nameserver: settings::nameserver(options)?,
            singleton,
            dry_run: options.flag(Key::DryRun)?,
            verbose: options.flag(Key::Verbose)?,
            spawner: Spawner::new(access, lists.whole, spawned, name),
            notes,
        })
    }
}

fn segments(request: &Request, access: &Access, lists: &HostLists) -> Result<Vec<Segment>, Error> {
    let mut segments = Vec::new();
    let (mut total, mut bytes) = (0, 0);
    for (index, command) in request.commands.iter().enumerate() {
        let asked = request.options.in_segment(index, Key::Count).map(|given| given.parse(count(MAX_RANKS)));
        let ranks = asked.transpose()?.map_or_else(|| hosts_of(lists, index).slots(), u64::from);
        total += ranks;
        if total > MAX_RANKS.into() {
            return Err(Error::Impossible(format!("{total} ranks are more than the limit of {MAX_RANKS}")));
        }
        let (program, args) =
            command.split_first().filter(|(program, _)| !program.is_empty()).ok_or(Error::NoProgram)?;
        let base = layers::segment(request, access, Some(index))?;
        let words = base.env.iter().flat_map(|(name, value)| [name, value]).chain(command);
        bytes += words.map(|word| size_of_val(word) + word.len()).sum::<usize>();
        if bytes > MAX_DESCRIPTION {
            let limit = MAX_DESCRIPTION >> 20;
            return Err(Error::Impossible(format!(
                "the segments' arguments and environments take more than the limit of {limit} MB; pass less, with -genvlist"
            )));
        }
        segments.push(Segment { count: ranks as u32, program: program.clone(), args: args.to_vec(), ..base });
    }
    match request.options.get(Key::ConfigFile) {
        _ if !segments.is_empty() => Ok(segments),
        Some(given) => Err(given.error("neither this file nor the command line names a program")),
        None => Err(Error::NoProgram),
    }
}

fn hosts_of(lists: &HostLists, segment: usize) -> &SlotList {
    lists.own.iter().find(|(index, _)| *index == segment).map_or(&lists.whole, |(_, list)| list)
}

fn place<'a>(
    request: &Request,
    lists: &'a HostLists,
    segments: &[Segment],
    table: NodeTable<'a>,
) -> Result<Placement, Error> {
    let mut dealer = Dealer::new(table);
    let total = segments.iter().map(|segment| segment.count).sum();
    let hosts = &lists.whole.0;
    if let Some(map) = request.options.parse(Key::RankMap, |text| RankMap::parse(text, hosts.len()))? {
        map.deal(total, |host, count| dealer.give(&hosts[host], count))?;
    } else if HostMapping::of(request)? != HostMapping::Node {
        (0..).zip(segments).try_for_each(|(index, segment)| dealer.cycle(hosts_of(lists, index), segment.count))?;
    } else if lists.own.is_empty() {
        interleave(&lists.whole, total).try_for_each(|entry| dealer.give(entry, 1))?;
    } else {
        let mut turns =
            (0..).zip(segments).flat_map(|(index, segment)| interleave(hosts_of(lists, index), segment.count));
        turns.try_for_each(|entry| dealer.give(entry, 1))?;
    }
    Ok(dealer.finish())
}

/// One rank, which already runs on this machine whatever the hosts and the launcher are.
fn singleton_world(
    request: &Request,
    access: &Access,
    lists: &HostLists,
) -> Result<(Vec<Segment>, Vec<NodeSpec>, Placement), Error> {
    if !request.commands.is_empty() {
        return Err(Error::Impossible("-pmi_args serves a program that already runs, and starts none".into()));
    }
    let unlisted = SlotList::single(access.machine.name.clone());
    let listed = lists.whole.0.iter().find(|entry| access.machine.is_called(&entry.host.name));
    let mut nodes = Vec::new();
    let mut dealer = Dealer::new(NodeTable::new(access, &mut nodes));
    dealer.give(listed.unwrap_or(&unlisted.0[0]), 1)?;
    let placement = dealer.finish();
    (nodes[0].local, nodes[0].inherits_environment) = (true, true);
    Ok((vec![Segment { count: 1, ..Segment::default() }], nodes, placement))
}

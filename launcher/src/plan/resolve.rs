//! From a request to its plan.

use std::ffi::OsString;
use std::hash::{BuildHasher, RandomState};
use std::path::Path;

use rankrun_pmi::WorldId;
use rankrun_protocol::spec::{Segment, WorldSpec};

use super::access::{Access, NodeTable};
use super::hardware::{Hardware, Survey};
use super::host_lists::HostLists;
use super::open_mpi::{self, Policy};
use super::placement::{Dealer, Placed};
use super::slots::SlotList;
use super::{Plan, Spawner, binding, describe, environment, hydra, output, program, settings};
use crate::options::given::{Layer, seconds};
use crate::options::scan::{Scanned, scan};
use crate::options::table::Key;
use crate::options::{Environment, Error, Origin, Request};

/// The most bytes in all segments' arguments and environments, which every host receives.
const MAX_DESCRIPTION: usize = 256 << 20;

impl Plan {
    /// The job that `rankrun` would run for these arguments. No host is reached.
    pub fn of_arguments(args: Vec<OsString>, environment: Environment) -> Result<Self, Error> {
        match scan(args, Layer::CommandLine, &Origin::CommandLine)? {
            Scanned::Parts(parts) => Self::resolve(&Request::gather(Path::new("rankrun"), parts, environment)?, None),
            Scanned::Help(_) | Scanned::Version(_) => Err(Error::NoProgram),
        }
    }

    /// Without a `survey`, every host is taken to have this machine's hardware.
    pub(crate) fn resolve(request: &Request, survey: Option<Survey>) -> Result<Self, Error> {
        let options = &request.options;
        let mut notes = Vec::new();
        let access = Access::resolve(request, &mut notes)?;
        let mut lists = HostLists::resolve(request, &access, &mut notes)?;
        let singleton = settings::singleton(options)?;
        let hardware = Hardware::new(request, &access, survey)?;
        let mut segments = if singleton.is_some() { vec![Segment::default()] } else { segments(request, &access)? };
        let placed = if singleton.is_some() {
            place_singleton(request, &access, &lists)?
        } else if let Some(policy) = Policy::read(request)? {
            open_mpi::place(&policy, request, &access, &mut lists, &hardware, &mut notes)?
        } else {
            hydra::place(request, &access, &lists)?
        };
        for (segment, &count) in segments.iter_mut().zip(&placed.counts) {
            segment.count = count;
        }
        if options.flag(Key::DisplayAllocation)? {
            notes.extend(describe::slots(&lists.whole));
        }
        let transport = access.transport(request, lists.whole_allocation && singleton.is_none())?;
        let binding = binding::request(request, &placed, &segments[0])?;
        let Placed { nodes, placement, .. } = placed;
        // The kernel's random numbers key this hash, so neither a reused process id nor a clock repeats the name.
        let name = format!("kvs_{}_{:016x}", std::process::id(), RandomState::new().hash_one(0));
        let spawned = environment::segment(request, &access, None)?;
        let settings =
            settings::settings(request, access.launcher, transport, binding, placement.size(), lists.listed_slots)?;
        if request.dialect().is_open_mpi() {
            environment::add_open_mpi_variables(&mut segments, settings.universe_size.unwrap_or(placement.size()));
        }
        Ok(Self {
            settings,
            dialect_reason: request.choice.reason.clone(),
            assumes_hardware: hardware.was_assumed.get(),
            nodes,
            output: output::plan(request, placement.size())?,
            world: WorldSpec {
                id: WorldId(0),
                name: name.clone(),
                parent: None,
                parent_link: None,
                placement,
                segments,
                preput: Vec::new(),
            },
            timeout: settings::timeout(options, &mut notes)?,
            hang_after: options.parse(Key::HangAfter, seconds)?.flatten(),
            staged: options.nearest(Key::Stage).map(|given| given.value().into()).collect(),
            nameserver: settings::nameserver(options)?,
            singleton,
            dry_run: options.flag(Key::DryRun)?,
            verbose: options.flag(Key::Verbose)?,
            displays_map: options.flag(Key::DisplayMap)?,
            prints_rank_map: options.flag(Key::PrintRankMap)?,
            spawner: Spawner::new(access, lists.whole, spawned, name),
            notes,
        })
    }
}

/// The segments without their counts, which the placement decides.
fn segments(request: &Request, access: &Access) -> Result<Vec<Segment>, Error> {
    let mut segments = Vec::new();
    let mut bytes = 0;
    for (index, command) in request.commands.iter().enumerate() {
        let (name, args) = command.split_first().filter(|(name, _)| !name.is_empty()).ok_or(Error::NoProgram)?;
        let base = environment::segment(request, access, Some(index))?;
        let words = base.env.iter().chain(&base.fallback_env).flat_map(|(name, value)| [name, value]).chain(command);
        bytes += words.map(|word| size_of_val(word) + word.len()).sum::<usize>();
        if bytes > MAX_DESCRIPTION {
            let limit = MAX_DESCRIPTION >> 20;
            return Err(Error::Impossible(format!(
                "the segments' arguments and environments take more than the limit of {limit} MB; pass less, with -genvlist"
            )));
        }
        segments.push(Segment { program: program::locate(name, request, index, &base), args: args.to_vec(), ..base });
    }
    match request.options.get(Key::ConfigFile) {
        _ if !segments.is_empty() => Ok(segments),
        Some(given) => Err(given.error("neither this file nor the command line names a program")),
        None => Err(Error::NoProgram),
    }
}

/// One rank, which already runs on this machine whatever the hosts and the launcher are.
fn place_singleton(request: &Request, access: &Access, lists: &HostLists) -> Result<Placed, Error> {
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
    Ok(Placed { counts: vec![1], nodes, placement, binding: None })
}

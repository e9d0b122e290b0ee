//! The first step of a start: finding each rank's directory, program and binding, or what stands in the way.

use std::ffi::{CString, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::unistd::{AccessFlags, access};
use rankrun_pmi::{NodeSet, Process, RankSet, WorldId};
use rankrun_protocol::Problem;
use rankrun_protocol::message::Part;
use rankrun_protocol::report::Obstacle;
use rankrun_protocol::spec::{Segment, WorldSpec};
use tracing::debug;

use super::{Parts, Starter, c_string, hardware};
use crate::bind::Binding;
use crate::wireup;
use crate::wireup::environment::Environment;

/// The descriptors that the proxy needs for itself. Each rank needs three more.
pub(super) const SPARE_DESCRIPTORS: u64 = 64;

/// How to start one world's ranks on this node.
pub struct Launch {
    pub(super) ranks: RankSet,
    /// By segment; `None` for one with no rank here.
    programs: Vec<Option<Program>>,
}

pub(super) struct Program {
    path: PathBuf,
    pub(super) directory: Option<CString>,
    pub(super) environment: Environment,
    /// By local rank.
    pub(super) bindings: Vec<Binding>,
}

impl Starter {
    /// Checks that this node can start its ranks of a world, and tells the launcher.
    pub fn prepare(&mut self, spec: Arc<WorldSpec>, parts: &mut Parts) {
        let (launch, obstacles) = match self.plan_launch(&spec, parts) {
            Ok(launch) => (Some(launch), Vec::new()),
            Err(obstacle) => (None, vec![(obstacle, NodeSet::one(self.node.id))]),
        };
        debug!(world = %spec.id, ?obstacles, "prepared");
        parts.outbox.contribute(Part::Ready { world: spec.id, obstacles }, true);
        if let Some(launch) = launch {
            self.launches.insert(spec.id, launch);
        }
        parts.ranks.add_world(spec);
    }

    fn plan_launch(&self, world: &Arc<WorldSpec>, parts: &mut Parts) -> Result<Launch, Obstacle> {
        let ranks = world.placement.ranks_on(self.node.id);
        let needed = 3 * (ranks.len() + parts.ranks.running().len()) as u64 + SPARE_DESCRIPTORS;
        let (_, limit) = self.descriptor_limit;
        if needed > limit {
            return Err(Obstacle::Other(Problem {
                problem: format!("{} ranks need {needed} open files, and the hard limit is {limit}", ranks.len()),
                remedy: "Raise it (ulimit -Hn), or place fewer ranks on each host.".into(),
            }));
        }
        let mut first = 0;
        let programs = world.segments.iter().map(|segment| {
            first += segment.count;
            let is_here = ranks.overlapping(first - segment.count..first).next().is_some();
            is_here.then(|| self.plan_program(world, segment)).transpose()
        });
        let programs: Vec<_> = programs.collect::<Result<_, _>>()?;
        let here = programs.iter().enumerate().filter_map(|(segment, program)| {
            let Program { path, environment, bindings, .. } = program.as_ref()?;
            Some(wireup::Program { segment, path, environment, bindings })
        });
        let here: Vec<_> = here.collect();
        parts.tuning.prepare(world, &here, parts.ranks, parts.outbox);
        parts.wireup.prepare(world, &here, parts.tuning.starts_yielding(world.id)).map_err(Obstacle::Other)?;
        let launch = Launch { programs, ranks };
        if !self.settings.wrappers.is_empty() {
            for rank in launch.ranks.iter() {
                self.command_of(world, &launch, Process { world: world.id, rank })?;
            }
        }
        Ok(launch)
    }

    fn plan_program(&self, world: &WorldSpec, segment: &Segment) -> Result<Program, Obstacle> {
        let directory = segment.directory.as_ref().map(|path| {
            // With the trailing dot, a path that names a plain file fails with ENOTDIR.
            let checked = access(&Path::new(path).join("."), AccessFlags::X_OK).and_then(|()| c_string(path));
            checked.map_err(|errno| Obstacle::Directory { path: path.clone(), errno: errno as i32 })
        });
        let directory = directory.transpose()?;
        let environment = Environment::new(&self.settings, &self.node, world, segment);
        let path = find_program(&segment.program, segment, &environment)?;
        let bindings = hardware::bindings(&self.settings, &self.node, world, segment)?;
        Ok(Program { path, directory, environment, bindings })
    }

    /// The file to execute and its arguments: the segment's program, or a wrapper in front of it.
    pub(super) fn command_of<'a>(
        &self,
        world: &'a WorldSpec,
        launch: &'a Launch,
        process: Process,
    ) -> Result<(&'a Program, PathBuf, Vec<OsString>, bool), Obstacle> {
        let index = world.segment_of(process.rank).unwrap_or(usize::MAX);
        let (Some(segment), Some(Some(program))) = (world.segments.get(index), launch.programs.get(index)) else {
            let problem = format!("{process} has no program");
            return Err(Obstacle::Other(Problem {
                problem,
                remedy: "This is a fault in rankrun; please report it.".into(),
            }));
        };
        let wrappers = self.settings.wrappers.iter().filter(|_| process.world == WorldId(0));
        let words =
            wrappers.filter(|wrapper| wrapper.ranks.contains(process.rank)).flat_map(|wrapper| &wrapper.command);
        let mut words: Vec<_> = words.map(|word| expand(word, process, &self.node.host.name)).collect();
        let path = words.first().map(|tool| find_program(tool, segment, &program.environment)).transpose()?;
        let wrapped = path.is_some();
        words.push(segment.program.clone());
        words.extend_from_slice(&segment.args);
        Ok((program, path.unwrap_or_else(|| program.path.clone()), words, wrapped))
    }
}

/// Looks as a shell would, in the segment's directory and with the rank's own `PATH`.
fn find_program(name: &OsStr, segment: &Segment, environment: &Environment) -> Result<PathBuf, Obstacle> {
    let directory = Path::new(segment.directory.as_deref().unwrap_or_default());
    let found = rankrun_link::find_program(name, environment.get("PATH"), directory);
    found.map_err(|errno| Obstacle::Program { name: name.into(), errno: errno as i32 })
}

/// Replaces `%r`, `%h` and `%%`. Other codes stay, since tools have their own, such as valgrind's `%p`.
fn expand(word: &OsStr, process: Process, host: &str) -> OsString {
    let (mut expanded, mut rest) = (OsString::new(), word.as_bytes());
    while !rest.is_empty() {
        let (text, length): (OsString, _) = match rest {
            [b'%', b'r', ..] => (process.rank.to_string().into(), 2),
            [b'%', b'h', ..] => (host.into(), 2),
            [b'%', b'%', ..] => ("%".into(), 2),
            _ => (OsStr::from_bytes(&rest[..1]).into(), 1),
        };
        expanded.push(text);
        rest = &rest[length..];
    }
    expanded
}

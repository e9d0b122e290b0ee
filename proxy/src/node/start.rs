//! Starting ranks, in two steps: checking that they can start, and once every node can, doing so.

use std::ffi::{CString, OsStr, OsString};
use std::fs::File;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{AccessFlags, Pid, access};
use rankrun_pmi::{NodeSet, Process, RankSet, WorldId, WorldInfo};
use tracing::debug;

use super::debug::Pause;
use super::environment::{self, Environment, Variables};
use super::hardware::{self, Confinement};
use super::pmix::{Candidate, is_chosen};
use super::ranks::Slot;
use super::{Node, World};
use crate::Time;
use crate::bind::Binding;
use crate::message::Part;
use crate::report::{Exit, FailureKind, Obstacle, Stream};
use crate::spec::{Segment, Settings, WorldSpec};
use crate::sys::spawn::{self, Command, Step};

/// Between batches the loop reaps, which keeps the table of descriptors that each start copies short.
const STARTS_PER_TURN: usize = 8;
/// Three for each rank, one more if it reads stdin, and the proxy's own.
const SPARE_DESCRIPTORS: u64 = 64;

/// What every start on this node shares.
pub struct Starter {
    null: File,
    descriptor_limit: (u64, u64),
    /// The launcher's own stdin, if rank 0 is to read it directly.
    lent_stdin: Option<OwnedFd>,
}

/// How to start one world's ranks on this node.
pub struct Launch {
    ranks: RankSet,
    /// By segment; `None` for one with no rank here.
    programs: Vec<Option<Program>>,
    /// With `-pmi-port`.
    port: Option<SocketAddr>,
}

struct Program {
    path: PathBuf,
    directory: Option<CString>,
    environment: Environment,
    /// By local rank.
    bindings: Vec<Binding>,
}

impl Starter {
    /// Also gives the proxy what its ranks are to inherit.
    pub fn new(settings: &Settings, lent_stdin: Option<OwnedFd>) -> io::Result<Self> {
        umask(Mode::from_bits_truncate(settings.umask));
        let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
        let limits = [
            (Resource::RLIMIT_NOFILE, hard),
            (Resource::RLIMIT_STACK, settings.stack_limit),
            (Resource::RLIMIT_CORE, settings.core_limit),
        ];
        for (resource, wanted) in limits {
            let (soft, hard) = getrlimit(resource)?;
            if wanted > soft {
                setrlimit(resource, wanted.min(hard), hard)?;
            }
        }
        Ok(Self { null: File::open("/dev/null")?, descriptor_limit: (soft, hard), lent_stdin })
    }
}

impl Node {
    pub(super) fn prepare(&mut self, spec: Arc<WorldSpec>) {
        let (launch, obstacles) = match self.plan_launch(&spec) {
            Ok(launch) => (Some(launch), Vec::new()),
            Err(obstacle) => (None, vec![(obstacle, NodeSet::one(self.spec.id))]),
        };
        debug!(world = %spec.id, ?obstacles, "prepared");
        self.contribute(Part::Ready { world: spec.id, obstacles }, true);
        self.worlds.insert(spec.id, World { spec, launch, left: 0, departed: RankSet::new() });
    }

    pub(super) fn start(&mut self, id: WorldId) {
        let (Some(world), None) = (self.worlds.get_mut(&id), &self.ending) else { return };
        let Some(launch) = &world.launch else { return };
        let spec = &world.spec;
        self.pmi.server.add_world(WorldInfo {
            id,
            name: spec.name.clone(),
            parent: spec.parent.clone(),
            node: self.spec.id,
            placement: spec.placement.clone(),
            segments: spec.segments.iter().map(|segment| segment.count).collect(),
            preput: spec.preput.clone(),
            universe_size: self.settings.universe_size,
            memory_alloc_kinds: self.settings.memory_alloc_kinds.clone(),
        });
        world.left = launch.ranks.len();
        for (index, rank) in launch.ranks.iter().enumerate() {
            let slot = self.ranks.add(Process { world: id, rank }, index);
            if id == WorldId(0) && self.settings.stdin.contains(rank) && self.starter.lent_stdin.is_none() {
                self.input.expect(slot);
            }
            self.unstarted.push_back(slot);
        }
        self.expect_debugger(id);
    }

    pub(super) fn start_some(&mut self, now: Time) {
        for _ in 0..STARTS_PER_TURN {
            let Some(slot) = self.unstarted.pop_front_if(|_| !self.suspended) else { return };
            self.ranks[slot].started = now;
            match self.start_rank(slot) {
                Ok((pid, pause)) => {
                    debug!(process = %self.ranks[slot].process, %pid, "started");
                    self.ranks[slot].leader = Some(pid);
                    self.ranks.await_child(pid, slot);
                    self.started_for_debugging(slot, pid, pause);
                }
                Err(obstacle) => {
                    self.fail(now, slot, FailureKind::NotStarted(obstacle));
                    self.record_end(slot, Exit::Code(255));
                }
            }
        }
    }

    fn plan_launch(&mut self, world: &WorldSpec) -> Result<Launch, Obstacle> {
        let ranks = world.placement.ranks_on(self.spec.id);
        let needed = 3 * (ranks.len() + self.ranks.running().len()) as u64 + SPARE_DESCRIPTORS;
        let (_, limit) = self.starter.descriptor_limit;
        if needed > limit {
            return Err(Obstacle::Other {
                problem: format!("{} ranks need {needed} open files, and the hard limit is {limit}", ranks.len()),
                remedy: "Raise it (ulimit -Hn), or place fewer ranks on each host.".into(),
            });
        }
        let mut first = 0;
        let programs = world.segments.iter().map(|segment| {
            first += segment.count;
            let is_here = ranks.overlapping(first - segment.count..first).next().is_some();
            is_here.then(|| self.plan_program(world, segment)).transpose()
        });
        let programs: Vec<_> = programs.collect::<Result<_, _>>()?;
        let candidates = world.segments.iter().zip(&programs).filter_map(|(segment, program)| {
            program.as_ref().map(|program| Candidate {
                segment,
                program: &program.path,
                environment: &program.environment,
            })
        });
        self.prepare_pmix(world, &candidates.collect::<Vec<_>>())?;
        let port = self.settings.pmi_port.then(|| self.open_port(world.id)).transpose()?;
        let launch = Launch { programs, port, ranks };
        if !self.settings.wrappers.is_empty() {
            for rank in launch.ranks.iter() {
                self.command_of(world, &launch, Process { world: world.id, rank })?;
            }
        }
        Ok(launch)
    }

    fn plan_program(&self, world: &WorldSpec, segment: &Segment) -> Result<Program, Obstacle> {
        let directory = segment.directory.as_ref().map(|path| {
            // The trailing dot makes a file fail as one that is no directory.
            let checked = access(&Path::new(path).join("."), AccessFlags::X_OK).and_then(|()| c_string(path));
            checked.map_err(|errno| Obstacle::Directory { path: path.clone(), errno: errno as i32 })
        });
        let directory = directory.transpose()?;
        let environment = Environment::new(&self.settings, &self.spec, world, segment);
        let path = find_program(&segment.program, segment, &environment)?;
        Ok(Program { path, directory, environment, bindings: self.bindings(world, segment)? })
    }

    /// The file to execute and its arguments: the segment's program, or a wrapper in front of it.
    fn command_of<'a>(
        &self,
        world: &'a WorldSpec,
        launch: &'a Launch,
        process: Process,
    ) -> Result<(&'a Program, PathBuf, Vec<OsString>, bool), Obstacle> {
        let index = world.segment_of(process.rank).unwrap_or(usize::MAX);
        let (Some(segment), Some(Some(program))) = (world.segments.get(index), launch.programs.get(index)) else {
            let problem = format!("{process} has no program");
            return Err(Obstacle::Other { problem, remedy: "This is a fault in rankrun; please report it.".into() });
        };
        let wrappers = self.settings.wrappers.iter().filter(|_| process.world == WorldId(0));
        let words =
            wrappers.filter(|wrapper| wrapper.ranks.contains(process.rank)).flat_map(|wrapper| &wrapper.command);
        let mut words: Vec<_> = words.map(|word| expand(word, process, &self.spec.host.name)).collect();
        let path = words.first().map(|tool| find_program(tool, segment, &program.environment)).transpose()?;
        let wrapped = path.is_some();
        words.push(segment.program.clone());
        words.extend_from_slice(&segment.args);
        Ok((program, path.unwrap_or_else(|| program.path.clone()), words, wrapped))
    }

    fn start_rank(&mut self, slot: Slot) -> Result<(Pid, Option<Pause>), Obstacle> {
        let process = self.ranks[slot].process;
        let wanted = self.settings.output_from.contains(process.rank);
        let mut output = |stream, terminal| self.output.open(&self.registry, slot, process, stream, terminal, wanted);
        let stdout = output(Stream::Stdout, self.settings.pty).map_err(out_of_resources)?;
        let stderr = output(Stream::Stderr, false).map_err(out_of_resources)?;
        let reads_stdin = process.world == WorldId(0) && self.settings.stdin.contains(process.rank);
        let stdin = match self.starter.lent_stdin.take_if(|_| reads_stdin) {
            None => self.input.open(&self.registry, slot).map_err(out_of_resources)?,
            lent => lent,
        };
        let pmi = (!self.settings.pmi_port).then(|| self.pmi.open(&self.registry, process));
        let (client, pmi) = pmi.transpose().map_err(out_of_resources)?.unzip();
        self.ranks[slot].client = client;
        let pmix = self.pmix_variables(slot)?;

        let world = &self.worlds[&process.world];
        let launch = world.launch.as_ref().expect("only a world with a launch has ranks");
        let (program, path, words, wrapped) = self.command_of(&world.spec, launch, process)?;
        let mut variables: Variables =
            [("MPI_LOCALRANKID", self.ranks[slot].local_index), ("MPI_LOCALNRANKS", launch.ranks.len())]
                .map(|(name, value)| (name.into(), value.to_string().into()))
                .into();
        variables.extend(environment::pmi_variables(process.rank, world.spec.size(), launch.port));
        variables.extend(pmix.into_iter().filter(|(name, _)| !is_chosen(name, &program.environment)));
        let binding = &program.bindings[self.ranks[slot].local_index];
        variables.extend_from_slice(&binding.env);
        hardware::report(binding, &stdout);
        let confinement = Confinement::of(binding);

        let directory = OsStr::from_bytes(program.directory.as_deref().unwrap_or_default().to_bytes());
        let pause = if wrapped { None } else { self.pause_for(process, directory.as_ref(), &path) };
        let refused = |errno| Obstacle::Program { name: words[0].clone(), errno: errno as i32 };
        let args: Vec<_> = words.iter().map(|word| c_string(word)).collect::<Result<_, _>>().map_err(refused)?;
        let own: Vec<_> = variables.iter().filter_map(|(name, value)| environment::entry(name, value)).collect();
        let result = spawn::spawn(&Command {
            path: &c_string(path.as_ref()).map_err(refused)?,
            args: args.iter().map(CString::as_c_str).collect(),
            env: program.environment.with(&own),
            directory: program.directory.as_deref(),
            stdio: [stdin.as_ref().map_or(self.starter.null.as_fd(), AsFd::as_fd), stdout.as_fd(), stderr.as_fd()],
            pmi: pmi.as_ref().map(AsFd::as_fd),
            descriptor_limit: self.starter.descriptor_limit,
            cpus: confinement.cpus.as_deref(),
            memory: confinement.memory.as_ref().map(|(mode, nodes)| (*mode, &nodes[..])),
            hold: pause.is_some(),
        });
        let result = result.map_err(|(step, errno)| match step {
            Step::Create => out_of_resources(errno.into()),
            Step::Execute => refused(errno),
            Step::Directory => Obstacle::Directory { path: directory.into(), errno: errno as i32 },
            Step::Bind => Obstacle::Other {
                problem: format!("the kernel refused the binding: {}", errno.desc()),
                remedy: "Check -bind-to and -membind against this host with --dry-run.".into(),
            },
            Step::Hold => Obstacle::Other {
                problem: format!("a rank cannot be held for the debugger: {}", errno.desc()),
                remedy: "Allow ptrace on this host (kernel.yama.ptrace_scope, or the container's profile).".into(),
            },
        });
        self.ranks[slot].wrapped = wrapped;
        Ok((result?, pause))
    }
}

/// Looks as a shell would, in the segment's directory and with the rank's own `PATH`.
fn find_program(name: &OsStr, segment: &Segment, environment: &Environment) -> Result<PathBuf, Obstacle> {
    let check = |path: PathBuf| {
        let full = Path::new(segment.directory.as_deref().unwrap_or_default()).join(&path);
        access(&full, AccessFlags::X_OK)?;
        if full.is_dir() { Err(Errno::EISDIR) } else { Ok(path) }
    };
    let found = if name.as_bytes().contains(&b'/') {
        check(name.into())
    } else {
        let folders = std::env::split_paths(environment.get("PATH").unwrap_or("/usr/local/bin:/usr/bin:/bin".as_ref()));
        folders.map(|folder| check(folder.join(name))).find(Result::is_ok).unwrap_or(Err(Errno::ENOENT))
    };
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

fn c_string(text: &OsStr) -> Result<CString, Errno> {
    CString::new(text.as_bytes()).map_err(|_| Errno::EINVAL)
}

fn out_of_resources(error: io::Error) -> Obstacle {
    Obstacle::Other {
        problem: format!("no more ranks can be started: {error}"),
        remedy: "Raise the limits on processes and open files (ulimit -u, ulimit -Hn), or place fewer ranks here."
            .into(),
    }
}

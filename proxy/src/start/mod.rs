//! Starting ranks, in two steps: checking that they can start, and once every node can, doing so.

mod hardware;
mod prepare;
mod staging;

use std::collections::{BTreeMap, VecDeque};
use std::ffi::{CString, OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use mio::Registry;
use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::stat::{Mode, umask};
use nix::unistd::Pid;
use rankrun_pmi::{Process, WorldId};
use rankrun_protocol::Problem;
use rankrun_protocol::note::HostNote;
use rankrun_protocol::report::{Obstacle, Stream};
use rankrun_protocol::spec::{NodeSpec, Settings};

use self::hardware::Confinement;
use self::prepare::Launch;
pub use self::staging::Staging;
use crate::inspect::debugging::{Debugging, Pause};
use crate::outbox::Outbox;
use crate::ranks::{Ranks, Slot};
use crate::stdio::{Input, Output};
use crate::sys::spawn::{self, Command, Pending, Step};
use crate::tuning::Tuning;
use crate::wireup::Wireup;
use crate::wireup::environment::Variables;

/// How many ranks start side by side. Between batches the loop serves signals and output, and reaps,
/// which keeps the table of descriptors that each start copies short.
const STARTS_PER_TURN: usize = 16;

/// Prepares worlds, and starts their ranks a few on each turn of the loop.
pub struct Starter {
    node: NodeSpec,
    settings: Arc<Settings>,
    /// How to start the ranks of each world that is ready.
    launches: BTreeMap<WorldId, Launch>,
    unstarted: VecDeque<Slot>,
    suspended: bool,
    null: File,
    descriptor_limit: (u64, u64),
    /// The launcher's own stdin, if rank 0 is to read it directly.
    lent_stdin: Option<OwnedFd>,
}

/// The node's other parts, each of which has something to give to a new rank.
pub struct Parts<'a> {
    pub registry: &'a Registry,
    pub ranks: &'a mut Ranks,
    pub input: &'a mut Input,
    pub output: &'a mut Output,
    pub wireup: &'a mut Wireup,
    pub tuning: &'a mut Tuning,
    pub debugging: &'a Debugging,
    pub outbox: &'a mut Outbox,
}

/// A rank's process, and why it is stopped, if it is.
pub type Started = Result<(Pid, Option<Pause>), Obstacle>;

/// A rank on its way to `exec`, and what to call its program and directory should it not get there.
struct Starting {
    child: Result<Pending, spawn::Failure>,
    pause: Option<Pause>,
    name: OsString,
    directory: OsString,
}

impl Starter {
    /// Also sets this process's umask and resource limits, which the ranks inherit.
    pub fn new(node: NodeSpec, settings: Arc<Settings>, lent_stdin: Option<OwnedFd>) -> io::Result<Self> {
        umask(Mode::from_bits_truncate(settings.umask));
        let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
        let soft = if node.inherits_environment { soft.min(settings.descriptor_limit) } else { soft };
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
        Ok(Self {
            node,
            settings,
            launches: BTreeMap::new(),
            unstarted: VecDeque::new(),
            suspended: false,
            null: File::open("/dev/null")?,
            descriptor_limit: (soft, hard),
            lent_stdin,
        })
    }

    /// Whether each of so many ranks can have one more descriptor than it needs.
    pub fn has_spare_descriptors(&self, ranks: usize) -> bool {
        4 * ranks as u64 + prepare::SPARE_DESCRIPTORS <= self.descriptor_limit.1
    }

    /// Adds the ranks of a prepared world to the table, for [`start_some`](Self::start_some) to start.
    pub fn enqueue(&mut self, world: WorldId, ranks: &mut Ranks, input: &mut Input) {
        let Some(launch) = self.launches.get(&world) else { return };
        for (index, rank) in launch.ranks.iter().enumerate() {
            let slot = ranks.add(Process { world, rank }, index);
            if world == WorldId(0) && self.settings.stdin.contains(rank) && self.lent_stdin.is_none() {
                input.expect(slot);
            }
            self.unstarted.push_back(slot);
        }
    }

    pub fn has_unstarted(&self) -> bool {
        !self.unstarted.is_empty()
    }

    /// Whether the next turn will start ranks.
    pub fn is_starting(&self) -> bool {
        self.has_unstarted() && !self.suspended
    }

    pub fn set_suspended(&mut self, suspended: bool) {
        self.suspended = suspended;
    }

    /// The ranks that have not started never will.
    pub fn cancel(&mut self) {
        self.unstarted.clear();
    }

    pub fn retire(&mut self, world: WorldId) {
        self.launches.remove(&world);
    }

    pub fn start_some(&mut self, parts: &mut Parts) -> Vec<(Slot, Started)> {
        let count = if self.suspended { 0 } else { self.unstarted.len().min(STARTS_PER_TURN) };
        let slots: Vec<_> = self.unstarted.drain(..count).collect();
        // All are begun before any is waited for, so that their `exec` calls overlap.
        let begun: Vec<_> =
            slots.iter().map(|slot| self.begin_rank(*slot, Some(slot) != slots.last(), parts)).collect();
        slots.into_iter().zip(begun).map(|(slot, starting)| (slot, starting.and_then(Starting::finish))).collect()
    }

    fn begin_rank(&mut self, slot: Slot, more: bool, parts: &mut Parts) -> Result<Starting, Obstacle> {
        let process = parts.ranks[slot].process;
        let wanted = self.settings.output_from.contains(process.rank);
        let mut output = |stream, terminal| parts.output.open(parts.registry, slot, process, stream, terminal, wanted);
        let stdout = output(Stream::Stdout, self.settings.pty).map_err(out_of_resources)?;
        let stderr = output(Stream::Stderr, false).map_err(out_of_resources)?;
        if self.settings.pty {
            crate::sys::window::resize(&stdout, self.settings.window);
        }
        let reads_stdin = process.world == WorldId(0) && self.settings.stdin.contains(process.rank);
        let stdin = match self.lent_stdin.take_if(|_| reads_stdin) {
            None => parts.input.open(parts.registry, slot).map_err(out_of_resources)?,
            lent => lent,
        };

        let world = parts.ranks.world(process.world).expect("a rank that starts has a world");
        let launch = &self.launches[&process.world];
        let (program, path, words, wrapped) = self.command_of(&world.spec, launch, process)?;
        let connection = parts.wireup.connect(process, parts.ranks[slot].local_index, &program.environment);
        let connection = connection.map_err(out_of_resources)?;
        let mut variables: Variables =
            [("MPI_LOCALRANKID", parts.ranks[slot].local_index), ("MPI_LOCALNRANKS", launch.ranks.len())]
                .map(|(name, value)| (name.into(), value.to_string().into()))
                .into();
        variables.extend(connection.variables);
        variables.extend(parts.tuning.variables(process).into_iter().map(|(name, value)| (name.into(), value.into())));
        if self.settings.pty {
            variables.extend(crate::stdio::pager_variables());
        }
        let binding = &program.bindings[parts.ranks[slot].local_index];
        variables.extend_from_slice(&binding.env);
        hardware::report(binding, &stdout);
        if let Some(location) = &binding.location {
            parts.outbox.note(HostNote::Bound { process, location: location.clone() });
        }
        let confinement = Confinement::of(binding);

        let directory = OsStr::from_bytes(program.directory.as_deref().unwrap_or_default().to_bytes());
        let pause = if wrapped { None } else { parts.debugging.pause_for(process, directory.as_ref(), &path) };
        let refused = |errno| Obstacle::Program { name: words[0].clone(), errno: errno as i32 };
        let command = Command {
            path: c_string(path.as_ref()).map_err(refused)?,
            args: words.iter().map(|word| c_string(word)).collect::<Result<_, _>>().map_err(refused)?,
            env: program.environment.with(&variables),
            directory: program.directory.clone(),
            stdio: [
                stdin.as_ref().map_or(self.null.as_raw_fd(), AsRawFd::as_raw_fd),
                stdout.as_raw_fd(),
                if self.settings.merge_stderr { stdout.as_raw_fd() } else { stderr.as_raw_fd() },
            ],
            pmi: connection.socket.as_ref().map(AsRawFd::as_raw_fd),
            descriptor_limit: self.descriptor_limit.into(),
            cpus: confinement.cpus,
            memory: confinement.memory,
            hold: pause.is_some(),
            own_session: !parts.tuning.starts_yielding(process.world),
        };
        let (name, directory) = (words[0].clone(), directory.into());
        parts.ranks[slot].wrapped = wrapped;
        Ok(Starting { child: spawn::begin(command, more), pause, name, directory })
    }
}

impl Starting {
    fn finish(self) -> Started {
        let pid = self.child.and_then(Pending::finish).map_err(|(step, errno)| match step {
            Step::Create => out_of_resources(errno.into()),
            Step::Execute => Obstacle::Program { name: self.name, errno: errno as i32 },
            Step::Directory => Obstacle::Directory { path: self.directory, errno: errno as i32 },
            Step::Bind => Obstacle::Other(Problem {
                problem: format!("the kernel refused the binding: {}", errno.desc()),
                remedy: "Check -bind-to and -membind against this host with --dry-run.".into(),
            }),
            Step::Hold => Obstacle::Other(Problem {
                problem: format!("a rank cannot be held for the debugger: {}", errno.desc()),
                remedy: "Allow ptrace on this host (kernel.yama.ptrace_scope, or the container's profile).".into(),
            }),
        })?;
        Ok((pid, self.pause))
    }
}

fn c_string(text: &OsStr) -> Result<CString, Errno> {
    CString::new(text.as_bytes()).map_err(|_| Errno::EINVAL)
}

fn out_of_resources(error: io::Error) -> Obstacle {
    Obstacle::Other(Problem {
        problem: format!("no more ranks can be started: {error}"),
        remedy: "Raise the limits on processes and open files (ulimit -u, ulimit -Hn), or place fewer ranks here."
            .into(),
    })
}

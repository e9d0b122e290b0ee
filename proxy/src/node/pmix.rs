//! Choosing between PMI and PMIx for a world, and noticing when that choice was wrong.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use memchr::memmem;
use nix::unistd::{Pid, gethostname};
use rankrun_pmi::{Event, Fence, Process, Rank, WorldId};
use rankrun_protocol::Instant;
use rankrun_protocol::Problem;
use rankrun_protocol::message::{Directed, Down, Up};
use rankrun_protocol::pmix::Outline;
use rankrun_protocol::report::{Obstacle, Stage};
use rankrun_protocol::spec::{Protocol, Segment, WorldSpec};

use super::Node;
use super::environment::{Environment, Variables};
use crate::ranks::{LocalRank, Slot};
use crate::sys::procfs;
use crate::wireup::pmix::{self, Action, LIBPMIX, Loader, OPEN_MPI, SPAWNED_KEY, Server, Site, Speaks, Traits};

const LIBRARY_VARIABLE: &str = "RANKRUN_PMIX_LIBRARY";
const SPEAKERS: [&str; 2] = ["libpmix.so", OPEN_MPI];
/// How many arguments are examined for a program behind a tool, as in `valgrind -q ./solver`.
const ARGUMENTS_EXAMINED: usize = 16;
/// `MPI_Init` takes longer than this, so even a short script is seen with its library loaded.
const FIRST_LOOK: Duration = Duration::from_millis(15);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Pmix {
    server: Option<Server>,
    /// Those that have ranks here and are served PMIx.
    worlds: BTreeMap<WorldId, Hosted>,
    /// Ranks that have not spoken PMI, and might be scripts that load a PMIx library.
    suspects: Vec<Process>,
    next_look: Option<Instant>,
}

enum Hosted {
    /// The launcher sends an outline before the start, except for a first world on one node.
    Prepared { outline: Outline, traits: Traits },
    /// The variables of each rank, by local index.
    Started(Result<Vec<Variables>, Obstacle>),
}

/// A segment as it will start on this node.
pub struct Candidate<'a> {
    pub segment: &'a Segment,
    pub program: &'a Path,
    pub environment: &'a Environment,
}

impl Pmix {
    /// Both servers hear every answer, and each takes those that it waits for.
    pub fn handle_down(&mut self, now: Instant, message: &Down) {
        let Some(server) = &mut self.server else { return };
        match message {
            Down::Outline { world, .. } => match self.worlds.get_mut(&world.id) {
                Some(Hosted::Prepared { outline, .. }) => outline.clone_from(world),
                _ => server.introduce(Outline::clone(world)),
            },
            // Not later, since a parent here may ask about its children as soon as it hears of them.
            Down::Start(world) => {
                if let Some(Hosted::Prepared { outline, traits }) = self.worlds.remove(world) {
                    let variables = server.host(outline, traits).map_err(|error| format!("libpmix {error}"));
                    self.worlds.insert(*world, Hosted::Started(variables.map_err(unusable)));
                }
            }
            Down::Release { fence, release } => server.handle_release(fence, release),
            Down::To { message: Directed::Spawned { asker, world }, .. } => {
                server.handle_spawned(*asker, world.as_deref())
            }
            Down::To { message: Directed::Named { asker, reply }, .. } => server.handle_name(now, *asker, reply),
            Down::To { message: Directed::Pmix(message), .. } => server.handle_message(message.clone()),
            _ => {}
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.server.as_ref().and_then(Server::next_deadline).into_iter().chain(self.next_look).min()
    }

    pub fn serves(&self, world: WorldId) -> bool {
        self.worlds.contains_key(&world)
    }

    pub fn waiting(&self) -> impl Iterator<Item = (Process, &Fence)> {
        self.server.iter().flat_map(Server::waiting)
    }
}

impl Candidate<'_> {
    fn directory(&self) -> &Path {
        Path::new(self.segment.directory.as_deref().unwrap_or_default())
    }

    fn loader(&self) -> Loader {
        Loader::new(self.environment.get("LD_LIBRARY_PATH").unwrap_or_default(), self.directory())
    }

    /// For a script: the interpreter's own library, else that of an Open MPI beside it or on `PATH`,
    /// else the system's.
    fn likely_pmix(&self) -> Option<PathBuf> {
        let (loader, program) = (self.loader(), self.directory().join(self.program));
        // `/usr/bin/env` and the like say nothing about which MPI is meant.
        let beside = program.parent().filter(|folder| !folder.starts_with("/usr/bin") && !folder.starts_with("/bin"));
        let path = std::env::split_paths(self.environment.get("PATH").unwrap_or_default());
        let mut folders = beside.map(Path::to_owned).into_iter().chain(path);
        (loader.private_pmix(&program))
            .or_else(|| {
                folders.find_map(|folder| match loader.examine(&folder.join("ompi_info"))? {
                    Speaks::Pmix(library) => library,
                    Speaks::Pmi => None,
                })
            })
            .or_else(|| loader.system_pmix())
    }

    fn speaks(&self) -> Option<Speaks> {
        let loader = self.loader();
        let arguments = self.segment.args.iter().take(ARGUMENTS_EXAMINED).map(Path::new);
        [self.program].into_iter().chain(arguments).find_map(|file| loader.examine(&self.directory().join(file)))
    }
}

impl Node {
    /// Decides whether `world` is served PMIx, and if so sees to it that the server runs.
    pub(super) fn prepare_pmix(&mut self, world: &WorldSpec, candidates: &[Candidate<'_>]) -> Result<(), Obstacle> {
        let (protocol, Some(first)) = (self.settings.protocol, candidates.first()) else { return Ok(()) };
        let examined = candidates.iter().filter(|_| protocol != Protocol::Pmi);
        let spoken: Vec<_> = examined.map(|candidate| (candidate, candidate.speaks())).collect();
        let linked = spoken.iter().find_map(|(candidate, speaks)| match speaks {
            Some(Speaks::Pmix(library)) => Some((*candidate, library.clone())),
            _ => None,
        });
        let speaks_pmi = spoken.iter().all(|(_, speaks)| *speaks == Some(Speaks::Pmi));
        let asked = protocol == Protocol::Pmix || world.preput.iter().any(|(key, _)| key == SPAWNED_KEY);
        if linked.is_none() && !asked {
            self.suspect(world);
            return Ok(());
        }
        if self.pmix.server.is_none() {
            let (candidate, library) = linked.unwrap_or_else(|| (first, first.likely_pmix()));
            self.pmix.server = Some(self.start_pmix(world, candidate, library)?);
        }
        let ranks = self.ranks.running().len() + world.placement.ranks_on(self.spec.id).len();
        let oversubscribed = std::thread::available_parallelism().is_ok_and(|cpus| ranks > cpus.get());
        let outline = Outline::new(world, None, |_| String::new());
        self.pmix.worlds.insert(world.id, Hosted::Prepared { outline, traits: Traits { oversubscribed, speaks_pmi } });
        self.outbox.push(Up::WantsOutline(world.id));
        Ok(())
    }

    /// What leads a rank that is about to start to the PMIx server. Empty in most jobs.
    pub(super) fn pmix_variables(&mut self, slot: Slot) -> Result<Variables, Obstacle> {
        let LocalRank { process, local_index, .. } = self.ranks[slot];
        match self.pmix.worlds.get_mut(&process.world) {
            Some(Hosted::Started(Ok(variables))) => Ok(std::mem::take(&mut variables[local_index])),
            Some(Hosted::Started(Err(obstacle))) => Err(obstacle.clone()),
            _ => Ok(Vec::new()),
        }
    }

    pub(super) fn serve_pmix(&mut self, now: Instant) {
        while let Some(action) = self.pmix.server.as_mut().and_then(|server| server.poll(now)) {
            match action {
                Action::Pmi(Event::Init { process, .. }) => {
                    let pid = self.rank(process).and_then(loader_of);
                    self.handle_pmi_event(now, Event::Init { process, pid: pid.map(|pid| pid.as_raw() as u32) });
                }
                Action::Pmi(event) => self.handle_pmi_event(now, event),
                Action::Send(node, message) => self.outbox.push(Up::To { node, message: Directed::Pmix(message) }),
            }
        }
        if self.pmix.next_look.take_if(|at| *at <= now).is_some() {
            self.look_at_suspects(now);
        }
    }

    /// A rank that ended without connecting keeps its neighbours in their first fence, which `libpmix`
    /// does not tell us of.
    pub(super) fn stranded_in_pmix(&self) -> Option<Up> {
        self.pmix.worlds.keys().find_map(|&world| {
            let ranks = || self.ranks.iter().map(|(_, rank)| rank).filter(move |rank| rank.process.world == world);
            let departed = ranks().find(|rank| rank.exit.is_some() && rank.stage == Stage::Silent)?.process;
            let waiter = ranks().find(|rank| rank.is_running() && rank.stage == Stage::Initialized)?.process;
            Some(Up::Stranded { waiter, departed })
        })
    }

    fn start_pmix(
        &self,
        world: &WorldSpec,
        candidate: &Candidate<'_>,
        found: Option<PathBuf>,
    ) -> Result<Server, Obstacle> {
        let named = candidate.environment.get(LIBRARY_VARIABLE).filter(|path| !path.is_empty());
        let Some(library) = named.map(|path| candidate.directory().join(path)).or(found) else {
            let program = Path::new(&candidate.segment.program).display();
            return Err(unusable(format!("{program} starts through PMIx, and {LIBPMIX} was not found")));
        };
        let directory = self.scratch.create().map_err(|error| {
            Obstacle::Other(Problem {
                problem: format!("the PMIx server cannot make its folder: {error}"),
                remedy: "Set TMPDIR there to a folder that you can write to.".into(),
            })
        })?;
        let suffix = format!("_{}", world.id);
        let site = Site {
            node: self.spec.id,
            hostname: gethostname().unwrap_or_default().to_string_lossy().into(),
            family: world.name.strip_suffix(&suffix).unwrap_or(&world.name).into(),
            directory: directory.into(),
            shared_memory: self.scratch.create_in_shared_memory().ok(),
            universe_size: self.settings.universe_size,
            earlier_ranks: 0,
            traits: Traits::default(),
        };
        Server::start(&library, &candidate.loader().needs_from_path(&library), site, self.waker.clone())
            .map_err(|error| unusable(format!("{} {error}", library.display())))
    }

    /// The first rank of each program stands for the rest.
    fn suspect(&mut self, world: &WorldSpec) {
        let mut first = 0;
        for segment in world.segments.iter().filter(|_| world.size() > 1) {
            if world.placement.node_of(Rank(first)) == Some(self.spec.id) {
                self.pmix.suspects.push(Process { world: world.id, rank: Rank(first) });
                self.pmix.next_look = Some(Instant::at(FIRST_LOOK));
            }
            first += segment.count;
        }
    }

    fn look_at_suspects(&mut self, now: Instant) {
        let mut suspects = std::mem::take(&mut self.pmix.suspects);
        suspects.retain(|&process| {
            self.rank(process).is_none_or(|rank| rank.stage == Stage::Silent && rank.exit.is_none())
        });
        let ranks = || suspects.iter().filter_map(|&process| self.rank(process));
        let loads_pmix =
            |rank: &&LocalRank| rank.leader.and_then(|pid| procfs::find_in_family(pid, is_unserved)).is_some();
        if let Some(process) = ranks().find(loads_pmix).map(|rank| rank.process) {
            self.note(format!(
                "{process} has loaded an MPI library that starts through PMIx, so each rank will run as a job of one. \
                 Add --pmi pmix, or set RANKRUN_PMI=pmix."
            ));
        } else if !suspects.is_empty() {
            let age = ranks().map(|rank| now - rank.started).min().unwrap_or_default();
            self.pmix.next_look = Some(now + (age / 8).clamp(FIRST_LOOK, LONGEST_PAUSE));
            self.pmix.suspects = suspects;
        }
    }

    fn rank(&self, process: Process) -> Option<&LocalRank> {
        self.ranks.find(process).map(|slot| &self.ranks[slot])
    }
}

/// Whether `name` is a parameter of an MPI library that the user has set, which then stands.
pub fn is_chosen(name: &OsStr, environment: &Environment) -> bool {
    let is_parameter = |name: &&str| name.starts_with("OMPI_MCA_") || name.starts_with("MPIR_CVAR_");
    name.to_str().filter(is_parameter).is_some_and(|name| environment.get(name).is_some())
}

/// The topmost of a rank's processes that has loaded a library that speaks PMIx.
fn loader_of(rank: &LocalRank) -> Option<Pid> {
    procfs::find_in_family(rank.leader?, |pid| mentions(pid, "maps", &SPEAKERS))
}

/// A rank may start a PMIx job of its own, whose launcher and ranks are no mistake.
fn is_unserved(pid: Pid) -> bool {
    mentions(pid, "maps", &SPEAKERS)
        && mentions(pid, "maps", &["/libmpi"])
        && !mentions(pid, "environ", &["PMIX_RANK="])
}

fn mentions(pid: Pid, file: &str, words: &[&str]) -> bool {
    let text = fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default();
    words.iter().any(|word| memmem::find(&text, word.as_bytes()).is_some())
}

fn unusable(problem: String) -> Obstacle {
    let (major, minor) = pmix::OLDEST;
    let remedy = format!("Install OpenPMIx {major}.{minor} or later, or name its {LIBPMIX} in {LIBRARY_VARIABLE}.");
    Obstacle::Other(Problem { problem, remedy })
}

//! Judges the facts that `rankrun doctor` has gathered. Equal findings are listed once, with all of their hosts.

pub mod connections;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use rankrun_pmi::{NodeId, NodeSet};
use rankrun_protocol::Problem;
use rankrun_protocol::doctor::{Facts, Hash, Limits, Program, Request};

use self::connections::Attempt;

const MB: u64 = 1 << 20;
/// A proxy holds three descriptors for each rank, and a rank holds some of its own for each peer.
const FILES_PER_CPU: u64 = 16;
const LEAST_FILES: u64 = 1024;
/// MPI libraries start a few threads in each rank.
const PROCESSES_PER_CPU: u64 = 8;
/// This is more than the 64 MB that a container gets by default.
pub const LEAST_SHARED_MEMORY: u64 = 128 * MB;
const LEAST_LOCKED_MEMORY: u64 = 1024 * MB;

/// What was learnt about one host.
pub struct Visit {
    pub facts: Result<Facts, Problem>,
    /// Whether the login printed anything.
    pub noisy: bool,
    /// Other hosts' attempts to connect to this one, or why it could take no part in that test.
    pub attempts: Result<Vec<Attempt>, String>,
}

pub struct Expectations {
    pub request: Request,
    /// The launcher's soft limit on the stack, to which a job raises the ranks' limit.
    pub stack: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Check {
    Login,
    Binary,
    Directory,
    Program,
    Libraries,
    Names,
    Network,
    Limits,
    Ptrace,
    Gdb,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Ok,
    /// A job will start, but something may go wrong or be missing.
    Warning,
    Problem,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Finding {
    Fine,
    Unreachable {
        problem: String,
        remedy: String,
    },
    NoisyLogin,
    /// The host runs the rankrun at this path.
    InstalledBinary(String),
    CopiedBinary,
    CannotEnter {
        error: String,
    },
    CannotRun {
        error: String,
    },
    ProgramDiffers {
        usual: NodeSet,
    },
    NoLdd,
    LibraryMissing(String),
    LibraryDiffers {
        name: String,
        usual: NodeSet,
    },
    /// The dynamic loader objects in these words.
    LoaderComplains(String),
    OwnNameUnresolved,
    OwnNameIsLoopback,
    NamesUnresolved(Vec<String>),
    /// Another machine has this address too.
    DuplicateAddress {
        address: IpAddr,
        interfaces: BTreeSet<String>,
    },
    /// Hosts cannot connect to these interfaces of the host.
    Blocked {
        /// `None` stands for every host that tried.
        from: Option<NodeSet>,
        interfaces: BTreeSet<String>,
        errno: i32,
        /// Whether the ranks have another way to the host: another interface, or RDMA.
        has_other_way: bool,
    },
    NetworkUntested {
        error: String,
    },
    FewOpenFiles(u64),
    FewProcesses(u64),
    SmallStack(u64),
    LittleLockedMemory(u64),
    LittleSharedMemory,
    CannotTrace {
        error: String,
    },
    ToolMissing(String),
}

impl Finding {
    pub fn level(&self) -> Level {
        match self {
            Self::Fine | Self::InstalledBinary(_) | Self::CopiedBinary => Level::Ok,
            Self::Unreachable { .. }
            | Self::CannotEnter { .. }
            | Self::CannotRun { .. }
            | Self::ProgramDiffers { .. }
            | Self::LibraryMissing(_)
            | Self::LoaderComplains(_)
            | Self::OwnNameUnresolved
            | Self::Blocked { has_other_way: false, .. } => Level::Problem,
            _ => Level::Warning,
        }
    }
}

/// Each finding with its hosts, in the order in which they are shown.
pub struct Report(pub BTreeMap<(Check, Level, Finding), NodeSet>);

impl Report {
    /// `visits` are indexed by node.
    pub fn new(visits: &[Visit], expected: &Expectations) -> Self {
        let usual = Usual::among(visits);
        let mut network = connections::findings(visits);
        let mut report = BTreeMap::<_, NodeSet>::new();
        for (node, visit) in (0..).map(NodeId).zip(visits) {
            let mut checks = match visit.facts.clone() {
                Ok(facts) => judge(facts, visit.noisy, expected, &usual),
                Err(Problem { problem, remedy }) => {
                    vec![(Check::Login, vec![Finding::Unreachable { problem, remedy }])]
                }
            };
            checks.extend(network.remove(&node).map(|findings| (Check::Network, findings)));
            for (check, mut findings) in checks {
                if findings.is_empty() {
                    findings.push(Finding::Fine);
                }
                for finding in findings {
                    report.entry((check, finding.level(), finding)).or_default().insert(node);
                }
            }
        }
        Self(report)
    }

    pub fn has_problems(&self) -> bool {
        self.0.keys().any(|(_, level, _)| *level == Level::Problem)
    }
}

/// The most common contents of each library, and under the empty name of the program, with the hosts that have them.
struct Usual<'a>(BTreeMap<&'a str, (Hash, NodeSet)>);

impl<'a> Usual<'a> {
    fn among(visits: &'a [Visit]) -> Self {
        let mut owners = BTreeMap::<_, NodeSet>::new();
        for (node, visit) in (0..).map(NodeId).zip(visits) {
            let Ok(Facts { program: Some(Ok(program)), .. }) = &visit.facts else { continue };
            let libraries = program.libraries.iter().flatten().map(|(name, hash)| (name.as_str(), *hash));
            for (name, hash) in libraries.chain([("", program.hash)]) {
                if let Some(hash) = hash {
                    owners.entry((name, hash)).or_default().insert(node);
                }
            }
        }
        // The version on the most hosts is the usual one. Among equals, it is the one on the first host.
        let mut versions: Vec<_> = owners.into_iter().collect();
        versions.sort_by_key(|(_, nodes)| (Reverse(nodes.len()), nodes.first()));
        let mut usual = BTreeMap::new();
        for ((name, hash), nodes) in versions {
            usual.entry(name).or_insert((hash, nodes));
        }
        Self(usual)
    }

    /// The hosts that have the usual version, if `hash` is another.
    fn others(&self, name: &str, hash: Option<Hash>) -> Option<NodeSet> {
        let (usual, nodes) = self.0.get(name)?;
        (hash? != *usual).then(|| nodes.clone())
    }
}

fn judge(facts: Facts, noisy: bool, expected: &Expectations, usual: &Usual) -> Vec<(Check, Vec<Finding>)> {
    let mut checks = vec![
        (Check::Login, if noisy { vec![Finding::NoisyLogin] } else { Vec::new() }),
        (Check::Names, names(&facts, expected.request.names.len() > 1)),
        (Check::Binary, vec![facts.installed_binary.map_or(Finding::CopiedBinary, Finding::InstalledBinary)]),
        (Check::Limits, limits(&facts.limits, expected.stack)),
        (Check::Ptrace, Vec::from_iter(facts.ptrace_error.map(|error| Finding::CannotTrace { error }))),
        (Check::Gdb, facts.missing_debuggers.into_iter().map(Finding::ToolMissing).collect()),
    ];
    if expected.request.directory.is_some() {
        let finding = facts.directory_error.map_or(Finding::Fine, |error| Finding::CannotEnter { error });
        checks.push((Check::Directory, vec![finding]));
    }
    match facts.program {
        Some(Ok(program)) => {
            let finding =
                usual.others("", program.hash).map_or(Finding::Fine, |usual| Finding::ProgramDiffers { usual });
            checks.push((Check::Program, vec![finding]));
            checks.push((Check::Libraries, libraries(program, usual)));
        }
        Some(Err(error)) => checks.push((Check::Program, vec![Finding::CannotRun { error }])),
        None => {}
    }
    checks
}

fn libraries(program: Program, usual: &Usual) -> Vec<Finding> {
    let Some(libraries) = program.libraries else { return vec![Finding::NoLdd] };
    let mut findings = Vec::from_iter(program.complaint.map(Finding::LoaderComplains));
    for (name, hash) in libraries {
        if hash.is_none() {
            findings.push(Finding::LibraryMissing(name));
        } else if let Some(usual) = usual.others(&name, hash) {
            findings.push(Finding::LibraryDiffers { name, usual });
        }
    }
    findings
}

fn names(facts: &Facts, among_others: bool) -> Vec<Finding> {
    let mut findings = Vec::new();
    if facts.addresses.is_empty() {
        findings.push(Finding::OwnNameUnresolved);
    } else if among_others && facts.addresses.iter().all(IpAddr::is_loopback) {
        findings.push(Finding::OwnNameIsLoopback);
    }
    let others: Vec<_> = facts.unresolved.iter().filter(|&name| *name != facts.hostname).cloned().collect();
    if !others.is_empty() {
        findings.push(Finding::NamesUnresolved(others));
    }
    findings
}

fn limits(limits: &Limits, wanted_stack: u64) -> Vec<Finding> {
    let Limits { cpus, open_files, soft_processes, stack, soft_locked_memory, free_shared_memory } = *limits;
    let locked = soft_locked_memory.unwrap_or(u64::MAX);
    let too_low = [
        (open_files < LEAST_FILES.max(cpus * FILES_PER_CPU), Finding::FewOpenFiles(open_files)),
        (soft_processes < cpus * PROCESSES_PER_CPU, Finding::FewProcesses(soft_processes)),
        (stack < wanted_stack, Finding::SmallStack(stack)),
        (locked < LEAST_LOCKED_MEMORY, Finding::LittleLockedMemory(locked)),
        (free_shared_memory < LEAST_SHARED_MEMORY, Finding::LittleSharedMemory),
    ];
    too_low.into_iter().filter(|(is_low, _)| *is_low).map(|(_, finding)| finding).collect()
}

//! What the hosts' facts mean, with a remedy for each fault. Equal findings fold under their hosts.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use rankrun_protocol::doctor::{Facts, Hash, Limits, Program, Request};

use super::survey::Visit;
use crate::plan::hostlist::fold;

const MB: u64 = 1 << 20;
/// A proxy holds three descriptors for each rank, and a rank some of its own for each peer.
const FILES_PER_CPU: u64 = 16;
const LEAST_FILES: u64 = 1024;
/// MPI libraries start a few threads in each rank.
const PROCESSES_PER_CPU: u64 = 8;
/// More than the 64 MB that a container gets unasked.
const LEAST_SHARED_MEMORY: u64 = 128 * MB;
const LEAST_LOCKED_MEMORY: u64 = 1024 * MB;

pub struct Expectations {
    pub request: Request,
    /// The launcher's soft stack limit, to which a job raises the ranks'.
    pub stack: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Check {
    Login,
    Binary,
    Directory,
    Program,
    Libraries,
    Names,
    Limits,
    Ptrace,
    Gdb,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Level {
    Ok,
    /// A job will start, but something may go wrong or be missing.
    Warning,
    Problem,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Finding {
    level: Level,
    text: String,
    remedy: String,
}

fn ok(text: impl Into<String>) -> Finding {
    Finding { level: Level::Ok, text: text.into(), remedy: String::new() }
}

fn warning(text: impl Into<String>, remedy: &str) -> Finding {
    Finding { level: Level::Warning, text: text.into(), remedy: remedy.into() }
}

fn problem(text: impl Into<String>, remedy: &str) -> Finding {
    Finding { level: Level::Problem, text: text.into(), remedy: remedy.into() }
}

pub struct Report<'a>(BTreeMap<(Check, Finding), Vec<&'a str>>);

impl<'a> Report<'a> {
    pub fn new(visits: &'a [Visit], expected: &Expectations) -> Self {
        let usual = Usual::among(visits);
        let mut report = BTreeMap::<_, Vec<_>>::new();
        for visit in visits {
            let checks = match &visit.facts {
                Ok(facts) => judge(facts, visit.noisy, expected, &usual),
                Err(error) => vec![(Check::Login, vec![problem(&error.problem, &error.remedy)])],
            };
            for (check, mut findings) in checks {
                if findings.is_empty() {
                    findings.push(ok(""));
                }
                findings.into_iter().for_each(|finding| report.entry((check, finding)).or_default().push(&*visit.host));
            }
        }
        Self(report)
    }

    pub fn has_problems(&self) -> bool {
        self.0.keys().any(|(_, finding)| finding.level == Level::Problem)
    }
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for ((check, Finding { level, text, remedy }), hosts) in &self.0 {
            let [check, level] = [format!("{check:?}"), format!("{level:?}")].map(|name| name.to_lowercase());
            let colon = if text.is_empty() { "" } else { ": " };
            writeln!(out, "{check:<11}{level:<9}{}{colon}{text}", fold(hosts))?;
            if !remedy.is_empty() {
                writeln!(out, "{:20}{remedy}", "")?;
            }
        }
        Ok(())
    }
}

/// The most common contents of the program, under the empty name, and of each library.
struct Usual<'a>(BTreeMap<&'a str, (Hash, Vec<&'a str>)>);

impl<'a> Usual<'a> {
    fn among(visits: &'a [Visit]) -> Self {
        let mut owners = BTreeMap::<_, Vec<_>>::new();
        for (index, visit) in visits.iter().enumerate() {
            let Ok(Facts { program: Some(Ok(program)), .. }) = &visit.facts else { continue };
            let libraries = program.libraries.iter().flatten().map(|(name, hash)| (name.as_str(), *hash));
            for (name, hash) in libraries.chain([("", program.hash)]) {
                hash.into_iter().for_each(|hash| owners.entry((name, hash)).or_default().push(index));
            }
        }
        // The last one in wins: the version with the most hosts, or among equals with the first host.
        let mut versions: Vec<_> = owners.into_iter().collect();
        versions.sort_by_key(|(_, hosts)| (hosts.len(), std::cmp::Reverse(hosts[0])));
        let named = |hosts: Vec<usize>| hosts.into_iter().map(|index| visits[index].host.as_str()).collect();
        let mut usual = BTreeMap::new();
        usual.extend(versions.into_iter().map(|((name, hash), hosts)| (name, (hash, named(hosts)))));
        Self(usual)
    }

    /// The hosts that have the usual version, if `hash` is another.
    fn others(&self, name: &str, hash: Option<Hash>) -> Option<String> {
        self.0.get(name).filter(|(usual, _)| hash.is_some_and(|hash| hash != *usual)).map(|(_, hosts)| fold(hosts))
    }
}

fn judge(facts: &Facts, noisy: bool, expected: &Expectations, usual: &Usual) -> Vec<(Check, Vec<Finding>)> {
    let noise = || warning("the login prints text, which every job shows", "Print it only in interactive shells.");
    let is_copy = rankrun_link::transport::is_copy(facts.binary.as_ref());
    let binary = ok(if is_copy { "a copy that was sent there" } else { &facts.binary });
    let mut checks = vec![(Check::Login, Vec::from_iter(noisy.then(noise))), (Check::Binary, vec![binary])];
    if let Some(directory) = &expected.request.directory {
        let finding = match &facts.directory_error {
            None => ok(directory.to_string_lossy()),
            Some(error) => problem(
                format!("cannot enter {}: {error}", directory.display()),
                "Choose one that every host has, with -wdir.",
            ),
        };
        checks.push((Check::Directory, vec![finding]));
    }
    if let Some((name, found)) = expected.request.program.as_ref().zip(facts.program.as_ref()) {
        let (name, stage) = (name.to_string_lossy(), "Copy it again, or send it with the job by --stage.");
        let finding = match found.as_ref().map(|program| usual.others("", program.hash)) {
            Ok(None) => ok(name),
            Ok(Some(others)) => problem(format!("{name} differs from that on {others}"), stage),
            Err(error) if !name.contains('/') => problem(
                format!("cannot run {name}: {error}"),
                &format!("It is not on PATH there. For a program in the working directory, write ./{name}."),
            ),
            Err(error) => {
                problem(format!("cannot run {name}: {error}"), "Install it, or send it with the job by --stage.")
            }
        };
        checks.push((Check::Program, vec![finding]));
        checks.extend(found.iter().map(|program| (Check::Libraries, libraries(program, usual))));
    }
    let ptrace = facts.ptrace_error.iter().map(|error| {
        warning(
            format!("ranks cannot be traced ({error}), so there are no stacks and no debugger"),
            "Set kernel.yama.ptrace_scope to 1 or less; in a container, allow SYS_PTRACE.",
        )
    });
    let debuggers = facts.missing_debuggers.iter().map(|tool| {
        let needed_by = if tool == "gdb" { "`rankrun debug` and --gdb" } else { "`rankrun gdbserver`" };
        warning(format!("{tool} is not installed"), &format!("Install it for {needed_by}; stacks need no tool."))
    });
    checks.extend([
        (Check::Names, names(facts, expected.request.names.len() > 1)),
        (Check::Limits, limits(&facts.limits, expected.stack)),
        (Check::Ptrace, ptrace.collect()),
        (Check::Gdb, debuggers.collect()),
    ]);
    checks
}

fn libraries(program: &Program, usual: &Usual) -> Vec<Finding> {
    let Some(libraries) = &program.libraries else {
        return vec![warning("they cannot be listed without ldd", "Install the C library's tools.")];
    };
    let each = libraries.iter().filter_map(|(name, hash)| match hash {
        None => Some(problem(format!("{name} is not found"), "Install it, or add its directory to LD_LIBRARY_PATH.")),
        Some(_) => usual.others(name, *hash).map(|others| {
            warning(format!("{name} differs from that on {others}"), "Install the same version on every host.")
        }),
    });
    let complaint = program.complaint.iter().map(|line| problem(line, "Build the program on the oldest of the hosts."));
    each.chain(complaint).collect()
}

fn names(facts: &Facts, among_others: bool) -> Vec<Finding> {
    let mut findings = Vec::new();
    if facts.addresses.is_empty() {
        findings
            .push(problem("its own name does not resolve, and MPI_Init may look it up", "Add it to /etc/hosts there."));
    } else if among_others && facts.addresses.iter().all(IpAddr::is_loopback) {
        findings.push(warning(
            "its own name resolves to loopback, which some MPI libraries then give to other hosts",
            "Put its network address on that line of /etc/hosts, or name the network with -iface.",
        ));
    }
    let others: Vec<_> = facts.unresolved.iter().filter(|&name| *name != facts.hostname).collect();
    if !others.is_empty() {
        findings.push(warning(
            format!("cannot resolve {}, which some MPI libraries connect to by name", fold(others)),
            "Add the job's hosts to /etc/hosts there, or to DNS.",
        ));
    }
    findings
}

fn limits(limits: &Limits, wanted_stack: u64) -> Vec<Finding> {
    let raise = |item: &str| format!("Raise {item} in /etc/security/limits.conf there.");
    let Limits { cpus, open_files, soft_processes, stack, soft_locked_memory, free_shared_memory } = *limits;
    let locked = soft_locked_memory.unwrap_or(u64::MAX);
    [
        (open_files < LEAST_FILES.max(cpus * FILES_PER_CPU), format!("only {open_files} open files"), raise("nofile")),
        (soft_processes < cpus * PROCESSES_PER_CPU, format!("only {soft_processes} processes"), raise("nproc")),
        (stack < wanted_stack, format!("stacks of at most {} kB, less than here", stack >> 10), raise("stack")),
        (locked < LEAST_LOCKED_MEMORY, format!("only {} kB of locked memory for RDMA", locked >> 10), raise("memlock")),
        (
            free_shared_memory < LEAST_SHARED_MEMORY,
            format!("less than {} MB free in /dev/shm, which ranks talk through", LEAST_SHARED_MEMORY / MB),
            "Clear or enlarge it; a container needs --shm-size.".into(),
        ),
    ]
    .into_iter()
    .filter_map(|(low, text, remedy)| low.then(|| warning(text, &remedy)))
    .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn healthy() -> Facts {
        let libraries = Some(BTreeMap::from([("libmpi.so.12".into(), Some([1; 32]))]));
        Facts {
            binary: "/usr/bin/rankrun".into(),
            program: Some(Ok(Program { hash: Some([1; 32]), libraries, complaint: None })),
            addresses: vec![[10, 0, 0, 1].into()],
            limits: Limits {
                cpus: 128,
                open_files: 4096,
                soft_processes: 4096,
                stack: u64::MAX,
                soft_locked_memory: None,
                free_shared_memory: u64::MAX,
            },
            ..Facts::default()
        }
    }

    #[test]
    fn the_odd_one_out_is_blamed_and_each_fault_has_its_remedy() {
        let libraries = Some(BTreeMap::from([("libmpi.so.12".into(), Some([2; 32]))]));
        let odd = Facts {
            program: Some(Ok(Program { hash: Some([2; 32]), libraries, complaint: None })),
            limits: Limits { cpus: 128, open_files: 1024, soft_locked_memory: Some(65536), ..Limits::default() },
            ptrace_error: Some("Operation not permitted".into()),
            missing_debuggers: vec!["gdb".into()],
            ..healthy()
        };
        let visit = |(index, facts)| Visit { host: format!("n{index}"), facts: Ok(facts), noisy: false };
        let visits: Vec<_> = (1..).zip([odd, healthy(), healthy()]).map(visit).collect();
        let request =
            Request { directory: None, program: Some("./a".into()), path: None, library_path: None, names: vec![] };
        let report = Report::new(&visits, &Expectations { request, stack: 8 * MB });
        assert!(report.has_problems());
        insta::assert_snapshot!(report, @r"
        login      ok       n[1-3]
        binary     ok       n[1-3]: /usr/bin/rankrun
        program    ok       n[2-3]: ./a
        program    problem  n1: ./a differs from that on n[2-3]
                            Copy it again, or send it with the job by --stage.
        libraries  ok       n[2-3]
        libraries  warning  n1: libmpi.so.12 differs from that on n[2-3]
                            Install the same version on every host.
        names      ok       n[1-3]
        limits     ok       n[2-3]
        limits     warning  n1: less than 128 MB free in /dev/shm, which ranks talk through
                            Clear or enlarge it; a container needs --shm-size.
        limits     warning  n1: only 0 processes
                            Raise nproc in /etc/security/limits.conf there.
        limits     warning  n1: only 1024 open files
                            Raise nofile in /etc/security/limits.conf there.
        limits     warning  n1: only 64 kB of locked memory for RDMA
                            Raise memlock in /etc/security/limits.conf there.
        limits     warning  n1: stacks of at most 0 kB, less than here
                            Raise stack in /etc/security/limits.conf there.
        ptrace     ok       n[2-3]
        ptrace     warning  n1: ranks cannot be traced (Operation not permitted), so there are no stacks and no debugger
                            Set kernel.yama.ptrace_scope to 1 or less; in a container, allow SYS_PTRACE.
        gdb        ok       n[2-3]
        gdb        warning  n1: gdb is not installed
                            Install it for `rankrun debug` and --gdb; stacks need no tool.
        ");
    }
}

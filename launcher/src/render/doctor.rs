//! The table that `rankrun doctor` prints.

use std::fmt::Write;

use nix::errno::Errno;
use rankrun_pmi::NodeSet;
use rankrun_protocol::doctor::Request;

use super::advice::SHARED_MEMORY_REMEDY;
use super::verdict::exclude_interfaces;
use super::words;
use crate::analysis::doctor::{Check, Finding, LEAST_SHARED_MEMORY, Report};
use crate::job::layout::Layout;
use crate::plan::hostlist;

pub fn table(report: &Report, request: &Request, layout: &Layout) -> String {
    let mut table = String::new();
    for ((check, level, finding), nodes) in &report.0 {
        let (text, remedy) = explain(*check, finding, request, layout);
        let [check, level] = [format!("{check:?}"), format!("{level:?}")].map(|name| name.to_lowercase());
        let colon = if text.is_empty() { "" } else { ": " };
        let _ = writeln!(table, "{check:<11}{level:<9}{}{colon}{text}", words::all_hosts(nodes, layout));
        if !remedy.is_empty() {
            let _ = writeln!(table, "{:20}{remedy}", "");
        }
    }
    table
}

/// Returns the finding's text and its remedy, either of which may be empty.
fn explain(check: Check, finding: &Finding, request: &Request, layout: &Layout) -> (String, String) {
    let [directory, program] = [&request.directory, &request.program]
        .map(|name| name.as_ref().map(|name| name.display().to_string()).unwrap_or_default());
    let hosts = |nodes: &NodeSet| words::all_hosts(nodes, layout);
    let raise = |item: &str| format!("Raise {item} in /etc/security/limits.conf there.");
    let (text, remedy): (String, &str) = match finding {
        Finding::Fine if check == Check::Directory => (directory, ""),
        Finding::Fine if check == Check::Program => (program, ""),
        Finding::Fine => (String::new(), ""),
        Finding::Unreachable { problem, remedy } => (problem.clone(), remedy),
        Finding::NoisyLogin => {
            ("the login prints text, which every job shows".into(), "Print it only in interactive shells.")
        }
        Finding::InstalledBinary(path) => (path.clone(), ""),
        Finding::CopiedBinary => ("a copy that was sent there".into(), ""),
        Finding::CannotEnter { error } => {
            (format!("cannot enter {directory}: {error}"), "Choose one that every host has, with -wdir.")
        }
        Finding::CannotRun { error } if program.contains('/') => {
            (format!("cannot run {program}: {error}"), "Install it, or send it with the job by --stage.")
        }
        Finding::CannotRun { error } => (
            format!("cannot run {program}: {error}"),
            &format!("It is not on PATH there. For a program in the working directory, write ./{program}."),
        ),
        Finding::ProgramDiffers { usual } => (
            format!("{program} differs from that on {}", hosts(usual)),
            "Copy it again, or send it with the job by --stage.",
        ),
        Finding::NoLdd => ("they cannot be listed without ldd".into(), "Install the C library's tools."),
        Finding::LibraryMissing(name) => {
            (format!("{name} is not found"), "Install it, or add its directory to LD_LIBRARY_PATH.")
        }
        Finding::LibraryDiffers { name, usual } => {
            (format!("{name} differs from that on {}", hosts(usual)), "Install the same version on every host.")
        }
        Finding::LoaderComplains(line) => (line.clone(), "Build the program on the oldest of the hosts."),
        Finding::OwnNameUnresolved => {
            ("its own name does not resolve, and MPI_Init may look it up".into(), "Add it to /etc/hosts there.")
        }
        Finding::OwnNameIsLoopback => (
            "its own name resolves to loopback, which some MPI libraries then give to other hosts".into(),
            "Put its network address on that line of /etc/hosts, or name the network with -iface.",
        ),
        Finding::NamesUnresolved(names) => (
            format!("cannot resolve {}, which some MPI libraries connect to by name", hostlist::fold(names)),
            "Add the job's hosts to /etc/hosts there, or to DNS.",
        ),
        Finding::DuplicateAddress { address, interfaces } => (
            format!(
                "each has the address {address}, on {}, where Open MPI looks for the others",
                words::list(interfaces)
            ),
            &exclude_interfaces(&words::list(interfaces)),
        ),
        Finding::Blocked { from, interfaces, errno, has_other_way } => {
            let (who, interfaces) = (from.as_ref().map_or("the other hosts".into(), hosts), words::list(interfaces));
            let text = format!("{who} cannot connect to it on {interfaces}: {}", Errno::from_raw(*errno).desc());
            let remedy = "Let the firewall pass TCP between the job's hosts, and check their routes";
            let unless = if *has_other_way { ", unless MPI is kept off that network" } else { "" };
            (text, &format!("{remedy}{unless}."))
        }
        Finding::NetworkUntested { error } => (format!("connections were not tested: {error}"), ""),
        Finding::FewOpenFiles(count) => (format!("only {count} open files"), &raise("nofile")),
        Finding::FewProcesses(count) => (format!("only {count} processes"), &raise("nproc")),
        Finding::SmallStack(bytes) => {
            (format!("stacks of at most {} kB, less than here", bytes >> 10), &raise("stack"))
        }
        Finding::LittleLockedMemory(bytes) => {
            (format!("only {} kB of locked memory for RDMA", bytes >> 10), &raise("memlock"))
        }
        Finding::LittleSharedMemory => (
            format!("less than {} free in /dev/shm, which ranks talk through", words::size(LEAST_SHARED_MEMORY)),
            SHARED_MEMORY_REMEDY,
        ),
        Finding::CannotTrace { error } => (
            format!("ranks cannot be traced ({error}), so there are no stacks and no debugger"),
            "Set kernel.yama.ptrace_scope to 1 or less; in a container, allow SYS_PTRACE.",
        ),
        Finding::ToolMissing(tool) => {
            let needed_by = if tool == "gdb" { "`rankrun debug` and --gdb" } else { "`rankrun gdbserver`" };
            (format!("{tool} is not installed"), &format!("Install it for {needed_by}; stacks need no tool."))
        }
    };
    (text, remedy.to_owned())
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rankrun_protocol::doctor::{Facts, Limits, Program};

    use super::*;
    use crate::analysis::doctor::{Expectations, Visit};
    use crate::render::samples;

    fn healthy() -> Facts {
        let libraries = Some(BTreeMap::from([("libmpi.so.12".into(), Some([1; 32]))]));
        Facts {
            installed_binary: Some("/usr/bin/rankrun".into()),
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
        let visit = |facts| Visit { facts: Ok(facts), noisy: false, attempts: Ok(Vec::new()) };
        let visits = [odd, healthy(), healthy()].map(visit);
        let request =
            Request { directory: None, program: Some("./a".into()), path: None, library_path: None, names: vec![] };
        let expected = Expectations { request, stack: 8 << 20 };
        let report = Report::new(&visits, &expected);
        assert!(report.has_problems());
        insta::assert_snapshot!(table(&report, &expected.request, &samples::layout(3, 1)), @r"
        login      ok       node[1-3]
        binary     ok       node[1-3]: /usr/bin/rankrun
        program    ok       node[2-3]: ./a
        program    problem  node1: ./a differs from that on node[2-3]
                            Copy it again, or send it with the job by --stage.
        libraries  ok       node[2-3]
        libraries  warning  node1: libmpi.so.12 differs from that on node[2-3]
                            Install the same version on every host.
        names      ok       node[1-3]
        limits     ok       node[2-3]
        limits     warning  node1: only 1024 open files
                            Raise nofile in /etc/security/limits.conf there.
        limits     warning  node1: only 0 processes
                            Raise nproc in /etc/security/limits.conf there.
        limits     warning  node1: stacks of at most 0 kB, less than here
                            Raise stack in /etc/security/limits.conf there.
        limits     warning  node1: only 64 kB of locked memory for RDMA
                            Raise memlock in /etc/security/limits.conf there.
        limits     warning  node1: less than 128 MB free in /dev/shm, which ranks talk through
                            Clear or enlarge it; a container needs --shm-size.
        ptrace     ok       node[2-3]
        ptrace     warning  node1: ranks cannot be traced (Operation not permitted), so there are no stacks and no debugger
                            Set kernel.yama.ptrace_scope to 1 or less; in a container, allow SYS_PTRACE.
        gdb        ok       node[2-3]
        gdb        warning  node1: gdb is not installed
                            Install it for `rankrun debug` and --gdb; stacks need no tool.
        ");
    }
}

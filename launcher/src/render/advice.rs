//! What to try after a rank's failure.

use rankrun_pmi::WorldId;
use rankrun_protocol::evidence::{Interface, Space};
use rankrun_protocol::report::{Exit, Failure, FailureKind, OutOfMemory};

use super::verdict::exclude_interfaces;
use super::words::{self, quoted, size};
use crate::analysis::failure::{self, Suspect};
use crate::job::layout::Layout;

pub const SHARED_MEMORY_REMEDY: &str = "Clear or enlarge it; a container needs --shm-size.";

/// Returns whole sentences, one line for each string.
pub fn after(failure: &Failure, layout: &Layout) -> Vec<String> {
    let mut lines = Vec::new();
    if failure.signal().is_some() && matches!(failure.kind, FailureKind::Ended { exit: Exit::Code(_), .. }) {
        lines.push("A shell exits with 128+N when signal N kills the program that it runs.".into());
    }
    if let Some(suspect) = failure::suspect(failure, layout.nodes.len() > 1) {
        lines.extend(about(&suspect, failure, layout));
    }
    lines
}

fn about(suspect: &Suspect, failure: &Failure, layout: &Layout) -> Vec<String> {
    let host = layout.host_of(failure.process);
    // `--wrap` reaches the first world only.
    let valgrind = match failure.process.world {
        WorldId(0) => format!("--wrap '{}:valgrind -q'", failure.process.rank),
        _ => "valgrind".into(),
    };
    let was_traced = failure.backtrace.is_some();
    let with_backtrace = |mut lines: Vec<String>, what: &str| {
        if !was_traced {
            lines.push(format!("Try --backtrace for {what}."));
        }
        lines
    };
    match suspect {
        Suspect::MissingLibrary(name) => {
            vec![
                format!("The shared library {} is missing on {host}.", quoted(name)),
                "Install it there, or name its directory with -genv LD_LIBRARY_PATH DIR.".into(),
            ]
        }
        Suspect::MissingPythonModule(name) => vec![format!(
            "Install {} for the Python that runs on {host}, or name the right Python by its full path.",
            quoted(name)
        )],
        Suspect::ClosedPmiSocket => {
            vec!["The descriptor in PMI_FD was closed before MPI_Init, probably by a wrapper. Try -pmi-port.".into()]
        }
        Suspect::SharedMemory(space) => {
            let state = if failure::was_full(*space) { "is full" } else { "is too small" };
            vec![
                format!("/dev/shm on {host} {state} ({}), and MPI keeps its shared memory there.", room(*space)),
                SHARED_MEMORY_REMEDY.into(),
            ]
        }
        Suspect::MappedFile(space) => {
            let mut lines =
                vec!["SIGBUS usually means that a mapped file was cut short, or has no room to grow.".into()];
            let room = space.map(|space| format!(" ({})", room(space))).unwrap_or_default();
            lines
                .push(format!("Check /dev/shm on {host}{room}, and whether a library was overwritten during the run."));
            with_backtrace(lines, "the stack")
        }
        Suspect::Network(peer) => {
            let peer = peer.map_or("another rank".to_owned(), |peer| peer.to_string());
            vec![
                format!("The MPI library on {host} could not reach {peer}."),
                format!("Look for a firewall or a wrong route between the hosts: {}", words::doctor(layout)),
            ]
        }
        Suspect::OwnAddress(Interface { name, address, .. }) => vec![
            format!("The MPI library looked for another host at {address}, which {host} has itself, on {name}."),
            exclude_interfaces(name),
        ],
        Suspect::SeeValgrind => {
            vec!["It ran under valgrind, whose report is above. Start with the first error there.".into()]
        }
        Suspect::StackOverflow { in_main_thread } => {
            let limit = if *in_main_thread { "ulimit -s" } else { "the thread's stack size, such as OMP_STACKSIZE" };
            vec![format!("The stack overflowed. Look for endless recursion or a large local array, or raise {limit}.")]
        }
        Suspect::HeapDamage { inside } => {
            let start =
                inside.as_ref().map_or("The".into(), |function| format!("A crash inside {function} means that the"));
            let or_backtrace = if was_traced { "" } else { ", or --backtrace for the stack" };
            vec![
                format!("{start} heap was damaged earlier, usually by a write past an array or a second free."),
                format!("Try {valgrind} to find where{or_backtrace}."),
            ]
        }
        Suspect::BadBuffer(call) => vec![
            format!("A crash inside {call} usually means a bad pointer, or a buffer shorter than its count says."),
            format!("Try {valgrind} to find which."),
        ],
        Suspect::NullPointer(address) => vec![format!("It used address {address:#x}, so a pointer was probably null.")],
        Suspect::BadAccess(Some(address)) => vec![format!(
            "It used address {address:#x}, which is not its to use. Try {valgrind} for where that came from."
        )],
        Suspect::BadAccess(None) if was_traced => vec![format!("Try {valgrind} to find the bad access.")],
        Suspect::BadAccess(None) => {
            vec![format!("Try --backtrace for the stack, or {valgrind} to find the bad access.")]
        }
        Suspect::NewerProcessor => {
            with_backtrace(vec![format!("It may be built for a newer processor than {host} has.")], "the stack")
        }
        Suspect::Arithmetic => {
            let cause =
                "That is usually an integer division by zero, or a floating-point trap that the program enabled.";
            with_backtrace(vec![cause.into()], "the stack")
        }
        Suspect::Crash => with_backtrace(Vec::new(), "the stack"),
        Suspect::OutOfMemory(evidence) => out_of_memory(evidence.as_ref(), host),
        Suspect::ProcessorTimeLimit => vec!["It reached its limit on processor time (ulimit -t).".into()],
        Suspect::FileSizeLimit => vec!["It reached its limit on the size of a file (ulimit -f).".into()],
        Suspect::CallOutOfTime { call, after_finalize } => {
            let call = call.as_deref().unwrap_or("MPI");
            if !after_finalize {
                return vec![format!("It called {call} before MPI_Init. Look for a global object's constructor.")];
            }
            let cause = format!("It called {call} after MPI_Finalize. Look for a destructor or an exit handler.");
            with_backtrace(vec![cause], "the line")
        }
        // `--backtrace` begins to follow a rank only during that call.
        Suspect::MpiError(call) if call.starts_with("MPI_Init") => Vec::new(),
        Suspect::MpiError(call) => with_backtrace(Vec::new(), &format!("the line that called {call}")),
        Suspect::NoFinalize => vec!["Every rank must call MPI_Finalize before it exits.".into()],
        Suspect::NoInit => vec!["It never called MPI_Init, which every rank of an MPI job must.".into()],
    }
}

fn room(Space { size: whole, free }: Space) -> String {
    format!("{} of {} free", size(free >> 20 << 20), size(whole))
}

fn out_of_memory(evidence: Option<&OutOfMemory>, host: &str) -> Vec<String> {
    let finding = match evidence {
        None => {
            return vec![format!(
                "rankrun did not send that signal. The usual sender is the out-of-memory killer: see dmesg on {host}."
            )];
        }
        Some(OutOfMemory::Logged(record)) => {
            format!("The out-of-memory killer ended it. The kernel says: {}", words::printable(record.as_bytes()))
        }
        Some(OutOfMemory::Counted { kills, limit }) => format!(
            "Probably the out-of-memory killer: it has struck {} in the rank's control group{}.",
            if *kills == 1 { "once".into() } else { format!("{kills} times") },
            limit.map(|bytes| format!(", which is limited to {}", size(bytes))).unwrap_or_default()
        ),
    };
    vec![finding, "Put fewer ranks on each host (-ppn), or ask for more memory.".into()]
}

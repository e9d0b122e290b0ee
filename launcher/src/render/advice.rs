//! What to try after a rank's death, judged from how it ended and what it last wrote.

use std::collections::BTreeMap;

use memchr::memmem;
use rankrun_pmi::{RankSet, WorldId};
use rankrun_protocol::report::{Chunk, Exit, Failure, OutOfMemory, Stage, Stream};

use super::words;
use crate::analysis::crash;
use crate::job::event::Outcome;
use crate::job::layout::Layout;

/// How glibc's allocator begins the complaints with which it aborts.
const HEAP_MESSAGES: [&str; 10] = [
    "malloc(): ",
    "free(): ",
    "realloc(): ",
    "malloc_consolidate(): ",
    "munmap_chunk(): ",
    "mremap_chunk(): ",
    "double free or corruption",
    "corrupted size vs. prev_size",
    "corrupted double-linked list",
    "Fatal glibc error: malloc",
];
const LOADER_MESSAGE: &str = "error while loading shared libraries: ";
/// The dynamic loader's exit code.
const LOADER_FAILED: Exit = Exit::Code(127);

pub fn after_mpi_error(failure: &Failure) -> Option<String> {
    let call = failure.failed_call().filter(|call| failure.backtrace.is_none() && !call.starts_with("MPI_Init"))?;
    Some(format!("Try --backtrace for the line that called {call}."))
}

pub fn after(failure: &Failure, exit: Exit, stage: Stage, layout: &Layout) -> Vec<String> {
    let wrote = |text: &str| memmem::find(&failure.last_output, text.as_bytes()).is_some();
    let host = layout.host_of(failure.process);
    if let Some(library) = missing_library(&failure.last_output) {
        return vec![format!("The shared library {library} is missing on {host}."), LIBRARY_REMEDY.into()];
    }
    if failure.lost_its_pmi_socket() {
        return vec![PMI_FD_REMEDY.into()];
    }
    // `--wrap` reaches the first world only.
    let valgrind = match failure.process.world {
        WorldId(0) => format!("--wrap '{}:valgrind -q'", failure.process.rank),
        _ => "valgrind".into(),
    };
    let mut lines = Vec::new();
    let signal = failure.signal();
    if signal.is_some() && matches!(exit, Exit::Code(_)) {
        lines.push("A shell exits with 128+N when signal N kills the program that it runs.".into());
    }
    if signal.is_some_and(crash::is_crash) && wrote(&format!("=={}== ", failure.pid)) {
        return vec!["It ran under valgrind, whose report is above. Start with the first error there.".into()];
    }
    let heap_damaged = signal == Some(libc::SIGABRT) && HEAP_MESSAGES.into_iter().any(wrote);
    if let Some((backtrace, signal)) = failure.backtrace.as_ref().zip(signal.filter(|&it| crash::is_crash(it))) {
        lines.extend(crash::advice(backtrace, signal, heap_damaged, &valgrind));
        return lines;
    }
    lines.extend(match (signal, stage) {
        _ if heap_damaged => Some(format!(
            "The heap was damaged earlier, usually by a write past an array or a second free.\n\
             Try {valgrind} to find where, or --backtrace for the stack."
        )),
        (Some(libc::SIGSEGV | libc::SIGBUS), _) => {
            Some(format!("Try --backtrace for the stack, or {valgrind} to find the bad access."))
        }
        (Some(libc::SIGABRT | libc::SIGFPE | libc::SIGTRAP | libc::SIGSYS), _) => {
            Some("Try --backtrace for the stack.".into())
        }
        (Some(libc::SIGILL), _) => {
            Some(format!("It may be built for a newer processor than {host} has. Try --backtrace for the stack."))
        }
        (Some(libc::SIGKILL), _) => Some(killed(failure.out_of_memory.as_ref(), host)),
        (Some(libc::SIGXCPU), _) => Some("It reached its limit on processor time (ulimit -t).".into()),
        (Some(libc::SIGXFSZ), _) => Some("It reached its limit on the size of a file (ulimit -f).".into()),
        (Some(_), _) | (None, Stage::Finalized) => None,
        (None, Stage::Initialized) if exit == Exit::Code(0) && !failure.tells_of_abort() => {
            Some("Every rank must call MPI_Finalize before it exits.".into())
        }
        (None, Stage::Initialized) => after_mpi_error(failure),
        (None, Stage::Silent) => Some("It never called MPI_Init, which every rank of an MPI job must.".into()),
    });
    lines
}

fn killed(evidence: Option<&OutOfMemory>, host: &str) -> String {
    let finding = match evidence {
        None => {
            return format!(
                "rankrun did not send that signal. The usual sender is the out-of-memory killer: see dmesg on {host}."
            );
        }
        Some(OutOfMemory::Logged(record)) => {
            format!("The out-of-memory killer ended it. The kernel says: {}", words::printable(record.as_bytes()))
        }
        Some(OutOfMemory::Counted { kills, limit }) => format!(
            "Probably the out-of-memory killer: it has struck {} in the rank's control group{}.",
            if *kills == 1 { "once".into() } else { format!("{kills} times") },
            limit.map(|bytes| format!(", which is limited to {}", words::size(bytes))).unwrap_or_default()
        ),
    };
    format!("{finding}\nPut fewer ranks on each host (-ppn), or ask for more memory.")
}

const LIBRARY_REMEDY: &str = "Install it there, or name its directory with -genv LD_LIBRARY_PATH DIR.";
const PMI_FD_REMEDY: &str =
    "The descriptor in PMI_FD was closed before MPI_Init, probably by a wrapper. Try -pmi-port.";

fn missing_library(output: &[u8]) -> Option<String> {
    let rest = &output[memmem::find(output, LOADER_MESSAGE.as_bytes())? + LOADER_MESSAGE.len()..];
    let line = rest.split(|&byte| byte == b'\n').next()?;
    Some(words::printable(&line[..memmem::find(line, b": cannot open shared object file")?]))
}

/// When no rank can be loaded, none waits for another, and the job ends with nothing but exit
/// codes. The loader's message on stderr is then the only sign of the reason.
#[derive(Default)]
pub struct MissingLibrary {
    name: Option<String>,
    ranks: BTreeMap<WorldId, RankSet>,
}

impl MissingLibrary {
    pub fn watch(&mut self, chunk: &Chunk) {
        if chunk.stream == Stream::Stderr
            && let Some(name) = missing_library(&chunk.data)
            && *self.name.get_or_insert_with(|| name.clone()) == name
        {
            self.ranks.entry(chunk.world).or_default().merge(&chunk.ranks);
        }
    }

    pub fn report(&self, outcome: &Outcome, layout: &Layout) -> Option<String> {
        let name = self.name.as_ref()?;
        let (&world, complained) = self.ranks.first_key_value()?;
        let failed = outcome.ended.iter().filter(|ended| ended.world == world && ended.fate.exit == LOADER_FAILED);
        let ranks = failed.flat_map(|ended| ended.ranks.iter()).collect::<RankSet>().intersection(complained);
        let (who, hosts) = (words::ranks(world, &ranks), words::hosts(&layout.nodes_of(world, &ranks), layout));
        let problem = format!("{who} could not start: the shared library {name} is missing on {hosts}");
        (!ranks.is_empty()).then(|| words::with_remedy(&problem, LIBRARY_REMEDY))
    }
}

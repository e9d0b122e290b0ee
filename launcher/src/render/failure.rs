//! The account of one rank's failure: how it ended, its stack, its last output, and what to try.

use rankrun_pmi::Process;
use rankrun_protocol::report::{Exit, Failure, FailureKind, Stage};

use super::words::{self, quoted};
use super::{advice, backtrace, memory, obstacle};
use crate::analysis::endings::{End, Manner};
use crate::analysis::last_lines::last_lines;
use crate::job::layout::Layout;

/// Log scanners and CTest patterns look for this phrase of Hydra's.
pub const BANNER: &str = "BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES";

/// Why the end of a rank that did not fail by itself has ended the job.
#[derive(Clone, Copy)]
pub enum Needed {
    By(Process),
    Perhaps,
}

/// Says on one line which rank failed, where and how.
pub fn headline(failure: &Failure, layout: &Layout) -> String {
    let who = format!("{} on {}", failure.process, layout.host_of(failure.process));
    let when = format!(" after {}", words::duration(failure.after));
    let what = match Manner::of(failure) {
        Manner::Ended(exit, stage) => ending(exit, stage == Stage::Initialized, &when),
        Manner::Aborted(code) => format!("called MPI_Abort with code {code}{when}"),
        Manner::CaughtCrash { signal, end } => {
            let handler = match end {
                End::Abort(code) => format!("called MPI_Abort with code {code}"),
                End::Exit(code) => format!("exited with code {code}"),
            };
            format!("crashed with {}{when}, and its handler {handler}", words::signal(signal))
        }
        Manner::MpiError { call, end } => {
            let call = call.as_deref().unwrap_or("the MPI library");
            match end {
                End::Abort(code) => format!("failed in {call}{when}, and MPI aborted with code {code}"),
                End::Exit(code) => format!("failed in {call}{when}, and exited with code {code}"),
            }
        }
        Manner::Vanished => format!("ended inside its wrapper{when}, without calling MPI_Finalize"),
        Manner::BadPmi(problem) => return format!("{who} (pid {}): {problem}", failure.pid),
        Manner::NotStarted(cause) => return format!("{who} did not start: {}", obstacle::explain(cause)),
    };
    match failure.pid.as_raw() {
        // The rank's host was lost before it could send the details.
        0 => format!("{who} {what}"),
        pid => format!("{who} (pid {pid}) {what}"),
    }
}

/// `when` is empty, or begins with a space.
pub fn ending(exit: Exit, left_mpi_open: bool, when: &str) -> String {
    match (exit, exit.signal_behind()) {
        (Exit::Signal { number, core_dumped }, _) => {
            format!("died of {}{}{when}", words::signal(number), if core_dumped { " (core dumped)" } else { "" })
        }
        (Exit::Code(code), Some(signal)) => {
            format!("exited with code {code} (probably {}){when}", words::signal(signal))
        }
        (Exit::Code(code), None) if left_mpi_open => {
            format!("exited with code {code}{when}, without calling MPI_Finalize")
        }
        (Exit::Code(code), None) => format!("exited with code {code}{when}"),
    }
}

pub fn lines(failure: &Failure, needed: Option<Needed>, layout: &Layout) -> Vec<String> {
    let mut lines = Vec::new();
    if failure.signal().is_some() {
        lines.push(BANNER.into());
    }
    lines.push(headline(failure, layout));
    match needed {
        Some(Needed::By(other)) if other == failure.process => {
            lines.push("  another MPI program of the same rank was waiting for it".into())
        }
        Some(Needed::By(other)) => lines.push(format!("  {other} on {} was waiting for it", layout.host_of(other))),
        Some(Needed::Perhaps) => lines.push("  other ranks were still running, and may have needed it".into()),
        None => {}
    }
    lines.extend(memory::of_killed(failure, layout.host_of(failure.process)).map(|line| format!("  {line}")));
    lines.extend(backtrace::lines(failure, layout));
    lines.extend(last_output(&failure.last_output));
    let mut remedies = Vec::new();
    match &failure.kind {
        FailureKind::Ended { .. } => {}
        FailureKind::Aborted { message, .. } => remedies.extend(abort_message(message, &failure.last_output)),
        FailureKind::Vanished => {
            remedies.push("Have the wrapper exit with its program's status, to see how that ended.".into())
        }
        FailureKind::BadPmi(problem) => remedies.push(problem.remedy.clone()),
        FailureKind::NotStarted(cause) => remedies.push(obstacle::explain(cause).remedy),
    }
    remedies.extend(advice::after(failure, layout));
    lines.extend(remedies.iter().flat_map(|remedy| remedy.lines()).map(|line| format!("  {line}")));
    lines
}

/// The library usually prints its message too, and then it needs no repeating.
fn abort_message(message: &str, output: &[u8]) -> Option<String> {
    let first = message.lines().next().unwrap_or_default().trim();
    memchr::memmem::find(output, first.as_bytes()).is_none().then(|| format!("its message: {}", quoted(first)))
}

fn last_output(output: &[u8]) -> Vec<String> {
    match &last_lines(output)[..] {
        [] => Vec::new(),
        [only] => vec![format!("  its last output: {}", quoted(only))],
        several => {
            let mut lines = vec!["  its last output:".to_owned()];
            lines.extend(several.iter().map(|line| format!("    {}", quoted(line))));
            lines
        }
    }
}

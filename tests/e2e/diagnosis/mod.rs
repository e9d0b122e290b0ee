//! What a user is told about a job that crashed or hangs.

mod backtrace;
mod causes;
mod first_run;
mod harmless;
mod misleading;
mod reports;
mod stacks;
mod unasked;

use regex::Regex;

use crate::support::{Cmd, Finished, Running};

/// What rankrun said on stderr, without what differs from run to run.
fn report(done: &Finished) -> String {
    let start = done.stderr.find("rankrun: ").unwrap_or_else(|| panic!("no report: {done}"));
    let changing = [
        (r"\(pid \d+\)", "(pid N)"),
        (r" \(core dumped\)", ""),
        (r"after [\d.]+ m?s", "after T"),
        (r"thread \d+", "thread N"),
        (r"\d+ more calls", "N more calls"),
    ];
    let replace = |text: String, (pattern, with)| Regex::new(pattern).unwrap().replace_all(&text, with).into_owned();
    changing.into_iter().fold(done.stderr[start..].to_owned(), replace)
}

/// Starts a job, and waits until so many ranks have said "ready".
fn started(job: Cmd, ranks: usize) -> Running {
    let mut job = job.start();
    job.wait_for_lines(ranks, "ready");
    job
}

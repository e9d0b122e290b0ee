//! The defaults that touch a rank, and their switches.

use rankrun_protocol::spec::{CrashStacks, Tuning, Yield};

use crate::options::Error;
use crate::options::given::Options;
use crate::options::table::Key;

pub fn tuning(options: &Options) -> Result<Tuning, Error> {
    let is_on = !options.flag(Key::NoTuning)?;
    let yields = match options.switch(Key::Yield)? {
        Some(true) => Yield::Always,
        None if is_on => Yield::WhenCrowded,
        _ => Yield::Never,
    };
    Ok(Tuning { yields, shortens_start: is_on })
}

pub fn crash_stacks(options: &Options) -> Result<CrashStacks, Error> {
    Ok(match options.switch(Key::Backtrace)? {
        Some(false) => CrashStacks::Never,
        // `RANKRUN_NO_BACKTRACE=0` only brings back the default.
        Some(true) if options.get(Key::Backtrace).is_some() => CrashStacks::Traced,
        _ => CrashStacks::WhenCalled,
    })
}

pub fn describe_crash_stacks(stacks: CrashStacks) -> &'static str {
    match stacks {
        CrashStacks::Never => "Crash stacks: none\n",
        CrashStacks::WhenCalled => {
            "Crash stacks: MPI ranks get a handler for fatal signals (--no-backtrace turns it off)\n"
        }
        CrashStacks::Traced => "Crash stacks: ranks are traced from MPI_Init on (--backtrace)\n",
    }
}

/// For `--dry-run`: all that is done to the ranks unasked, or with `--yield`.
pub fn describe(tuning: Tuning) -> String {
    let mut lines = match tuning.yields {
        Yield::Never => Vec::new(),
        Yield::WhenCrowded => vec!["waiting ranks yield on a host with more ranks than CPUs"],
        Yield::Always => vec!["waiting ranks yield (--yield)"],
    };
    if tuning.shortens_start {
        lines.push("Open MPI and libfabric do not search for a network that no host has");
        lines.push("UCX does not wait for other threads in a program that starts with none");
    }
    let heading = if lines.is_empty() { "Tuning: none\n" } else { "Tuning (--no-tuning turns the defaults off):\n" };
    lines.iter().fold(heading.to_owned(), |text, line| format!("{text}  {line}\n"))
}

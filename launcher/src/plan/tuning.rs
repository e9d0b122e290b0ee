//! `--yield` and `--no-tuning`.

use rankrun_protocol::spec::{Tuning, Yield};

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

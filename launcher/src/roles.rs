//! One binary plays every role. This module reads the first words of the command line and picks one.

use std::ffi::OsString;
use std::path::PathBuf;

use rankrun_link::transport::{PEER_FLAG, role};
use rankrun_proxy::inspect::gdb::helper;
use rankrun_proxy::sys::tuning;
use rankrun_proxy::wireup::topology_file;

use crate::control::remote;
use crate::options::given::Layer;
use crate::options::scan::{Scanned, SegmentWords, scan};
use crate::options::{Environment, Origin, Request, dialect, help};
use crate::plan::Plan;
use crate::records::writer;
use crate::terminal::{Outcome, note, print};
use crate::{commands, dap, singleton};

/// The status of a usage or set-up error, as under Hydra.
const USAGE_STATUS: u8 = 255;

/// Returns the exit status. `args` has the program's own name first.
pub fn main(args: Vec<OsString>) -> u8 {
    tuning::keep_freed_memory();
    match args.get(1..) {
        Some([flag, rest @ ..]) if flag == PEER_FLAG && role(rest).is_none() => rankrun_proxy::keeper::main(rest),
        Some([flag, rest @ ..]) if flag == topology_file::SCAN_FLAG => topology_file::scan(rest),
        Some([flag]) if flag == rankrun_proxy::inspect::READER_FLAG => rankrun_proxy::inspect::run_reader(),
        Some([flag, rest @ ..]) if flag == writer::FLAG => writer::run(rest),
        _ => {
            tuning::reserve_descriptors();
            dispatch(args).unwrap_or_else(|error| {
                match error.downcast_ref::<std::io::Error>() {
                    Some(error) => note(rankrun_link::reason(error)),
                    None => note(&error),
                }
                USAGE_STATUS
            })
        }
    }
}

fn dispatch(args: Vec<OsString>) -> Outcome {
    match &args[..] {
        [_, flag, words @ ..] if flag == PEER_FLAG => return remote_role(words),
        [_, flag, port] if flag == singleton::FLAG => return singleton::run_stand_in(port),
        _ => {}
    }
    let mut args = args.into_iter();
    let called_as = PathBuf::from(args.next().unwrap_or_default());
    let is_for_editor = args.as_slice().first().is_some_and(|word| word == dap::LAUNCHER_FLAG);
    let editor = if is_for_editor { args.next().map(|_| dap::take_socket()).transpose()? } else { None };
    // Under another launcher's name a first word is always a program, so that no script changes its meaning.
    let has_commands = !dialect::is_stand_in(&called_as) && !is_for_editor;
    if has_commands && let Some(outcome) = commands::run(args.as_slice()) {
        return outcome;
    }
    let request = |parts| Request::gather(&called_as, parts, Environment::current());
    let plan = match scan(args, Layer::CommandLine, &Origin::CommandLine)? {
        Scanned::Help(None) if has_commands => return print(help::usage(&Vec::from_iter(commands::definitions()))),
        Scanned::Help(None) => return print(help::usage(&[])),
        Scanned::Help(Some(key)) => return print(help::of_option(key)),
        Scanned::Version(options) => {
            // A mistake in some file or variable must not keep a tool from reading the version.
            let request = request(vec![SegmentWords { options, command: Vec::new() }]);
            return print(help::version(request.map(|request| request.dialect()).unwrap_or_default()));
        }
        Scanned::Parts(parts) => Plan::resolve(&request(parts)?, Some(commands::survey_hardware))?,
    };
    plan.notes.iter().for_each(note);
    if plan.dry_run {
        return print(plan.describe());
    }
    if plan.verbose {
        plan.describe().lines().for_each(note);
    }
    if plan.displays_map {
        plan.map_lines().for_each(note);
    }
    if plan.prints_rank_map {
        print(plan.intel_rank_map())?;
    }
    match plan.singleton {
        Some(singleton) => singleton.serve(plan),
        None => crate::run::run(plan, editor),
    }
}

/// The part of a command that runs on another host. `words` follow the peer flag.
fn remote_role(words: &[OsString]) -> Outcome {
    match role(words) {
        Some(rankrun_link::daemons::ROLE) => commands::daemon::run_role(words),
        Some(remote::ROLE) => remote::run_role(words),
        Some(helper::ROLE) => helper::run_role(words),
        other => Err(format!("{PEER_FLAG} has no role {}", other.unwrap_or_default()).into()),
    }
}

//! One binary plays every role. This module reads the first words of the command line and picks one.

use std::ffi::OsString;
use std::path::Path;

use rankrun_link::transport::{PEER_FLAG, role};
use rankrun_proxy::inspect::gdb::helper;
use rankrun_proxy::sys::tuning;
use rankrun_proxy::wireup::topology_file;

use crate::commands;
use crate::control::remote;
use crate::options::given::Layer;
use crate::options::scan::{Scanned, scan};
use crate::options::{Environment, Origin, Request, help};
use crate::plan::Plan;
use crate::singleton;
use crate::terminal::{Outcome, note, print};

/// The status of a usage or set-up error, as under Hydra.
const USAGE_STATUS: u8 = 255;

/// Returns the exit status. `args` has the program's own name first.
pub fn main(args: Vec<OsString>) -> u8 {
    tuning::keep_freed_memory();
    match args.get(1..) {
        Some([flag, rest @ ..]) if flag == PEER_FLAG && role(rest).is_none() => rankrun_proxy::keeper::main(rest),
        Some([flag, rest @ ..]) if flag == topology_file::SCAN_FLAG => topology_file::scan(rest),
        _ => {
            tuning::reserve_descriptors();
            dispatch(args).unwrap_or_else(|error| {
                note(&error);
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
    let called_as = args.next().unwrap_or_default();
    // Under Hydra's names a first word is always a program, so that no script changes its meaning.
    let name = Path::new(&called_as).file_name().unwrap_or_default().to_string_lossy();
    let has_commands = !name.starts_with("mpiexec") && !name.starts_with("mpirun");
    if has_commands && let Some(outcome) = commands::run(args.as_slice()) {
        return outcome;
    }
    let plan = match scan(args, Layer::CommandLine, &Origin::CommandLine)? {
        Scanned::Help(None) => return print(help::usage(has_commands)),
        Scanned::Help(Some(key)) => return print(help::of_option(key)),
        Scanned::Version => return print(help::version()),
        Scanned::Parts(parts) => Plan::resolve(&Request::gather(parts, Environment::current())?)?,
    };
    plan.notes.iter().for_each(note);
    if plan.dry_run {
        return print(plan.describe());
    }
    if plan.verbose {
        plan.describe().lines().for_each(note);
    }
    match plan.singleton {
        Some(singleton) => singleton.serve(plan),
        None => crate::run::run(plan),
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

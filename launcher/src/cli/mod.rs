//! What the user typed: the command line, configuration files and variables, before they become a plan.

mod environment;
mod error;
pub(crate) mod help;
pub(crate) mod options;
mod request;
mod scan;
pub(crate) mod table;
mod text;

use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::path::Path;

use clap::parser::ValueSource;
use clap::{Arg, ArgMatches};

pub use self::environment::Environment;
pub use self::error::Error;
pub use self::options::Origin;
use self::options::{Given, Layer};
pub(crate) use self::request::Request;
pub(crate) use self::scan::split_at_equals;
use self::scan::{Part, Scanned, scan};
use self::table::{Definition, Group, Key, OPTIONS};
pub(crate) use self::text::TextFile;
use crate::commands;
use crate::plan::{Hosts, Plan};

/// The status of a usage or set-up error, as under Hydra.
pub const USAGE_STATUS: u8 = 255;

/// Runs a whole command line, with the program's own name first, and returns the exit status.
pub fn main(args: Vec<OsString>) -> u8 {
    dispatch(args).unwrap_or_else(|error| {
        note(&error);
        USAGE_STATUS
    })
}

fn dispatch(args: Vec<OsString>) -> commands::Outcome {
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

/// The job that these words, which follow the program's own name, ask for.
pub fn plan(args: Vec<OsString>) -> Result<Plan, Error> {
    plan_in(args, Environment::current())
}

pub fn plan_in(args: Vec<OsString>, environment: Environment) -> Result<Plan, Error> {
    match scan(args, Layer::CommandLine, &Origin::CommandLine)? {
        Scanned::Parts(parts) => Plan::resolve(&Request::gather(parts, environment)?),
        Scanned::Help(_) | Scanned::Version => Err(Error::NoProgram),
    }
}

/// The options that name hosts and the way to them, for a command that works on hosts. Read them with [`hosts`].
pub fn host_args() -> impl Iterator<Item = Arg> {
    host_options().map(Definition::arg)
}

/// The hosts that a command's [`host_args`] name, with the files, variables and allocation that a job would use.
pub fn hosts(matches: &ArgMatches) -> Result<Hosts, Error> {
    let typed = host_options().filter(|option| matches.value_source(option.id()) == Some(ValueSource::CommandLine));
    let options = typed.map(|option| {
        let values = matches.get_raw(option.id()).into_iter().flatten().take(option.values.len());
        let values = values.map(OsStr::to_owned).collect();
        Given { key: option.key, values, segment: None, layer: Layer::CommandLine, origin: Origin::CommandLine }
    });
    let part = Part { options: options.collect(), command: Vec::new() };
    Hosts::resolve(&Request::gather(vec![part], Environment::current())?)
}

fn host_options() -> impl Iterator<Item = &'static Definition> {
    OPTIONS.iter().filter(|option| matches!(option.group, Group::Hosts | Group::Launch) && option.key != Key::Stage)
}

/// Writes what the user asked to see. A reader that has seen enough, such as `head`, is no error.
pub(crate) fn print(text: impl AsRef<[u8]>) -> commands::Outcome {
    match io::stdout().write_all(text.as_ref()).and_then(|()| io::stdout().flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(format!("cannot write to stdout: {error}").into())
        }
        _ => Ok(0),
    }
}

pub(crate) fn note(text: impl std::fmt::Display) {
    // If stderr is gone there is no one left to tell.
    let _ = io::stderr().write_all(format!("rankrun: {text}\n").as_bytes());
}

//! What the user typed: the command line, configuration files and variables, before they become a plan.

mod environment;
mod error;
pub(crate) mod given;
pub(crate) mod help;
mod request;
pub(crate) mod scan;
pub(crate) mod table;
mod text;

use std::ffi::{OsStr, OsString};

use clap::parser::ValueSource;
use clap::{Arg, ArgMatches};

pub use self::environment::Environment;
pub use self::error::Error;
pub use self::given::Origin;
use self::given::{Given, Layer};
pub(crate) use self::request::Request;
pub(crate) use self::scan::split_at_equals;
use self::scan::{Part, Scanned, scan};
use self::table::{Definition, Group, Key, OPTIONS};
pub(crate) use self::text::TextFile;
use crate::plan::{Hosts, Plan};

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

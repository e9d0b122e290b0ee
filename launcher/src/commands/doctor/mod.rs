//! `rankrun doctor`: checks hosts side by side, and folds what it finds.

mod findings;
mod survey;

use std::env;
use std::ffi::OsString;
use std::path::{self, PathBuf};

use clap::{Arg, ArgMatches, Command, ValueHint, value_parser};
use nix::sys::resource::{Resource, getrlimit};
use rankrun_protocol::doctor::Request;
use rankrun_protocol::transport::Method;

use self::findings::Expectations;
use crate::options;
use crate::terminal::{self, Outcome};

/// Every host looks up this many of the others. All would be a flood for the name server.
const NAMES_TO_RESOLVE: usize = 64;

pub fn command() -> Command {
    Command::new("doctor")
        .about("Check hosts, and the program on them, before a real run")
        .args(options::host_args())
        .arg(
            Arg::new("wdir")
                .long("wdir")
                .value_name("DIR")
                .value_parser(value_parser!(PathBuf))
                .value_hint(ValueHint::DirPath)
                .help("The job's working directory, if not this one"),
        )
        .arg(
            Arg::new("PROGRAM")
                .value_parser(value_parser!(OsString))
                .value_hint(ValueHint::CommandName)
                .help("A program that must be the same on every host, as must its libraries"),
        )
}

pub fn run(matches: &ArgMatches) -> Outcome {
    let hosts = options::hosts(matches)?;
    let directory = match matches.get_one::<PathBuf>("wdir") {
        Some(directory) => Some(path::absolute(directory)?),
        None if hosts.transport.hybrid_hosts => None,
        None => Some(env::current_dir().map_err(|error| format!("cannot tell the working directory: {error}"))?),
    };
    // Under `-launcher fork` the names are make-believe.
    let real = hosts.nodes.iter().filter(|_| hosts.transport.method != Method::Local);
    let request = Request {
        directory: directory.map(Into::into),
        program: matches.get_one::<OsString>("PROGRAM").cloned(),
        path: env::var_os("PATH"),
        library_path: env::var_os("LD_LIBRARY_PATH"),
        names: real.take(NAMES_TO_RESOLVE).map(|node| node.host.name.clone()).collect(),
    };
    let visits = survey::visit(&hosts, &request)?;
    let expected = Expectations { request, stack: getrlimit(Resource::RLIMIT_STACK)?.0 };
    let report = findings::Report::new(&visits, &expected);
    terminal::print(report.to_string())?;
    Ok(u8::from(report.has_problems()))
}

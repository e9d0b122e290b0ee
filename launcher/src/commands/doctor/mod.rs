//! `rankrun doctor`: checks hosts side by side, and folds what it finds.

pub mod hardware;
mod survey;

use std::env;
use std::ffi::OsString;
use std::path::{self, PathBuf};

use clap::{Arg, ArgMatches, Command, ValueHint, value_parser};
use nix::sys::resource::{Resource, getrlimit};
use rankrun_protocol::doctor::Request;
use rankrun_protocol::transport::Method;

use crate::analysis::doctor::{Expectations, Report};
use crate::job::layout::Layout;
use crate::terminal::{self, Outcome};
use crate::{options, render};

/// Every host looks up this many of the others. Looking up all of them would flood the name server.
const NAMES_TO_RESOLVE: usize = 64;
/// Sites that open only some ports between their hosts name them to MPICH, UCX, libfabric or Open MPI in these.
/// Each value begins with the lowest port.
const PORT_VARIABLES: [&str; 6] = [
    "MPIR_CVAR_CH3_PORT_RANGE",
    "MPICH_PORT_RANGE",
    "UCX_TCP_PORT_RANGE",
    "FI_TCP_PORT_LOW_RANGE",
    "OMPI_MCA_btl_tcp_port_min_v4",
    "MPIEXEC_PORT_RANGE",
];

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
    let hosts = crate::plan::Hosts::of_command(matches)?;
    let directory = match matches.get_one::<PathBuf>("wdir") {
        Some(directory) => Some(path::absolute(directory)?),
        None if hosts.transport.hybrid_hosts => None,
        None => Some(env::current_dir().map_err(|error| format!("cannot tell the working directory: {error}"))?),
    };
    // Under `-launcher fork` every host is this machine, so the names need not resolve.
    let real = hosts.nodes.iter().filter(|_| hosts.transport.method != Method::Local);
    let request = Request {
        directory: directory.map(Into::into),
        program: matches.get_one::<OsString>("PROGRAM").cloned(),
        path: env::var_os("PATH"),
        library_path: env::var_os("LD_LIBRARY_PATH"),
        names: real.take(NAMES_TO_RESOLVE).map(|node| node.host.name.clone()).collect(),
    };
    let visits = survey::visit(&hosts, &request, Some(survey::NetworkTest { lowest_port: lowest_port() }))?;
    let expected = Expectations { request, stack: getrlimit(Resource::RLIMIT_STACK)?.0 };
    let report = Report::new(&visits, &expected);
    let layout = Layout { nodes: hosts.nodes, ..Layout::default() };
    terminal::print(render::doctor::table(&report, &expected.request, &layout))?;
    Ok(u8::from(report.has_problems()))
}

fn lowest_port() -> Option<u16> {
    PORT_VARIABLES.iter().find_map(|name| env::var(name).ok()?.split([':', '-']).next()?.parse().ok())
}

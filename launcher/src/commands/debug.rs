//! `rankrun debug` and `rankrun gdbserver`: a debugger on a running job.

use std::str::FromStr;

use clap::{Arg, ArgGroup, ArgMatches, Command};

use crate::commands::gdbserver;
use crate::control;
use crate::control::debug::{DebugError, Route};
use crate::debug_console;
use crate::job::choice::Choice;
use crate::terminal::Outcome;

pub fn command() -> Command {
    let ranks = ranks_arg("ranks", "RANKS").help("The ranks to stop, such as 0,4-7, or 1:0 in spawned world 1 (all)");
    Command::new("debug").about("Open the debugger console on a running job").args([
        control::job_arg(),
        ranks,
        proxy_arg(),
    ])
}

pub fn run(matches: &ArgMatches) -> Outcome {
    Ok(debug_console::attach(route(matches)?, chosen(matches))?)
}

pub fn gdbserver_command() -> Command {
    let rank = ranks_arg("rank", "RANK").help("The rank to serve, such as 5, or 1:0 in spawned world 1");
    Command::new("gdbserver")
        .about("Speak gdb's remote protocol for one rank, as in: target remote | rankrun gdbserver --rank 5")
        .args([control::job_arg(), rank, proxy_arg()])
        .group(ArgGroup::new("target").args(["chosen", "proxy"]).required(true))
}

pub fn run_gdbserver(matches: &ArgMatches) -> Outcome {
    Ok(gdbserver::serve(route(matches)?, chosen(matches))?)
}

fn ranks_arg(name: &'static str, value_name: &'static str) -> Arg {
    Arg::new("chosen").long(name).value_name(value_name).value_parser(Choice::from_str)
}

fn proxy_arg() -> Arg {
    let help = "Debug rankrun's own proxy on this host, in place of a rank";
    Arg::new("proxy").long("proxy").value_name("HOST").conflicts_with("chosen").help(help)
}

fn chosen(matches: &ArgMatches) -> &Choice {
    matches.get_one("chosen").unwrap_or(&Choice::All)
}

fn route(matches: &ArgMatches) -> Result<Route, DebugError> {
    let job = control::connect(matches.get_one("JOB"))?;
    match matches.get_one::<String>("proxy") {
        Some(host) => Route::to_proxy(job, host),
        None => Route::to_ranks(job),
    }
}

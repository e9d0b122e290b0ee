//! `rankrun stacks`: where a running job's ranks are, and whether it looks stuck.

use clap::{Arg, ArgAction, ArgMatches, Command};

use crate::control::{self, ControlError, Reply, Request};
use crate::render;
use crate::terminal::{self, Outcome};

pub fn command() -> Command {
    Command::new("stacks")
        .about("Show the merged stacks of a running job's ranks, and whether it looks stuck")
        .arg(control::job_arg())
        .arg(Arg::new("json").long("json").action(ArgAction::SetTrue).help("Print the same as one JSON object"))
}

pub fn run(matches: &ArgMatches) -> Outcome {
    let Reply::Stacks { diagnosis, layout } = control::connect(matches.get_one("JOB"))?.ask(&Request::Stacks)? else {
        return Err(ControlError::Garbled.into());
    };
    if matches.get_flag("json") {
        terminal::print(render::json::stacks_line(&diagnosis, &layout))
    } else {
        terminal::print(render::stacks::diagnosis(&diagnosis, &layout))
    }
}

//! `rankrun top`: who holds a running job up, as a live view, as one screen of text, or as JSON.

mod live;
mod navigation;
mod once;
mod viewer;

use std::io::{self, IsTerminal};
use std::time::Duration;

use clap::builder::PossibleValuesParser;
use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};
use rankrun_protocol::top::WINDOW;

use self::viewer::Viewer;
use crate::control;
use crate::render::top::COLUMNS;
use crate::terminal::Outcome;

pub fn command() -> Command {
    let flag = |name: &'static str, help| Arg::new(name).long(name).action(ArgAction::SetTrue).help(help);
    Command::new("top")
        .about("Show live which ranks hold a running job up, and where its time and memory go")
        .arg(control::job_arg())
        .arg(flag("once", "Sample for some seconds, and print one screen as plain text"))
        .arg(flag("json", "Sample for some seconds, and print one JSON object that has every rank"))
        .arg(
            Arg::new("seconds")
                .long("seconds")
                .value_name("N")
                .value_parser(value_parser!(u64).range(1..=WINDOW.as_secs()))
                .help("Sample for this long, and print once [default: up to 10, or up to 30 for a verdict]"),
        )
        .arg(
            Arg::new("sort")
                .long("sort")
                .value_name("COLUMN")
                .value_parser(PossibleValuesParser::new(COLUMNS.map(|(_, name)| name)))
                .conflicts_with("json")
                .help("Sort the table by this column [default: mpi]"),
        )
}

pub fn run(matches: &ArgMatches) -> Outcome {
    let viewer = Viewer::new(control::connect(matches.get_one("JOB"))?);
    let column = COLUMNS.iter().find(|(_, name)| matches.get_one::<String>("sort").is_some_and(|given| given == name));
    let sort = navigation::sort_by(column.map(|(column, _)| *column).unwrap_or_default());
    let time = matches.get_one("seconds").copied().map(Duration::from_secs);
    let is_dumb = std::env::var_os("TERM").is_some_and(|name| name == "dumb");
    let can_be_live = io::stdin().is_terminal() && io::stdout().is_terminal() && !is_dumb;
    if matches.get_flag("json") {
        once::print_json(viewer, time)
    } else if matches.get_flag("once") || time.is_some() || !can_be_live {
        once::print_screen(viewer, sort, time)
    } else {
        live::run(viewer, sort)
    }
}

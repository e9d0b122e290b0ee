//! `rankrun nameserver`, with the options of `hydra_nameserver`.

use std::net::TcpListener;

use clap::builder::BoolishValueParser;
use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};

use crate::nameserver;
use crate::terminal::{self, Outcome};

pub fn command() -> Command {
    let option = |name| Arg::new(name).long(name);
    Command::new("nameserver")
        .about("Share published names between jobs that are started with -nameserver")
        .arg(
            option("port")
                .value_name("PORT")
                .env("HYDRA_NAMESERVER_PORT")
                .value_parser(value_parser!(u16))
                .default_value("6392")
                .help("The TCP port; 0 takes any that is free"),
        )
        .arg(
            option("listen")
                .value_name("ADDRESS")
                .env("RANKRUN_NAMESERVER_LISTEN")
                .default_value("127.0.0.1")
                .help("Where to listen. Anyone who can reach it can read and change every name"),
        )
        .arg(
            option("debug")
                .env("HYDRA_NAMESERVER_DEBUG")
                .value_parser(BoolishValueParser::new())
                .action(ArgAction::SetTrue)
                .help("Print each request and its answer"),
        )
        .arg(
            option("demux")
                .value_name("ENGINE")
                .value_parser(["poll", "select"])
                .help("Accepted for Hydra's sake; has no effect"),
        )
}

pub fn run(matches: &ArgMatches) -> Outcome {
    let address = matches.get_one::<String>("listen").expect("it has a default");
    let port = *matches.get_one::<u16>("port").expect("it has a default");
    let listener = TcpListener::bind((address.as_str(), port)).map_err(|error| {
        format!("cannot listen on port {port} of {address}: {error}. Choose another with --port or --listen.")
    })?;
    terminal::note(format!("serving names on {}", listener.local_addr()?));
    nameserver::serve(&listener, matches.get_flag("debug"))
}

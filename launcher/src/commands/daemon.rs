//! `rankrun daemon`: warm daemons, through which `-launcher quic` starts jobs without a login.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Arg, ArgAction, ArgMatches, Command, ValueHint, value_parser};
use rankrun_link::daemons::{self, DIRECTORY_VARIABLE, HostState, PORT_VARIABLE, State, Store};
use rankrun_protocol::transport::{Host, Method, TransportConfig};

use crate::options;
use crate::plan::{Hosts, hostlist};
use crate::terminal::{self, Outcome};

pub fn command() -> Command {
    let directory = Arg::new("dir")
        .long("dir")
        .value_name("DIR")
        .env(DIRECTORY_VARIABLE)
        .global(true)
        .value_parser(value_parser!(PathBuf))
        .value_hint(ValueHint::DirPath)
        .help("Where keys and the record of hosts are kept (~/.local/state/rankrun)");
    let port = Arg::new("port")
        .long("port")
        .value_name("PORT")
        .env(PORT_VARIABLE)
        .global(true)
        .value_parser(value_parser!(u16).range(1..))
        .help("The daemons' UDP and TCP port (for start: any; for serve: 20000 + uid mod 10000)");
    let on_hosts = |name, about| Command::new(name).about(about).args(options::host_args());
    let serve = Command::new("serve")
        .about("Run a daemon in the foreground, with daemon.key and user.pub from the key directory")
        .args(options::host_args().map(|arg| if arg.get_long() == Some("iface") { arg } else { arg.hide(true) }))
        .arg(Arg::new("attended").long("attended").action(ArgAction::SetTrue).hide(true));
    Command::new("daemon")
        .about("Keep a daemon on each host, so that -launcher quic starts jobs without logging in")
        .subcommand_required(true)
        .args([directory, port])
        .subcommand(on_hosts("start", "Log in to each host once, and leave a daemon of this build there"))
        .subcommand(on_hosts("status", "Show the daemons on these hosts, or all that were started"))
        .subcommand(on_hosts("stop", "Stop the daemons on these hosts, or all that were started"))
        .subcommand(serve)
        .subcommand(Command::new("keys").about("Make the keys for serve, and print their directory"))
}

pub fn run(matches: &ArgMatches) -> Outcome {
    let Some((verb, matches)) = matches.subcommand() else { return Err("a subcommand is needed".into()) };
    let store = || Store::locate(matches.get_one("dir").cloned(), matches.get_one("port").copied());
    if verb == "keys" {
        let store = store()?;
        store.make_keys()?;
        return terminal::print([store.directory().as_os_str().as_encoded_bytes(), b"\n"].concat());
    }
    let hosts = crate::plan::Hosts::of_command(matches)?;
    if let ("start" | "serve", Some(reason)) = (verb, &hosts.no_daemons) {
        return Err(reason.as_str().into());
    }
    match verb {
        "serve" if matches.get_flag("attended") => daemons::serve_attended()?,
        "serve" => {
            let ready = |port| terminal::note(format!("the daemon listens on port {port}"));
            daemons::serve_from_files(&store()?, hosts.transport.listen.interface.as_deref(), ready)?;
        }
        "start" => return start(&store()?, &hosts),
        _ => return inspect(&store()?, matches, &hosts, verb == "stop"),
    }
    Ok(0)
}

/// What a peer does that was started with [`daemons::ROLE`]. `args` follow the peer flag.
pub fn run_role(args: &[OsString]) -> Outcome {
    daemons::run_role(args, &["daemon", "serve", "--attended"])?;
    Ok(0)
}

fn start(store: &Store, hosts: &Hosts) -> Outcome {
    let mut states = Vec::new();
    let here = TransportConfig { method: Method::Local, ..hosts.transport.clone() };
    for (local, transport) in [(true, &here), (false, &hosts.transport)] {
        let nodes = hosts.nodes.iter().filter(|node| node.local == local);
        let hosts: Vec<Host> = nodes.map(|node| node.host.clone()).collect();
        if !hosts.is_empty() {
            let found = daemons::start(store, transport, &hosts)?;
            states.extend(hosts.into_iter().zip(found));
        }
    }
    report(&states, |_| true)
}

fn inspect(store: &Store, matches: &ArgMatches, named: &Hosts, stop: bool) -> Outcome {
    let typed = options::host_args().any(|arg| {
        matches!(arg.get_long(), Some("hosts" | "hostfile")) && matches.value_source(arg.get_id().as_str()).is_some()
    });
    let mut hosts = if typed { Vec::new() } else { store.recorded_hosts()? };
    if hosts.is_empty() {
        hosts.extend(named.nodes.iter().map(|node| node.host.clone()));
    }
    let found = if stop { daemons::stop(store, &hosts) } else { daemons::status(store, &hosts) }?;
    let states: Vec<_> = hosts.into_iter().zip(found).collect();
    report(&states, |state| stop || matches!(state, State::Running(status) if status.is_this_build()))
}

/// A line for each host on stdout, and folded errors on stderr. The status is 1 unless all is `well`.
fn report(states: &[(Host, HostState)], well: impl Fn(&State) -> bool) -> Outcome {
    let width = states.iter().map(|(host, _)| host.to_string().len()).max().unwrap_or(0);
    let mut errors: BTreeMap<_, Vec<String>> = BTreeMap::new();
    for (host, state) in states {
        match state {
            Ok(state) => drop(terminal::print(format!("{:width$}  {}\n", host.to_string(), describe(state)))?),
            Err(error) => errors.entry((&error.problem, &error.remedy)).or_default().push(host.to_string()),
        }
    }
    for ((problem, remedy), hosts) in errors {
        terminal::note(format!("{}: {problem}\n  {remedy}", hostlist::fold(hosts.iter().map(String::as_str))));
    }
    Ok(if states.iter().all(|(_, state)| state.as_ref().is_ok_and(&well)) { 0 } else { 1 })
}

fn describe(state: &State) -> String {
    let jobs = |count| if count == 1 { "1 job".to_owned() } else { format!("{count} jobs") };
    match state {
        State::Absent => "not running".into(),
        State::Started(status) => format!("started, pid {}", status.pid),
        State::Stopped(status) if status.jobs == 0 => "stopped".into(),
        State::Stopped(status) => format!("stopped; it leaves after its {}", jobs(status.jobs)),
        State::Running(status) if status.is_this_build() => {
            let (hours, minutes) = (status.uptime_seconds / 3600, status.uptime_seconds / 60 % 60);
            format!("running, pid {}, up {hours}:{minutes:02}, {}", status.pid, jobs(status.jobs))
        }
        State::Running(status) => {
            format!(
                "another build (version {}), pid {}; `rankrun daemon start` replaces it",
                status.version, status.pid
            )
        }
    }
}

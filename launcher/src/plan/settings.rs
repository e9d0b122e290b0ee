//! The options that hold for the whole job and need no hosts: each is read, checked and given its default.

use std::io::IsTerminal;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit};
use nix::sys::stat::{Mode, umask};
use rankrun_pmi::{Rank, RankSet};
use rankrun_protocol::binding;
use rankrun_protocol::spec::{DebugPlan, Protocol, Settings, Wrapper};
use rankrun_protocol::transport::TransportConfig;

use super::{MAX_RANKS, OutputPlan, Singleton, hosts, output};
use crate::launchers::Launcher;
use crate::options::given::{Given, Options, boolean, count, seconds};
use crate::options::table::Key;
use crate::options::text::quoted_words;
use crate::options::{Error, Origin, Request};

const DEFAULT_LINK_TIMEOUT: Duration = Duration::from_secs(600);
const NAMESERVER_PORT: u16 = 6392;
const ENDS_ON_ERROR_CODE: [&str; 3] =
    ["orte_abort_on_non_zero_status", "prte_abort_on_non_zero_status", "state_base_error_non_zero_exit"];

/// `size` is the number of ranks, and `slots` the sum of the hosts' slots.
pub fn settings(
    request: &Request,
    launcher: &Launcher,
    transport: TransportConfig,
    binding: binding::Request,
    size: u32,
    slots: u64,
) -> Result<Settings, Error> {
    let options = &request.options;
    // This option has no effect, but a wrong value is refused as under Hydra.
    options.choice(Key::Demux)?;
    let soft_limit = |resource| getrlimit(resource).map_or(0, |(soft, _)| soft);
    let link_timeout = options.parse(Key::LinkTimeout, |text| seconds(text)?.ok_or("more than 0 is needed"))?;
    let to_terminal = || options.get(Key::StdoutFile).is_none() && std::io::stdout().is_terminal();
    let verbose = options.flag(Key::Verbose)?;
    let debug = debug(options, size)?;
    // Without a terminal, the lines of a rank that the debugger has stopped would sit in its buffer.
    let stepped = matches!(debug, Some(DebugPlan::AtMain(_)));
    let is_open_mpi = request.dialect().is_open_mpi();
    let default_universe = is_open_mpi.then_some(slots.clamp(size.into(), MAX_RANKS.into()) as u32);
    Ok(Settings {
        dialect: request.dialect(),
        transport,
        fanout: hosts::fanout(request, size)?,
        link_timeout: link_timeout.unwrap_or(DEFAULT_LINK_TIMEOUT),
        outwaits_parent: launcher.suspends_first_host,
        log: request.environment.text("RANKRUN_LOG").map(String::from).or(verbose.then(|| "debug".to_owned())),
        umask: current_umask(),
        stack_limit: soft_limit(Resource::RLIMIT_STACK),
        core_limit: soft_limit(Resource::RLIMIT_CORE),
        descriptor_limit: soft_limit(Resource::RLIMIT_NOFILE),
        stdin: match options.get(Key::Stdin) {
            // The debugger console reads stdin.
            None if debug.is_some() => RankSet::new(),
            None => RankSet::one(Rank(0)),
            Some(given) if given.value() == "none" => RankSet::new(),
            Some(given) => ranks_within(given, given.text()?, size)?,
        },
        output_from: match output::plan(request, size)? {
            OutputPlan { shown: Some(ranks), directory: None, .. } => ranks,
            _ => RankSet::everything(),
        },
        pty: options.switch(Key::Pty)?.unwrap_or_else(|| stepped || is_open_mpi || to_terminal()),
        window: rankrun_proxy::sys::window::size_of(std::io::stdout()),
        fold: options.flag(Key::Fold)?,
        merge_stderr: options.flag(Key::MergeStderr)?,
        protocol: match options.choice(Key::Protocol)? {
            Some("pmi") => Protocol::Pmi,
            Some("pmix") => Protocol::Pmix,
            _ => Protocol::Auto,
        },
        pmi_port: options.flag(Key::PmiPort)?,
        universe_size: options.parse(Key::Universe, |text| universe_size(text, slots))?.unwrap_or(default_universe),
        memory_alloc_kinds: options.text(Key::MemoryKinds)?,
        propagate_hostname: propagate_hostname(options)?,
        auto_cleanup: options.switch(Key::Cleanup)?.unwrap_or(true),
        ends_on_error_code: request.parameters.parse(&ENDS_ON_ERROR_CODE, boolean)?.unwrap_or(is_open_mpi),
        check: options.flag(Key::Check)?,
        summary: options.flag(Key::Summary)? || options.get(Key::Report).is_some(),
        crash_stacks: super::tuning::crash_stacks(options)?,
        tuning: super::tuning::tuning(options)?,
        finalize_probe: !options.flag(Key::NoFinalizeProbe)?,
        debug,
        staging: options.nearest(Key::Stage).next().is_some(),
        wrappers: options.nearest(Key::Wrap).map(|given| wrapper(given, size)).collect::<Result<_, _>>()?,
        profile: options.flag(Key::Profile)?,
        binding,
    })
}

pub fn timeout(options: &Options, notes: &mut Vec<String>) -> Result<Option<Duration>, Error> {
    let Some(given) = options.get(Key::Timeout) else { return Ok(None) };
    match given.parse(seconds) {
        // Hydra warns about a bad value of this variable, and runs the job.
        Err(error) if given.origin == Origin::Variable("MPIEXEC_TIMEOUT") => {
            notes.push(format!("warning: {error}; the job has no time limit"));
            Ok(None)
        }
        result => result,
    }
}

fn debug(options: &Options, size: u32) -> Result<Option<DebugPlan>, Error> {
    let mut asked = Vec::new();
    for key in [Key::GdbRanks, Key::Gdb, Key::GdbOnCrash] {
        let Some(given) = options.get(key) else { continue };
        match key {
            Key::GdbRanks => asked.push((given, DebugPlan::AtMain(ranks_within(given, given.text()?, size)?))),
            _ if !options.flag(key)? => {}
            Key::Gdb => asked.push((given, DebugPlan::AtMain(RankSet::from_range(0..size)))),
            _ => asked.push((given, DebugPlan::OnCrash)),
        }
    }
    asked.sort_by_key(|(given, _)| given.layer);
    if let [(first, _), .., (second, DebugPlan::OnCrash)] = &asked[..]
        && first.layer == second.layer
    {
        return Err(Error::Conflict { first: first.to_string(), second: second.to_string() });
    }
    Ok(asked.into_iter().next().map(|(_, plan)| plan))
}

pub fn nameserver(options: &Options) -> Result<Option<(String, u16)>, Error> {
    options.parse(Key::Nameserver, |text| {
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) if host.ends_with(']') || !host.contains(':') => (host, port.parse().ok()),
            _ => (text, Some(NAMESERVER_PORT)),
        };
        let server = Some(host.trim_matches(['[', ']']).to_owned()).filter(|host| !host.is_empty()).zip(port);
        server.ok_or("HOST or HOST:PORT is needed")
    })
}

pub fn singleton(options: &Options) -> Result<Option<Singleton>, Error> {
    let Some(given) = options.get(Key::Singleton) else { return Ok(None) };
    let word = |index: usize| given.values[index].to_string_lossy();
    match (word(0).parse(), word(3).parse()) {
        (Ok(port), Ok(pid @ 1..)) => Ok(Some(Singleton { port, pid })),
        _ => Err(given.error("the first value must be a port, and the last a process id")),
    }
}

fn current_umask() -> u32 {
    // The mask can be read only by setting it, which is safe because no other thread exists yet.
    let mask = umask(Mode::S_IRWXG | Mode::S_IRWXO);
    umask(mask);
    mask.bits()
}

fn universe_size(text: &str, slots: u64) -> Result<Option<u32>, String> {
    match text.to_ascii_uppercase().as_str() {
        "INFINITE" => Ok(None),
        "SYSTEM" => Ok(Some(slots.min(MAX_RANKS.into()) as u32)),
        _ => count(i32::MAX as u32)(text).map(Some).map_err(|problem| problem + ", or SYSTEM or INFINITE"),
    }
}

/// Whether ranks are told their host's name. With `-iface` they are not, since it may belong to another interface.
fn propagate_hostname(options: &Options) -> Result<bool, Error> {
    match (options.switch(Key::Propagate)?, options.get(Key::Propagate), options.get(Key::Interface)) {
        (Some(true), Some(first), Some(second)) => {
            Err(Error::Conflict { first: first.to_string(), second: second.to_string() })
        }
        (asked, _, interface) => Ok(asked.unwrap_or(interface.is_none())),
    }
}

fn ranks_within(given: &Given, text: &str, size: u32) -> Result<RankSet, Error> {
    let ranks: RankSet = text.parse().map_err(|error| given.error(error))?;
    let world = RankSet::from_range(0..size);
    if text != "all" && !ranks.is_subset(&world) {
        return Err(given.error(format!("the job has only ranks {world}")));
    }
    Ok(ranks.intersection(&world))
}

fn wrapper(given: &Given, size: u32) -> Result<Wrapper, Error> {
    let mut halves = given.value().as_bytes().splitn(2, |&byte| byte == b':');
    let ranks = String::from_utf8_lossy(halves.next().unwrap_or_default());
    match halves.next().and_then(quoted_words).filter(|words| !words.is_empty()) {
        Some(command) => Ok(Wrapper { ranks: ranks_within(given, &ranks, size)?, command }),
        None => Err(given.error("RANKS:COMMAND is needed, such as '2:valgrind -q', with every quote closed")),
    }
}

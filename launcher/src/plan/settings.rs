//! The options that hold for the whole job and need no hosts: each is read, checked and given its default.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit};
use nix::sys::stat::{Mode, umask};
use rankrun_pmi::{Rank, RankSet};
use rankrun_protocol::spec::{DebugPlan, Protocol, Settings, Wrapper};
use rankrun_protocol::transport::TransportConfig;

use super::{MAX_RANKS, OutputPlan, Singleton, binding, hosts};
use crate::options::given::{Given, Options, count, seconds};
use crate::options::table::Key;
use crate::options::{Error, Origin, Request};

const DEFAULT_LINK_TIMEOUT: Duration = Duration::from_secs(600);
const NAMESERVER_PORT: u16 = 6392;

/// `size` is the number of ranks, and `slots` the sum of the hosts' slots.
pub fn settings(request: &Request, transport: TransportConfig, size: u32, slots: u64) -> Result<Settings, Error> {
    let options = &request.options;
    // It changes nothing, but Hydra refuses a wrong value.
    options.choice(Key::Demux)?;
    let soft_limit = |resource| getrlimit(resource).map_or(0, |(soft, _)| soft);
    let link_timeout = options.parse(Key::LinkTimeout, |text| seconds(text)?.ok_or("more than 0 is needed"))?;
    let to_terminal = || options.get(Key::StdoutFile).is_none() && std::io::stdout().is_terminal();
    let verbose = options.flag(Key::Verbose)?;
    let debug = debug(options, size)?;
    // Or a stopped rank's lines would sit in its buffer.
    let stepped = matches!(debug, Some(DebugPlan::AtMain(_)));
    Ok(Settings {
        transport,
        fanout: hosts::fanout(request)?,
        link_timeout: link_timeout.unwrap_or(DEFAULT_LINK_TIMEOUT),
        log: request.environment.text("RANKRUN_LOG").map(String::from).or(verbose.then(|| "debug".to_owned())),
        umask: current_umask(),
        stack_limit: soft_limit(Resource::RLIMIT_STACK),
        core_limit: soft_limit(Resource::RLIMIT_CORE),
        descriptor_limit: soft_limit(Resource::RLIMIT_NOFILE),
        stdin: match options.get(Key::Stdin) {
            // It is the debugger console's.
            None if debug.is_some() => RankSet::new(),
            None => RankSet::one(Rank(0)),
            Some(given) if given.value() == "none" => RankSet::new(),
            Some(given) => ranks_within(given, given.text()?, size)?,
        },
        output_from: match output(options)? {
            OutputPlan { shown: Some(ranks), directory: None, .. } => ranks,
            _ => RankSet::everything(),
        },
        pty: options.switch(Key::Pty)?.unwrap_or_else(|| stepped || to_terminal()),
        window: rankrun_proxy::sys::window::size_of(std::io::stdout()),
        fold: options.flag(Key::Fold)?,
        protocol: match options.choice(Key::Protocol)? {
            Some("pmi") => Protocol::Pmi,
            Some("pmix") => Protocol::Pmix,
            _ => Protocol::Auto,
        },
        pmi_port: options.flag(Key::PmiPort)?,
        universe_size: options.parse(Key::Universe, |text| universe_size(text, slots))?.flatten(),
        memory_alloc_kinds: options.text(Key::MemoryKinds)?,
        propagate_hostname: propagate_hostname(options)?,
        auto_cleanup: options.switch(Key::Cleanup)?.unwrap_or(true),
        backtrace: options.flag(Key::Backtrace)?,
        tuning: super::tuning::tuning(options)?,
        debug,
        staging: options.nearest(Key::Stage).next().is_some(),
        wrappers: options.nearest(Key::Wrap).map(|given| wrapper(given, size)).collect::<Result<_, _>>()?,
        profile: options.flag(Key::Profile)?,
        binding: binding::request(request)?,
    })
}

pub fn output(options: &Options) -> Result<OutputPlan, Error> {
    let path = |key| match options.get(key) {
        Some(given) if given.value().is_empty() => Err(given.error("a name is needed")),
        _ => Ok(options.value(key)),
    };
    Ok(OutputPlan {
        prefix: options.value(Key::Prefix).or(options.get(Key::Label).map(|_| "[%r] ".into())),
        stdout_file: path(Key::StdoutFile)?,
        stderr_file: path(Key::StderrFile)?,
        directory: path(Key::OutputDirectory)?.map(Into::into),
        shown: options.parse(Key::OutputFrom, str::parse)?,
        timestamps: options.flag(Key::Timestamps)?,
        fold: options.flag(Key::Fold)?,
        events: path(Key::Events)?.map(Into::into),
        all_exit_codes: options.flag(Key::AllExitCodes)?,
    })
}

pub fn timeout(options: &Options, notes: &mut Vec<String>) -> Result<Option<Duration>, Error> {
    let Some(given) = options.get(Key::Timeout) else { return Ok(None) };
    match given.parse(seconds) {
        // Hydra runs the job all the same.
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
    // There is no call that only reads it. No other thread exists yet.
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

/// A host's name would send the library's traffic over another interface than `-iface`.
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

/// Cuts at blanks that are outside quotes. Nothing else that a shell does is done.
fn quoted_words(text: &[u8]) -> Option<Vec<OsString>> {
    let mut words = Vec::new();
    let mut word: Option<Vec<u8>> = None;
    let mut quote = None;
    for &byte in text {
        match (quote, byte) {
            (None, b' ' | b'\t' | b'\n') => words.extend(word.take()),
            (None, b'\'' | b'"') => {
                quote = Some(byte);
                word.get_or_insert_default();
            }
            _ if quote == Some(byte) => quote = None,
            _ => word.get_or_insert_default().push(byte),
        }
    }
    quote.is_none().then(|| words.into_iter().chain(word).map(OsString::from_vec).collect())
}

//! Rewrites other launchers' options as the plain ones that they stand for, so that the plan meets each idea once.

use std::collections::HashMap;
use std::ffi::OsString;

use rankrun_protocol::Dialect;

use super::classes::Repeat;
use super::given::{Given, Layer, boolean};
use super::origin::Origin;
use super::parameters::Parameters;
use super::table::Key;
use super::{Environment, Error, refused};

/// Flags, and the parameters of the same meaning, that stand for an option with a value.
#[rustfmt::skip]
const SHORTHANDS: &[(&str, &[&str], Key, &str)] = &[
    ("--bynode", &["rmaps_base_bynode"], Key::MapBy, "node"),
    ("--byslot", &["rmaps_base_byslot"], Key::MapBy, "slot"),
    ("--bycore", &["rmaps_base_bycore"], Key::MapBy, "core"),
    ("--pernode", &["rmaps_base_pernode", "rmaps_ppr_pernode"], Key::RanksPerNode, "1"),
    ("--bind-to-core", &["hwloc_base_bind_to_core"], Key::BindTo, "core"),
    ("--bind-to-socket", &["hwloc_base_bind_to_socket"], Key::BindTo, "socket"),
    ("-rr", &[], Key::PerNode, "1"),
];

/// Rewrites what was typed. This comes before the parameters are read, since some options stand for one.
pub fn options(givens: Vec<Given>, dialect: Dialect, environment: &Environment) -> Result<Vec<Given>, Error> {
    let plain_count = |given: &&Given| given.key == Key::Count && given.spelling != "-N";
    let counts: Vec<_> = givens.iter().filter(plain_count).map(|given| (given.segment, given.values.clone())).collect();
    let is_application_file =
        |given: &Given| given.key == Key::ConfigFile && (given.spelling == "-app" || dialect != Dialect::Hydra);
    let has_application_file = givens.iter().any(is_application_file);
    let mut plain = Vec::new();
    for mut given in givens {
        // The command line sets the scene for all segments of such a file, and does not override their own hosts.
        if has_application_file && matches!(given.key, Key::Hosts | Key::HostFile | Key::Export) {
            match given.layer {
                Layer::CommandLine => given.segment = None,
                Layer::Configuration if given.segment.is_some() => given.layer = Layer::CommandLine,
                _ => {}
            }
        }
        let job_wide = |key, values: &[&str]| Given { segment: None, ..given.rewritten(key, values) };
        match (given.key, given.spelling) {
            // Hydra ignores case, so to it `-N` is `-n`, unless the segment has another count.
            (Key::Count, "-N") => {
                let has_other =
                    counts.iter().any(|(segment, values)| *segment == given.segment && *values != given.values);
                let is_per_node = dialect.is_open_mpi() || has_other;
                plain.push(if is_per_node { job_wide(Key::RanksPerNode, &[given.text()?]) } else { given });
            }
            (Key::OldMapping | Key::RoundRobin, spelling) => {
                let found = SHORTHANDS.iter().filter(|(flag, ..)| *flag == spelling);
                plain.extend(found.map(|&(_, _, key, value)| job_wide(key, &[value])));
            }
            (Key::Hosts, "-machine") if dialect == Dialect::Intel => {
                plain.push(Given { key: Key::HostFile, spelling: "-machinefile", segment: None, ..given });
            }
            (Key::Hosts | Key::HostFile, spelling) if dialect == Dialect::Intel && spelling != "-host" => {
                plain.push(Given { segment: None, ..given });
            }
            (Key::Directory, "-gwdir") | (Key::ProgramPath, "-gpath") => plain.push(Given { segment: None, ..given }),
            (Key::Tune, _) if dialect == Dialect::Intel => {
                plain.push(job_wide(Key::Genv, &["I_MPI_TUNING_BIN", given.text()?]));
            }
            (Key::Ilp64, _) => {
                let preloaded = environment.text("LD_PRELOAD").unwrap_or_default();
                plain.push(job_wide(Key::Genv, &["LD_PRELOAD", format!("libmpi_ilp64.so {preloaded}").trim_end()]));
            }
            _ => expand_list(given, &mut plain)?,
        }
    }
    Ok(resolve_repeats(plain, dialect))
}

/// Adds what the remaining parameters stand for, and rewrites the values that an option and a parameter share.
pub fn values(givens: Vec<Given>, parameters: &Parameters) -> Result<Vec<Given>, Error> {
    let mut plain = Vec::new();
    for given in givens {
        match given.key {
            Key::Launcher => plain.extend(launcher(given)?),
            Key::Tool => plain.extend(tools(&given)?),
            _ => expand_list(given, &mut plain)?,
        }
    }
    for &(_, names, key, value) in SHORTHANDS {
        if let Some(given) = parameters.get(names)
            && given.parse(boolean)?
        {
            plain.push(given.rewritten(key, &[value]));
        }
    }
    if let Some(given) = parameters.get(&["rmaps"]).filter(|given| given.value() == "seq") {
        plain.push(given.rewritten(Key::MapBy, &["seq"]));
    }
    if let Some(given) = parameters.get(&["ras"]).filter(|given| given.value().as_encoded_bytes().starts_with(b"^")) {
        let excluded = given.text()?[1..].split(',');
        if excluded.into_iter().any(|name| ["slurm", "tm", "pbs", "lsf", "gridengine"].contains(&name)) {
            plain.push(given.rewritten(Key::Scheduler, &["user"]));
        }
    }
    if let Some(given) = parameters.get(&["orte_fork_agent", "prte_fork_agent", "odls_base_exec_agent"]) {
        plain.push(given.rewritten(Key::Wrap, &[&format!("all:{}", given.text()?)]));
    }
    Ok(plain)
}

/// Open MPI 5 gathers many of its earlier options into lists, such as `--output tag,dir=out:nocopy`.
fn expand_list(given: Given, plain: &mut Vec<Given>) -> Result<(), Error> {
    if !matches!(given.key, Key::OutputList | Key::DisplayList | Key::RuntimeList) {
        plain.push(given);
        return Ok(());
    }
    let qualifiers = if given.text()?.to_ascii_lowercase().contains("nocopy") { ":nocopy" } else { "" };
    for item in given.text()?.split(',') {
        let (name, value) = item.split_once('=').unwrap_or((item, ""));
        let name = name.split(':').next().unwrap_or(name).to_ascii_lowercase();
        let path = format!("{}{qualifiers}", value.split(':').next().unwrap_or(value));
        let is = |full: &str| name.len() >= 3 && full.starts_with(&name);
        let (key, values): (_, &[&str]) = match given.key {
            Key::OutputList if name.starts_with("tag") => (Key::TagOutput, &[]),
            Key::OutputList if name == "rank" => (Key::Label, &[]),
            Key::OutputList if is("timestamp") => (Key::Timestamps, &[]),
            Key::OutputList if is("merge-stderr-to-stdout") => (Key::MergeStderr, &[]),
            Key::OutputList if is("directory") => (Key::OutputTree, &[&path]),
            Key::OutputList if is("filename") => (Key::OutputFiles, &[&path]),
            Key::OutputList if ["", "raw", "nocopy"].contains(&name.as_str()) => continue,
            Key::DisplayList if is("allocation") => (Key::DisplayAllocation, &[]),
            Key::DisplayList if is("bindings") => (Key::ReportBindings, &[]),
            Key::DisplayList if is("map-devel") => (Key::DisplayMap, &[]),
            Key::RuntimeList if is("donotlaunch") => (Key::DryRun, &[]),
            Key::RuntimeList if is("timeout") => (Key::Timeout, &[value]),
            Key::RuntimeList if is("exec-agent") => (Key::Wrap, &[&format!("all:{value}")]),
            Key::RuntimeList if is("error-nonzero-status") || is("abort-nonzero-status") => {
                (Key::LauncherMca, &["prte_abort_on_non_zero_status", if value.is_empty() { "1" } else { value }])
            }
            Key::RuntimeList if is("fwd-environment") => (Key::GenvAll, &[]),
            Key::RuntimeList if Key::NoEffect.definition().names.iter().any(|own| is(&own[2..])) => continue,
            _ => {
                let advice = refused::option(&name).unwrap_or("-h after the option lists what it takes");
                return Err(given.error(format!("{item} is not supported; {advice}")));
            }
        };
        plain.push(given.rewritten(key, values));
    }
    Ok(())
}

/// Where Hydra refuses two options in one place, Open MPI joins host lists, lets `--host` beat `--hostfile`, and
/// otherwise heeds the last.
fn resolve_repeats(givens: Vec<Given>, dialect: Dialect) -> Vec<Given> {
    let mut kept: Vec<Given> = Vec::new();
    let mut places = HashMap::new();
    for given in givens {
        let is_open_mpis =
            dialect.is_open_mpi() || ["-H", "-host", "-hostfile", "-machinefile"].contains(&given.spelling);
        let subject = if given.key == Key::HostFile { Key::Hosts } else { given.key };
        if !is_open_mpis || given.key.definition().repeat == Repeat::Adds {
            kept.push(given);
            continue;
        }
        let place = *places.entry((subject, given.layer, given.segment)).or_insert(kept.len());
        match kept.get_mut(place) {
            Some(earlier) if earlier.key == Key::Hosts && given.key == Key::HostFile => {}
            Some(earlier) if earlier.key == Key::HostFile && given.key == Key::Hosts => *earlier = given,
            Some(earlier) if dialect.is_open_mpi() && given.key == Key::Hosts => {
                earlier.values = vec![OsString::from_iter([earlier.value(), ",".as_ref(), given.value()])];
            }
            Some(earlier) if dialect.is_open_mpi() && given.layer == Layer::CommandLine => *earlier = given,
            _ => kept.push(given),
        }
    }
    kept
}

/// Other launchers' names for the ways to reach a host. `None` leaves the choice to the batch system.
fn launcher(given: Given) -> Result<Option<Given>, Error> {
    let is_parameter = matches!(given.origin, Origin::Parameter(_));
    let is_open_mpis = matches!(&given.origin, Origin::Parameter(written) if written.contains("plm"));
    let name = match given.text()? {
        "srun" => "slurm",
        "blaunch" => "lsf",
        "qrsh" => "sge",
        "pdsh" => "ssh",
        "pbsdsh" | "tm" | "isolated" => return Ok(None),
        // Intel's `mpirun` script names PBS by itself, also where the hosts can be reached only by SSH.
        "pbs" if is_parameter => return Ok(None),
        "rsh" if is_open_mpis => "ssh",
        text if is_open_mpis && text.starts_with('^') => {
            if !text[1..].split(',').any(|name| ["slurm", "tm", "lsf"].contains(&name)) {
                return Ok(None);
            }
            "ssh"
        }
        _ => return Ok(Some(given)),
    };
    Ok(Some(given.rewritten(Key::Launcher, &[name])))
}

/// Intel's `-gtool 'TOOL:RANKS; TOOL:RANKS'`.
fn tools(given: &Given) -> Result<Vec<Given>, Error> {
    let mut wrappers = Vec::new();
    for tool in given.text()?.split(';').filter(|tool| !tool.trim().is_empty()) {
        let (command, ranks) = tool.rsplit_once(':').ok_or_else(|| given.error("COMMAND:RANKS is needed"))?;
        if ranks.contains(['=', '@']) {
            return Err(
                given.error("modes and architectures are not supported; name the ranks, as in 'vtune -c hs:0,4'")
            );
        }
        wrappers.push(given.rewritten(Key::Wrap, &[&format!("{}:{command}", ranks.trim())]));
    }
    Ok(wrappers)
}

//! A segment's environment and directory.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rankrun_protocol::Dialect;
use rankrun_protocol::spec::Segment;

use super::access::Access;
use super::allocation::Scheduler;
use crate::options::given::Given;
use crate::options::table::Key;
use crate::options::{Environment, Error, Request, split_at_equals};

// In these lists a final `*` stands for any ending.

/// What a login provides, and so what a rank keeps on any host when nothing is passed on.
const LOGIN: &[&str] = &["PATH", "HOME", "USER", "LOGNAME", "SHELL"];

/// The identity of the rank that ran this launcher, if one did. Our own ranks must not take it for theirs.
#[rustfmt::skip]
const OUTER_RANK: &[&str] = &[
    "PMI_FD", "PMI_PORT", "PMI_ID", "PMI_RANK", "PMI_SIZE", "PMI_SPAWNED", "PMI_JOBID", "PMI_HOSTNAME",
    "MPI_LOCALRANKID", "MPI_LOCALNRANKS", "HYDI_CONTROL_FD", "HYDRA_USER_PROVIDED_BINDING",
    "PMIX_RANK", "PMIX_NAMESPACE", "PMIX_ID", "PMIX_HOSTNAME", "PMIX_SERVER_*", "PMIX_DSTORE_*",
];

/// A batch system sets these for each node, and the launcher's node may have been given other devices.
const GPU_LISTS: &[&str] =
    &["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK"];

/// Under Open MPI's dialect these override a remote login's values. Other variables only fill its gaps.
const ALWAYS_PASSED: &[&str] =
    &["OMPI_*", "OPAL_*", "PRTE_*", "PMIX_*", "OSHMEM_*", "HWLOC_*", "PATH", "LD_LIBRARY_PATH"];

/// A segment without its program and count. `index` is `None` for spawned ones, which take only global options.
pub fn segment(request: &Request, access: &Access, index: Option<usize>) -> Result<Segment, Error> {
    let options = &request.options;
    let own = |key| index.and_then(|index| options.in_segment(index, key));
    let policy = own(Key::EnvAll).or(options.contenders(Key::GenvAll).next());
    let excluded: Vec<_> = own(Key::EnvExcept).into_iter().chain(options.get(Key::GenvExcept)).collect();
    let mut segment = inherited(request, access, policy, &excluded);

    // The `-x` of the first segment hold for all, except under Open MPI 4. Spawned ranks always get them.
    let is_separate = request.dialect() == Dialect::OpenMpi4 && index.is_some();
    let mut settings = options.rising(None, &[Key::Genv, Key::Mca, Key::PmixMca]);
    settings.extend(options.rising(if is_separate { None } else { Some(0) }, &[Key::Export]));
    if index.is_some() {
        let is_own = |given: &&Given| given.key == Key::Env || given.segment.is_some();
        settings.extend(options.rising(index, &[Key::Env, Key::Export]).into_iter().filter(is_own));
    }
    // `-env` beats `-genv` from the same place, but not one from a nearer place.
    settings.sort_by_key(|given| std::cmp::Reverse(given.layer));
    for given in settings {
        segment.env.extend(variables(given, &request.environment));
    }
    if let Some(prefix) = options.value(Key::InstallPrefix).map(PathBuf::from) {
        for (name, folder) in [("PATH", "bin"), ("LD_LIBRARY_PATH", "lib")] {
            let mut value = prefix.join(folder).into_os_string();
            if let Some(rest) = segment.variable(name).or(request.environment.get(name)).filter(|rest| !rest.is_empty())
            {
                value.extend([":".as_ref(), rest]);
            }
            segment.env.push((name.into(), value));
        }
    }
    segment.env.extend(options.value(Key::Interface).map(|name| ("MPIR_CVAR_NEMESIS_TCP_NETWORK_IFACE".into(), name)));
    segment.directory = match own(Key::Directory).filter(|given| !given.value().is_empty()) {
        Some(given) => Some(absolute(current_directory(&request.environment).as_deref(), given.value())?),
        None if options.flag(Key::HybridHosts)? => None,
        None => current_directory(&request.environment).map(Into::into),
    };
    Ok(segment)
}

/// Adds what Open MPI's launcher tells every rank about the whole job. The proxies add each rank's own numbers.
pub fn add_open_mpi_variables(segments: &mut [Segment], universe_size: u32) {
    let segment_count = segments.len();
    for (index, segment) in segments.iter_mut().enumerate() {
        let numbers = [
            ("OMPI_UNIVERSE_SIZE", universe_size as usize),
            ("OMPI_NUM_APP_CTX", segment_count),
            ("OMPI_MCA_orte_app_num", index),
            // Without this, version 4 binds itself by any parameter that an option has overridden.
            ("OMPI_MCA_orte_bound_at_launch", 1),
        ];
        segment.env.extend(numbers.map(|(name, number)| (name.into(), number.to_string().into())));
    }
}

/// What the launcher's own environment gives a segment. `policy` is `-genvall` or one of its rivals.
fn inherited(request: &Request, access: &Access, policy: Option<&Given>, excluded: &[&Given]) -> Segment {
    let lists = |given: &Given, name: &OsStr| {
        given.value().as_bytes().split(|&byte| byte == b',').any(|listed| listed.trim_ascii() == name.as_bytes())
    };
    let is_passed = |name: &OsStr| match policy {
        _ if excluded.iter().any(|given| lists(given, name)) => false,
        Some(given) if matches!(given.key, Key::EnvList | Key::GenvList) => lists(given, name),
        Some(given) => matches!(given.key, Key::EnvAll | Key::GenvAll),
        None => true,
    };
    let environment = &request.environment;
    let logins_win = request.dialect().is_open_mpi() && policy.is_none();
    let hosts_set_gpus = logins_win || Scheduler::in_a_job(environment);
    let outer_host = environment.get("PMI_HOSTNAME");
    let mut segment = Segment::default();
    // Without this variable, gfortran's output is held back until the rank ends.
    if !logins_win {
        segment.env.push(("GFORTRAN_UNBUFFERED_PRECONNECTED".into(), "y".into()));
    }
    for (name, value) in environment.iter() {
        let set_by_launcher = is_among(name, access.launcher.host_variables);
        if is_among(name, OUTER_RANK) || name == "MPIR_CVAR_CH3_INTERFACE_HOSTNAME" && Some(value) == outer_host {
            segment.withheld.push(name.into());
        } else if set_by_launcher && access.launcher.is_batch || hosts_set_gpus && is_among(name, GPU_LISTS) {
            // The variable is neither sent nor removed, so each node keeps its own value.
        } else if !is_passed(name) {
            if !is_among(name, LOGIN) {
                segment.withheld.push(name.into());
            }
        } else if !set_by_launcher {
            let is_fallback = logins_win && !is_among(name, ALWAYS_PASSED);
            let variables = if is_fallback { &mut segment.fallback_env } else { &mut segment.env };
            variables.push((name.into(), value.into()));
        }
    }
    segment
}

/// The variables that `-genv`, `-env`, `-x` or a parameter sets. `-x` of an unset variable sets none.
fn variables(given: &Given, environment: &Environment) -> Vec<(OsString, OsString)> {
    let (name, value) = match given.key {
        Key::Export => split_at_equals(given.value()),
        _ => (given.value(), given.values.get(1).map(OsString::as_os_str)),
    };
    let prefix = match given.key {
        Key::Mca => "OMPI_MCA_",
        Key::PmixMca => "PMIX_MCA_",
        _ => "",
    };
    match value {
        _ if name.is_empty() => Vec::new(),
        Some(value) => vec![(OsString::from_iter([prefix.as_ref(), name]), value.into())],
        None => {
            let passed = environment.iter().filter(|(own, _)| is_among(own, &[&name.to_string_lossy()]));
            passed.map(|(name, value)| (name.into(), value.into())).collect()
        }
    }
}

fn is_among(name: &OsStr, patterns: &[&str]) -> bool {
    patterns.iter().any(|pattern| match pattern.strip_suffix('*') {
        Some(prefix) => name.as_bytes().starts_with(prefix.as_bytes()),
        None => name == *pattern,
    })
}

/// The working directory, spelled as `$PWD` if that names it, since an automounter's real path may not exist on
/// other hosts. It is `None` if the directory has been removed.
pub fn current_directory(environment: &Environment) -> Option<PathBuf> {
    let real = std::env::current_dir().ok()?;
    let identity = |path: &Path| path.metadata().ok().map(|found| (found.dev(), found.ino()));
    let spelled = environment.get("PWD").map(Path::new).filter(|path| path.is_absolute() && *path != real);
    Some(spelled.filter(|path| identity(path).is_some() && identity(path) == identity(&real)).map_or(real, Into::into))
}

pub fn absolute(base: Option<&Path>, directory: &OsStr) -> Result<OsString, Error> {
    let joined = base.unwrap_or(Path::new("")).join(directory);
    if joined.is_relative() {
        return Err(Error::Impossible(format!("cannot find {}: the current directory is gone", directory.display())));
    }
    Ok(joined.components().collect::<PathBuf>().into())
}

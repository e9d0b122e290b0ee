//! A segment's environment and directory.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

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

/// A segment without its program and count. `index` is `None` for spawned ones, which take only global options.
pub fn segment(request: &Request, access: &Access, index: Option<usize>) -> Result<Segment, Error> {
    let options = &request.options;
    let own = |key| index.and_then(|index| options.in_segment(index, key));
    let mut segment =
        inherited(&request.environment, access, own(Key::EnvAll).or(options.contenders(Key::GenvAll).next()));
    let global = options.rising(None, &[Key::Genv, Key::Export, Key::Mca]);
    let local = options.rising(index, &[Key::Env]).into_iter().filter(|_| index.is_some());
    let mut settings: Vec<_> = global.into_iter().chain(local).collect();
    // `-env` beats `-genv` from the same place, but not one from a nearer place.
    settings.sort_by_key(|given| std::cmp::Reverse(given.layer));
    for given in settings {
        segment.env.extend(setting(given, &request.environment));
    }
    segment.env.extend(options.value(Key::Interface).map(|name| ("MPIR_CVAR_NEMESIS_TCP_NETWORK_IFACE".into(), name)));
    segment.directory = match own(Key::Directory).filter(|given| !given.value().is_empty()) {
        Some(given) => Some(absolute(current_directory(&request.environment).as_deref(), given.value())?),
        None if options.flag(Key::HybridHosts)? => None,
        None => current_directory(&request.environment).map(Into::into),
    };
    Ok(segment)
}

fn inherited(environment: &Environment, access: &Access, policy: Option<&Given>) -> Segment {
    let is_passed = |name: &OsStr| match policy.map(|given| (given.key, given.value().as_bytes())) {
        Some((Key::EnvNone | Key::GenvNone, _)) => false,
        Some((Key::EnvList | Key::GenvList, list)) => {
            list.split(|&byte| byte == b',').any(|listed| listed.trim_ascii() == name.as_bytes())
        }
        _ => true,
    };
    let batch_sets_gpus = Scheduler::in_a_job(environment);
    let outer_host = environment.get("PMI_HOSTNAME");
    let mut segment = Segment::default();
    // Without it, gfortran's output is held back until the rank ends.
    segment.env.push(("GFORTRAN_UNBUFFERED_PRECONNECTED".into(), "y".into()));
    for (name, value) in environment.iter() {
        let set_by_launcher = is_among(name, access.launcher.host_variables);
        if is_among(name, OUTER_RANK) || name == "MPIR_CVAR_CH3_INTERFACE_HOSTNAME" && Some(value) == outer_host {
            segment.withheld.push(name.into());
        } else if set_by_launcher && access.launcher.is_batch || batch_sets_gpus && is_among(name, GPU_LISTS) {
            // Each node keeps its own.
        } else if !is_passed(name) {
            segment.withheld.extend((!is_among(name, LOGIN)).then(|| name.into()));
        } else if !set_by_launcher {
            segment.env.push((name.into(), value.into()));
        }
    }
    segment
}

/// The variable that `-genv`, `-env`, `-x` or `--mca` sets. `-x` of an unset variable sets none.
fn setting(given: &Given, environment: &Environment) -> Option<(OsString, OsString)> {
    let (name, value) = match given.key {
        Key::Export => split_at_equals(given.value()),
        _ => (given.value(), given.values.get(1).map(OsString::as_os_str)),
    };
    let value = value.or_else(|| Some(environment.iter().find(|(own, _)| *own == name)?.1))?;
    let prefix = if given.key == Key::Mca { "OMPI_MCA_" } else { "" };
    (!name.is_empty()).then(|| (OsString::from_iter([prefix.as_ref(), name]), value.into()))
}

fn is_among(name: &OsStr, patterns: &[&str]) -> bool {
    patterns.iter().any(|pattern| match pattern.strip_suffix('*') {
        Some(prefix) => name.as_bytes().starts_with(prefix.as_bytes()),
        None => name == *pattern,
    })
}

/// Spelled as `$PWD` where that is true, since an automounter's real path may not exist on other hosts.
/// `None` if the directory has been removed.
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

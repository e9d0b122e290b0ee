//! Finds the `libpmix` with which to serve a process that has called.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use rankrun_protocol::{Pid, Problem};

use super::foreign::OLDEST;
use super::linking::{LIBPMIX, Loader, Speaks};
use crate::sys::proc::{self, Mapping};

const VARIABLE: &str = "RANKRUN_PMIX_LIBRARY";
/// The second is the copy that Open MPI 4 builds into a plug-in unless it is given one.
const FILE_NAMES: [&str; 3] = ["libpmix.so", "mca_pmix_pmix3x.so", "libpmix-"];
/// These tell an installation that was moved where its plug-ins are.
const LOCATORS: [&str; 3] = ["PMIX_INSTALL_PREFIX", "PMIX_PREFIX", "PMIX_MCA_mca_base_component_path"];

pub struct Found {
    pub path: PathBuf,
    /// The libraries that it needs and that only the caller's environment leads to, each after its own needs.
    pub needs: Vec<PathBuf>,
    /// The caller's variables that it needs.
    pub variables: Vec<(&'static str, OsString)>,
}

/// Everything is read from the process itself, since a script may have loaded modules before starting it.
pub fn find(caller: Pid) -> Result<Found, Problem> {
    let environment = proc::environment(caller);
    let variable = |name: &str| environment.get(OsStr::new(name)).filter(|value| !value.is_empty());
    let directory = proc::working_directory(caller).unwrap_or_default();
    let loader = Loader::new(variable("LD_LIBRARY_PATH").map_or(OsStr::new(""), OsString::as_os_str), &directory);
    // A program that is linked statically or runs in a container has no file that we could load.
    let of_open_mpi = |folder: PathBuf| match loader.examine(&folder.join("ompi_info"))? {
        Speaks::Pmix(library) => library,
        Speaks::Pmi => None,
    };
    let path = (variable(VARIABLE).map(|named| directory.join(named)))
        .or_else(|| loaded_by(caller))
        .or_else(|| std::env::split_paths(variable("PATH")?).find_map(of_open_mpi))
        .or_else(|| loader.system_pmix())
        .ok_or_else(|| unusable(format!("{LIBPMIX} was not found")))?;
    let variables = LOCATORS.into_iter().filter_map(|name| Some((name, variable(name)?.clone()))).collect();
    Ok(Found { needs: loader.needs_from_path(&path), path, variables })
}

/// `what` is wrong with the library. The text continues a sentence about the rank.
pub fn unusable(what: String) -> Problem {
    let (major, minor) = OLDEST;
    let remedy = format!("Install OpenPMIx {major}.{minor} or later, or name its {LIBPMIX} in {VARIABLE}.");
    Problem::new(format!("starts through PMIx, and {what}"), remedy)
}

fn loaded_by(process: Pid) -> Option<PathBuf> {
    let is_pmix = |mapping: &Mapping| FILE_NAMES.iter().any(|name| mapping.name().starts_with(name));
    let mappings = Mapping::all(process).ok()?;
    mappings.into_iter().filter(is_pmix).map(|mapping| mapping.path).find(|path| Path::is_file(path))
}

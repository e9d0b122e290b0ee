//! The rule that chooses a job's dialect.

use std::cell::LazyCell;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use rankrun_protocol::Dialect;

use super::classes::Group;
use super::given::{Given, Layer};
use super::installation::Installation;
use super::table::Key;
use super::{Environment, Error};

/// Open MPI's launcher has no option that starts so, and a command line with one was not written for it.
const NOT_OPEN_MPI: [&str; 8] = ["-hosts", "-hostlist", "-f", "-ppn", "-genv", "-env", "-configfile", "-launcher"];
/// Spellings of shared options that only one launcher has. Its own group in the table has the rest.
const ONLY_OPEN_MPI: [&str; 6] = ["-H", "-N", "-c", "-wd", "-app", "--timestamp-output"];
const ONLY_INTEL: [&str; 5] = ["-perhost", "-grr", "-s", "-hosts-group", "-prepend-timestamp"];
/// Most variables say nothing, since Slurm and module files set those of every launcher.
const OPEN_MPI_VARIABLES: [&str; 2] = ["OMPI_MCA_orte_default_hostfile", "PRTE_MCA_prte_default_hostfile"];
const INTEL_VARIABLES: [&str; 2] = ["I_MPI_HYDRA_HOST_FILE", "I_MPI_MPIRUN"];

#[derive(Clone, Debug)]
pub struct Choice {
    pub dialect: Dialect,
    pub reason: Reason,
    pub installation: Option<Installation>,
    /// Whose variables are read, beside Hydra's and ours.
    pub reads_open_mpi: bool,
    pub reads_intel: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reason {
    /// The option or variable, as it was given.
    Asked(String),
    OwnName,
    Links(PathBuf),
    Replaces(PathBuf),
    /// An option or variable that only this launcher has.
    Spelling(&'static str),
    /// All else points to Open MPI, which lacks this option.
    NotOpenMpi(&'static str),
    NoEvidence,
}

/// Whether `called_as` is the name of a launcher that we stand in for.
pub fn is_stand_in(called_as: &Path) -> bool {
    let name = called_as.file_name().unwrap_or_default().to_string_lossy();
    ["mpiexec", "mpirun", "orterun", "prterun"].iter().any(|prefix| name.starts_with(prefix))
}

/// `givens` are ordered by layer.
pub fn choose(
    called_as: &Path,
    givens: &[Given],
    commands: &[Vec<OsString>],
    environment: &Environment,
) -> Result<Choice, Error> {
    let linked = LazyCell::new(|| linked(givens, commands, environment));
    let replaced = LazyCell::new(|| Installation::replaced_by(called_as, environment));
    let open_mpi = |reason| {
        let known = [&*linked, &*replaced].into_iter().flatten().find(|found| found.dialect.is_open_mpi());
        let installation = known.cloned().or_else(|| Installation::open_mpi_on_path(environment));
        Choice::new(installation.as_ref().map_or(Dialect::OpenMpi5, |found| found.dialect), reason, installation)
    };
    // Without a dialect of its own, a job heeds the variables of whichever MPI its program may use.
    let hydra_by_default = |reason| {
        let may_be_for = |prefixes: &[&str], is_its: fn(Dialect) -> bool| {
            prefixes.iter().any(|prefix| environment.has_prefix(prefix))
                && linked.as_ref().is_none_or(|found| is_its(found.dialect))
        };
        Choice {
            reads_open_mpi: may_be_for(&["OMPI_MCA_", "PRTE_MCA_"], Dialect::is_open_mpi),
            reads_intel: may_be_for(&["I_MPI_"], |dialect| dialect == Dialect::Intel),
            ..Choice::new(Dialect::Hydra, reason, None)
        }
    };

    if let Some(given) = givens.iter().find(|given| given.key == Key::Dialect) {
        let reason = Reason::Asked(given.to_string());
        return Ok(match given.choice()? {
            "openmpi" => open_mpi(reason),
            "openmpi4" => Choice { dialect: Dialect::OpenMpi4, ..open_mpi(reason) },
            "openmpi5" => Choice { dialect: Dialect::OpenMpi5, ..open_mpi(reason) },
            "intel" => Choice::new(Dialect::Intel, reason, None),
            _ => Choice::new(Dialect::Hydra, reason, None),
        });
    }
    // A library that starts us in order to spawn is MPICH.
    if !is_stand_in(called_as) || givens.iter().any(|given| given.key == Key::Singleton) {
        return Ok(hydra_by_default(Reason::OwnName));
    }
    let typed = || givens.iter().filter(|given| given.layer == Layer::CommandLine);
    let telltale = |group, spellings: &[&str], variables: &[&'static str]| {
        let is_its = |given: &&Given| given.key.definition().group == group || spellings.contains(&given.spelling);
        let option = typed().find(is_its).map(|given| given.spelling);
        option.or_else(|| variables.iter().copied().find(|name| environment.has(name))).map(Reason::Spelling)
    };
    let choice = if let Some(found) = &*linked {
        Choice::new(found.dialect, Reason::Links(found.file.clone()), Some(found.clone()))
    } else if let Some(found) = &*replaced {
        Choice::new(found.dialect, Reason::Replaces(found.file.clone()), Some(found.clone()))
    } else if let Some(reason) = telltale(Group::Intel, &ONLY_INTEL, &INTEL_VARIABLES) {
        Choice::new(Dialect::Intel, reason, None)
    } else if let Some(reason) = telltale(Group::OpenMpi, &ONLY_OPEN_MPI, &OPEN_MPI_VARIABLES) {
        open_mpi(reason)
    } else {
        hydra_by_default(Reason::NoEvidence)
    };
    Ok(match typed().find(|given| NOT_OPEN_MPI.iter().any(|start| given.spelling.starts_with(start))) {
        Some(given) if choice.dialect.is_open_mpi() => hydra_by_default(Reason::NotOpenMpi(given.spelling)),
        _ => choice,
    })
}

impl Choice {
    fn new(dialect: Dialect, reason: Reason, installation: Option<Installation>) -> Self {
        let (reads_open_mpi, reads_intel) = (dialect.is_open_mpi(), dialect == Dialect::Intel);
        Self { dialect, reason, installation, reads_open_mpi, reads_intel }
    }
}

/// The MPI of the first program that shows one. A job of very many segments is judged by its first few.
fn linked(givens: &[Given], commands: &[Vec<OsString>], environment: &Environment) -> Option<Installation> {
    commands.iter().enumerate().take(16).find_map(|(index, command)| {
        let is_directory =
            |given: &&Given| given.key == Key::Directory && given.segment.is_none_or(|segment| segment == index);
        let directory = givens.iter().find(is_directory).map_or(Path::new("."), |given| Path::new(given.value()));
        Installation::linked_by(command, directory, environment)
    })
}

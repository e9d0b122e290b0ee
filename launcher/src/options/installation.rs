//! Which MPI is installed where: the one that a program links, and the one whose launcher a link replaced.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use rankrun_link::find_program;
use rankrun_protocol::Dialect;
use rankrun_proxy::wireup::pmix::Loader;

use super::Environment;

/// `rankrun links` adds this to the name of a file that a link replaces.
pub const KEPT_SUFFIX: &str = ".before-rankrun";
/// The program may stand behind a tool, as in `valgrind -q ./solver`.
const WORDS_EXAMINED: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Installation {
    pub dialect: Dialect,
    /// The library or the launcher by which it was recognised.
    pub file: PathBuf,
}

impl Installation {
    /// The MPI library that a command's program, or one of its first arguments, would load on this machine.
    pub fn linked_by(command: &[OsString], directory: &Path, environment: &Environment) -> Option<Self> {
        let (program, args) = command.split_first()?;
        let program = find_program(program, environment.get("PATH"), directory).unwrap_or_else(|_| program.into());
        let files = [program].into_iter().chain(args.iter().take(WORDS_EXAMINED).map(PathBuf::from));
        let loader = Loader::new(environment.get("LD_LIBRARY_PATH").unwrap_or_default(), directory);
        let file = files.into_iter().find_map(|file| loader.mpi_library(&directory.join(file)))?;
        let name = file.file_name()?.to_string_lossy();
        let has_beside = |other: &str| file.ancestors().skip(1).take(2).any(|folder| folder.join(other).exists());
        let dialect = match &*name {
            "libmpi.so.40" if has_beside("libopen-pal.so.80") => Dialect::OpenMpi5,
            "libmpi.so.40" | "libmpi.so.20" => Dialect::OpenMpi4,
            "libmpi.so.12" if has_beside("libmpi_ilp64.so.4") => Dialect::Intel,
            _ => Dialect::Hydra,
        };
        Some(Self { dialect, file })
    }

    /// The launcher that would run if the link by which we were called were not there.
    pub fn replaced_by(link: &Path, environment: &Environment) -> Option<Self> {
        let own_binary = std::env::current_exe().ok();
        let of_other = |path: PathBuf| path.canonicalize().ok().filter(|real| Some(real) != own_binary.as_ref());
        let name = link.file_name()?;
        let link = find_program(link, environment.get("PATH"), Path::new("")).ok()?;
        let kept = OsString::from_iter([link.as_os_str(), KEPT_SUFFIX.as_ref()]);
        let in_place = of_other(kept.into()).unwrap_or(link);
        // What a distribution happens to make its default `mpirun` is no choice of the user's.
        let is_chosen = |folder: &PathBuf| folder != Path::new("/usr/bin") && folder != Path::new("/bin");
        let shadowed = search_path(environment).filter(is_chosen).filter_map(|folder| of_other(folder.join(name)));
        [in_place].into_iter().chain(shadowed).find_map(Self::of_launcher)
    }

    pub fn open_mpi_on_path(environment: &Environment) -> Option<Self> {
        let file = find_program("ompi_info", environment.get("PATH"), Path::new("")).ok()?;
        Some(Self { dialect: open_mpi_beside(&file), file })
    }

    /// A launcher is known by the programs beside it, and by its name where several MPIs share a folder.
    fn of_launcher(file: PathBuf) -> Option<Self> {
        let has = |name: &str| file.with_file_name(name).exists();
        let name = file.file_name()?.to_string_lossy();
        let dialect = match (has("ompi_info"), has("hydra_pmi_proxy")) {
            _ if has("hydra_bstrap_proxy") => Dialect::Intel,
            (true, false) => open_mpi_beside(&file),
            (false, true) => Dialect::Hydra,
            _ if name == "orterun" || name == "prterun" || name.ends_with(".openmpi") => open_mpi_beside(&file),
            (true, true) if name.ends_with(".hydra") || name.ends_with(".mpich") => Dialect::Hydra,
            _ => return None,
        };
        Some(Self { dialect, file })
    }

    /// The folders in which Open MPI keeps the site's parameters and default host file.
    pub fn configuration_folders(&self, environment: &Environment) -> Vec<PathBuf> {
        let prefix = environment.get("OPAL_PREFIX").map(Path::new).or_else(|| self.file.ancestors().nth(2));
        match prefix {
            Some(prefix) if !["/", "/usr", "/lib", "/usr/lib"].map(Path::new).contains(&prefix) => {
                vec![prefix.join("etc"), Path::new("/etc").join(format!("openmpi-{}", std::env::consts::ARCH))]
            }
            _ => vec!["/etc/openmpi".into(), "/etc/prrte".into()],
        }
    }
}

fn open_mpi_beside(file: &Path) -> Dialect {
    if file.with_file_name("orted").exists() { Dialect::OpenMpi4 } else { Dialect::OpenMpi5 }
}

fn search_path(environment: &Environment) -> impl Iterator<Item = PathBuf> {
    std::env::split_paths(environment.get("PATH").unwrap_or(OsStr::new(""))).filter(|folder| folder.is_absolute())
}

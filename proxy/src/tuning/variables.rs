//! The settings that libraries of the MPICH family read before they first speak to us, and so must start with.
//!
//! The library inside a rank removes them from the environment again in `MPI_Init`.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use memchr::memmem;

use crate::inrank::Variables;
use crate::sys::elf::Elf;
use crate::wireup::environment::Environment;
use crate::wireup::pmix::Loader;

/// Each row is set as a whole or not at all. The first is how MPICH 5 yields, with no need of `ptrace`. The second is
/// how many turns a collective in shared memory spins between polls, where it would otherwise take a thousand.
const MPICH_WAITING: [&[(&str, &str)]; 2] = [
    &[("MPIR_CVAR_CH4_PROGRESS_THROTTLE", "1"), ("MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT", "4")],
    &[("MPIR_CVAR_POSIX_POLL_FREQUENCY", "10")],
];
const MPICH_PREFIXES: [&str; 4] = ["MPIR_CVAR_", "MPIR_PARAM_", "MPICH_", "MVP_"];
const INTEL_WAIT_MODE: (&str, &str) = ("I_MPI_WAIT_MODE", "1");
const INTEL_WAITING: [&str; 4] = [INTEL_WAIT_MODE.0, "I_MPI_THREAD_YIELD", "I_MPI_THREAD_SLEEP", "I_MPI_SPIN_COUNT"];
const UCX_GRACE: (&str, &str) = ("UCX_MEM_BISTRO_GRACE_DURATION", "0");

/// These start no thread while they are loaded, although some of them can start threads.
const RUNTIMES: [&str; 4] = ["libmpi", "libgfortran.", "libgomp.", "libquadmath."];
const THREAD_STARTERS: [&str; 3] = [
    "pthread_create",
    "thrd_create",
    "_ZNSt6thread15_M_start_threadESt10unique_ptrINS_6_StateESt14default_deleteIS1_EEPFvvE",
];

/// A segment's program, with the libraries that it is linked to.
pub struct Program<'a> {
    path: PathBuf,
    directory: &'a Path,
    environment: &'a Environment,
    loader: Loader,
    libraries: Vec<PathBuf>,
}

impl<'a> Program<'a> {
    /// `path` may be relative to `directory`.
    pub fn new(path: &Path, directory: &'a Path, environment: &'a Environment) -> Self {
        let loader = Loader::new(environment.get("LD_LIBRARY_PATH").unwrap_or_default(), directory);
        let path = directory.join(path);
        Self { libraries: loader.libraries(&path), path, directory, environment, loader }
    }

    /// What makes its library yield, unless user or site have said how that is to wait.
    pub fn yielding(&self) -> Variables {
        let mut variables = Variables::new();
        let is_linked = self.library("libmpi").is_some();
        let is_mpich = is_linked && self.library("libopen-pal").is_none();
        let is_said = |(name, _): &(&str, &str)| {
            let name = name.trim_start_matches(MPICH_PREFIXES[0]);
            MPICH_PREFIXES.iter().any(|prefix| self.has_variable(&format!("{prefix}{name}")))
                || mentions(Path::new("/etc/mpich.conf"), name)
        };
        for row in MPICH_WAITING.into_iter().filter(|row| is_mpich && !row.iter().any(is_said)) {
            variables.extend(row.iter().map(|&(name, value)| (name, value.into())));
        }
        if (is_mpich || (!is_linked && self.may_load_intel())) && !INTEL_WAITING.iter().any(|it| self.has_variable(it))
        {
            variables.push((INTEL_WAIT_MODE.0, INTEL_WAIT_MODE.1.into()));
        }
        variables
    }

    /// While UCX is loaded it patches eight functions of libc, and recent releases wait 50 ms at each for other threads
    /// to leave it. That wait does nothing in a process that is known to have no other thread yet.
    pub fn without_ucx_grace(&self) -> Option<(&'static str, String)> {
        let (mpi, ucs) = (self.library("libmpi")?, self.library("libucs.")?);
        let name = UCX_GRACE.0.trim_start_matches("UCX_MEM_");
        let named = ["HOME", "UCX_CONFIG_DIR"].into_iter().filter_map(|it| self.environment.get(it)).map(PathBuf::from);
        let mut folders = named.chain([ucs.with_file_name("../etc/ucx"), "/etc/ucx".into(), self.directory.into()]);
        let is_said = self.has_variable(UCX_GRACE.0) || folders.any(|it| mentions(&it.join("ucx.conf"), name));
        // An older UCX would warn of a variable that it does not know.
        let is_wanted = !is_said && mentions(ucs, name) && !self.may_start_with_threads(mpi);
        is_wanted.then(|| (UCX_GRACE.0, UCX_GRACE.1.into()))
    }

    /// OpenBLAS, for one, starts its threads as it is loaded. The libraries that MPI itself needs do not.
    fn may_start_with_threads(&self, mpi: &Path) -> bool {
        let of_mpi = self.loader.libraries(mpi);
        let is_known = |library: &Path| {
            RUNTIMES.iter().any(|name| is_named(library, name))
                || of_mpi.iter().any(|own| own.file_name() == library.file_name())
        };
        let mut others = self.libraries.iter().filter(|library| !is_known(library));
        self.has_variable("LD_PRELOAD")
            || Path::new("/etc/ld.so.preload").exists()
            || others.any(|library| Elf::open(library).is_none_or(|elf| elf.has_dynamic_symbol(&THREAD_STARTERS)))
    }

    /// For a script or an interpreter: whether Intel MPI is set up, or installed beside it.
    fn may_load_intel(&self) -> bool {
        self.has_variable("I_MPI_ROOT")
            || self.path.with_file_name("impi_info").exists()
            || rankrun_link::find_program("impi_info", self.environment.get("PATH"), self.directory).is_ok()
    }

    fn library(&self, prefix: &str) -> Option<&Path> {
        self.libraries.iter().map(PathBuf::as_path).find(|library| is_named(library, prefix))
    }

    fn has_variable(&self, name: &str) -> bool {
        self.environment.get(name).is_some()
    }
}

fn is_named(library: &Path, prefix: &str) -> bool {
    library.file_name().and_then(OsStr::to_str).is_some_and(|name| name.starts_with(prefix))
}

fn mentions(file: &Path, word: &str) -> bool {
    file.is_file() && fs::read(file).is_ok_and(|bytes| memmem::find(&bytes, word.as_bytes()).is_some())
}

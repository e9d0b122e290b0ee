//! The MPI libraries by name, and the programs in `tests/programs` compiled for them.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use super::tools::{cache, found, need, text};

pub struct Mpi {
    name: String,
    /// A conda-forge prefix. Debian's libraries have none.
    prefix: Option<PathBuf>,
}

impl Mpi {
    /// `mpich` (4.0.2) and `openmpi` (4.1) are Debian's. Any other name is a conda-forge prefix that `tests/setup`
    /// makes: `mpich-3.2.1`, `-3.4.3`, `-4.1.2`, `-4.2.3`, `-4.3.2`, `-5.0.2`, `mvapich`, `openmpi-4.1.6` or `openmpi-5`.
    /// `intel` is Intel MPI from PyPI, in a virtual environment of its own.
    /// Without the library, the test is skipped and should return.
    #[track_caller]
    pub fn find(name: &str) -> Option<Mpi> {
        let prefix = match name {
            "mpich" | "openmpi" => {
                need(&format!("mpicc.{name}"), &format!("lib{name}-dev"))?;
                None
            }
            _ => {
                let prefix = cache().join(name);
                let installer = if name == "intel" { "python3-venv" } else { "micromamba" };
                Some(found(prefix.join("bin/mpicc").exists().then_some(prefix), name, installer)?.into())
            }
        };
        Some(Mpi { name: name.to_owned(), prefix })
    }

    /// One of the library's own programs, such as `mpicc` or `mpiexec`.
    pub fn tool(&self, tool: &str) -> String {
        match &self.prefix {
            Some(prefix) => text(prefix.join("bin").join(tool)),
            None => format!("/usr/bin/{tool}.{}", self.name),
        }
    }

    /// Compiles a C, C++ or Fortran file of `tests/programs`, with `-g -O0` and then `flags`.
    #[track_caller]
    pub fn build(&self, file: &str, flags: &[&str]) -> String {
        // The wrappers of conda-forge's MPICH 5 leave this out.
        let rpath = self.prefix.as_ref().map(|prefix| format!("-Wl,-rpath,{}/lib", prefix.display()));
        let flags: Vec<_> = flags.iter().copied().chain(rpath.as_deref()).collect();
        build(&self.tool(by_language(file, ["mpicc", "mpicxx", "mpif90"])), file, &flags)
    }

    /// Settings that shorten `MPI_Init` on a small machine.
    pub fn env(&self) -> Vec<(&'static str, String)> {
        let quick = [
            ("HWLOC_COMPONENTS", "-pci,-linux:pci,-linux:io,-x86"),
            ("FI_PROVIDER", "tcp"),
            ("OMPI_MCA_btl", "^ofi,openib,uct"),
            ("OMPI_MCA_pml", "ob1"),
        ];
        // Open MPI shuns loopback, which is all that joins hosts without namespaces.
        let on_loopback = !nix::unistd::geteuid().is_root() || std::env::var_os("CLUSTER_LOOPBACK").is_some();
        let interface = on_loopback.then_some(("OMPI_MCA_btl_tcp_if_include", "lo"));
        quick.into_iter().chain(interface).map(|(name, value)| (name, value.to_owned())).collect()
    }

    /// [`Mpi::env`], and what makes PyPI's mpi4py load this library.
    pub fn python_env(&self) -> Vec<(&'static str, String)> {
        let library = match (&self.prefix, self.name.as_str()) {
            (Some(prefix), _) => text(prefix.join("lib/libmpi.so")),
            (None, "mpich") => "libmpich.so.12".to_owned(),
            (None, _) => "libmpi.so.40".to_owned(),
        };
        let mut env = self.env();
        env.push(("MPI4PY_LIBMPI", library));
        env
    }
}

/// Compiles a file of `tests/programs` that needs no MPI library, with `-g -O0` and then `flags`.
#[track_caller]
pub fn compile(file: &str, flags: &[&str]) -> String {
    build(by_language(file, ["cc", "c++", "gfortran"]), file, flags)
}

/// The path of a file in `tests/programs`.
pub fn source(file: &str) -> String {
    format!("{}/tests/programs/{file}", env!("CARGO_MANIFEST_DIR"))
}

fn by_language<'a>(file: &str, [c, cxx, fortran]: [&'a str; 3]) -> &'a str {
    match file.rsplit('.').next() {
        Some("cc" | "cpp") => cxx,
        Some("f90") => fortran,
        _ => c,
    }
}

#[track_caller]
fn build(compiler: &str, file: &str, flags: &[&str]) -> String {
    let source = source(file);
    let mut hasher = DefaultHasher::new();
    (compiler, &source, flags, fs::read(&source).expect("read the program's source")).hash(&mut hasher);
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("programs/{:016x}", hasher.finish()));
    fs::create_dir_all(&folder).expect("make the program's folder");
    let program = folder.join(Path::new(file).file_stem().expect("a file name"));

    let lock = File::open(&folder).expect("open the program's folder");
    lock.lock().expect("lock the program's folder");
    if !program.exists() {
        let output = Command::new(compiler)
            .current_dir(&folder)
            // conda-forge's wrappers name compilers that their packages do not bring.
            .envs([("MPICH_CC", "cc"), ("MPICH_CXX", "c++"), ("MPICH_FC", "gfortran")])
            .envs([("OMPI_CC", "cc"), ("OMPI_CXX", "c++"), ("OMPI_FC", "gfortran")])
            // Intel's wrappers do not know where they are installed.
            .env("I_MPI_ROOT", cache().join("intel"))
            .args(["-g", "-O0", "-o", "partial", &source])
            .args(flags)
            .output()
            .unwrap_or_else(|error| panic!("cannot run {compiler}: {error}; run tests/setup"));
        assert!(output.status.success(), "{compiler} {file}:\n{}", String::from_utf8_lossy(&output.stderr));
        fs::rename(folder.join("partial"), &program).expect("put the program in place");
    }
    text(program)
}

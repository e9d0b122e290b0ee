//! Finding what `tests/setup` installs, and skipping a test that lacks it.

use std::env;
use std::path::PathBuf;

use super::skip;

/// The path of `tool`, which Debian's `package` provides. Without it, the test is skipped and should return.
#[track_caller]
pub fn need(tool: &str, package: &str) -> Option<String> {
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = env::split_paths(&path).chain(["/usr/sbin".into(), "/sbin".into()]);
    found(folders.map(|folder| folder.join(tool)).find(|path| path.exists()), tool, &format!("the package {package}"))
}

#[track_caller]
pub fn need_root(why: &str) -> Option<()> {
    let root = nix::unistd::geteuid().is_root();
    if !root {
        skip(&format!("only root can {why}"));
    }
    root.then_some(())
}

/// A Python with mpi4py from PyPI. [`Mpi::python_env`](super::Mpi::python_env) chooses its MPI library.
#[track_caller]
pub fn python() -> Option<String> {
    let python = cache().join("venv/bin/python");
    found(python.exists().then_some(python), "mpi4py", "python3-venv")
}

/// The folder of the packages from npm, for `NODE_PATH`.
#[track_caller]
pub fn node_modules() -> Option<String> {
    let folder = cache().join("node/node_modules");
    found(folder.exists().then_some(folder), "the debug adapter's client library", "npm")
}

/// The path of `program` in each conda-forge prefix that is named after it: the newest, or all that
/// `tests/setup versions` has installed.
#[track_caller]
pub fn installed_versions(program: &str) -> Option<Vec<String>> {
    let prefixes = std::fs::read_dir(cache()).into_iter().flatten().flatten();
    let named = prefixes.filter(|prefix| prefix.file_name().to_string_lossy().starts_with(&format!("{program}-")));
    let mut paths: Vec<_> =
        named.map(|prefix| prefix.path().join("bin").join(program)).filter(|it| it.exists()).collect();
    paths.sort();
    found(paths.first().cloned(), &format!("conda-forge's {program}"), "micromamba")?;
    Some(paths.into_iter().map(text).collect())
}

/// Where `tests/setup` keeps conda-forge prefixes and the virtual environment.
pub fn cache() -> PathBuf {
    let base = env::var_os("XDG_CACHE_HOME").filter(|value| !value.is_empty()).map(PathBuf::from);
    base.unwrap_or_else(|| env::home_dir().expect("a home folder").join(".cache")).join("rankrun-tests")
}

#[track_caller]
pub(super) fn found(path: Option<PathBuf>, what: &str, remedy: &str) -> Option<String> {
    if path.is_none() {
        skip(&format!("{what} is missing; install {remedy} and run tests/setup"));
    }
    path.map(text)
}

/// Paths are handed to tests as strings, so that they fit in one array with other arguments.
pub(super) fn text(path: PathBuf) -> String {
    path.into_os_string().into_string().expect("a UTF-8 path")
}

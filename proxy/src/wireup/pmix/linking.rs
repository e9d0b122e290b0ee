//! Which libraries a program would load, found as the dynamic loader finds them but without running it.

use std::cell::OnceCell;
use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use memchr::{memmem, memrchr};

use crate::sys::elf::{Dependencies, Elf};

pub const LIBPMIX: &str = "libpmix.so.2";
/// Open MPI's lowest layer. Up to version 4 it reaches PMIx through a plug-in, which no header names.
const OPEN_MPI: &str = "libopen-pal.so";

/// The names of MPICH's library, which MVAPICH, Intel MPI and Cray's MPICH share.
const MPICH: [&str; 2] = ["libmpi.so.12", "libmpich.so"];
const ANY_LIBPMIX: &str = "libpmix.so";
/// Libraries that nearly every program has and that lead nowhere.
const PLAIN: [&str; 9] =
    ["libc.", "libm.", "ld-", "libdl.", "librt.", "libpthread.", "libgcc_s.", "libstdc++.", "libtinfo."];
const MAX_LIBRARIES: usize = 1000;

/// A search in one rank's environment.
pub struct Loader {
    /// `LD_LIBRARY_PATH`.
    directories: Vec<PathBuf>,
    cache: OnceCell<Vec<u8>>,
}

/// How a program's MPI library starts.
#[derive(Clone, Debug, PartialEq)]
pub enum Speaks {
    Pmi,
    /// With the `libpmix` that it would load, if that exists.
    Pmix(Option<PathBuf>),
}

#[derive(Default)]
struct Object {
    path: PathBuf,
    needed: Vec<OsString>,
    /// `DT_RPATH`: its own, then that of the objects which led to it.
    rpath: Vec<PathBuf>,
    runpath: Vec<PathBuf>,
}

impl Loader {
    pub fn new(library_path: &OsStr, working_directory: &Path) -> Self {
        let directories = std::env::split_paths(library_path).filter(|_| !library_path.is_empty());
        Self { directories: directories.map(|path| working_directory.join(path)).collect(), cache: OnceCell::new() }
    }

    /// `None` if `program` shows no MPI library that we know.
    pub fn examine(&self, program: &Path) -> Option<Speaks> {
        let objects = self.load(program, |object| object.needs(ANY_LIBPMIX).is_some());
        if let Some((name, user)) = objects.iter().find_map(|user| Some((user.needs(ANY_LIBPMIX)?, user))) {
            return Some(Speaks::Pmix(self.find(name, user).map(|object| object.path)));
        }
        let is_open_mpi = |object: &&Object| object.path.file_name().is_some_and(|name| has_prefix(name, OPEN_MPI));
        let Some(open_mpi) = objects.iter().find(is_open_mpi) else {
            let is_mpich = |object: &Object| MPICH.iter().any(|name| object.needs(name).is_some());
            return objects.iter().any(is_mpich).then_some(Speaks::Pmi);
        };
        let libraries = open_mpi.path.parent().into_iter().chain(open_mpi.runpath.iter().map(PathBuf::as_path));
        let folders = libraries.flat_map(|folder| ["openmpi", "openmpi3"].map(|name| folder.join(name)));
        let plug_in =
            folders.into_iter().find_map(|folder| Object::read(&folder.join("mca_pmix_ext3x.so"), &open_mpi.rpath));
        Some(Speaks::Pmix(self.find(LIBPMIX.as_ref(), plug_in.as_ref().unwrap_or(open_mpi)).map(|object| object.path)))
    }

    /// All that `file` would load, apart from libc and its like.
    pub fn libraries(&self, file: &Path) -> Vec<PathBuf> {
        self.load(file, |_| false).into_iter().skip(1).map(|object| object.path).collect()
    }

    /// The MPI library that `program` would load.
    pub fn mpi_library(&self, program: &Path) -> Option<PathBuf> {
        let needed = |object: &Object| ["libmpi.so", "libmpich.so"].iter().find_map(|name| object.needs(name)).cloned();
        let objects = self.load(program, |object| needed(object).is_some());
        let (name, user) = objects.iter().find_map(|user| Some((needed(user)?, user)))?;
        // A library that only the other hosts have is still known by its name.
        Some(self.find(&name, user).map_or(name.into(), |object| object.path))
    }

    pub fn system_pmix(&self) -> Option<PathBuf> {
        self.find(LIBPMIX.as_ref(), &Object::default()).map(|object| object.path)
    }

    /// What `library` needs from `LD_LIBRARY_PATH`, the deepest first.
    pub fn needs_from_path(&self, library: &Path) -> Vec<PathBuf> {
        let paths =
            self.load(library, |_| self.directories.is_empty()).into_iter().skip(1).rev().map(|object| object.path);
        paths.filter(|path| self.directories.iter().any(|directory| path.parent() == Some(directory))).collect()
    }

    /// The file and its libraries, breadth first, as far as the first that `is_enough`.
    fn load(&self, file: &Path, is_enough: impl Fn(&Object) -> bool) -> Vec<Object> {
        let mut objects: Vec<_> = Object::read(file, &[]).into_iter().collect();
        let mut seen = HashSet::new();
        for index in 0..MAX_LIBRARIES {
            let Some(user) = objects.get(index).filter(|object| !is_enough(object)) else { break };
            let names = user.needed.iter().filter(|name| !PLAIN.iter().any(|plain| has_prefix(name, plain)));
            let new = names.filter(|&name| seen.insert(name.clone()));
            objects.extend(new.filter_map(|name| self.find(name, user)).collect::<Vec<_>>());
        }
        objects
    }

    fn find(&self, name: &OsStr, user: &Object) -> Option<Object> {
        let read = |path: PathBuf| Object::read(&path, &user.rpath);
        self.find_in_paths(name, user)
            .or_else(|| self.cached(name).into_iter().find_map(read))
            .or_else(|| ["/usr/lib64", "/usr/lib"].into_iter().find_map(|folder| read(Path::new(folder).join(name))))
    }

    fn find_in_paths(&self, name: &OsStr, user: &Object) -> Option<Object> {
        let rpath = user.rpath.iter().filter(|_| user.runpath.is_empty());
        let mut directories = rpath.chain(&self.directories).chain(&user.runpath);
        directories.find_map(|directory| Object::read(&directory.join(name), &user.rpath))
    }

    /// Every format of `ld.so.cache` holds whole paths as C strings.
    fn cached(&self, name: &OsStr) -> Vec<PathBuf> {
        let cache = self.cache.get_or_init(|| fs::read("/etc/ld.so.cache").unwrap_or_default());
        let ending = [b"/", name.as_bytes(), b"\0"].concat();
        let path = |at: usize| &cache[memrchr(0, &cache[..at]).map_or(0, |end| end + 1)..at + ending.len() - 1];
        memmem::find_iter(cache, &ending).map(|at| OsStr::from_bytes(path(at)).into()).collect()
    }
}

impl Object {
    fn needs(&self, prefix: &str) -> Option<&OsString> {
        self.needed.iter().find(|name| has_prefix(name, prefix))
    }

    fn read(path: &Path, inherited_rpath: &[PathBuf]) -> Option<Self> {
        let Dependencies { needed, rpath, runpath } = Elf::open(path)?.dependencies()?;
        let expand = |directories: Vec<PathBuf>| directories.into_iter().map(|it| expand_origin(it, path));
        Some(Self {
            path: path.to_owned(),
            needed,
            rpath: expand(rpath).chain(inherited_rpath.iter().cloned()).collect(),
            runpath: expand(runpath).collect(),
        })
    }
}

fn expand_origin(directory: PathBuf, object: &Path) -> PathBuf {
    let Some(rest) = ["$ORIGIN", "${ORIGIN}"].into_iter().find_map(|origin| directory.strip_prefix(origin).ok()) else {
        return directory;
    };
    object.canonicalize().unwrap_or_default().with_file_name(rest)
}

fn has_prefix(name: &OsStr, prefix: &str) -> bool {
    name.as_bytes().starts_with(prefix.as_bytes())
}

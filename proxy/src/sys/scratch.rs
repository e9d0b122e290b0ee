//! A proxy's two private folders, in `TMPDIR` and in shared memory. Their names are chosen before the proxy is forked,
//! so that the keeper can remove them when the proxy cannot. Each is made only if something needs it.

use std::fs::{self, DirBuilder};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};
use nix::unistd::geteuid;

pub const SHARED_MEMORY: &str = "/dev/shm";
/// Holds a link to each file elsewhere that is removed with the folder.
const ADOPTED: &str = "adopted";

#[derive(Clone, Debug)]
pub struct Scratch {
    folder: PathBuf,
    in_shared_memory: PathBuf,
}

impl Scratch {
    pub fn choose() -> Self {
        // The kernel seeds this, so another user cannot guess a name and take it first.
        let name = || format!("rankrun-{:016x}", RandomState::new().hash_one(std::process::id()));
        Self { folder: std::env::temp_dir().join(name()), in_shared_memory: Path::new(SHARED_MEMORY).join(name()) }
    }

    /// Where [`create`](Self::create) makes the folder.
    pub fn path(&self) -> &Path {
        &self.folder
    }

    pub fn create(&self) -> io::Result<&Path> {
        create(&self.folder)
    }

    /// Also fails if the file system, or the user's quota on it, lacks room for that many bytes.
    pub fn create_with_room(&self, bytes: u64) -> io::Result<&Path> {
        let probe = tempfile::tempfile_in(self.create()?)?;
        match fallocate(&probe, FallocateFlags::empty(), 0, bytes as libc::off_t) {
            Err(errno @ (Errno::ENOSPC | Errno::EDQUOT)) => Err(errno.into()),
            _ => Ok(&self.folder),
        }
    }

    pub fn create_in_shared_memory(&self) -> io::Result<&Path> {
        create(&self.in_shared_memory)
    }

    /// Has `file`, which need not exist yet, removed with the folder.
    pub fn adopt(&self, file: &Path) -> io::Result<()> {
        fs::create_dir_all(self.create()?.join(ADOPTED))?;
        symlink(file, self.link_to(file))
    }

    /// Removes an adopted file before the job ends.
    pub fn remove_adopted(&self, file: &Path) {
        let _ = fs::remove_file(file);
        let _ = fs::remove_file(self.link_to(file));
    }

    pub fn remove(&self) {
        if is_ours(&self.folder) {
            let links = fs::read_dir(self.folder.join(ADOPTED)).into_iter().flatten().flatten();
            for file in links.filter_map(|link| fs::read_link(link.path()).ok()) {
                let _ = fs::remove_file(file);
            }
            let _ = fs::remove_dir_all(&self.folder);
        }
        // It is empty after nearly every job.
        if is_ours(&self.in_shared_memory) && fs::remove_dir(&self.in_shared_memory).is_err() {
            let _ = fs::remove_dir_all(&self.in_shared_memory);
        }
    }

    fn link_to(&self, file: &Path) -> PathBuf {
        self.folder.join(ADOPTED).join(file.file_name().unwrap_or_default())
    }
}

fn create(folder: &Path) -> io::Result<&Path> {
    match DirBuilder::new().mode(0o700).create(folder) {
        Err(error) if !is_ours(folder) => Err(error),
        _ => Ok(folder),
    }
}

fn is_ours(folder: &Path) -> bool {
    fs::symlink_metadata(folder).is_ok_and(|found| found.is_dir() && found.uid() == geteuid().as_raw())
}

//! A proxy's two private folders, in `TMPDIR` and in shared memory. Their names are chosen before the proxy is forked,
//! so that the keeper can remove them when the proxy cannot. Each is made only if something needs it.
//!
//! A batch system may kill proxy and keeper at once. It then removes its own `TMPDIR`, but nobody would free the shared
//! memory. So a proxy holds a lock on that folder, and removes the user's others whose lock is free.

use std::fs::{self, DirBuilder, File};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};
use nix::unistd::geteuid;

pub const SHARED_MEMORY: &str = "/dev/shm";
/// How the names of folders in shared memory begin. The first release took no lock, and its folders have other names.
const LOCKED: &str = "rankrun-locked-";
/// Holds a link to each file elsewhere that is removed with the folder.
const ADOPTED: &str = "adopted";

#[derive(Clone, Debug)]
pub struct Scratch {
    folder: PathBuf,
    in_shared_memory: PathBuf,
    lock: Arc<OnceLock<File>>,
}

impl Scratch {
    pub fn choose() -> Self {
        // The kernel seeds this, so another user cannot guess a name and take it first.
        let name = |start| format!("{start}{:016x}", RandomState::new().hash_one(std::process::id()));
        Self {
            folder: std::env::temp_dir().join(name("rankrun-")),
            in_shared_memory: Path::new(SHARED_MEMORY).join(name(LOCKED)),
            lock: Arc::default(),
        }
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
        if self.lock.get().is_none() {
            remove_abandoned(Path::new(SHARED_MEMORY));
            let _ = self.lock.set(create_locked(&self.in_shared_memory)?);
        }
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

fn create_locked(folder: &Path) -> io::Result<File> {
    // Until the lock is ours, another proxy may take the folder for abandoned and remove it.
    loop {
        let lock = match File::open(create(folder)?) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            opened => opened?,
        };
        // Where there are no locks, nobody gets one with which to remove the folder either.
        let _ = lock.lock();
        if is_ours(folder) {
            return Ok(lock);
        }
    }
}

fn remove_abandoned(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        if entry.file_name().as_encoded_bytes().starts_with(LOCKED.as_bytes())
            && is_ours(&entry.path())
            && let Ok(lock) = File::open(entry.path())
            && lock.try_lock().is_ok()
        {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

fn is_ours(folder: &Path) -> bool {
    fs::symlink_metadata(folder).is_ok_and(|found| found.is_dir() && found.uid() == geteuid().as_raw())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_folder_whose_lock_is_free_counts_as_abandoned() {
        let parent = tempfile::tempdir().unwrap();
        let folders = ["rankrun-locked-1", "rankrun-locked-2", "rankrun-3"].map(|name| parent.path().join(name));
        let _held = create_locked(&folders[0]).unwrap();
        for folder in &folders {
            fs::write(create(folder).unwrap().join("segment"), "data").unwrap();
        }
        remove_abandoned(parent.path());
        assert_eq!(folders.map(|folder| folder.join("segment").exists()), [true, false, true]);
    }
}

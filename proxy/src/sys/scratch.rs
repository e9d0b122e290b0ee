//! A proxy's private folder. Its name is chosen before the proxy is forked, so that the keeper can
//! remove it when the proxy cannot; it is made only if something needs it.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::{Path, PathBuf};

use nix::unistd::geteuid;

pub const SHARED_MEMORY: &str = "/dev/shm";
/// Holds a link to each file or folder elsewhere that goes with this one.
const ADOPTED: &str = "adopted";

#[derive(Clone, Debug)]
pub struct Scratch(PathBuf);

impl Scratch {
    pub fn choose() -> Self {
        use std::hash::{BuildHasher, RandomState};
        // Seeded by the kernel, so another user cannot guess the name and take it first.
        let random = RandomState::new().hash_one(std::process::id());
        Self(std::env::temp_dir().join(format!("rankrun-{random:016x}")))
    }

    pub fn create(&self) -> io::Result<&Path> {
        match DirBuilder::new().mode(0o700).create(&self.0) {
            Err(error) if !self.is_ours() => Err(error),
            _ => Ok(&self.0),
        }
    }

    /// A second private folder, in memory.
    pub fn create_in_shared_memory(&self) -> io::Result<PathBuf> {
        let twin = Self(Path::new(SHARED_MEMORY).join(Self::choose().0.file_name().unwrap_or_default()));
        self.adopt(&twin.0)?;
        twin.create().map(Path::to_owned)
    }

    /// Has `path`, which need not exist yet, removed with this folder.
    pub fn adopt(&self, path: &Path) -> io::Result<()> {
        let links = self.create()?.join(ADOPTED);
        fs::create_dir_all(&links)?;
        symlink(path, links.join(path.file_name().unwrap_or_default()))
    }

    pub fn remove(&self) {
        if self.is_ours() {
            let links = fs::read_dir(self.0.join(ADOPTED)).into_iter().flatten().flatten();
            for path in links.filter_map(|link| fs::read_link(link.path()).ok()) {
                let _ = fs::remove_file(&path);
                Self(path).remove();
            }
            let _ = fs::remove_dir_all(&self.0);
        }
    }

    fn is_ours(&self) -> bool {
        fs::symlink_metadata(&self.0).is_ok_and(|found| found.is_dir() && found.uid() == geteuid().as_raw())
    }
}

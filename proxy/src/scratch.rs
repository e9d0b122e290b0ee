//! A proxy's private folder. Its name is chosen before the proxy is forked, so that the keeper can
//! remove it when the proxy cannot; it is made only if something needs it.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use nix::unistd::geteuid;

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

    pub fn remove(&self) {
        if self.is_ours() {
            let _ = fs::remove_dir_all(&self.0);
        }
    }

    fn is_ours(&self) -> bool {
        fs::symlink_metadata(&self.0).is_ok_and(|found| found.is_dir() && found.uid() == geteuid().as_raw())
    }
}

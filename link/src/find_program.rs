//! The one search of `PATH`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::unistd::{AccessFlags, access};

/// Finds the file that a shell in `directory` would run for `name`, with `path` as its `PATH`. An empty `directory`
/// is our own. The result may be relative to it.
pub fn find_program(name: impl AsRef<OsStr>, path: Option<&OsStr>, directory: &Path) -> Result<PathBuf, Errno> {
    let name = name.as_ref();
    let check = |file: PathBuf| {
        let full = directory.join(&file);
        access(&full, AccessFlags::X_OK)?;
        if full.is_dir() { Err(Errno::EISDIR) } else { Ok(file) }
    };
    if name.as_bytes().contains(&b'/') {
        return check(name.into());
    }
    let mut folders = std::env::split_paths(path.unwrap_or("/usr/local/bin:/usr/bin:/bin".as_ref()));
    folders.find_map(|folder| check(folder.join(name)).ok()).ok_or(Errno::ENOENT)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_file_that_can_run_is_found() {
        let root = tempfile::tempdir().unwrap();
        for folder in ["folder/sh", "plain", "good"] {
            std::fs::create_dir_all(root.path().join(folder)).unwrap();
        }
        std::fs::write(root.path().join("plain/sh"), "").unwrap();
        std::os::unix::fs::symlink("/bin/sh", root.path().join("good/sh")).unwrap();
        let find = |name, path: &str| find_program(name, Some(path.as_ref()), root.path());
        assert_eq!(find("sh", "absent:folder:plain:good"), Ok("good/sh".into()));
        assert_eq!(find("sh", "folder:plain"), Err(Errno::ENOENT));
        assert_eq!([find("plain/sh", "good"), find("folder/sh", "good")], [Err(Errno::EACCES), Err(Errno::EISDIR)]);
    }
}

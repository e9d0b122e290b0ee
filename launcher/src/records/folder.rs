//! The user's folder of records.
//!
//! Hosts may share it without locks: each job has a name of its own, and its last edition appears by a rename.

use std::cmp::Reverse;
use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use nix::unistd::geteuid;

use crate::job::event::Launch;
use crate::state_folder::state_folder;

const MOST_RECORDS: usize = 200;
const MOST_BYTES: u64 = 32 << 20;
const EXTENSION: &str = "jsonl";
const PARTIAL: &str = "partial";

pub struct Folder(PathBuf);

struct Entry {
    path: PathBuf,
    bytes: u64,
    written: SystemTime,
}

/// Such as `20260701T120000.250000Z-login1-4100.jsonl`.
pub fn name_of(launch: &Launch) -> String {
    let host = launch.host.replace(|character: char| !character.is_ascii_alphanumeric() && character != '-', "_");
    format!("{}-{host}-{}.{EXTENSION}", launch.at.strftime("%Y%m%dT%H%M%S%.6fZ"), launch.pid)
}

impl Folder {
    pub fn of_user() -> Option<Self> {
        Some(Self(state_folder()?.join("jobs")))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The records, with the one that was written last at the front.
    pub fn list(&self) -> io::Result<Vec<PathBuf>> {
        let paths = self.entries()?.into_iter().map(|entry| entry.path);
        Ok(paths.filter(|path| path.extension() == Some(EXTENSION.as_ref())).collect())
    }

    /// Stores a record unless there is one of that name.
    pub fn add(&self, name: &OsStr, text: &[u8]) -> io::Result<()> {
        self.create()?;
        write_new(&self.0.join(name), text)
    }

    pub fn replace(&self, name: &OsStr, text: &[u8]) -> io::Result<()> {
        self.create()?;
        let path = self.0.join(name);
        let partial = path.with_extension(PARTIAL);
        write_new(&partial, text)?;
        fs::rename(partial, path)
    }

    fn create(&self) -> io::Result<()> {
        let is_ours = |path: &Path| fs::metadata(path).map(|it| it.uid() == geteuid().as_raw());
        // Under `sudo -E`, root would leave folders in the user's home that the user cannot write to.
        if geteuid().is_root() && self.0.ancestors().find_map(|folder| is_ours(folder).ok()) != Some(true) {
            return Err(ErrorKind::PermissionDenied.into());
        }
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0)
    }

    /// Removes the oldest records while there are too many or they are too large. The newest always stays.
    pub fn prune(&self) -> io::Result<()> {
        let mut bytes = 0;
        for (index, entry) in self.entries()?.into_iter().enumerate() {
            bytes += entry.bytes;
            if index >= MOST_RECORDS || (index > 0 && bytes > MOST_BYTES) {
                // Another job may be removing it too.
                let _ = fs::remove_file(entry.path);
            }
        }
        Ok(())
    }

    /// Our files, whole or not, newest first.
    fn entries(&self) -> io::Result<Vec<Entry>> {
        let listing = match fs::read_dir(&self.0) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            listing => listing?,
        };
        let mut entries = Vec::new();
        for path in listing.flatten().map(|entry| entry.path()) {
            if path.extension().is_some_and(|extension| extension == EXTENSION || extension == PARTIAL)
                && let Ok(metadata) = fs::symlink_metadata(&path)
                && metadata.is_file()
            {
                entries.push(Entry { path, bytes: metadata.len(), written: metadata.modified()? });
            }
        }
        entries.sort_by_cached_key(|entry| Reverse((entry.written, entry.path.clone())));
        Ok(entries)
    }
}

fn write_new(path: &Path, text: &[u8]) -> io::Result<()> {
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
    // A network file system may report a full disk only when the file is closed.
    let written = file.write_all(text).and_then(|()| Ok(nix::unistd::close(file)?));
    if written.is_err() {
        fs::remove_file(path)?;
    }
    written
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::render::samples;

    /// A folder with records of these sizes, the oldest first.
    fn filled(root: &Path, sizes: &[u64]) -> Folder {
        for (index, &size) in sizes.iter().enumerate() {
            let file = File::create(root.join(format!("{index}.jsonl"))).unwrap();
            file.set_len(size).unwrap();
            file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(index as u64)).unwrap();
        }
        Folder(root.into())
    }

    fn names(folder: &Folder) -> Vec<String> {
        folder.list().unwrap().iter().map(|path| path.file_stem().unwrap().to_str().unwrap().into()).collect()
    }

    #[test]
    fn the_oldest_records_go_when_there_are_too_many() {
        let root = tempfile::tempdir().unwrap();
        let folder = filled(root.path(), &[1; MOST_RECORDS + 5]);
        fs::write(root.path().join("notes.txt"), "the user's own").unwrap();
        folder.replace("new.jsonl".as_ref(), b"x").unwrap();
        folder.prune().unwrap();
        let names = names(&folder);
        assert_eq!((names.len(), &*names[0], &*names[MOST_RECORDS - 1]), (MOST_RECORDS, "new", "6"));
        assert!(root.path().join("notes.txt").exists());
    }

    #[test]
    fn the_oldest_records_go_when_they_are_too_large() {
        let root = tempfile::tempdir().unwrap();
        let folder = filled(root.path(), &[MOST_BYTES / 3; 3]);
        folder.replace("new.jsonl".as_ref(), &[0; 100]).unwrap();
        folder.prune().unwrap();
        assert_eq!(names(&folder), ["new", "2", "1"]);
    }

    #[test]
    fn a_late_first_edition_does_not_replace_the_last() {
        let root = tempfile::tempdir().unwrap();
        let (folder, name) = (Folder(root.path().join("jobs")), OsStr::new("job.jsonl"));
        folder.add(name, b"first").unwrap();
        folder.replace(name, b"last").unwrap();
        folder.add(name, b"late").unwrap_err();
        assert_eq!(fs::read(folder.path().join(name)).unwrap(), b"last");
    }

    #[test]
    fn a_name_holds_the_time_the_host_and_the_process() {
        let launch = Launch { host: "../login.site".into(), ..samples::launch() };
        assert_eq!(name_of(&launch), "20260701T120000.000000Z-___login_site-4100.jsonl");
    }
}

//! Opens output files as they are needed, since a job may have more of them than a process can hold open.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

const MOST_OPEN: usize = 128;

#[derive(Default)]
pub struct Files {
    open: HashMap<Arc<Path>, Open>,
    /// The device and inode of each file that has been emptied, so that a second name does not empty it again.
    emptied: HashSet<(u64, u64)>,
    close_error: Option<(Arc<Path>, io::Error)>,
}

struct Open {
    file: File,
    /// Only regular files are closed early, because the reader of a named pipe would take that for the end.
    regular: bool,
}

impl Files {
    /// The file, ready to append to. What it held before the job is removed.
    pub fn open(&mut self, path: &Arc<Path>) -> io::Result<&File> {
        if !self.open.contains_key(path) {
            if self.open.len() >= MOST_OPEN {
                self.close_regular();
            }
            let open = || File::options().append(true).create(true).open(path);
            let file = open().or_else(|_| {
                // The process may have run out of descriptors before `MOST_OPEN` was reached.
                self.close_regular();
                open()
            })?;
            let metadata = file.metadata()?;
            let regular = metadata.is_file();
            if regular && self.emptied.insert((metadata.dev(), metadata.ino())) && metadata.len() > 0 {
                file.set_len(0)?;
            }
            self.open.insert(path.clone(), Open { file, regular });
        }
        Ok(&self.open[path].file)
    }

    pub fn close_regular(&mut self) {
        for (path, open) in self.open.extract_if(|_, open| open.regular) {
            if let Err(error) = nix::unistd::close(open.file) {
                self.close_error.get_or_insert((path, error.into()));
            }
        }
    }

    /// A network file system may report a failed write, such as one over the quota, only when the file is closed.
    pub fn take_close_error(&mut self) -> Option<(Arc<Path>, io::Error)> {
        self.close_error.take()
    }
}

/// Finds out before the job starts whether `path` can be written. A named pipe is left for later,
/// since opening one waits for its reader.
pub fn prepare(path: &Path) -> io::Result<()> {
    match fs::metadata(path) {
        Ok(metadata) if !metadata.is_file() && !metadata.is_dir() => Ok(()),
        _ => File::create(path).map(drop),
    }
}

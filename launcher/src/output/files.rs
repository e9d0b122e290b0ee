//! Output files, of which a job may have more than a process can hold open.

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
    /// By device and inode, so that a second name for a file does not empty it again.
    emptied: HashSet<(u64, u64)>,
}

struct Open {
    file: File,
    /// Anything else stays open, since the reader of a named pipe would take a close for the end.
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
                // The limit on descriptors may be lower than ours.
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

    fn close_regular(&mut self) {
        self.open.retain(|_, open| !open.regular);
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

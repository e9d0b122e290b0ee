//! `--stage`: reads the files in pieces, for the job to send.

use std::collections::BTreeSet;
use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{self, Path, PathBuf};

use rankrun_protocol::Problem;
use rankrun_protocol::message::Piece;

/// With its message round it, a piece fits in one frame.
const PIECE: usize = 120 << 10;

/// The files are kept open, so that hosts which join later get the same ones even if their names have been reused.
pub struct StagedFiles {
    files: Vec<StagedFile>,
    /// The index of the file that is being sent.
    current: usize,
    /// Where its next piece starts, or `None` if the file has not been announced yet.
    offset: Option<u64>,
}

struct StagedFile {
    path: PathBuf,
    file: File,
    /// The file as it was when the job began.
    original: Metadata,
}

impl StagedFiles {
    pub fn open(paths: &[PathBuf]) -> Result<Self, Problem> {
        let (mut files, mut names) = (Vec::new(), BTreeSet::new());
        for path in paths {
            files.push(StagedFile::open(path).map_err(|error| cannot_stage(path, &error, ""))?);
            if !names.insert(path.file_name()) {
                return Err(cannot_stage(path, &io::Error::other("another staged file has the same name"), ""));
            }
        }
        Ok(Self { files, current: 0, offset: None })
    }

    /// After [`Piece::End`] it starts again with the first file.
    pub fn next_piece(&mut self) -> Result<Piece, Problem> {
        while let Some(file) = self.files.get(self.current) {
            let Some(offset) = &mut self.offset else {
                self.offset = Some(0);
                return Ok(Piece::File {
                    source: file.path.clone().into(),
                    executable: file.original.mode() & 0o111 != 0,
                });
            };
            let remedy = "Start the job again when nothing writes to the file.";
            let data = file.read(*offset).map_err(|error| cannot_stage(&file.path, &error, remedy))?;
            if !data.is_empty() {
                *offset += data.len() as u64;
                return Ok(Piece::Data(data.into()));
            }
            (self.current, self.offset) = (self.current + 1, None);
        }
        self.current = 0;
        Ok(Piece::End { origin: std::env::current_dir().unwrap_or_default().into() })
    }
}

impl StagedFile {
    fn open(path: &Path) -> io::Result<Self> {
        // This is checked first, because opening a named pipe would wait for its writer.
        if !path.metadata()?.is_file() {
            return Err(io::Error::other("it is not a plain file; for a folder, stage an archive"));
        }
        let file = File::open(path)?;
        Ok(Self { path: path::absolute(path)?, original: file.metadata()?, file })
    }

    /// The piece at `offset`, which is empty at the end. It fails if the file is no longer what it was.
    fn read(&self, offset: u64) -> io::Result<Vec<u8>> {
        let mut data = vec![0; PIECE];
        let length = self.file.read_at(&mut data, offset)?;
        data.truncate(length);
        let now = self.file.metadata()?;
        // A network file system may still show the old size when another host has cut the file.
        let ends_early = length == 0 && offset < self.original.len();
        if ends_early || now.len() != self.original.len() || now.modified()? != self.original.modified()? {
            return Err(io::Error::other("it has changed since the job began"));
        }
        Ok(data)
    }
}

fn cannot_stage(path: &Path, error: &io::Error, remedy: &str) -> Problem {
    Problem::new(format!("cannot stage {}: {}", path.display(), rankrun_link::reason(error)), remedy)
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    #[test]
    fn a_file_that_shrinks_grows_or_is_rewritten_on_its_way_is_an_error() {
        let changes: [fn(&File) -> io::Result<()>; 3] =
            [|file| file.set_len(10), |file| file.set_len(1 << 30), |file| file.write_all_at(b"new", 0)];
        for change in changes {
            let file = tempfile::NamedTempFile::new().unwrap();
            file.as_file().set_len(2 * PIECE as u64).unwrap();
            file.as_file().set_modified(SystemTime::UNIX_EPOCH).unwrap();
            let mut files = StagedFiles::open(&[file.path().into()]).unwrap();
            assert!(matches!(files.next_piece(), Ok(Piece::File { .. })));
            assert!(matches!(files.next_piece(), Ok(Piece::Data(_))));
            change(file.as_file()).unwrap();
            assert!(files.next_piece().unwrap_err().problem.ends_with("it has changed since the job began"));
        }
    }
}

//! `--stage`: receives the launcher's files into the proxy's private folder, and points the job's commands at them.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use nix::sys::statvfs::{FsFlags, statvfs};
use rankrun_pmi::NodeSet;
use rankrun_protocol::Problem;
use rankrun_protocol::message::{Part, Piece, Up};
use rankrun_protocol::note::HostNote;
use rankrun_protocol::report::Obstacle;
use rankrun_protocol::spec::{Segment, WorldSpec};

use crate::outbox::Outbox;
use crate::sys::scratch::Scratch;

const FOLDER_VARIABLE: &str = "RANKRUN_STAGE_DIR";
/// A copy is dated this far back, so that a rank's write changes its time even where the file system's clock is coarse.
const BACKDATING: Duration = Duration::from_secs(2);

/// Every world passes through [`handle_world`](Self::handle_world) before it is prepared. Worlds that have to wait
/// for the files come back from [`handle_piece`](Self::handle_piece).
#[derive(Default)]
pub struct Staging {
    /// Whether the job has files to stage.
    enabled: bool,
    folder: PathBuf,
    files: Vec<StagedFile>,
    /// The last of `files`, while its bytes arrive.
    receiving: Option<File>,
    /// The launcher's working directory, which is known once all the files are here.
    origin: Option<PathBuf>,
    /// After an error the remaining pieces are dropped, so that the hosts below still get theirs.
    error: Option<io::Error>,
    waiting: Vec<Arc<WorldSpec>>,
}

struct StagedFile {
    /// Its absolute path at the launcher.
    source: PathBuf,
    copy: PathBuf,
    /// The copy's time once it is whole. Another time later on means that a rank has written to it.
    modified: Option<SystemTime>,
}

impl Staging {
    pub fn new(enabled: bool) -> Self {
        Self { enabled, ..Self::default() }
    }

    /// Returns the world if it can be prepared now. The first world that has to wait asks for the files.
    pub fn handle_world(&mut self, world: Arc<WorldSpec>, outbox: &mut Outbox) -> Option<Arc<WorldSpec>> {
        if !self.enabled {
            return Some(world);
        }
        let Some(origin) = &self.origin else {
            if self.waiting.is_empty() {
                outbox.push(Up::WantsFiles(outbox.node()));
            }
            self.waiting.push(world);
            return None;
        };
        let mut world = Arc::unwrap_or_clone(world);
        for segment in &mut world.segments {
            self.point_at_copies(segment, origin);
        }
        if let Some(problem) = self.problem(&world) {
            let obstacles = vec![(Obstacle::Other(problem), NodeSet::one(outbox.node()))];
            outbox.contribute(Part::Ready { world: world.id, obstacles }, true);
            return None;
        }
        Some(Arc::new(world))
    }

    /// Returns the worlds that can be prepared now.
    pub fn handle_piece(&mut self, piece: Piece, scratch: &Scratch, outbox: &mut Outbox) -> Vec<Arc<WorldSpec>> {
        if let Piece::End { origin } = &piece {
            self.origin = Some(origin.into());
        }
        if self.error.is_none() {
            self.error = self.store(piece, scratch).err();
        }
        if self.origin.is_none() {
            return Vec::new();
        }
        std::mem::take(&mut self.waiting).into_iter().filter_map(|world| self.handle_world(world, outbox)).collect()
    }

    /// Removes the copies. What ranks have written in the folder is their work, so it is moved out and kept.
    pub fn clean_up(&mut self, outbox: &mut Outbox) {
        for file in self.files.drain(..) {
            if file.modified.is_none() || file.modified == fs::metadata(&file.copy).and_then(|it| it.modified()).ok() {
                let _ = fs::remove_file(file.copy);
            }
        }
        if let Some(scratch) = self.folder.parent()
            && fs::read_dir(&self.folder).is_ok_and(|mut left| left.next().is_some())
        {
            let kept = scratch.with_extension("kept");
            let moved = fs::rename(&self.folder, &kept).map_err(|error| rankrun_link::reason(&error));
            outbox.note(HostNote::StagedFilesWritten(moved.map(|()| kept.into())));
        }
    }

    fn store(&mut self, piece: Piece, scratch: &Scratch) -> io::Result<()> {
        match piece {
            Piece::File { source, executable } => {
                self.close_copy()?;
                self.create_copy(scratch.create()?, source.into(), executable)
            }
            Piece::Data(data) => self.receiving.as_ref().ok_or(io::ErrorKind::InvalidData)?.write_all(&data),
            Piece::End { .. } => self.close_copy(),
        }
    }

    /// The modes are set explicitly, because the job's umask is meant for the ranks' own files.
    fn create_copy(&mut self, scratch: &Path, source: PathBuf, executable: bool) -> io::Result<()> {
        self.folder = scratch.join("stage");
        fs::create_dir_all(&self.folder)?;
        fs::set_permissions(&self.folder, Permissions::from_mode(0o700))?;
        let copy = self.folder.join(source.file_name().ok_or(io::ErrorKind::InvalidFilename)?);
        let file = self.receiving.insert(File::create_new(&copy)?);
        self.files.push(StagedFile { source, copy, modified: None });
        file.set_permissions(Permissions::from_mode(if executable { 0o700 } else { 0o600 }))
    }

    /// A network file system may report a failed write only when the file is closed.
    fn close_copy(&mut self) -> io::Result<()> {
        let (Some(file), Some(staged)) = (self.receiving.take(), self.files.last_mut()) else { return Ok(()) };
        file.set_modified(SystemTime::now() - BACKDATING)?;
        nix::unistd::close(file)?;
        staged.modified = Some(fs::metadata(&staged.copy)?.modified()?);
        Ok(())
    }

    /// Replaces each word that names a staged file by the path of its copy. If the launcher's directory does not
    /// exist on this host, the ranks start in the folder of the copies.
    fn point_at_copies(&self, segment: &mut Segment, origin: &Path) {
        let by_path = |word: &OsStr| self.files.iter().find(|file| file.source == origin.join(word));
        let by_name = |word: &OsStr| self.files.iter().find(|file| file.source.file_name() == Some(word));
        if let Some(file) = by_path(&segment.program).or_else(|| by_name(&segment.program)) {
            segment.program = file.copy.clone().into();
        }
        for arg in &mut segment.args {
            if let Some(file) = by_path(arg) {
                *arg = file.copy.clone().into();
            }
        }
        if segment.directory.as_deref() == Some(origin.as_os_str()) && !origin.is_dir() {
            segment.directory = Some(self.folder.clone().into());
        }
        segment.env.push((OsString::from(FOLDER_VARIABLE), self.folder.clone().into()));
    }

    fn problem(&self, world: &WorldSpec) -> Option<Problem> {
        let runs_a_copy = world.segments.iter().any(|segment| Path::new(&segment.program).starts_with(&self.folder));
        let is_noexec = || statvfs(&self.folder).is_ok_and(|mount| mount.flags().contains(FsFlags::ST_NOEXEC));
        let reason = match &self.error {
            Some(error) => rankrun_link::reason(error),
            None if runs_a_copy && is_noexec() => "it is mounted noexec".into(),
            None => return None,
        };
        Some(Problem::new(
            format!("cannot stage files in {}: {reason}", std::env::temp_dir().display()),
            "Set TMPDIR, in the shell's start-up file there, to a directory with room that allows programs.",
        ))
    }
}

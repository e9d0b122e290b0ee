//! `--stage`: the launcher's files arrive in the proxy's private folder, and the job's commands are
//! bent to use them.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::sys::statvfs::{FsFlags, statvfs};
use rankrun_pmi::{NodeSet, WorldId};
use rankrun_protocol::Problem;
use rankrun_protocol::message::{Part, Piece};
use rankrun_protocol::report::Obstacle;
use rankrun_protocol::spec::{Segment, WorldSpec};

use super::Node;

const FOLDER_VARIABLE: &str = "RANKRUN_STAGE_DIR";

#[derive(Default)]
pub struct Staging {
    folder: PathBuf,
    /// The files' absolute paths at the launcher.
    sources: Vec<PathBuf>,
    receiving: Option<File>,
    /// The launcher's working directory, known once all the files are here.
    origin: Option<PathBuf>,
    /// After an error the rest is dropped, so that the hosts below still get theirs.
    error: Option<io::Error>,
    /// The world that waits for the files.
    waiting: Option<Arc<WorldSpec>>,
}

impl Node {
    /// Prepares a world. If files are yet to come it only says that this node is up, which is what
    /// the launcher waits for before it sends them.
    pub(super) fn prepare_with_files(&mut self, world: Arc<WorldSpec>) {
        match (self.settings.staging, self.staging.origin.clone()) {
            (false, _) => self.prepare(world),
            (true, None) => {
                self.contribute(Part::Ready { world: world.id, obstacles: Vec::new() }, true);
                self.staging.waiting = Some(world);
            }
            (true, Some(origin)) => {
                let mut world = Arc::unwrap_or_clone(world);
                world.segments.iter_mut().for_each(|segment| self.staging.bend(segment, &origin));
                match self.staging.obstacle(&world) {
                    Some(obstacle) => self.refuse(world.id, obstacle),
                    None => self.prepare(Arc::new(world)),
                }
            }
        }
    }

    pub(super) fn receive(&mut self, piece: Piece) {
        let staging = &mut self.staging;
        let result = match piece {
            Piece::End { origin, .. } => {
                // A file that is open for writing cannot be run.
                (staging.receiving, staging.origin) = (None, Some(origin.into()));
                return staging.waiting.take().into_iter().for_each(|world| self.prepare_with_files(world));
            }
            _ if staging.error.is_some() => return,
            Piece::File { source, executable } => {
                self.scratch.create().and_then(|scratch| staging.create(scratch, source.into(), executable))
            }
            Piece::Data(data) => staging.receiving.iter_mut().try_for_each(|file| file.write_all(&data)),
        };
        staging.error = result.err();
    }

    /// Removes the staged files. What ranks wrote beside them is theirs, so it outlives the folder.
    pub(super) fn unstage(&mut self) {
        let Staging { folder, sources, .. } = std::mem::take(&mut self.staging);
        for name in sources.iter().filter_map(|source| source.file_name()) {
            let _ = fs::remove_file(folder.join(name));
        }
        if let (true, Some(scratch)) =
            (fs::read_dir(&folder).is_ok_and(|mut left| left.next().is_some()), folder.parent())
        {
            let kept = scratch.with_extension("kept");
            if fs::rename(&folder, &kept).is_ok() {
                self.note(format!("files that ranks wrote beside the staged ones are kept in {}", kept.display()));
            }
        }
    }

    fn refuse(&mut self, world: WorldId, obstacle: Obstacle) {
        self.contribute(Part::Ready { world, obstacles: vec![(obstacle, NodeSet::one(self.spec.id))] }, true);
    }
}

impl Staging {
    /// Modes are set outright, since the job's umask is for the ranks' files.
    fn create(&mut self, scratch: &Path, source: PathBuf, executable: bool) -> io::Result<()> {
        self.folder = scratch.join("stage");
        fs::create_dir_all(&self.folder)?;
        fs::set_permissions(&self.folder, Permissions::from_mode(0o700))?;
        let file = File::create_new(self.folder.join(source.file_name().ok_or(io::ErrorKind::InvalidFilename)?))?;
        self.sources.push(source);
        self.receiving.insert(file).set_permissions(Permissions::from_mode(if executable { 0o700 } else { 0o600 }))
    }

    /// A word that names a staged file comes to name its copy. Where the launcher's directory does
    /// not exist, the folder stands in for it.
    fn bend(&self, segment: &mut Segment, origin: &Path) {
        let copy = |source: &PathBuf| source.file_name().map(|name| self.folder.join(name).into_os_string());
        let named = |word: &OsStr| self.sources.iter().find(|source| **source == origin.join(word)).and_then(copy);
        let by_name = self.sources.iter().find(|source| source.file_name() == Some(&segment.program)).and_then(copy);
        if let Some(program) = named(&segment.program).or(by_name) {
            segment.program = program;
        }
        for arg in &mut segment.args {
            *arg = named(arg).unwrap_or_else(|| std::mem::take(arg));
        }
        if segment.directory.as_deref() == Some(origin.as_os_str()) && !origin.is_dir() {
            segment.directory = Some(self.folder.clone().into());
        }
        segment.env.push((OsString::from(FOLDER_VARIABLE), self.folder.clone().into()));
    }

    fn obstacle(&self, world: &WorldSpec) -> Option<Obstacle> {
        let runs_here = world.segments.iter().any(|segment| Path::new(&segment.program).starts_with(&self.folder));
        let noexec = || statvfs(&self.folder).is_ok_and(|mount| mount.flags().contains(FsFlags::ST_NOEXEC));
        let reason = match &self.error {
            Some(error) => rankrun_link::reason(error),
            None if runs_here && noexec() => "it is mounted noexec".into(),
            None => return None,
        };
        Some(Obstacle::Other(Problem {
            problem: format!("cannot stage files in {}: {reason}", std::env::temp_dir().display()),
            remedy: "Set TMPDIR, in the shell's start-up file there, to a directory with room that allows programs."
                .into(),
        }))
    }
}

//! `--stage`: sends files down the tree, between a world's preparation and its start.
//!
//! Until every proxy is up the tree may still change its shape, and files are too large to keep for
//! latecomers. So a node first answers `Prepare` only to say that it is up, which the job never
//! hears, and answers again once it has the files.

use std::collections::{BTreeSet, VecDeque};
use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{self, PathBuf};
use std::sync::Arc;

use rankrun_pmi::{NodeSet, WorldId};
use rankrun_protocol::Instant;
use rankrun_protocol::Problem;
use rankrun_protocol::message::{Down, Part, Piece, Up};
use rankrun_protocol::spec::WorldSpec;
use rankrun_protocol::traffic::Class;
use rankrun_tree::BACKLOG;

use super::Launcher;
use crate::job::event::Cause;

const PIECE: usize = 120 << 10;
const PIECES_PER_TURN: usize = 8;

#[derive(Debug, thiserror::Error)]
#[error("cannot stage {}: {}", path.display(), rankrun_link::reason(error))]
pub struct StageError {
    path: PathBuf,
    error: io::Error,
}

impl Launcher {
    /// Sends pieces until the links are full, or it is time to look at signals again.
    pub(super) fn forward_files(&mut self, now: Instant) {
        for _ in 0..PIECES_PER_TURN {
            if !self.has_files_to_send() {
                return;
            }
            match self.stager.next_message() {
                Ok(message) => message.into_iter().for_each(|message| self.tree.send_down(now, message)),
                Err(error) => {
                    self.job.fail(Cause::Other(Problem { problem: error.to_string(), remedy: String::new() }))
                }
            }
            self.deliver(now);
            self.tree.write();
        }
    }

    pub(super) fn has_files_to_send(&self) -> bool {
        self.stager.has_message() && self.tree.backlog(Class::Bulk) < BACKLOG
    }
}

/// Stands between the job and the tree, and sees the messages of both.
pub struct Stager {
    /// Kept open, so that hosts that join later get the same files.
    files: Vec<(PathBuf, File)>,
    supplied: NodeSet,
    transfer: Option<Transfer>,
    /// Worlds whose `Prepare` waits its turn.
    queue: VecDeque<Arc<WorldSpec>>,
}

struct Transfer {
    world: WorldId,
    nodes: NodeSet,
    /// Those of `nodes` that are not yet known to be up.
    awaited: NodeSet,
    file: usize,
    /// `None` until the file has been announced.
    offset: Option<u64>,
}

impl Stager {
    pub fn new(paths: &[PathBuf]) -> Result<Self, StageError> {
        let (mut files, mut names) = (Vec::new(), BTreeSet::new());
        for path in paths {
            let mut open = || {
                if !path.metadata()?.is_file() {
                    return Err(io::Error::other("it is not a plain file; for a folder, stage an archive"));
                }
                if !names.insert(path.file_name()) {
                    return Err(io::Error::other("another staged file has the same name"));
                }
                Ok((path::absolute(path)?, File::open(path)?))
            };
            files.push(open().map_err(|error| StageError { path: path.clone(), error })?);
        }
        Ok(Self { files, supplied: NodeSet::new(), transfer: None, queue: VecDeque::new() })
    }

    /// Returns the job's message, unless it has to wait its turn.
    pub fn filter_down(&mut self, message: Down) -> Option<Down> {
        match &message {
            Down::Prepare(world) if !self.files.is_empty() => {
                self.queue.push_back(world.clone());
                return None;
            }
            Down::Kill | Down::Finish { .. } => (self.transfer, self.queue) = (None, VecDeque::new()),
            _ => {}
        }
        Some(message)
    }

    /// Withholds from the job the first answers of the nodes that lack the files. If one of those
    /// cannot be reached the world will not start, so the answers follow after all.
    pub fn filter_up(&mut self, mut message: Up) -> impl Iterator<Item = Up> + use<> {
        let mut withheld = None;
        match (&mut self.transfer, &mut message) {
            (Some(transfer), Up::Part { nodes, part: Part::Ready { world, .. } }) if *world == transfer.world => {
                transfer.awaited = transfer.awaited.difference(nodes);
                *nodes = nodes.difference(&transfer.nodes);
            }
            (Some(transfer), Up::Unreachable { node, .. }) if transfer.nodes.contains(*node) => {
                let part = Part::Ready { world: transfer.world, obstacles: Vec::new() };
                withheld = Some(Up::Part { nodes: transfer.nodes.difference(&transfer.awaited), part });
                self.supplied = self.supplied.difference(&transfer.nodes);
                self.transfer = None;
            }
            _ => {}
        }
        std::iter::once(message).chain(withheld)
    }

    fn has_message(&self) -> bool {
        self.transfer.as_ref().map_or(!self.queue.is_empty(), |transfer| transfer.awaited.is_empty())
    }

    fn next_message(&mut self) -> Result<Option<Down>, StageError> {
        let Some(mut transfer) = self.transfer.take_if(|transfer| transfer.awaited.is_empty()) else {
            return Ok(self.queue.pop_front_if(|_| self.transfer.is_none()).map(|world| self.begin(world)));
        };
        let nodes = transfer.nodes.clone();
        let piece = self.next_piece(&mut transfer)?;
        if !matches!(piece, Piece::End { .. }) {
            self.transfer = Some(transfer);
        }
        Ok(Some(Down::Stage { nodes, piece }))
    }

    fn begin(&mut self, world: Arc<WorldSpec>) -> Down {
        let nodes = world.placement.nodes().difference(&self.supplied);
        self.supplied.merge(&nodes);
        let transfer = Transfer { world: world.id, awaited: nodes.clone(), nodes, file: 0, offset: None };
        self.transfer = Some(transfer).filter(|transfer| !transfer.nodes.is_empty());
        Down::Prepare(world)
    }

    fn next_piece(&self, transfer: &mut Transfer) -> Result<Piece, StageError> {
        while let Some((path, file)) = self.files.get(transfer.file) {
            let failed = |error| StageError { path: path.clone(), error };
            let Some(offset) = &mut transfer.offset else {
                transfer.offset = Some(0);
                let executable = file.metadata().map_err(failed)?.permissions().mode() & 0o111 != 0;
                return Ok(Piece::File { source: path.into(), executable });
            };
            let mut data = vec![0; PIECE];
            let length = file.read_at(&mut data, *offset).map_err(failed)?;
            if length > 0 {
                *offset += length as u64;
                data.truncate(length);
                return Ok(Piece::Data(data.into()));
            }
            (transfer.file, transfer.offset) = (transfer.file + 1, None);
        }
        Ok(Piece::End { world: transfer.world, origin: std::env::current_dir().unwrap_or_default().into() })
    }
}

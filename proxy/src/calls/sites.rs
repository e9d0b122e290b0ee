//! From a rank's call sites to functions and source lines. Ranks of one program have the same sites, so each is read
//! once for the node.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::File;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use mio::Waker;
use rankrun_inrank::calls::{Call, Place, SiteId, Sites, Text};
use rankrun_protocol::Pid;
use rankrun_protocol::calls::MpiSite;
use rankrun_protocol::check::{SiteKey, hash};
use rankrun_protocol::stack::{Frame, Source};

use crate::inspect::reader::message::Addresses;
use crate::inspect::reader::{Done, Reader, Work};
use crate::sys::proc::{self, FileId};

/// What leads to a program's files when its processes have ended, also if it has been rebuilt or ran in a container.
pub struct ProgramFiles {
    id: FileId,
    /// One process that ran it, for the log.
    pid: Pid,
    path: PathBuf,
    length: u64,
    executable: Arc<File>,
    root: Arc<File>,
}

/// A program, and the path of one of its libraries. That is empty for the executable.
type Module = (FileId, OsString);

/// A site as a rank has recorded it, in terms that are the same for all the ranks of its program.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum RawSite {
    Code { call: Call, module: Module, address: u64 },
    Known(MpiSite),
}

pub struct Locator {
    pub reader: Reader,
    has_stopped: bool,
    programs: HashMap<FileId, Arc<ProgramFiles>>,
    /// `None` until the reader has answered.
    frames: HashMap<(Module, u64), Option<Frame>>,
    unasked: HashMap<Module, Vec<u64>>,
    /// The one question that the reader has.
    asked: Option<(Module, Addresses)>,
}

impl Locator {
    pub fn new(waker: Arc<Waker>) -> Self {
        let (programs, frames, unasked) = Default::default();
        Self { reader: Reader::new(waker), has_stopped: false, programs, frames, unasked, asked: None }
    }

    /// Call while the process lives.
    pub fn files_of(&mut self, pid: Pid) -> Option<Arc<ProgramFiles>> {
        let open = |entry| File::options().read(true).custom_flags(libc::O_PATH).open(proc::path(pid, entry)).ok();
        let executable = Arc::new(open("exe")?);
        let id = FileId::of(&executable)?;
        if let Some(known) = self.programs.get(&id) {
            return Some(known.clone());
        }
        let (path, root) = (proc::executable(pid)?, Arc::new(open("root")?));
        let length = executable.metadata().ok()?.len();
        let files = Arc::new(ProgramFiles { id, pid, path, length, executable, root });
        self.programs.insert(id, files.clone());
        Some(files)
    }

    /// `None` while the reader is asked.
    pub fn locate(&mut self, site: &RawSite) -> Option<MpiSite> {
        let (call, frame) = match site {
            RawSite::Known(site) => return Some(site.clone()),
            RawSite::Code { call, module, address } => (call, self.frame_at(module.clone(), *address)?),
        };
        Some(MpiSite { call: call.name().to_owned(), frame })
    }

    /// For a site that the reader has not found in time.
    pub fn without_lines(&self, site: &RawSite) -> MpiSite {
        match site {
            RawSite::Known(site) => site.clone(),
            RawSite::Code { call, module: (program, library), address } => {
                let file = if library.is_empty() { &self.programs[program].path } else { Path::new(library) };
                MpiSite { call: call.name().to_owned(), frame: nameless(file, *address) }
            }
        }
    }

    /// Takes the reader's answer.
    pub fn handle_frames(&mut self, frames: Vec<Frame>) {
        let Some((module, Addresses { path, addresses })) = self.asked.take() else { return };
        let mut frames = frames.into_iter();
        for address in addresses {
            let frame = frames.next().unwrap_or_else(|| nameless(path.as_ref(), address));
            self.frames.insert((module.clone(), address), Some(frame));
        }
        self.ask();
    }

    /// Ends the reader. From now on, a site that is not known yet has only its file and address.
    pub fn stop(&mut self) {
        self.reader.stop();
        self.has_stopped = true;
        self.handle_frames(Vec::new());
    }

    fn frame_at(&mut self, module: Module, address: u64) -> Option<Frame> {
        let key = (module, address);
        if !self.frames.contains_key(&key) {
            self.frames.insert(key.clone(), None);
            self.unasked.entry(key.0.clone()).or_default().push(address);
            self.ask();
        }
        self.frames.get(&key).cloned().flatten()
    }

    fn ask(&mut self) {
        if self.asked.is_some() {
            return;
        }
        let Some((module, addresses)) = self.unasked.extract_if(|_, _| true).next() else { return };
        let files = &self.programs[&module.0];
        let (descriptor, path) = match &module.1 {
            library if library.is_empty() => (&files.executable, files.path.clone().into()),
            library => (&files.root, library.clone()),
        };
        let addresses = Addresses { path, addresses };
        self.asked = Some((module, addresses.clone()));
        if self.has_stopped {
            return self.handle_frames(Vec::new());
        }
        self.reader.submit(Work::Locate(files.pid, descriptor.clone(), addresses));
        // A reader that cannot start answers at once, without firing the waker.
        if let Some(Done::Locate(frames)) = self.reader.poll_refused() {
            self.handle_frames(frames);
        }
    }
}

impl RawSite {
    pub fn of(sites: &Sites, files: Option<&ProgramFiles>, site: SiteId) -> Self {
        let Some((call, place)) = sites.get(site) else { return Self::Known(MpiSite::unknown()) };
        let string = |text: Text<'_>| String::from_utf8_lossy(&text.collect::<Vec<_>>()).into_owned();
        let frame = match (place, files) {
            (Place::Code { file, address }, Some(files)) => {
                return Self::Code { call, module: (files.id, OsString::from_vec(file.collect())), address };
            }
            (Place::Code { file, address }, None) => nameless(Path::new(&string(file)), address),
            (Place::Script { file, function, line }, _) => Frame {
                function: Some(string(function)),
                source: Some(Source { file: string(file), line }),
                module: "python".to_owned(),
                ..Frame::default()
            },
        };
        Self::Known(MpiSite { call: call.name().to_owned(), frame })
    }
}

pub fn key_of(sites: &Sites, files: Option<&ProgramFiles>, site: SiteId) -> SiteKey {
    // The folder of a program may differ between hosts, as under `--stage`.
    let program = files.map(|files| (files.path.file_name(), files.length));
    SiteKey(match sites.get(site) {
        Some((call, Place::Code { file, address })) => hash((call, program, Vec::from_iter(file), address)),
        Some((call, Place::Script { file, line, .. })) => hash((call, Vec::from_iter(file), line)),
        None => 0,
    })
}

fn nameless(file: &Path, address: u64) -> Frame {
    let module = file.file_name().unwrap_or_default().to_string_lossy().into_owned();
    Frame { module, address: Some(address), ..Frame::default() }
}

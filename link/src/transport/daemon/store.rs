//! The files behind daemons: keys, and where each host's daemon listens.
//!
//! Each file is text, and its first line names its kind and the version of its format.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write as _};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::unistd::geteuid;
use rankrun_protocol::transport::Host;

use crate::transport::secure::{Contact, Key, PublicKey, random};

pub const DIRECTORY_VARIABLE: &str = "RANKRUN_DAEMON_DIR";
pub const PORT_VARIABLE: &str = "RANKRUN_DAEMON_PORT";

const VERSION: &str = "1";
const PRIVATE_KEY: &str = "rankrun-private-key";
const PUBLIC_KEY: &str = "rankrun-public-key";
const RECORDS: &str = "rankrun-daemons";
const RECORDS_FILE: &str = "hosts";
/// Room for a hundred thousand hosts.
const LARGEST_FILE: u64 = 32 << 20;

/// The daemons that `daemon start` left, by `[user@]host`.
pub type Records = BTreeMap<String, Contact>;

#[derive(Clone)]
pub struct Store {
    directory: PathBuf,
    /// For daemons that `daemon serve` runs. Without one, each user has a port of their own.
    port: Option<u16>,
}

#[derive(Clone, Copy)]
pub enum Owner {
    User,
    /// Shared by all daemons that serve from these files.
    Daemon,
}

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("there is no home directory for the daemon keys; set {DIRECTORY_VARIABLE}")]
    NoHome,
    #[error("{PORT_VARIABLE} must be a port from 1 to 65535")]
    Port,
    #[error("{path}: {1}", path = .0.display())]
    Io(PathBuf, io::Error),
    #[error("{} is open to other users; make it yours, with mode 600", .0.display())]
    Exposed(PathBuf),
    #[error("{} was written by a newer rankrun; use that one, or set {DIRECTORY_VARIABLE}", .0.display())]
    Newer(PathBuf),
    #[error("{} is damaged; remove it and start the daemons again", .0.display())]
    Damaged(PathBuf),
}

impl Store {
    pub fn new(directory: PathBuf, port: Option<u16>) -> Self {
        Self { directory, port }
    }

    pub fn from_environment() -> Result<Self, StoreError> {
        Self::locate(None, None)
    }

    /// What is not given comes from the environment.
    pub fn locate(directory: Option<PathBuf>, port: Option<u16>) -> Result<Self, StoreError> {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        let state = || {
            let state = variable("XDG_STATE_HOME").map(PathBuf::from);
            Some(state.or_else(|| Some(std::env::home_dir()?.join(".local/state")))?.join("rankrun"))
        };
        let directory = directory
            .or_else(|| variable(DIRECTORY_VARIABLE).map(PathBuf::from))
            .or_else(state)
            .ok_or(StoreError::NoHome)?;
        let parse = |port: std::ffi::OsString| port.to_str()?.parse().ok().filter(|port| *port != 0);
        let preset = variable(PORT_VARIABLE).map(|port| parse(port).ok_or(StoreError::Port)).transpose()?;
        Ok(Self::new(directory, port.or(preset)))
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    pub(crate) fn chosen_port(&self) -> Option<u16> {
        self.port
    }

    /// The default lies below the ports that the kernel hands out by itself.
    pub fn served_port(&self) -> u16 {
        self.port.unwrap_or(20000 + (geteuid().as_raw() % 10000) as u16)
    }

    /// Makes whichever of the two key pairs is missing.
    pub fn make_keys(&self) -> Result<(), StoreError> {
        [Owner::User, Owner::Daemon].into_iter().try_for_each(|owner| self.public_key_or_new(owner).map(drop))
    }

    pub(crate) fn key(&self, owner: Owner) -> Result<Option<Key>, StoreError> {
        self.read(&owner.file("key"), PRIVATE_KEY, |body| Key::from_secret_text(body.trim()))
    }

    pub(crate) fn public_key(&self, owner: Owner) -> Result<Option<PublicKey>, StoreError> {
        match self.read(&owner.file("pub"), PUBLIC_KEY, |body| PublicKey::from_text(body.trim()))? {
            Some(key) => Ok(Some(key)),
            None => Ok(self.key(owner)?.as_ref().map(Key::public)),
        }
    }

    pub(crate) fn public_key_or_new(&self, owner: Owner) -> Result<PublicKey, StoreError> {
        self.public_key(owner)?.map_or_else(|| Ok(self.key_or_new(owner)?.public()), Ok)
    }

    /// Of several hosts that do this at once in a shared directory, all get the first one's key.
    pub(crate) fn key_or_new(&self, owner: Owner) -> Result<Key, StoreError> {
        if let Some(key) = self.key(owner)? {
            return Ok(key);
        }
        let unless_there = |new: &Path, path: &Path| match fs::hard_link(new, path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            linked => linked,
        };
        self.write(&owner.file("key"), PRIVATE_KEY, &(Key::generate().secret_text() + "\n"), unless_there)?;
        let key = self.key(owner)?.ok_or_else(|| StoreError::Damaged(self.directory.join(owner.file("key"))))?;
        self.write(&owner.file("pub"), PUBLIC_KEY, &format!("{}\n", key.public()), replace)?;
        Ok(key)
    }

    pub fn recorded_hosts(&self) -> Result<Vec<Host>, StoreError> {
        let host = |text: String| match text.rsplit_once('@') {
            Some((user, name)) => Host { user: Some(user.into()), ..Host::named(name) },
            None => Host::named(text),
        };
        let mut hosts: Vec<Host> = self.records()?.into_keys().map(host).collect();
        // So that node9 comes before node10.
        hosts.sort_by_cached_key(|host| (host.name.replace(|c: char| c.is_ascii_digit(), ""), host.name.len()));
        Ok(hosts)
    }

    pub(crate) fn records(&self) -> Result<Records, StoreError> {
        let record = |line: &str| {
            let mut words = line.splitn(4, ' ');
            let (key, port) = (PublicKey::from_text(words.next()?)?, words.next()?.parse().ok()?);
            let contact = Contact { names: vec![words.next()?.into()], port, key };
            Some((words.next()?.into(), contact))
        };
        Ok(self.read(RECORDS_FILE, RECORDS, |body| body.lines().map(record).collect())?.unwrap_or_default())
    }

    /// The caller must have held the [`lock`](Self::lock) since it read the records.
    pub(crate) fn save_records(&self, records: &Records) -> Result<(), StoreError> {
        let mut body = String::new();
        for (host, Contact { names, port, key }) in records {
            let _ = writeln!(body, "{key} {port} {} {host}", names.concat());
        }
        self.write(RECORDS_FILE, RECORDS, &body, replace)
    }

    /// Keeps other starts and stops waiting until the file is dropped.
    pub(crate) fn lock(&self) -> Result<File, StoreError> {
        let path = self.directory.join("lock");
        let file = self.create(&path).map_err(|error| StoreError::Io(path, error))?;
        // Some cluster file systems have no locks, and one command at a time needs none.
        let _ = file.lock();
        Ok(file)
    }

    fn read<T>(&self, name: &str, kind: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>, StoreError> {
        let path = self.directory.join(name);
        let mut bytes = Vec::new();
        let read =
            File::open(&path).and_then(|file| (&file).take(LARGEST_FILE).read_to_end(&mut bytes).and(file.metadata()));
        let metadata = match read {
            Ok(metadata) => metadata,
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            Err(error) => return Err(StoreError::Io(path, error)),
        };
        // A container's secrets belong to root, and reach its user through their group.
        let forbidden = match (kind, metadata.uid()) {
            (_, owner) if owner != geteuid().as_raw() && owner != 0 => u32::MAX,
            (PRIVATE_KEY, owner) if owner == geteuid().as_raw() => 0o077,
            (PRIVATE_KEY, _) => 0o027,
            _ => 0o022,
        };
        if metadata.mode() & forbidden != 0 {
            return Err(StoreError::Exposed(path));
        }
        let text = String::from_utf8_lossy(&bytes);
        let (header, body) = text.split_once('\n').unwrap_or_default();
        match header.split_once(' ') {
            Some((found, VERSION)) if found == kind => parse(body).map(Some).ok_or(StoreError::Damaged(path)),
            Some((found, _)) if found == kind => Err(StoreError::Newer(path)),
            _ => Err(StoreError::Damaged(path)),
        }
    }

    /// No reader sees half a file, since `publish` gives the name to a complete one.
    fn write(
        &self,
        name: &str,
        kind: &str,
        body: &str,
        publish: impl Fn(&Path, &Path) -> io::Result<()>,
    ) -> Result<(), StoreError> {
        let path = self.directory.join(name);
        let new = self.directory.join(format!(".new-{:x}", u64::from_ne_bytes(random())));
        let written = self.create(&new).and_then(|mut file| {
            file.write_all(format!("{kind} {VERSION}\n{body}").as_bytes())?;
            file.sync_all()?;
            publish(&new, &path)
        });
        let _ = fs::remove_file(&new);
        written.map_err(|error| StoreError::Io(path, error))
    }

    fn create(&self, path: &Path) -> io::Result<File> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.directory)?;
        File::options().append(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW).open(path)
    }
}

impl Owner {
    fn file(self, extension: &str) -> String {
        match self {
            Self::User => format!("user.{extension}"),
            Self::Daemon => format!("daemon.{extension}"),
        }
    }
}

fn replace(new: &Path, path: &Path) -> io::Result<()> {
    fs::rename(new, path)
}

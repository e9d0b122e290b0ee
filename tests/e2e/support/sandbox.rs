//! One test's private world: folders, environment and processes, all gone when it is dropped or the test is killed.

use std::ffi::OsStr;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use super::tools::text;
use super::{Cmd, RANKRUN, WAIT_TIMEOUT};

pub(super) const CLUSTER_SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cluster");

/// Commands run in an empty working folder, with their own `HOME`, `TMPDIR` and `XDG_RUNTIME_DIR`. Of the test's
/// environment they get `PATH` alone.
pub struct Sandbox {
    pub(super) root: PathBuf,
    /// `tests/cluster serve`, which cleans up when its stdin closes.
    keeper: Child,
    /// The login host, then the others. Empty unless this is a cluster.
    pub(super) names: Vec<String>,
}

#[derive(Debug)]
pub struct Process {
    pub pid: u32,
    pub parent: u32,
    /// As `ps` shows it: `R`, `S`, `T` and so on.
    pub state: char,
    /// The arguments, joined by spaces.
    pub command: String,
}

impl Default for Sandbox {
    fn default() -> Self {
        Self::new()
    }
}

impl Sandbox {
    pub fn new() -> Sandbox {
        Sandbox::with_hosts(0)
    }

    pub(super) fn with_hosts(count: usize) -> Sandbox {
        // Not under TMPDIR, which may be too long for a socket's path.
        let root = tempfile::Builder::new().prefix("rankrun-test.").tempdir_in("/tmp").expect("make a folder").keep();
        fs::set_permissions(&root, fs::Permissions::from_mode(0o755)).expect("open the folder to other users");
        fs::create_dir(root.join("work")).expect("make the working folder");
        let mut keeper = Command::new(CLUSTER_SCRIPT)
            .arg("serve")
            .arg(&root)
            .arg(count.to_string())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            // It must outlive a signal to the test runner's group.
            .process_group(0)
            .spawn()
            .expect("run tests/cluster");
        let ready = BufReader::new(keeper.stdout.take().expect("a pipe")).lines().next();
        let names = ready.and_then(Result::ok).expect("tests/cluster failed");
        Sandbox { root, keeper, names: names.split_whitespace().map(str::to_owned).collect() }
    }

    pub fn rankrun<S: AsRef<OsStr>>(&self, args: impl IntoIterator<Item = S>) -> Cmd {
        self.command(RANKRUN).args(args)
    }

    /// A shell script, in which `rankrun` is the binary under test.
    pub fn shell(&self, script: &str) -> Cmd {
        self.link("rankrun");
        self.command("sh").args(["-c", script])
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Cmd {
        self.command_on(0, program.as_ref())
    }

    pub(super) fn command_on(&self, host: usize, program: &OsStr) -> Cmd {
        let own = self.root.join(host.to_string());
        let namespaces = self.has_namespaces().then(|| fs::read_to_string(own.join("pid")).expect("sshd's pid"));
        Cmd::new(program, namespaces)
            .current_dir(self.root.join("work"))
            .env("PATH", format!("{}/bin:{}", self.root.display(), std::env::var("PATH").expect("a PATH")))
            .env("CLUSTER", &self.root)
            .envs([("HOME", own.join("home")), ("TMPDIR", own.join("tmp")), ("XDG_RUNTIME_DIR", own.join("run"))])
    }

    pub fn has_namespaces(&self) -> bool {
        self.root.join("switch").exists()
    }

    /// Puts a link to the binary under test first on `PATH`, under a name such as `mpiexec`, and returns its path.
    pub fn link(&self, name: &str) -> String {
        let link = self.root.join("bin").join(name);
        if !link.exists() {
            fs::create_dir_all(self.root.join("bin")).expect("make a folder");
            symlink(RANKRUN, &link).expect("make a link");
        }
        text(link)
    }

    /// The working folder, which every host of a cluster shares.
    pub fn dir(&self) -> String {
        text(self.root.join("work"))
    }

    pub fn path(&self, name: &str) -> String {
        text(self.root.join("work").join(name))
    }

    /// `HOME` of a host. The launcher's is host 0.
    pub fn home(&self, host: usize) -> String {
        text(self.root.join(format!("{host}/home")))
    }

    /// Writes a file in the working folder, or at an absolute path, and returns its path.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        let path = self.path(name);
        fs::create_dir_all(Path::new(&path).parent().expect("a folder")).expect("make a folder");
        fs::write(&path, contents).expect("write a file");
        path
    }

    /// As [`Sandbox::write`], for a program. `text` brings its own `#!` line.
    pub fn script(&self, name: &str, text: &str) -> String {
        // A child that another test forked while we held the file open would make running it fail with ETXTBSY.
        let path = self.path(name);
        let mut install = Command::new("install");
        let mut install = install.args(["-D", "/dev/stdin", &path]).stdin(Stdio::piped()).spawn().expect("run install");
        install.stdin.take().expect("a pipe").write_all(text.as_bytes()).expect("write the script");
        assert!(install.wait().expect("wait for install").success());
        path
    }

    #[track_caller]
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_else(|error| panic!("cannot read {name}: {error}"))
    }

    /// The live processes that commands of this sandbox started, on every host.
    pub fn processes(&self) -> Vec<Process> {
        let mark = format!("CLUSTER={}", self.root.display());
        let entries = fs::read_dir("/proc").expect("read /proc").flatten();
        let ours = entries.filter_map(|entry| {
            let (pid, folder) = (entry.file_name().to_str()?.parse().ok()?, entry.path());
            let environment = fs::read(folder.join("environ")).ok()?;
            let marked = environment.split(|&byte| byte == 0).any(|variable| variable == mark.as_bytes());
            // A rank may have been given an empty environment.
            let inside = || fs::read_link(folder.join("cwd")).is_ok_and(|cwd| cwd.starts_with(&self.root));
            (marked || inside()).then(|| Process::read(pid))?
        });
        ours.collect()
    }

    /// Everything in the hosts' `TMPDIR` and `XDG_RUNTIME_DIR` that is not a folder.
    pub fn temporary_files(&self) -> Vec<String> {
        let folders = (0..self.names.len().max(1)).flat_map(|host| [format!("{host}/tmp"), format!("{host}/run")]);
        let find = Command::new("find").current_dir(&self.root).args(folders).args(["!", "-type", "d"]).output();
        String::from_utf8_lossy(&find.expect("run find").stdout).lines().map(str::to_owned).collect()
    }

    /// Waits until no process is left, on any host.
    #[track_caller]
    pub fn assert_nothing_left(&self) {
        let deadline = Instant::now() + WAIT_TIMEOUT / 3;
        loop {
            let left = self.processes();
            if left.is_empty() {
                return;
            }
            assert!(Instant::now() < deadline, "processes were left behind: {left:#?}");
            std::thread::sleep(Duration::from_millis(20));
        }
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        // Waiting closes the keeper's stdin first.
        let _ = self.keeper.wait();
    }
}

impl Process {
    pub fn read(pid: u32) -> Option<Process> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
        let (state, parent) = (fields.next()?.chars().next()?, fields.next()?.parse().ok()?);
        let command = String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/cmdline")).ok()?).replace('\0', " ");
        Some(Process { pid, parent, state, command: command.trim_end().to_owned() })
    }
}

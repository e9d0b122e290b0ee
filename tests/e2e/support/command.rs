//! Describing a command, and starting it on pipes or on a terminal.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use nix::fcntl::OFlag;
use nix::pty;

use super::{Finished, Running, WAIT_TIMEOUT};

#[must_use]
#[derive(Clone)]
pub struct Cmd {
    words: Vec<OsString>,
    env: BTreeMap<OsString, OsString>,
    directory: OsString,
    /// A process whose namespaces the command enters.
    namespaces: Option<String>,
    limit: Duration,
}

impl Cmd {
    pub(super) fn new(program: &OsStr, namespaces: Option<String>) -> Cmd {
        Cmd {
            words: vec![program.into()],
            env: BTreeMap::new(),
            directory: "/".into(),
            namespaces,
            limit: WAIT_TIMEOUT,
        }
    }

    pub fn arg(self, arg: impl AsRef<OsStr>) -> Cmd {
        self.args([arg])
    }

    pub fn args<S: AsRef<OsStr>>(mut self, args: impl IntoIterator<Item = S>) -> Cmd {
        self.words.extend(args.into_iter().map(|arg| arg.as_ref().into()));
        self
    }

    pub fn env(self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Cmd {
        self.envs([(name, value)])
    }

    pub fn envs<K: AsRef<OsStr>, V: AsRef<OsStr>>(mut self, variables: impl IntoIterator<Item = (K, V)>) -> Cmd {
        self.env.extend(variables.into_iter().map(|(name, value)| (name.as_ref().into(), value.as_ref().into())));
        self
    }

    pub fn env_remove(mut self, name: impl AsRef<OsStr>) -> Cmd {
        self.env.remove(name.as_ref());
        self
    }

    pub fn current_dir(mut self, directory: impl AsRef<OsStr>) -> Cmd {
        self.directory = directory.as_ref().into();
        self
    }

    /// Replaces [`WAIT_TIMEOUT`] for each wait on this command.
    pub fn limit(mut self, limit: Duration) -> Cmd {
        self.limit = limit;
        self
    }

    /// Runs to the end, with an empty stdin.
    #[track_caller]
    pub fn run(self) -> Finished {
        self.start_with(Stdio::null(), Stdio::piped()).finish()
    }

    /// Runs to the end, with a stdin that stays open and silent. Hydra needs that: it dies of SIGPIPE if it passes the
    /// end of its input to a proxy that has just finished.
    #[track_caller]
    pub fn run_with_open_stdin(self) -> Finished {
        self.start().finish()
    }

    /// Runs to the end, with `input` on stdin.
    #[track_caller]
    pub fn run_with_input(self, input: impl Into<Vec<u8>>) -> Finished {
        let (reader, mut writer) = std::io::pipe().expect("make a pipe");
        let input = input.into();
        std::thread::spawn(move || writer.write_all(&input));
        self.start_with(reader, Stdio::piped()).finish()
    }

    /// Starts in a process group of its own, with a pipe for each stream.
    pub fn start(self) -> Running {
        self.start_with(Stdio::piped(), Stdio::piped())
    }

    /// As [`Cmd::start`], with the caller's stdin and stdout: a file, say, or a pipe that nobody reads.
    pub fn start_with(self, stdin: impl Into<Stdio>, stdout: impl Into<Stdio>) -> Running {
        let mut command = self.build(&[]);
        command.stdin(stdin).stdout(stdout).stderr(Stdio::piped()).process_group(0);
        let mut child = command.spawn().expect("start a command");
        let file = |pipe: Option<OwnedFd>| pipe.map(File::from);
        let input = file(child.stdin.take().map(Into::into));
        let outputs = [file(child.stdout.take().map(Into::into)), file(child.stderr.take().map(Into::into))];
        Running::new(child, format!("{:?}", self.words), input, outputs, self.limit)
    }

    /// Starts as the leader of a session on a new terminal. All that it shows counts as stdout, with `\r\n` line ends.
    /// Ctrl-Z needs a shell in between: start `bash --norc -i`, and type the command.
    pub fn start_on_terminal(mut self) -> Running {
        self.env.entry("TERM".into()).or_insert("xterm".into());
        let master = pty::posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC).expect("open a terminal");
        pty::unlockpt(&master).expect("unlock the terminal");
        let name = pty::ptsname_r(&master).expect("name the terminal");
        let slave = File::options().read(true).write(true).custom_flags(libc::O_NOCTTY).open(&name).expect("open it");
        assert!(Command::new("stty").args(["-F", &name, "rows", "50", "cols", "200"]).status().unwrap().success());

        let copy = |file: &File| file.try_clone().expect("copy a descriptor");
        let mut command = self.build(&["/usr/bin/setsid", "--ctty"]);
        let child = command.stdin(copy(&slave)).stdout(copy(&slave)).stderr(slave).spawn().expect("start a command");
        let master = File::from(OwnedFd::from(master));
        Running::new(child, format!("{:?}", self.words), Some(copy(&master)), [Some(master), None], self.limit)
    }

    /// Every program in front of the real one replaces itself, so the child's process id is the command's.
    fn build(&self, before: &[&str]) -> Command {
        let mut words = before.to_vec();
        if let Some(pid) = &self.namespaces {
            words.extend(["/usr/bin/nsenter", "--target", pid.trim(), "--net", "--uts", "--mount", "--"]);
        }
        // A test runner in the background has inherited an ignored SIGINT.
        words.extend(["/usr/bin/env", "--default-signal", "-C"]);
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).arg(&self.directory).args(&self.words).env_clear().envs(&self.env);
        command
    }
}

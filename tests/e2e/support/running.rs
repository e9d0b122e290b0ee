//! Watching a command while it runs, and judging it when it has ended.

use std::fmt;
use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ExitStatus};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use super::Signal;

const STDOUT: usize = 0;
const STDERR: usize = 1;

/// Its output is read all the time. It is killed when dropped.
pub struct Running {
    child: Child,
    command: String,
    input: Option<File>,
    chunks: Receiver<(usize, Vec<u8>)>,
    output: [Vec<u8>; 2],
    /// How much of each stream earlier waits have passed.
    seen: [usize; 2],
    limit: Duration,
}

pub struct Finished {
    pub status: ExitStatus,
    pub stdout: String,
    /// Without the `waiting for HOSTS` lines that any start may draw on a busy machine, and without the
    /// time of day that ends a failure's report.
    pub stderr: String,
    pub stdout_bytes: Vec<u8>,
    pub stderr_bytes: Vec<u8>,
    command: String,
}

impl Running {
    pub(super) fn new(
        child: Child,
        command: String,
        input: Option<File>,
        outputs: [Option<File>; 2],
        limit: Duration,
    ) -> Running {
        let (sender, chunks) = mpsc::channel();
        for (stream, file) in outputs.into_iter().enumerate() {
            let (Some(mut file), sender) = (file, sender.clone()) else { continue };
            std::thread::spawn(move || {
                let mut buffer = vec![0; 1 << 16];
                while let Ok(count @ 1..) = file.read(&mut buffer)
                    && sender.send((stream, buffer[..count].to_vec())).is_ok()
                {}
            });
        }
        Running { child, command, input, chunks, output: Default::default(), seen: [0; 2], limit }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    #[track_caller]
    pub fn signal(&self, signal: Signal) {
        super::kill(self.pid(), signal);
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().expect("look at the child").is_none()
    }

    /// Writes to stdin, or types on the terminal (`"\x03"` is Ctrl-C).
    #[track_caller]
    pub fn send(&mut self, bytes: impl AsRef<[u8]>) {
        self.input.as_mut().expect("an open stdin").write_all(bytes.as_ref()).expect("write to stdin");
    }

    pub fn close_stdin(&mut self) {
        self.input = None;
    }

    /// Waits for `text` on stdout, after what earlier waits found. Returns all from there to the end of `text`.
    #[track_caller]
    pub fn wait_for(&mut self, text: &str) -> String {
        self.wait_on(STDOUT, text)
    }

    #[track_caller]
    pub fn wait_for_stderr(&mut self, text: &str) -> String {
        self.wait_on(STDERR, text)
    }

    /// Waits for the next `count` lines of stdout that contain `text`, and returns them.
    #[track_caller]
    pub fn wait_for_lines(&mut self, count: usize, text: &str) -> Vec<String> {
        let mut lines = Vec::new();
        while lines.len() < count {
            let line = self.wait_for("\n");
            lines.extend(line.contains(text).then(|| line.trim_end().to_owned()));
        }
        lines
    }

    /// Waits for the command to end and its output to close. The result holds all of the output, waited for or not.
    /// Stdin stays open meanwhile.
    #[track_caller]
    pub fn finish(mut self) -> Finished {
        let deadline = Instant::now() + self.limit;
        while self.receive(deadline, "the end of its output") {}
        while self.is_running() {
            assert!(Instant::now() < deadline, "it did not end: {self}");
            std::thread::sleep(Duration::from_millis(2));
        }
        let [stdout_bytes, stderr_bytes] = std::mem::take(&mut self.output);
        let stderr = String::from_utf8_lossy(&stderr_bytes);
        let varies = |line: &str| ["rankrun: waiting for ", "the job ended at "].iter().any(|it| line.starts_with(it));
        Finished {
            status: self.child.wait().expect("wait for the child"),
            stdout: String::from_utf8_lossy(&stdout_bytes).into_owned(),
            stderr: stderr.split_inclusive('\n').filter(|line| !varies(line)).collect(),
            stdout_bytes,
            stderr_bytes,
            command: std::mem::take(&mut self.command),
        }
    }

    #[track_caller]
    fn wait_on(&mut self, stream: usize, text: &str) -> String {
        let deadline = Instant::now() + self.limit;
        let mut from = self.seen[stream];
        loop {
            let output = &self.output[stream];
            if let Some(at) = output[from..].windows(text.len()).position(|window| window == text.as_bytes()) {
                let end = from + at + text.len();
                let start = std::mem::replace(&mut self.seen[stream], end);
                return String::from_utf8_lossy(&output[start..end]).into_owned();
            }
            from = from.max(output.len().saturating_sub(text.len()));
            assert!(self.receive(deadline, text), "its output ended without {text:?}: {self}");
        }
    }

    /// Takes in more output. False at the end of it.
    #[track_caller]
    fn receive(&mut self, deadline: Instant, awaited: &str) -> bool {
        let left = deadline.checked_duration_since(Instant::now()).ok_or(RecvTimeoutError::Timeout);
        match left.and_then(|left| self.chunks.recv_timeout(left)) {
            Ok((stream, bytes)) => self.output[stream].extend(bytes),
            Err(RecvTimeoutError::Disconnected) => return false,
            Err(RecvTimeoutError::Timeout) => panic!("gave up waiting for {awaited:?}: {self}"),
        }
        true
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Finished {
    /// The exit status as a shell reports it: 128 + N after signal N.
    pub fn code(&self) -> i32 {
        self.status.code().or(self.status.signal().map(|signal| 128 + signal)).expect("an exit or a signal")
    }

    #[track_caller]
    pub fn success(self) -> Finished {
        self.exits(0)
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Finished {
        assert!(self.code() == code, "expected status {code}: {self}");
        self
    }

    #[track_caller]
    pub fn failure(self) -> Finished {
        assert!(!self.status.success(), "expected a failure: {self}");
        self
    }

    #[track_caller]
    pub fn stdout_has(self, text: &str) -> Finished {
        assert!(self.stdout.contains(text), "expected {text:?} on stdout: {self}");
        self
    }

    #[track_caller]
    pub fn stderr_has(self, text: &str) -> Finished {
        assert!(String::from_utf8_lossy(&self.stderr_bytes).contains(text), "expected {text:?} on stderr: {self}");
        self
    }

    /// The lines of stdout in an order that does not depend on which rank ran first.
    pub fn sorted_lines(&self) -> Vec<&str> {
        let mut lines: Vec<_> = self.stdout.lines().collect();
        lines.sort_unstable();
        lines
    }
}

impl fmt::Display for Running {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        describe(f, &self.command, &self.output[STDOUT], &self.output[STDERR])
    }
}

impl fmt::Display for Finished {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        describe(f, &format!("{} ({})", self.command, self.status), &self.stdout_bytes, &self.stderr_bytes)
    }
}

fn describe(f: &mut fmt::Formatter<'_>, command: &str, stdout: &[u8], stderr: &[u8]) -> fmt::Result {
    let tail = |bytes: &[u8]| String::from_utf8_lossy(&bytes[bytes.len().saturating_sub(6000)..]).into_owned();
    write!(f, "{command}\n--- stdout\n{}\n--- stderr\n{}", tail(stdout), tail(stderr))
}

//! What the proxy and its reader process say to each other. Each message follows its length.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rankrun_protocol::stack::Stack;
use rankrun_protocol::top::Site;
use rankrun_protocol::{Pid, pid};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::inspect::capture::{Capture, ReturnPoint, Suspect};
use crate::sys::pass_file;
use crate::sys::proc::FileId;

/// A longer reply is taken for the work of a damaged reader.
const LONGEST_REPLY: usize = 16 << 20;

/// One question about one process. Its open memory travels with it: under Yama only an ancestor may open that.
#[derive(Serialize, Deserialize)]
pub struct Request {
    #[serde(with = "pid")]
    pub pid: Pid,
    pub question: Question,
    /// Files whose debug information has cost an earlier reader its life, and must be left alone.
    pub without_lines: Vec<FileId>,
}

#[derive(Serialize, Deserialize)]
pub enum Question {
    /// The main thread comes first. The answer is a `Result<Option<RankStack>, NoStack>`, with `None` if it has ended.
    Stack(Vec<Capture>),
    /// The captures were taken one after another. The answer is a `Result<Glimpses, NoStack>`.
    Glimpses(Vec<Capture>),
    /// The answer is a `Result<Crash, NoStack>`, for the one of these threads that ended the process.
    Crash(Vec<Suspect>),
    /// The answer is a [`LeakCheck`].
    LeakCheck,
    /// The answer is an `Option<u64>`, the address of `exit`.
    Exit,
    /// The answer is the `Script` of this thread, which is stopped.
    Script(#[serde(with = "pid")] Pid),
    /// The answer is a `bool`.
    InFinalize,
    /// The answer is a `Vec<Frame>`, one for each address. In place of the memory comes a descriptor that leads to the
    /// file, since the process may have ended.
    Locate(Addresses),
}

/// Addresses in one program or library, as the file has them.
#[derive(Clone, Serialize, Deserialize)]
pub struct Addresses {
    /// The file's path. It is relative to the descriptor, unless that is the file's own.
    pub path: OsString,
    pub addresses: Vec<u64>,
}

#[derive(Serialize, Deserialize)]
pub enum Reply<Answer> {
    /// The reader begins on a file's debug information, or has done with it. If it fails in between, that is why.
    Reading(Option<DebugInfo>),
    Answer(Answer),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct DebugInfo {
    pub file: FileId,
    pub module: String,
}

#[derive(Serialize, Deserialize)]
pub struct RankStack {
    pub stack: Stack,
    /// Some thread runs the program's own code.
    pub computes: bool,
    /// One for each thread that is in MPI.
    pub calls: Vec<MpiCall>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Glimpses {
    /// One for each capture.
    pub sites: Vec<Site>,
    pub last: Option<Stack>,
    /// The rank runs Python.
    pub is_script: bool,
    /// The reader's processor time since its previous answer of this kind.
    pub cost: Duration,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct MpiCall {
    #[serde(with = "pid")]
    pub thread: Pid,
    pub kind: CallKind,
    /// A hash of the callers' variables, which stay as they are until the call returns.
    pub fingerprint: Option<u64>,
    pub returns_to: Option<ReturnPoint>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum CallKind {
    Blocking,
    /// Such as `MPI_Test`. That it returns says nothing about progress.
    Polling,
    /// `MPI_Finalize`. Two samples that find it have found the same call.
    Finalize,
}

/// A leak checker traces its own process at the exit, and fails it if we are attached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LeakCheck {
    No,
    /// The program has its own `malloc`, which is all that shows of a leak checker whose symbols are stripped.
    Perhaps,
    Yes,
}

pub fn send_request(mut socket: &UnixStream, request: &Request, memory: &File) -> io::Result<()> {
    let bytes = postcard::to_stdvec(request).map_err(io::Error::other)?;
    pass_file::send(socket, &bytes.len().to_ne_bytes(), memory)?;
    socket.write_all(&bytes)
}

pub fn receive_request(socket: &UnixStream) -> io::Result<(Request, File)> {
    let mut length = [0; size_of::<usize>()];
    let memory = pass_file::receive(socket, &mut length)?;
    Ok((decode(socket, usize::from_ne_bytes(length))?, memory))
}

pub fn send_reply<Answer: Serialize>(mut socket: &UnixStream, reply: &Reply<Answer>) -> io::Result<()> {
    let bytes = postcard::to_stdvec(reply).map_err(io::Error::other)?;
    socket.write_all(&[&bytes.len().to_ne_bytes()[..], &bytes].concat())
}

pub fn receive_reply<Answer: DeserializeOwned>(mut socket: &UnixStream) -> io::Result<Reply<Answer>> {
    let mut length = [0; size_of::<usize>()];
    socket.read_exact(&mut length)?;
    match usize::from_ne_bytes(length) {
        length @ ..=LONGEST_REPLY => decode(socket, length),
        _ => Err(io::ErrorKind::InvalidData.into()),
    }
}

fn decode<T: DeserializeOwned>(mut socket: &UnixStream, length: usize) -> io::Result<T> {
    let mut bytes = vec![0; length];
    socket.read_exact(&mut bytes)?;
    postcard::from_bytes(&bytes).map_err(io::Error::other)
}

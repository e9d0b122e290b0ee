//! The reader process. It answers one question after another, and keeps nothing but caches.

mod crash;
mod demangle;
mod finalize;
mod glimpse;
mod image;
mod python;
mod symbols;
mod threads;
mod unwind;

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::rc::Rc;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use rankrun_protocol::Pid;
use rankrun_protocol::stack::NoStack;
use serde::Serialize;

use self::finalize::FinalizeFinder;
use self::glimpse::Glimpser;
use self::symbols::Symbols;
use self::unwind::{Images, Space};
use super::message::{self, Addresses, LeakCheck, Question, Reply, Request};
use crate::inspect::permission;
use crate::sys::elf::Elf;
use crate::sys::proc::{self, FileId, Mapping, Memory};

/// The first argument of the child, which `main` answers by calling [`run`].
pub const READER_FLAG: &str = "--rankrun-read-stacks";

/// The heap may take half of the memory that is free when the reader starts, within these bounds.
const LEAST_HEAP: u64 = 64 << 20;
const MOST_HEAP: u64 = 2 << 30;

struct Child {
    socket: Rc<UnixStream>,
    images: Images,
    symbols: Symbols,
    finalize: FinalizeFinder,
    glimpser: Glimpser,
    /// By program.
    leak_checks: HashMap<FileId, LeakCheck>,
}

/// Serves the socket on stdin until the proxy closes it.
pub fn run() -> u8 {
    crate::sys::fork::close_all_but(None);
    let served = confine().and_then(|()| {
        let socket = Rc::new(UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?));
        let (images, finalize, glimpser, leak_checks) = Default::default();
        Child { symbols: Symbols::new(socket.clone()), socket, images, finalize, glimpser, leak_checks }.serve()
    });
    u8::from(served.is_err())
}

/// Makes sure that whatever goes wrong here, the ranks lose nothing by it.
fn confine() -> io::Result<()> {
    nix::sys::prctl::set_pdeathsig(nix::sys::signal::Signal::SIGKILL)?;
    setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
    // Unlike the limit on address space, this one leaves out mapped files, whose pages give way.
    let heap = proc::available_memory().map_or(MOST_HEAP, |free| (free / 2).clamp(LEAST_HEAP, MOST_HEAP));
    let heap = heap.min(getrlimit(Resource::RLIMIT_DATA)?.0);
    setrlimit(Resource::RLIMIT_DATA, heap, heap)?;
    // If memory runs out all the same, the kernel should kill us and not a rank. A container may refuse this.
    let _ = std::fs::write(proc::path(Pid::this(), "oom_score_adj"), "1000");
    Ok(())
}

impl Child {
    fn serve(&mut self) -> io::Result<()> {
        while let Ok((Request { pid, question, without_lines }, memory)) = message::receive_request(&self.socket) {
            self.symbols.without_lines = without_lines;
            match question {
                Question::Stack(captures) => {
                    let space = open(captures.first().map_or(pid, |first| first.thread), memory, &mut self.images);
                    let stack = space.map(|mut space| threads::read(pid, &captures, &mut space, &mut self.symbols));
                    answer(&self.socket, stack)?;
                }
                Question::Glimpses(captures) => {
                    let glimpses = self.glimpser.read(pid, &captures, memory, &mut self.images, &mut self.symbols);
                    answer(&self.socket, glimpses)?;
                }
                Question::Crash(suspects) => {
                    let space = open(suspects.first().map_or(pid, |first| first.thread), memory, &mut self.images);
                    let crash = space.map(|mut space| crash::read(pid, &suspects, &mut space, &mut self.symbols));
                    answer(&self.socket, crash)?;
                }
                Question::Locate(Addresses { path, addresses }) => {
                    let image = self.images.of_file(&memory, path.as_ref());
                    let frames = addresses.into_iter().map(|address| self.symbols.caller_at(&image, address));
                    answer(&self.socket, frames.collect::<Vec<_>>())?;
                }
                Question::LeakCheck => {
                    let leak_check = self.leak_check(pid);
                    answer(&self.socket, leak_check)?;
                }
                Question::Exit => answer(&self.socket, open(pid, memory, &mut self.images).ok().and_then(find_exit))?,
                Question::Script(thread) => {
                    let space = open(pid, memory, &mut self.images).ok();
                    let script =
                        space.and_then(|mut space| python::script(&mut space, (thread != pid).then_some(thread)));
                    answer(&self.socket, script.unwrap_or_default())?;
                }
                Question::InFinalize => answer(&self.socket, self.finalize.has_entered(pid, &Memory::new(memory)))?,
            }
        }
        Ok(())
    }

    fn leak_check(&mut self, pid: Pid) -> LeakCheck {
        let mappings = Mapping::all(pid).unwrap_or_default();
        let has_library = |names: &[&str]| mappings.iter().any(|it| names.iter().any(|name| it.is_code_of(name)));
        if has_library(&["libasan", "liblsan", "libhwasan", "libclang_rt"]) {
            return LeakCheck::Yes;
        }
        let path = proc::executable(pid);
        let examine = || match Elf::program_of(pid) {
            Some(program) if program.has_leak_checker() => LeakCheck::Yes,
            Some(program) if program.export("malloc").is_none() => LeakCheck::No,
            _ => LeakCheck::Perhaps,
        };
        let in_program = match mappings.iter().find(|mapping| Some(&mapping.path) == path.as_ref()) {
            Some(program) => *self.leak_checks.entry(program.file).or_insert_with(examine),
            None => examine(),
        };
        if in_program == LeakCheck::No && has_library(&["libtcmalloc"]) { LeakCheck::Perhaps } else { in_program }
    }
}

fn open(thread: Pid, memory: File, images: &mut Images) -> Result<Space<'_>, NoStack> {
    let mappings = Mapping::all(thread).map_err(|error| permission::explain(&error))?;
    if mappings.is_empty() {
        // The process is ending.
        return Err(permission::explain(&io::Error::from_raw_os_error(libc::ESRCH)));
    }
    if permission::is_valgrind(&mappings) {
        return Err(NoStack::Valgrind);
    }
    Ok(Space::new(thread, mappings, Memory::new(memory), images))
}

fn find_exit(mut space: Space<'_>) -> Option<u64> {
    let code = space.mappings.iter().find(|mapping| mapping.is_c_library())?.range.end - 4096;
    let library = space.locate(code)?;
    Some(library.image.export("exit")?.wrapping_add(library.bias))
}

fn answer(socket: &UnixStream, answer: impl Serialize) -> io::Result<()> {
    message::send_reply(socket, &Reply::Answer(answer))
}

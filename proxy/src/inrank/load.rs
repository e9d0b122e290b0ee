//! Loading the library into one rank, which waits for the reply to its first request of PMI or PMIx meanwhile.
//!
//! We stop the thread that sleeps in that `read`, where it holds no lock of libc's. It creates a file in memory, which
//! we fill, and then it opens the file with `dlopen` and calls the library's entry point. Whatever fails, the thread
//! goes back to its `read` as it was. A rank that is to start under gdb makes the same calls at its [entry](super::entry).

use std::time::Duration;

use nix::sys::ptrace::{Options, interrupt, seize};
use rankrun_protocol::calls::Unobserved;
use rankrun_protocol::{Instant, Pid};
use tracing::debug;

use super::Request;
use super::call::Argument::{self, Number, Text};
use super::call::StoppedThread;
use super::link_map::LinkMap;
use super::shared_file::{self, SharedMemory};
use crate::sys::proc::{self, Status, SystemCall};
use crate::sys::ptrace::{self, Stop};

const LIBC: &str = "libc.so.6";
/// How long a rank may take from sending its request to sleeping, on a host that is very busy.
const SLEEP_TIMEOUT: Duration = Duration::from_secs(5);
/// How long we wait for the proxy's own tracer to let go of the thread.
const SAMPLE_TIMEOUT: Duration = Duration::from_millis(500);
const SHORTEST_RETRY: Duration = Duration::from_millis(1);

pub struct Load {
    pub pid: Pid,
    link_map: LinkMap,
    functions: Functions,
    request: Request,
    began: Instant,
    /// The rank is at its entry point, and must stay stopped when we let go.
    pub is_for_gdb: bool,
    state: State,
}

/// What a step has come to.
pub enum Progress {
    Pending,
    /// With the [`rankrun_inrank::hooks`] that are in place.
    Loaded(SharedMemory, u32),
    LeftAlone(Unobserved),
}

enum State {
    /// No thread is traced. We look for the sleeping one at this time.
    Seeking(Instant),
    Stopping {
        thread: Pid,
        sp: u64,
    },
    Calling(StoppedThread, Call),
}

enum Call {
    CreateFile,
    Open {
        fd: i32,
        memory: SharedMemory,
    },
    Start(SharedMemory),
    /// After a failure, the program must find neither the loader's message nor the descriptor.
    ClearError {
        fd: i32,
    },
    Close,
}

/// Addresses in the rank.
struct Functions {
    syscall: u64,
    dlopen: u64,
    dlopen_flags: u64,
    dlerror: Option<u64>,
}

impl Functions {
    fn find(map: &mut LinkMap) -> Option<Self> {
        /// What the public `dlopen` adds to its caller's flags.
        const RTLD_DLOPEN: u64 = 1 << 31;
        let (syscall, dlopen_flags) = (map.symbol(LIBC, "syscall")?, libc::RTLD_NOW as u64);
        for library in [LIBC, "libdl.so.2"] {
            if let Some(dlopen) = map.symbol(library, "dlopen") {
                return Some(Self { syscall, dlopen, dlopen_flags, dlerror: map.symbol(library, "dlerror") });
            }
        }
        // Before glibc 2.34, a program without libdl has only libc's private function.
        let dlopen = map.symbol(LIBC, "__libc_dlopen_mode")?;
        Some(Self { syscall, dlopen, dlopen_flags: dlopen_flags | RTLD_DLOPEN, dlerror: None })
    }
}

impl Load {
    /// `None` if the process has no glibc.
    pub fn new(pid: Pid, mut link_map: LinkMap, request: Request, now: Instant) -> Option<Self> {
        let functions = Functions::find(&mut link_map)?;
        Some(Self { pid, link_map, functions, request, began: now, is_for_gdb: false, state: State::Seeking(now) })
    }

    /// Begins loading into a rank that stands at its entry point. An error leaves it stopped there.
    pub fn at_entry(thread: StoppedThread, request: Request, now: Instant) -> Result<(Self, Progress), Unobserved> {
        let prepare = |pid| {
            check_calls_can_end(&Status::of(pid).ok_or(Unobserved::Ended)?)?;
            let link_map = LinkMap::read(pid).filter(LinkMap::has_mpi).ok_or(Unobserved::NoSharedMpi)?;
            Self::new(pid, link_map, request, now).ok_or(Unobserved::NoGlibc)
        };
        let mut load = prepare(thread.id).inspect_err(|_| let_go(&thread, true))?;
        load.is_for_gdb = true;
        let progress = load.create_file(thread);
        Ok((load, progress))
    }

    pub fn deadline(&self) -> Option<Instant> {
        if let State::Seeking(at) = self.state { Some(at) } else { None }
    }

    pub fn traced_thread(&self) -> Option<Pid> {
        match &self.state {
            State::Seeking(_) => None,
            State::Stopping { thread, .. } => Some(*thread),
            State::Calling(thread, _) => Some(thread.id),
        }
    }

    /// Call at the deadline.
    pub fn seek_thread(&mut self, now: Instant) -> Progress {
        let threads = proc::threads(self.pid);
        let Some((thread, sp)) = threads.iter().find_map(|&thread| Some((thread, self.reads_socket(thread)?))) else {
            // The sender may have been preempted between its `write` and its `read`.
            return self.retry(now);
        };
        let Some(status) = Status::of(thread) else { return Progress::LeftAlone(Unobserved::Ended) };
        if let Err(reason) = check_calls_can_end(&status) {
            return Progress::LeftAlone(reason);
        }
        if seize(thread, Options::empty()).is_err() {
            // A stack sample holds the thread only for a moment.
            if status.tracer() == Some(nix::unistd::gettid()) && now - self.began < SAMPLE_TIMEOUT {
                return self.retry(now);
            }
            return Progress::LeftAlone(Unobserved::CannotTrace);
        }
        // This fails only if the thread is ending, and then `waitpid` will report its exit.
        let _ = interrupt(thread);
        self.state = State::Stopping { thread, sp };
        Progress::Pending
    }

    /// Call at each stop of the traced thread.
    pub fn handle_stop(&mut self, stop: Stop, now: Instant) -> Progress {
        match std::mem::replace(&mut self.state, State::Seeking(now)) {
            State::Seeking(_) => Progress::Pending,
            State::Stopping { thread, sp } => match StoppedThread::at(thread, sp) {
                Some(thread) if stop == Stop::Interrupt => self.create_file(thread),
                _ => {
                    ptrace::detach(thread, stop.signal());
                    self.retry(now)
                }
            },
            State::Calling(thread, call) => match thread.result() {
                Some(result) if stop == Stop::Signal(libc::SIGSEGV) => self.handle_result(thread, call, result),
                // Signals and Ctrl-Z take their usual course in the middle of a call.
                _ => {
                    ptrace::resume(thread.id, stop, false);
                    self.state = State::Calling(thread, call);
                    Progress::Pending
                }
            },
        }
    }

    fn create_file(&mut self, thread: StoppedThread) -> Progress {
        let flags = libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING;
        let arguments = [Number(libc::SYS_memfd_create as u64), Text("rankrun"), Number(flags.into())];
        self.call(thread, Call::CreateFile, self.functions.syscall, arguments)
    }

    fn handle_result(&mut self, thread: StoppedThread, call: Call, result: u64) -> Progress {
        match call {
            Call::CreateFile if (result as i64) < 0 => {
                self.finish(&thread, Progress::LeftAlone(Unobserved::CannotLoad))
            }
            Call::CreateFile => {
                let fd = result as i32;
                match shared_file::fill(self.pid, fd, &self.request) {
                    Ok((memory, path)) => {
                        let arguments = [Text(&path), Number(self.functions.dlopen_flags), Number(0)];
                        self.call(thread, Call::Open { fd, memory }, self.functions.dlopen, arguments)
                    }
                    Err(error) => {
                        debug!(pid = %self.pid, %error, "cannot write the library");
                        self.close(thread, fd)
                    }
                }
            }
            Call::Open { fd, memory } => {
                self.link_map.forget_cached_memory();
                match (self.link_map.symbol_in(result, rankrun_inrank::ENTRY), self.functions.dlerror) {
                    (Some(entry), _) => {
                        let arguments = [fd as u64, shared_file::shared_offset(&self.request), 0].map(Number);
                        self.call(thread, Call::Start(memory), entry, arguments)
                    }
                    (None, Some(dlerror)) => self.call(thread, Call::ClearError { fd }, dlerror, [Number(0); 3]),
                    (None, None) => self.close(thread, fd),
                }
            }
            Call::Start(memory) => {
                debug!(pid = %self.pid, hooks = result as u32, request = ?self.request, "loaded the library");
                self.finish(&thread, Progress::Loaded(memory, result as u32))
            }
            Call::ClearError { fd } => self.close(thread, fd),
            Call::Close => self.finish(&thread, Progress::LeftAlone(Unobserved::CannotLoad)),
        }
    }

    fn close(&mut self, thread: StoppedThread, fd: i32) -> Progress {
        self.call(thread, Call::Close, self.functions.syscall, [libc::SYS_close as u64, fd as u64, 0].map(Number))
    }

    fn call(&mut self, thread: StoppedThread, call: Call, function: u64, arguments: [Argument<'_>; 3]) -> Progress {
        if thread.prepare_call(function, arguments).is_err() {
            return self.finish(&thread, Progress::LeftAlone(Unobserved::CannotLoad));
        }
        // Resuming as after an interrupt drops the SIGSEGV with which the last call ended.
        ptrace::resume(thread.id, Stop::Interrupt, false);
        self.state = State::Calling(thread, call);
        Progress::Pending
    }

    fn finish(&self, thread: &StoppedThread, progress: Progress) -> Progress {
        let_go(thread, self.is_for_gdb);
        progress
    }

    fn retry(&mut self, now: Instant) -> Progress {
        let waited = now - self.began;
        if waited > SLEEP_TIMEOUT {
            return Progress::LeftAlone(Unobserved::NotWaiting);
        }
        self.state = State::Seeking(now + (waited / 4).max(SHORTEST_RETRY));
        Progress::Pending
    }

    /// The thread's stack pointer, if it sleeps in reading a socket.
    fn reads_socket(&self, thread: Pid) -> Option<u64> {
        let call = SystemCall::of(thread).filter(|call| [libc::SYS_read, libc::SYS_recvfrom].contains(&call.number))?;
        let target = std::fs::read_link(proc::path(self.pid, &format!("fd/{}", call.first_argument))).ok()?;
        target.to_str()?.starts_with("socket:").then_some(call.sp)
    }
}

/// Our calls end in a SIGSEGV, at a return address that the thread has not pushed itself.
fn check_calls_can_end(status: &Status) -> Result<(), Unobserved> {
    // The kernel would change the action of a SIGSEGV that is blocked or ignored.
    if !status.accepts(libc::SIGSEGV) {
        return Err(Unobserved::BlocksSignal);
    }
    if status.field("x86_Thread_features").is_some_and(|features| features.contains("shstk")) {
        return Err(Unobserved::ShadowStack);
    }
    Ok(())
}

/// Both calls fail only if the thread has been killed.
fn let_go(thread: &StoppedThread, stays_stopped: bool) {
    let _ = thread.restore();
    ptrace::detach(thread.id, if stays_stopped { libc::SIGSTOP } else { 0 });
}

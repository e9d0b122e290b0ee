//! Under `MPI_THREAD_MULTIPLE`, any thread may yet send what another waits for, even one that has never called MPI.
//!
//! Two kinds of thread cannot: the MPI library's own helpers, and one that sleeps until another thread of its process
//! wakes it, as the idle threads of OpenMP and BLAS do.

use std::collections::{BTreeMap, HashMap};

use rankrun_protocol::Pid;
use rankrun_protocol::symbol::{Part, part_of};

use crate::sys::proc::{self, Mapping, Memory, Status, SystemCall};
use crate::sys::robust_list;

/// glibc keeps a thread's start function within this many words after the head of its list of robust mutexes.
const DESCRIPTOR_WORDS: u64 = 128;

/// How often each sleeping thread has gone to sleep, which shows if it woke between two looks.
pub type Sleepers = BTreeMap<Pid, String>;

pub struct Threads {
    pid: Pid,
    is_helper: HashMap<Pid, bool>,
}

impl Threads {
    pub fn new(pid: Pid) -> Self {
        Self { pid, is_helper: HashMap::new() }
    }

    /// The program's threads apart from the `waiting` ones, whose ids are those of its own pid namespace. `None` if any
    /// of them could act.
    pub fn sleepers(&mut self, waiting: &[u32]) -> Option<Sleepers> {
        let mut threads = Vec::new();
        for thread in proc::threads(self.pid) {
            let status = Status::of(thread)?;
            let own_id = status.field("NSpid").and_then(|ids| ids.split_whitespace().last()?.parse().ok());
            threads.push((thread, own_id.unwrap_or(thread.as_raw() as u32), status));
        }
        self.is_helper.retain(|known, _| threads.iter().any(|(thread, ..)| thread == known));
        let is_sibling = |id: u64| threads.iter().any(|&(_, own_id, _)| u64::from(own_id) == id);
        let mut sleepers = Sleepers::new();
        for (thread, _, status) in threads.iter().filter(|(_, own_id, _)| !waiting.contains(own_id)) {
            if SystemCall::of(*thread).is_some_and(|call| waits_for_sibling(&call, is_sibling)) {
                sleepers.insert(*thread, status.field("voluntary_ctxt_switches")?.to_owned());
            } else if !*self.is_helper.entry(*thread).or_insert_with(|| is_helper(self.pid, *thread) == Some(true)) {
                return None;
            }
        }
        (!threads.is_empty()).then_some(sleepers)
    }
}

/// Whether the call waits with no time limit for a private futex, or for a thread to end.
fn waits_for_sibling(call: &SystemCall, is_sibling: impl Fn(u64) -> bool) -> bool {
    let [operation, value, timeout] = call.next_arguments;
    let waits = [libc::FUTEX_WAIT, libc::FUTEX_WAIT_BITSET].contains(&(operation as i32 & libc::FUTEX_CMD_MASK));
    let is_private = operation as i32 & libc::FUTEX_PRIVATE_FLAG != 0;
    call.number == libc::SYS_futex && waits && timeout == 0 && (is_private || is_sibling(value))
}

/// Whether the thread's start function is in the MPI library, or in one of the transports under it.
fn is_helper(pid: Pid, thread: Pid) -> Option<bool> {
    let (head, mappings) = (robust_list::head(thread).filter(|_| thread != pid)?, Mapping::all(pid).ok()?);
    let mut memory = Memory::new(Memory::open(pid).ok()?);
    let mut words = (0..DESCRIPTOR_WORDS).map_while(|index| memory.word(head + 8 * index));
    let code = words.find_map(|word| mappings.iter().find(|it| it.executable && it.range.contains(&word)))?;
    // Intel MPI's providers for libfabric are named like `libtcp-fi.so`.
    Some(part_of(&code.name()) == Part::Mpi || code.name().contains("-fi.so"))
}

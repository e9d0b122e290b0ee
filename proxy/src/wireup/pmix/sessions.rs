//! Each rank's call, from its arrival until `libpmix` reports it as connected and later as finalized.
//!
//! Open MPI 5 and MPICH take a connection that fails for a sign that there is no launcher, and run on as a job of
//! one. So we never close a rank's call, and it is a failure of the rank if `libpmix` does.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use rankrun_pmi::{Process, WorldId};
use rankrun_protocol::report::Exit;
use rankrun_protocol::{Instant, Pid, Problem};

use super::calls::Call;
use super::server::Server;
use crate::sys::proc::Stat;
use crate::wireup::loopback::Peer;

/// How often we check on a call that `libpmix` has not reported yet. It takes about a millisecond for one.
const CHECK_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Sessions {
    arrived: VecDeque<Call>,
    /// The calls that were handed to `libpmix`, and that it has not reported yet.
    connecting: HashMap<Process, Connecting>,
    connected: HashMap<Process, (Peer, Option<Pid>)>,
    /// The calls that cannot be served. They stay open until their ranks have been ended.
    unserved: Vec<Call>,
    check_at: Option<Instant>,
}

struct Connecting {
    peer: Peer,
    pid: Option<Pid>,
    /// The last check found the connection closed. A process that is being killed looks like that for a moment.
    was_closed: bool,
    has_succeeded: bool,
}

impl Sessions {
    pub fn handle_call(&mut self, call: Call) {
        self.arrived.push_back(call);
    }

    pub fn keep_waiting(&mut self, call: Call) {
        self.unserved.push(call);
    }

    /// Returns the process that called.
    pub fn handle_connected(&mut self, process: Process) -> Option<Pid> {
        let Connecting { peer, pid, .. } = self.connecting.remove(&process)?;
        self.connected.insert(process, (peer, pid));
        pid
    }

    pub fn handle_exit(&mut self, process: Process, exit: Exit) {
        if let Some(connecting) = self.connecting.get_mut(&process).filter(|_| exit == Exit::Code(0)) {
            connecting.has_succeeded = true;
            self.check_at = Some(Instant::ZERO);
        }
    }

    pub fn remove(&mut self, process: Process) {
        self.connected.remove(&process);
    }

    pub fn retire(&mut self, world: WorldId) {
        self.connecting.retain(|process, _| process.world != world);
        self.connected.retain(|process, _| process.world != world);
        self.unserved.retain(|call| call.process.world != world);
    }

    /// Hands the calls that have arrived to `server`, and returns a rank that cannot be served.
    pub fn poll(&mut self, now: Instant, server: &Server) -> Option<(Process, Problem)> {
        while let Some(call) = self.arrived.pop_front() {
            let Call { process, peer, pid, .. } = call;
            if self.connected.get(&process).is_some_and(|(earlier, holder)| *holder != pid && earlier.is_connected()) {
                self.keep_waiting(call);
                return Some((process, second_program()));
            }
            // A client calls again at once when it is refused.
            if self.connecting.get(&process).is_some_and(|earlier| earlier.pid == pid && !earlier.peer.is_connected()) {
                self.keep_waiting(call);
                return Some((process, server.refusal()));
            }
            if let Err(problem) = server.hand_over(call.stream) {
                return Some((process, problem));
            }
            self.connecting.insert(process, Connecting { peer, pid, was_closed: false, has_succeeded: false });
            self.check_at.get_or_insert(now + CHECK_INTERVAL);
        }
        if self.connecting.is_empty() {
            self.check_at = None;
        }
        self.check_at.filter(|&at| at <= now)?;
        self.check_at = Some(now + CHECK_INTERVAL);
        let process = self.find_refused()?;
        self.connecting.remove(&process);
        Some((process, server.refusal()))
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.check_at
    }

    fn find_refused(&mut self) -> Option<Process> {
        if let Some((&process, _)) = self.connecting.iter().find(|(_, connecting)| connecting.has_succeeded) {
            return Some(process);
        }
        for (&process, connecting) in &mut self.connecting {
            let is_alive = connecting.pid.and_then(Stat::of).is_some_and(|stat| stat.is_alive());
            if connecting.was_closed && is_alive {
                return Some(process);
            }
            connecting.was_closed = !connecting.peer.is_connected();
        }
        None
    }
}

fn second_program() -> Problem {
    Problem::new(
        "started a second MPI program, which called the PMIx server as the same rank",
        "Start that program through mpiexec, or with the PMIX_ and OMPI_ variables removed from its environment.",
    )
}

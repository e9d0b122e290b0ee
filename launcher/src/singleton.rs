//! `-pmi_args`: a program that started without us runs `mpiexec` once it needs a process manager.
//!
//! That program is our parent, so it cannot be a rank like others. A stand-in takes its place as
//! rank 0, and copies bytes between the program's TCP port and an ordinary PMI socket.

use std::ffi::{OsStr, OsString};
use std::io::{self, BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getppid};
use rankrun_pmi::RankSet;
use rankrun_protocol::spec::Protocol;

use crate::plan::{Plan, Singleton};
use crate::terminal::Outcome;

/// The first word of the stand-in's command line.
pub const FLAG: &str = "--rankrun-stand-in";
/// How long the program gets to exit by itself. One that has called `MPI_Abort` does, with a status of its own.
const GRACE: Duration = Duration::from_secs(1);
/// MPICH 3.4 copies the world's name into a buffer that is only as long as its own `singinit_kvs_PID_0`.
const LONGEST_NAME: usize = 16;

impl Singleton {
    /// Runs `plan` with the stand-in as its program.
    pub(crate) fn serve(self, mut plan: Plan) -> Outcome {
        for segment in &mut plan.world.segments {
            // This path leads to the running build even if its file has been replaced.
            segment.program = "/proc/self/exe".into();
            segment.args = [FLAG, &self.port.to_string()].map(OsString::from).into();
        }
        // The program keeps its stdin, and the stand-in needs its socket.
        (plan.settings.stdin, plan.settings.pmi_port) = (RankSet::new(), false);
        plan.settings.protocol = Protocol::Pmi;
        // We keep the end of the name, which is its random part.
        plan.world.name.drain(..plan.world.name.len().saturating_sub(LONGEST_NAME));
        // Up to MPICH 4.0 the program gives our process id in place of its own.
        let program = Some(getppid()).filter(|parent| [*parent, Pid::this()].contains(&Pid::from_raw(self.pid as i32)));
        let outcome = crate::run::run(plan, None);
        if let Some(program) = program.filter(|_| !matches!(outcome, Ok(0))) {
            end(program);
        }
        outcome
    }
}

/// After a failure the program would wait for ever, for us or for the ranks that it spawned.
fn end(program: Pid) {
    let start = Instant::now();
    while getppid() == program {
        if start.elapsed() > GRACE {
            let _ = kill(program, Signal::SIGKILL);
            return;
        }
        std::thread::sleep(GRACE / 100);
    }
}

pub fn run_stand_in(port: &OsStr) -> Outcome {
    let port: u16 = port.to_string_lossy().parse()?;
    let mut program = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).map_err(|error| {
        format!("no program waits on port {port} ({error}); -pmi_args is for the MPI library's own use")
    })?;
    program.set_nodelay(true)?;
    program.write_all(b"cmd=singinit authtype=none\n")?;
    let mut proxy = rankrun_proxy::sys::inherited::pmi_socket()?;
    let (mut replies, mut to_program) = (proxy.try_clone()?, program.try_clone()?);
    std::thread::Builder::new().spawn(move || io::copy(&mut replies, &mut to_program))?;
    let (mut requests, mut line, mut has_finalized) = (BufReader::new(program), Vec::new(), false);
    while requests.read_until(b'\n', &mut line).is_ok_and(|length| length > 0) {
        has_finalized = line.starts_with(b"cmd=finalize");
        proxy.write_all(&line)?;
        line.clear();
    }
    // The user ran this program, so the job belongs to it. Its children would otherwise outlive a kill.
    if !has_finalized {
        return Err("the program that started this job has ended without MPI_Finalize".into());
    }
    Ok(0)
}

//! What a simulated rank does: the PMI-1 requests of an MPI start-up, and a check of each reply.

use std::time::Duration;

use rankrun_pmi::Rank;
use rankrun_protocol::spec::WorldSpec;

use crate::records::Usage;

#[derive(Clone, Copy, Debug)]
pub struct Program {
    /// The length of the one value that each rank puts.
    pub value: usize,
    /// Whether a rank gets the values of ranks anywhere, and not those of its two neighbours.
    pub random_peers: bool,
    /// The time between the exchange and `MPI_Finalize`.
    pub compute: Duration,
    /// Ranks wait for each other inside the MPI library, so the proxy sees no barrier.
    pub waits_in_library: bool,
    /// `MPI_Finalize` waits for no other rank.
    pub ends_alone: bool,
    /// This rank exits with 0 before `MPI_Init`.
    pub never_initializes: Option<Rank>,
    pub on_signal: OnSignal,
    /// The program runs under a script, which exits with 0 this long after it.
    pub script: Option<Duration>,
    /// Its MPI calls, which only `--check` sees.
    pub usage: Usage,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OnSignal {
    Die,
    #[cfg_attr(not(test), expect(dead_code, reason = "only the tests send signals"))]
    Handle,
    Ignore,
}

pub enum Step {
    Ask { request: String, expected: String },
    Compute(Duration),
    Skip,
    Exit,
}

impl Default for Program {
    fn default() -> Self {
        Self {
            value: 128,
            random_peers: false,
            compute: Duration::ZERO,
            waits_in_library: false,
            ends_alone: false,
            never_initializes: None,
            on_signal: OnSignal::Die,
            script: None,
            usage: Usage::default(),
        }
    }
}

impl Program {
    pub fn step(&self, world: &WorldSpec, Rank(rank): Rank, index: usize, random: &mut fastrand::Rng) -> Step {
        let ask =
            |request: &str, expected: &str| Step::Ask { request: format!("{request}\n"), expected: expected.into() };
        let (name, size) = (&world.name, world.segments[0].count);
        let mut get = |neighbour: u32| {
            let peer = if self.random_peers { random.u32(..size) } else { neighbour % size };
            ask(&format!("cmd=get kvsname={name} key=card-{peer}"), &self.value_of(peer))
        };
        match index {
            0 if self.never_initializes == Some(Rank(rank)) => Step::Exit,
            0 => ask("cmd=init pmi_version=1 pmi_subversion=1", "rc=0"),
            1 => ask("cmd=get_maxes", "cmd=maxes"),
            2 => ask("cmd=get_my_kvsname", name),
            3 => ask(&format!("cmd=get kvsname={name} key=PMI_process_mapping"), "cmd=get_result"),
            4 => ask(&format!("cmd=put kvsname={name} key=card-{rank} {}", self.value_of(rank)), "rc=0"),
            9 if self.ends_alone => Step::Skip,
            5 | 9 => ask("cmd=barrier_in", "cmd=barrier_out"),
            6 => get(rank + size - 1),
            7 => get(rank + 1),
            8 => Step::Compute(self.compute),
            10 => ask("cmd=finalize", "cmd=finalize_ack"),
            _ => Step::Exit,
        }
    }

    /// The MPI call that makes the request of that step.
    pub fn call_at(index: usize) -> &'static str {
        if index < 8 { "MPI_Init" } else { "MPI_Finalize" }
    }

    fn value_of(&self, rank: u32) -> String {
        format!("value={:0width$X}", rank.wrapping_add(1).wrapping_mul(0x9E37_79B1), width = self.value)
    }
}

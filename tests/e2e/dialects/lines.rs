//! The command lines of the differential test. `P` stands for the program, and leading `NAME=VALUE` are variables.

use std::hash::{DefaultHasher, Hash, Hasher};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peer {
    OpenMpi4,
    OpenMpi5,
    Intel,
}

impl Peer {
    pub fn library(self) -> &'static str {
        ["openmpi", "openmpi-5", "intel"][self as usize]
    }

    pub fn dialect(self) -> &'static str {
        ["openmpi4", "openmpi5", "intel"][self as usize]
    }
}

/// These rest on the hosts' own cores, and their ranks are really bound.
pub fn on_real_hardware(peer: Peer) -> &'static [&'static str] {
    match peer {
        Peer::OpenMpi4 | Peer::OpenMpi5 => &["-hostfile bare -np 2 P"],
        Peer::Intel => &["-f bare -ppn 1 P"],
    }
}

/// The forms that sites' guides and tools use.
pub fn from_the_field(peer: Peer) -> &'static [&'static str] {
    match peer {
        Peer::OpenMpi4 => &[
            "-np 1 -x A=0 -x B=0 P : -np 1 -x A=1 -wdir /usr P",
            "-np 4 -H node1:2,node2:2 -bind-to none -map-by slot -x A=1 -mca pml ob1 -mca btl ^openib P",
            "OMPI_MCA_orte_default_hostfile=slots P",
            "-hostfile bare --map-by ppr:2:socket:PE=2 P",
            "-hostfile repeats -npernode 1 P",
            "--rankfile ranks P",
            "--app app",
            "--tune tune -np 3 P",
        ],
        Peer::OpenMpi5 => &[
            "-np 1 -x A=0 -x B=0 P : -np 1 -x A=1 -wdir /usr P",
            "PRTE_MCA_prte_default_hostfile=slots P",
            "-hostfile bare -N 2 -np 3 P",
            "-hostfile bare --map-by slot:PE=3 -np 4 P",
            "-hostfile bare --map-by rankfile:file=ranks P",
            "-hostfile repeats --map-by seq P",
            "--app app",
        ],
        Peer::Intel => &[
            "I_MPI_HYDRA_HOST_FILE=counts I_MPI_PERHOST=2 -n 4 P",
            "-machinefile counts -ppn 1 P",
            "-genv I_MPI_PIN_DOMAIN omp -genv OMP_NUM_THREADS 4 -hosts node1,node2 -ppn 2 P",
            "I_MPI_PIN_DOMAIN=[0x3,0xf0] -n 2 P",
            "-rr -hosts node1,node2 -n 1 -env A 1 P : -n 2 -genv B 2 P",
            "I_MPI_PIN_PROCESSOR_LIST=0,3,5-6 -n 5 P",
            "I_MPI_PIN_PROCESSOR_LIST=allcores -n 4 P",
            "I_MPI_PIN_PROCESSOR_EXCLUDE_LIST=0,8,4,12 -n 2 P",
            "I_MPI_PIN_DOMAIN=core I_MPI_PIN_ORDER=scatter -n 5 P",
            "I_MPI_PIN_CELL=core -n 4 P",
            "-configfile config",
        ],
    }
}

/// Leaves out what the manual's table of differences explains.
pub fn generate(peer: Peer, seed: u64) -> String {
    let mut draws = 0;
    let mut pick = |choices: &[&'static str]| {
        draws += 1;
        let mut hasher = DefaultHasher::new();
        (seed, draws).hash(&mut hasher);
        choices[hasher.finish() as usize % choices.len()]
    };
    let words = match peer {
        Peer::Intel => intel(&mut pick),
        _ => open_mpi(peer, &mut pick),
    };
    words.join(" ").split_whitespace().collect::<Vec<_>>().join(" ")
}

type Pick<'a> = &'a mut dyn FnMut(&[&'static str]) -> &'static str;

#[rustfmt::skip]
fn open_mpi(peer: Peer, pick: Pick) -> Vec<&'static str> {
    let hosts = pick(&[
        "", "-hostfile bare", "-hostfile slots", "-hostfile wide", "-hostfile repeats", "-hostfile login",
        "-H node1:4,node2:4", "-H node2,node1,node2", "-H node1:2,node0:3",
    ]);
    let mapping = pick(&[
        "", "", "", "--map-by slot", "--map-by node", "--map-by core", "--map-by socket", "--map-by numa",
        "--map-by L3cache", "--map-by hwthread", "--map-by socket:span", "--map-by ppr:1:socket", "--map-by ppr:2:socket",
        "--map-by ppr:2:node", "--map-by ppr:1:numa", "--map-by ppr:1:socket:PE=3", "--map-by ppr:2:node:PE=2",
        "--map-by socket:PE=2", "--map-by slot:PE=2", "--map-by node:PE=2", "-N 1", "-npernode 2", "--npersocket 1",
        "--cpus-per-proc 2",
    ]);
    let binding = pick(&["", "", "", "--bind-to none", "--bind-to core", "--bind-to socket", "--bind-to numa", "--bind-to hwthread"]);
    let ranking = match peer {
        Peer::OpenMpi4 => pick(&["", "", "", "", "--rank-by slot", "--rank-by node", "--rank-by core", "--rank-by socket"]),
        _ => pick(&["", "", "", "", "--rank-by slot", "--rank-by node", "--rank-by fill", "--rank-by span"]),
    };
    let other = pick(&["", "", "", "--use-hwthread-cpus", "--oversubscribe", "-x A=1"]);
    let programs = pick(&["P", "-np 1 P", "-np 2 P", "-np 3 P", "-np 4 P", "-np 5 P", "-np 7 P", "-np 1 P : -np 2 -x B=2 P"]);
    let ignores_slots = peer == Peer::OpenMpi5 && !hosts.is_empty() && other == "--oversubscribe";
    match programs {
        "P" if mapping.ends_with("ppr:1:numa") => vec![hosts, mapping, binding, ranking, "-np 2 P"],
        _ if programs.contains(':') && peer == Peer::OpenMpi5 => vec!["-hostfile slots", programs],
        _ if programs.contains(':') => vec![hosts, binding, programs],
        _ if ignores_slots => vec![hosts, "--map-by slot", binding, ranking, other, programs],
        _ => vec![hosts, mapping, binding, ranking, other, programs],
    }
}

#[rustfmt::skip]
fn intel(pick: Pick) -> Vec<&'static str> {
    let pinning = pick(&[
        "", "", "", "I_MPI_PIN=0", "I_MPI_PIN_DOMAIN=auto", "I_MPI_PIN_DOMAIN=core", "I_MPI_PIN_DOMAIN=socket",
        "I_MPI_PIN_DOMAIN=numa", "I_MPI_PIN_DOMAIN=node", "I_MPI_PIN_DOMAIN=cache3", "I_MPI_PIN_DOMAIN=2",
        "I_MPI_PIN_DOMAIN=4", "I_MPI_PIN_DOMAIN=omp", "I_MPI_PIN_DOMAIN=omp OMP_NUM_THREADS=2",
    ]);
    let order = pick(&[
        "", "I_MPI_PIN_ORDER=compact", "I_MPI_PIN_ORDER=bunch", "I_MPI_PIN_ORDER=spread",
        "I_MPI_PIN_ORDER=scatter",
    ]);
    // Intel counts the real cores of this machine, and not the described ones, so every line gives a number.
    let hosts = pick(&[
        "-ppn 8", "-f bare -ppn 3", "-f repeats -ppn 1", "-f counts -ppn 2", "-machinefile counts", "-machinefile repeats",
        "-hosts node2,node1 -perhost 4", "-hosts node1,node1,node2 -grr 2", "I_MPI_PERHOST=5 -hosts node1,node0",
    ]);
    let programs = pick(&["P", "-n 1 P", "-n 2 P", "-n 3 P", "-n 4 P", "-n 6 P", "-n 9 P", "-n 1 -env A 1 P : -n 4 P"]);
    let has_small_domains = ["=core", "=2"].iter().any(|end| pinning.ends_with(end));
    vec![pinning, if has_small_domains { order } else { "" }, hosts, programs]
}

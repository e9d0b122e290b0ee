//! Every option, once. The scanner, the variables, help, the man page and completions all read this table.

/// One option. Its spellings are matched without regard to case or to the number of dashes.
#[derive(Debug)]
pub struct Definition {
    pub key: Key,
    /// The usual spelling first.
    pub names: &'static [&'static str],
    /// What help calls its values. There is one for each word that it takes.
    pub values: &'static [&'static str],
    /// The only values that it takes, if they are few.
    pub choices: &'static [&'static str],
    /// Variables that stand for it; the first that is set wins.
    pub variables: &'static [&'static str],
    pub per_segment: bool,
    pub repeat: Repeat,
    pub group: Group,
    /// The first line is the summary.
    pub help: &'static str,
}

/// What it means to give an option twice in one place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Repeat {
    Never,
    /// Harmless if the value is the same.
    Same,
    LastWins,
    /// Each one counts.
    Adds,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Group {
    Ranks,
    Hosts,
    Launch,
    Environment,
    Output,
    Binding,
    Library,
    Diagnosis,
    General,
    OpenMpi,
}

impl Group {
    pub fn title(self) -> &'static str {
        match self {
            Self::Ranks => "Ranks and placement",
            Self::Hosts => "Hosts",
            Self::Launch => "Reaching hosts",
            Self::Environment => "Environment",
            Self::Output => "Input and output",
            Self::Binding => "Binding",
            Self::Library => "The MPI library",
            Self::Diagnosis => "Failures and debugging",
            Self::General => "General",
            Self::OpenMpi => "Spellings of other launchers",
        }
    }
}

/// Options that answer the same question. In one place they conflict; from two places, the nearer one wins.
const RIVALS: &[&[Key]] = &[
    &[Key::Hosts, Key::HostFile],
    &[Key::EnvAll, Key::EnvNone, Key::EnvList],
    &[Key::GenvAll, Key::GenvNone, Key::GenvList],
    &[Key::Label, Key::Prefix],
    &[Key::EnableX, Key::DisableX],
    &[Key::Propagate, Key::NoPropagate],
    &[Key::Cleanup, Key::NoCleanup],
    &[Key::Pty, Key::NoPty],
];

impl Key {
    pub fn definition(self) -> &'static Definition {
        &OPTIONS[self as usize]
    }

    /// Whether the two are one option, or rivals.
    pub fn competes_with(self, other: Self) -> bool {
        self == other || RIVALS.iter().any(|rivals| rivals.contains(&self) && rivals.contains(&other))
    }
}

impl Definition {
    pub fn named(name: &str) -> Option<&'static Self> {
        let matches = |spelling: &&str| spelling.trim_start_matches('-').eq_ignore_ascii_case(name);
        OPTIONS.iter().find(|option| option.names.iter().any(matches))
    }
}

macro_rules! options {
    ($($group:ident { $($key:ident $names:tt $values:tt $help:literal $({ $($field:ident: $value:expr),* })?;)* })*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Key { $($($key,)*)* }

        pub static OPTIONS: &[Definition] = &[$($(
            Definition {
                $($($field: $value,)*)?
                ..Definition {
                    key: Key::$key,
                    names: &$names,
                    values: &$values,
                    choices: &[],
                    variables: &[],
                    per_segment: false,
                    repeat: Repeat::Same,
                    group: Group::$group,
                    help: $help,
                }
            },
        )*)*];
    };
}

use Repeat::{Adds, LastWins, Never};

options! {
    Ranks {
        Count ["-n", "-np", "-c"] ["COUNT"]
            "Ranks in this segment\nThe default is the sum of the hosts' slots, which is 1 without a host list."
            { per_segment: true };
        PerNode ["-ppn", "-npernode"] ["COUNT"] "Give every host this many slots";
        RankMap ["-rankmap"] ["MAP"]
            "The host of each rank, by its index in the list, such as 0,2,2,1\n\
             (FIRST,HOSTS,EACH) gives EACH ranks to HOSTS hosts from FIRST on, and [ITEMS]xN repeats. \
             A map that is too short starts over. It does not set the number of ranks."
            { repeat: LastWins };
        Order ["-order-nodes"] ["ORDER"] "Sort the hosts by their slots"
            { repeat: LastWins, choices: &["ascending", "up", "descending", "down"] };
        Directory ["-wdir", "-wd"] ["DIR"]
            "Working directory of this segment\nThe default is the launcher's, on every host."
            { per_segment: true, repeat: Never };
    }
    Hosts {
        Hosts ["-hosts", "-host", "-hostlist", "-machine", "-machines", "-machinelist"] ["HOSTS"]
            "Hosts and their slots, such as a:2,b,n[01-16]:4\n\
             Given once, it holds for the whole job. Given in several segments, each runs on its own hosts."
            { per_segment: true, repeat: Never };
        HostFile ["-f", "-hostfile", "-machinefile"] ["FILE"]
            "Read the hosts from a file\nEach line is NAME[:SLOTS] [slots=N] [user=NAME] [binding=SPEC]."
            { per_segment: true, repeat: Never, variables: &["HYDRA_HOST_FILE"] };
        SkipLaunchNode ["-skip-launch-node", "-nolocal"] [] "Drop this machine from the hosts";
        Scheduler ["-rmk"] ["NAME"]
            "The batch system whose allocation gives the hosts\nIt is detected by default; user means none."
            { repeat: Never, variables: &["HYDRA_RMK"],
              choices: &["user", "slurm", "ll", "lsf", "sge", "pbs", "cobalt"] };
    }
    Launch {
        Launcher ["-launcher", "-bootstrap"] ["NAME"]
            "How to reach a host\nThe default is the batch system's own way, or else ssh. \
             fork makes every host a process on this machine, and quic uses the daemons of rankrun daemon start."
            { repeat: Never, variables: &["HYDRA_LAUNCHER", "HYDRA_BOOTSTRAP"],
              choices: &crate::launchers::NAMES };
        LauncherProgram ["-launcher-exec", "-bootstrap-exec"] ["PROGRAM"] "Run this in place of ssh, srun and their like"
            { repeat: Never, variables: &["HYDRA_LAUNCHER_EXEC", "HYDRA_BOOTSTRAP_EXEC"] };
        EnableX ["-enable-x"] [] "Forward X11, through the system's ssh -X";
        DisableX ["-disable-x"] [] "Do not forward X11 (the default)";
        Localhost ["-localhost"] ["NAME"] "The address at which proxies call back, under slurm and manual"
            { repeat: Never };
        Interface ["-iface"] ["INTERFACE"] "The network interface for call-backs and for MPICH's TCP traffic"
            { repeat: Never, variables: &["HYDRA_IFACE"] };
        HybridHosts ["-hybrid-hosts"] []
            "The hosts share no paths with this one\n\
             rankrun is looked for on their PATH, and ranks start in the login directory unless -wdir is given.";
        Fanout ["--fanout"] ["COUNT"] "Children per node of the launch tree (32)" { variables: &["RANKRUN_FANOUT"] };
        Stage ["--stage"] ["FILE"] "Copy a file, such as the program, to every host for this job"
            { repeat: Adds, variables: &["RANKRUN_STAGE"] };
        LinkTimeout ["--link-timeout"] ["SECS"] "End the job when a host has been silent this long (600)"
            { variables: &["RANKRUN_LINK_TIMEOUT"] };
        NoDaemons ["--no-daemons"] [] "Refuse to start or use daemons\nNo option or variable turns this off again."
            { variables: &["RANKRUN_NO_DAEMONS"] };
        NoSelfCopy ["--no-self-copy"] []
            "Never send rankrun to a host that lacks it\nNo option or variable turns this off again."
            { variables: &["RANKRUN_NO_SELF_COPY"] };
    }
    Environment {
        Genv ["-genv"] ["NAME", "VALUE"] "Set a variable for all ranks; also NAME=VALUE" { repeat: Adds };
        Env ["-env"] ["NAME", "VALUE"] "Set a variable for this segment; also NAME=VALUE"
            { per_segment: true, repeat: Adds };
        GenvAll ["-genvall"] [] "Pass on the whole environment (the default)" { repeat: Never };
        GenvNone ["-genvnone"] []
            "Pass on none of the environment\nRanks keep what a login has, such as PATH and HOME." { repeat: Never };
        GenvList ["-genvlist"] ["NAMES"] "Pass on only these variables, such as A,B" { repeat: Never };
        EnvAll ["-envall"] [] "-genvall for this segment" { per_segment: true, repeat: Never };
        EnvNone ["-envnone"] [] "-genvnone for this segment" { per_segment: true, repeat: Never };
        EnvList ["-envlist"] ["NAMES"] "-genvlist for this segment" { per_segment: true, repeat: Never };
    }
    Output {
        Label ["-l", "-prepend-rank", "-tag-output"] [] "Start each line with its rank" { repeat: Never };
        Prefix ["-prepend-pattern"] ["PATTERN"]
            "Start each line with this\n%r is the rank, %g the world, %p the node's index, %h its name, \
             %t the seconds since the start, and %% a percent sign."
            { repeat: Never };
        StdoutFile ["-outfile-pattern", "-outfile"] ["PATTERN"]
            "Send stdout to files, such as out.%r\nThe codes are those of -prepend-pattern." { repeat: Never };
        StderrFile ["-errfile-pattern", "-errfile"] ["PATTERN"]
            "Send stderr to files, such as err.%r\nThe codes are those of -prepend-pattern." { repeat: Never };
        OutputFrom ["-output-from"] ["RANKS"] "Discard the output of every other rank";
        OutputDirectory ["--output-dir"] ["DIR"] "Keep each rank's streams in files as well"
            { variables: &["RANKRUN_OUTPUT_DIR"] };
        Fold ["--fold"] [] "Print equal lines from many ranks once, under their rank set"
            { variables: &["RANKRUN_FOLD"] };
        Timestamps ["--timestamps", "--timestamp-output"] [] "Start each line with the time"
            { variables: &["RANKRUN_TIMESTAMPS"] };
        Stdin ["--stdin"] ["RANKS"] "Who reads stdin: a set such as 0,4-7, all or none (0)"
            { variables: &["RANKRUN_STDIN"] };
        Pty ["--pty"] []
            "Make the ranks' stdout a terminal, so that printf shows at once\nThis is the default when ours is one."
            { variables: &["RANKRUN_PTY"] };
        NoPty ["--no-pty"] [] "Make the ranks' stdout a pipe" { variables: &["RANKRUN_NO_PTY"] };
        Events ["--events"] ["FILE"] "Write the job's events as JSON Lines" { variables: &["RANKRUN_EVENTS"] };
    }
    Binding {
        BindTo ["-bind-to", "-binding"] ["SPEC"]
            "Bind each rank to CPUs, such as core, socket, numa, core:2, rr or user:0+2,1-3\nThe default is none."
            { repeat: Never, variables: &["HYDRA_BINDING"] };
        MapBy ["-map-by"] ["SPEC"]
            "Spread a host's ranks over these objects, such as socket\n\
             Open MPI's node, slot and ppr:N:node choose the host of each rank instead."
            { repeat: Never, variables: &["HYDRA_MAPPING"] };
        Membind ["-membind"] ["POLICY"] "Memory policy: none, firsttouch, nexttouch, bind:NODES or interleave:NODES"
            { repeat: Never, variables: &["HYDRA_MEMBIND"] };
        ReportBindings ["-report-bindings"] [] "Print each bound rank's CPUs" { variables: &["HYDRA_TOPO_DEBUG"] };
        Gpus ["-gpus-per-proc", "-g"] ["COUNT"] "GPUs for each rank, or AUTO to assign none";
        GpuTiles ["-gpu-subdevs-per-proc"] ["COUNT"] "Intel GPU tiles for each rank, or AUTO";
        Topolib ["-topolib"] ["NAME"] "No effect: there is one source of topology"
            { repeat: Never, variables: &["HYDRA_TOPOLIB"], choices: &["hwloc"] };
    }
    Library {
        Yield ["--yield"] [] "Make waiting ranks give up the processor\nThis is the default on a host with more ranks than CPUs."
            { variables: &["RANKRUN_YIELD"] };
        NoTuning ["--no-tuning"] [] "Neither make crowded ranks yield, nor shorten the MPI library's start"
            { variables: &["RANKRUN_NO_TUNING"] };
        Protocol ["--pmi"] ["PROTOCOL"] "The start-up protocol to serve\nauto, the default, offers both unless the program links MPICH."
            { variables: &["RANKRUN_PMI"], choices: &["auto", "pmi", "pmix"] };
        PmiPort ["-pmi-port"] [] "Give ranks PMI_PORT in place of PMI_FD, for wrappers that close descriptors";
        Universe ["-usize"] ["SIZE"] "MPI_UNIVERSE_SIZE: a count, SYSTEM for the sum of the slots, or INFINITE"
            { variables: &["MPIEXEC_UNIVERSE_SIZE"] };
        MemoryKinds ["-memory-alloc-kinds"] ["KINDS"] "The memory kinds that the library is asked to support"
            { repeat: Never };
        Nameserver ["-nameserver"] ["HOST[:PORT]"] "Publish and look up names at this server (port 6392)"
            { repeat: Never };
        Propagate ["-enable-hostname-propagation"] [] "Tell the library its host's name as listed (the default)"
            { variables: &["HYDRA_HOSTNAME_PROPAGATION"] };
        NoPropagate ["-disable-hostname-propagation"] [] "Let the library find its host's name itself";
        Singleton ["-pmi_args"] ["PORT", "INTERFACE", "KEY", "PID"]
            "Serve a program that was started without mpiexec\nThe library passes this itself, when it needs to spawn."
            { repeat: Never };
    }
    Diagnosis {
        Timeout ["--timeout"] ["SECS"] "End the job after this long, and say where the ranks were\n0 is no limit."
            { variables: &["RANKRUN_TIMEOUT", "MPIEXEC_TIMEOUT"] };
        HangAfter ["--hang-after"] ["SECS"] "Diagnose and end a job whose ranks have all waited in MPI this long"
            { variables: &["RANKRUN_HANG_AFTER"] };
        Backtrace ["--backtrace"] [] "Report a crashed rank's stack" { variables: &["RANKRUN_BACKTRACE"] };
        Wrap ["--wrap"] ["RANKS:COMMAND"]
            "Run these ranks under a tool, such as '2:valgrind -q'\n\
             Quotes group the command's words. %r is the rank and %h its host."
            { repeat: Adds, variables: &["RANKRUN_WRAP"] };
        Gdb ["--gdb"] [] "Stop every rank at main, and open the debugger console" { variables: &["RANKRUN_GDB"] };
        GdbRanks ["--gdb-ranks"] ["RANKS"] "As --gdb, for these ranks only" { variables: &["RANKRUN_GDB_RANKS"] };
        GdbOnCrash ["--gdb-on-crash"] [] "Open the debugger console when a rank crashes"
            { variables: &["RANKRUN_GDB_ON_CRASH"] };
        Cleanup ["-enable-auto-cleanup"] [] "End the job when a rank dies (the default)";
        NoCleanup ["-disable-auto-cleanup", "-dac"] [] "Keep the other ranks running when one dies, and send them SIGUSR1";
        AllExitCodes ["-print-all-exitcodes"] [] "Print every rank's wait status at the end";
        Profile ["-profile"] [] "Print the number of PMI calls at the end";
        Verbose ["-v", "-verbose", "-debug"] [] "Print the plan and a trace on stderr, as RANKRUN_LOG=debug does"
            { repeat: LastWins, variables: &["HYDRA_DEBUG"] };
    }
    General {
        DryRun ["--dry-run"] [] "Print hosts, placement and binding, and start nothing"
            { variables: &["RANKRUN_DRY_RUN"] };
        ConfigFile ["-configfile", "-app"] ["FILE"]
            "Read options and segments from a file\n\
             The default is HYDRA_CONFIG_FILE, else ~/.mpiexec.hydra.conf, else /etc/mpiexec.hydra.conf."
            { repeat: Never };
        Demux ["-demux"] ["NAME"] "No effect: waiting is always done with epoll"
            { repeat: Never, choices: &["poll", "select"] };
        Help ["-h", "-help"] [] "Print this help; after an option, that option's help";
        Version ["--version", "-info"] [] "Print the version";
    }
    OpenMpi {
        Export ["-x"] ["NAME[=VALUE]"] "Pass on a variable, or set it, for all ranks" { repeat: Adds };
        Mca ["--mca", "--gmca"] ["NAME", "VALUE"] "Set OMPI_MCA_NAME for all ranks" { repeat: Adds };
        Oversubscribe ["--oversubscribe"] [] "No effect: more ranks than slots are always allowed";
        AllowRoot ["--allow-run-as-root"] [] "No effect: root is always allowed";
    }
}

/// Variables that no option stands for.
pub const OTHER_VARIABLES: &[(&str, &str)] = &[
    ("RANKRUN_LOG", "A tracing filter, such as debug, for the launcher and every proxy."),
    ("RANKRUN_SITE_FILE", "A file of site defaults, which come before those of /etc/rankrun.conf."),
    ("HYDRA_CONFIG_FILE", "The configuration file, if it can be read."),
    ("HYDRA_ENV", "all is -genvall; any other value is -genvnone."),
    ("HYDRA_LAUNCHER_EXTRA_ARGS", "More arguments for ssh, srun and their like, separated by spaces."),
    ("HYDRA_LAUNCHER_AUTOFORK", "When off, this machine too is reached through the launcher."),
    ("MPIEXEC_PORT_RANGE", "LOW:HIGH, the ports at which proxies may call back. MPICH's other spellings work too."),
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_spelling_means_two_options() {
        for option in OPTIONS {
            for name in option.names {
                assert_eq!(Definition::named(name.trim_start_matches('-')).unwrap().key, option.key, "{name}");
            }
        }
    }
}

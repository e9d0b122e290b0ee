//! Every option, once. The scanner, the variables, help, the man page and completions all read this table.

use super::classes::Group;
use super::classes::Repeat::{self, Adds, LastWins, Never};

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
    /// Open MPI's MCA parameters and Intel MPI's variables that stand for it.
    pub parameters: &'static [&'static str],
    pub per_segment: bool,
    pub repeat: Repeat,
    pub group: Group,
    /// The first line is the summary.
    pub help: &'static str,
}

/// Options that answer the same question. In one place they conflict; from two places, the nearer one wins.
const RIVALS: &[&[Key]] = &[
    &[Key::Hosts, Key::HostFile],
    &[Key::EnvAll, Key::EnvNone, Key::EnvList],
    &[Key::GenvAll, Key::GenvNone, Key::GenvList],
    &[Key::Label, Key::Prefix, Key::TagOutput],
    &[Key::OutputDirectory, Key::OutputTree, Key::OutputFiles],
    &[Key::Oversubscribe, Key::NoOversubscribe],
    &[Key::EnableX, Key::DisableX],
    &[Key::Propagate, Key::NoPropagate],
    &[Key::Cleanup, Key::NoCleanup],
    &[Key::Pty, Key::NoPty],
    &[Key::Backtrace, Key::NoBacktrace],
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
    /// The option, and its spelling, that `name` is without its dashes.
    pub fn named(name: &str) -> Option<(&'static Self, &'static str)> {
        let matches = |spelling: &&str| spelling.trim_start_matches('-').eq_ignore_ascii_case(name);
        OPTIONS.iter().find_map(|option| Some((option, option.names.iter().copied().find(matches)?)))
    }
}

macro_rules! options {
    ($($group:ident { $($key:ident $names:tt $values:tt $help:literal $({ $($field:ident: $value:expr),* })?;)* })*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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
                    parameters: &[],
                    per_segment: false,
                    repeat: Repeat::Same,
                    group: Group::$group,
                    help: $help,
                }
            },
        )*)*];
    };
}

options! {
    Ranks {
        Count ["-n", "-np", "-c"] ["COUNT"]
            "Ranks in this segment\nThe default is the sum of the hosts' slots, which in Hydra's dialect is 1 without a host list."
            { per_segment: true };
        PerNode ["-ppn", "-perhost", "-grr"] ["COUNT"] "Give every host this many slots"
            { parameters: &["I_MPI_PERHOST"] };
        RankMap ["-rankmap"] ["MAP"]
            "The host of each rank, by its index in the list, such as 0,2,2,1\n\
             (FIRST,HOSTS,EACH) gives EACH ranks to HOSTS hosts from FIRST on, and [ITEMS]xN repeats. \
             A map that is too short starts over. It does not set the number of ranks."
            { repeat: LastWins };
        Order ["-order-nodes"] ["ORDER"] "Sort the hosts by their slots"
            { repeat: LastWins, choices: &["ascending", "up", "descending", "down"] };
        Directory ["-wdir", "-wd", "-gwdir"] ["DIR"]
            "Working directory of this segment\nThe default is the launcher's, on every host."
            { per_segment: true, repeat: Never };
    }
    Hosts {
        Hosts ["-hosts", "-host", "-hostlist", "-machine", "-machines", "-machinelist", "-hosts-group"] ["HOSTS"]
            "Hosts and their slots, such as a:2,b,n[01-16]:4\n\
             Given once, it holds for the whole job. Given in several segments, each runs on its own hosts."
            { per_segment: true, repeat: Never,
              parameters: &["orte_default_dash_host", "prte_default_dash_host", "I_MPI_HYDRA_HOSTS_GROUP"] };
        HostFile ["-f", "-hostfile", "-machinefile"] ["FILE"]
            "Read the hosts from a file\nEach line is NAME[:SLOTS] [slots=N] [user=NAME] [binding=SPEC]."
            { per_segment: true, repeat: Never, variables: &["HYDRA_HOST_FILE"],
              parameters: &["I_MPI_HYDRA_HOST_FILE"] };
        SkipLaunchNode ["-skip-launch-node", "-nolocal"] [] "Drop this machine from the hosts"
            { parameters: &["rmaps_base_no_schedule_local"] };
        Scheduler ["-rmk"] ["NAME"]
            "The batch system whose allocation gives the hosts\nIt is detected by default; user means none."
            { repeat: Never, variables: &["HYDRA_RMK"],
              choices: &["user", "slurm", "ll", "lsf", "sge", "pbs", "cobalt"],
              parameters: &["I_MPI_HYDRA_RMK"] };
    }
    Launch {
        Launcher ["-launcher", "-bootstrap"] ["NAME"]
            "How to reach a host\nThe default is the batch system's own way, or else ssh. \
             fork makes every host a process on this machine, and quic uses the daemons of rankrun daemon start."
            { repeat: Never, variables: &["HYDRA_LAUNCHER", "HYDRA_BOOTSTRAP"],
              choices: &crate::launchers::NAMES,
              parameters: &["plm", "I_MPI_HYDRA_BOOTSTRAP"] };
        LauncherProgram ["-launcher-exec", "-bootstrap-exec", "-rsh", "-r"] ["PROGRAM"] "Run this in place of ssh, srun and their like"
            { repeat: Never, variables: &["HYDRA_LAUNCHER_EXEC", "HYDRA_BOOTSTRAP_EXEC"],
              parameters: &["I_MPI_HYDRA_BOOTSTRAP_EXEC"] };
        LauncherArgs ["-launcher-exec-args", "-bootstrap-exec-args"] ["WORDS"]
            "More arguments for ssh, srun and their like, such as '-p 2222'"
            { repeat: Never, variables: &["HYDRA_LAUNCHER_EXTRA_ARGS", "HYDRA_LAUNCH_EXTRA_ARGS"],
              parameters: &["I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS"] };
        EnableX ["-enable-x"] [] "Forward X11, through the system's ssh -X";
        DisableX ["-disable-x"] [] "Do not forward X11 (the default)";
        Localhost ["-localhost"] ["NAME"] "The address at which proxies call back, under slurm and manual"
            { repeat: Never };
        Interface ["-iface"] ["INTERFACE"] "The network interface for call-backs and for MPICH's TCP traffic"
            { repeat: Never, variables: &["HYDRA_IFACE"],
              parameters: &["I_MPI_HYDRA_IFACE"] };
        HybridHosts ["-hybrid-hosts"] []
            "The hosts share no paths with this one\n\
             rankrun is looked for on their PATH, and ranks start in the login directory unless -wdir is given.";
        Fanout ["--fanout", "-tree-width"] ["COUNT"] "Children per node of the launch tree (32, or fewer in a huge job)"
            { variables: &["RANKRUN_FANOUT"] };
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
        Label ["-l", "-prepend-rank"] [] "Start each line with its rank" { repeat: Never };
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
        Timestamps ["--timestamps", "--timestamp-output", "-prepend-timestamp"] [] "Start each line with the time"
            { variables: &["RANKRUN_TIMESTAMPS"],
              parameters: &["orte_timestamp_output"] };
        Stdin ["--stdin", "-s"] ["RANKS"] "Who reads stdin: a set such as 0,4-7, all or none (0)"
            { variables: &["RANKRUN_STDIN"] };
        Pty ["--pty"] []
            "Make the ranks' stdout a terminal, so that printf shows at once\nThis is the default when ours is one."
            { variables: &["RANKRUN_PTY"] };
        NoPty ["--no-pty"] [] "Make the ranks' stdout a pipe" { variables: &["RANKRUN_NO_PTY"] };
        Events ["--events"] ["FILE"] "Write the job's events as JSON Lines" { variables: &["RANKRUN_EVENTS"] };
        Report ["--report"] ["FILE"] "Write the job as one HTML page\nIts MPI calls are timed for that, as under --summary."
            { variables: &["RANKRUN_REPORT"] };
        NoHistory ["--no-history"] [] "Keep no record of this job for `rankrun report`"
            { variables: &["RANKRUN_NO_HISTORY"] };
    }
    Binding {
        BindTo ["-bind-to", "-binding"] ["SPEC"]
            "Bind each rank to CPUs, such as core, socket, numa, core:2, rr or user:0+2,1-3\nThe default is the dialect's."
            { repeat: Never, variables: &["HYDRA_BINDING"],
              parameters: &["hwloc_base_binding_policy", "hwloc_default_binding_policy"] };
        MapBy ["-map-by"] ["SPEC"]
            "Spread a host's ranks over these objects, such as socket\n\
             Open MPI's values work too, such as node, slot, ppr:2:socket and socket:PE=4."
            { repeat: Never, variables: &["HYDRA_MAPPING"],
              parameters: &["rmaps_base_mapping_policy", "rmaps_default_mapping_policy", "rmaps_base_schedule_policy"] };
        Membind ["-membind"] ["POLICY"] "Memory policy: none, firsttouch, nexttouch, bind:NODES or interleave:NODES"
            { repeat: Never, variables: &["HYDRA_MEMBIND"] };
        ReportBindings ["-report-bindings"] [] "Print each rank's host and CPUs"
            { variables: &["HYDRA_TOPO_DEBUG"],
              parameters: &["hwloc_base_report_bindings"] };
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
            { repeat: Never,
              parameters: &["I_MPI_HYDRA_NAMESERVER"] };
        Propagate ["-enable-hostname-propagation"] [] "Tell the library its host's name as listed (the default)"
            { variables: &["HYDRA_HOSTNAME_PROPAGATION"] };
        NoPropagate ["-disable-hostname-propagation"] [] "Let the library find its host's name itself";
        Singleton ["-pmi_args"] ["PORT", "INTERFACE", "KEY", "PID"]
            "Serve a program that was started without mpiexec\nThe library passes this itself, when it needs to spawn."
            { repeat: Never };
    }
    Diagnosis {
        Timeout ["--timeout"] ["SECS"] "End the job after this long, and say where the ranks were\n0 is no limit."
            { variables: &["RANKRUN_TIMEOUT", "MPIEXEC_TIMEOUT"],
              parameters: &["I_MPI_JOB_TIMEOUT", "I_MPI_MPIEXEC_TIMEOUT"] };
        HangAfter ["--hang-after"] ["SECS"] "Diagnose and end a job whose ranks have all waited in MPI this long"
            { variables: &["RANKRUN_HANG_AFTER"] };
        NoFinalizeProbe ["--no-finalize-probe"] [] "Do not read silent ranks' stacks to notice a wait in MPI_Finalize"
            { variables: &["RANKRUN_NO_FINALIZE_PROBE"] };
        Check ["--check"] [] "Find mistakes in the program's use of MPI\nSuch as deadlocks, collectives that do not match, and leaks. An error makes the job fail."
            { variables: &["RANKRUN_CHECK"] };
        Summary ["--summary"] [] "At the end, say where time and memory went" { variables: &["RANKRUN_SUMMARY"] };
        Backtrace ["--backtrace"] [] "Trace the ranks throughout, for a stack where the default gets none\nThat is after exit(1), or in a program that handles its own crashes."
            { variables: &["RANKRUN_BACKTRACE"] };
        NoBacktrace ["--no-backtrace"] [] "Report no stack for a crash or MPI_Abort, and put no signal handler in a rank"
            { variables: &["RANKRUN_NO_BACKTRACE"] };
        Wrap ["--wrap"] ["RANKS:COMMAND"]
            "Run these ranks under a tool, such as '2:valgrind -q'\n\
             Quotes group the command's words. %r is the rank and %h its host."
            { repeat: Adds, variables: &["RANKRUN_WRAP"] };
        Gdb ["--gdb"] [] "Stop every rank at main, and open the debugger console" { variables: &["RANKRUN_GDB"] };
        GdbRanks ["--gdb-ranks"] ["RANKS"] "As --gdb, for these ranks only" { variables: &["RANKRUN_GDB_RANKS"] };
        GdbOnCrash ["--gdb-on-crash"] [] "Open the debugger console when a rank crashes"
            { variables: &["RANKRUN_GDB_ON_CRASH"] };
        Cleanup ["-enable-auto-cleanup"] [] "End the job when a rank dies (the default)";
        NoCleanup ["-disable-auto-cleanup", "-dac"] [] "Keep the other ranks running when one dies, and send them SIGUSR1"
            { parameters: &["I_MPI_FAULT_CONTINUE"] };
        AllExitCodes ["-print-all-exitcodes"] [] "Print every rank's wait status at the end";
        Profile ["-profile"] [] "Print the number of PMI calls at the end";
        Verbose ["-v", "-verbose", "-debug"] [] "Print the plan and a trace on stderr, as RANKRUN_LOG=debug does"
            { repeat: LastWins, variables: &["HYDRA_DEBUG"],
              parameters: &["I_MPI_HYDRA_DEBUG"] };
    }
    General {
        Dialect ["--dialect"] ["NAME"]
            "Whose command line, variables and defaults these are\n\
             Under the names mpirun and mpiexec it is found from the program, from the launcher that the link \
             replaced, or from the options. Otherwise it is hydra."
            { repeat: LastWins, variables: &["RANKRUN_DIALECT"],
              choices: &["hydra", "openmpi", "openmpi4", "openmpi5", "intel"] };
        DryRun ["--dry-run", "--do-not-launch"] [] "Print hosts, placement and binding, and start nothing"
            { variables: &["RANKRUN_DRY_RUN"],
              parameters: &["orte_do_not_launch"] };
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
        Export ["-x"] ["NAME[=VALUE]"]
            "Pass on a variable, or set it, for this segment\n\
             Except under Open MPI 4, the first segment's also hold for the others. NAME* passes on all that start so."
            { per_segment: true, repeat: Adds };
        Mca ["--mca", "--gmca", "--omca", "--gomca"] ["NAME", "VALUE"] "Set a parameter of the launcher or the library"
            { repeat: Adds };
        LauncherMca ["--prtemca", "--gprtemca"] ["NAME", "VALUE"] "Set a parameter of the launcher" { repeat: Adds };
        PmixMca ["--pmixmca", "--gpmixmca"] ["NAME", "VALUE"] "Set PMIX_MCA_NAME for all ranks" { repeat: Adds };
        Tune ["--tune", "-am"] ["FILE"] "Read parameters from a file\nIn Intel's dialect, set I_MPI_TUNING_BIN."
            { repeat: Adds };
        DefaultHostFile ["--default-hostfile"] ["FILE"] "The hosts, if neither an option nor a batch system gives any"
            { parameters: &["orte_default_hostfile", "prte_default_hostfile"] };
        RanksPerNode ["--npernode"] ["COUNT"] "Start this many ranks on each host; also -N"
            { parameters: &["rmaps_base_n_pernode", "rmaps_ppr_n_pernode"] };
        RanksPerSocket ["--npersocket"] ["COUNT"] "Start this many ranks on each socket"
            { parameters: &["rmaps_base_n_persocket", "rmaps_ppr_n_persocket"] };
        Pattern ["--ppr"] ["N:OBJECT"] "As --map-by ppr:N:OBJECT"
            { parameters: &["rmaps_base_pattern", "rmaps_ppr_pattern"] };
        OldMapping ["--pernode", "--bynode", "--byslot", "--bycore", "--bind-to-core", "--bind-to-socket"] []
            "Older spellings of --npernode 1, --map-by and --bind-to" { repeat: Adds };
        RankBy ["--rank-by"] ["ORDER"] "Number the ranks by slot, node, fill, span or a kind of object"
            { parameters: &["rmaps_base_ranking_policy", "rmaps_default_ranking_policy"] };
        RankFile ["--rankfile", "-rf"] ["FILE"] "Place each rank as a file says\nEach line is rank N=HOST slot=[SOCKET:]CORES."
            { parameters: &["orte_rankfile", "rmaps_rank_file_path"] };
        CpusPerRank ["--cpus-per-proc", "--cpus-per-rank"] ["COUNT"] "Bind each rank to this many cores"
            { parameters: &["rmaps_base_cpus_per_proc", "rmaps_base_cpus_per_rank"] };
        CpuSet ["--cpu-set", "--cpu-list"] ["CORES"] "Keep the ranks on these cores of each host, such as 0,2-3"
            { parameters: &["hwloc_base_cpu_list", "hwloc_base_cpu_set", "hwloc_base_slot_list", "hwloc_default_cpu_list"] };
        ThreadsAsCpus ["--use-hwthread-cpus"] [] "Count hardware threads, not cores, as slots and CPUs"
            { parameters: &["hwloc_base_use_hwthreads_as_cpus", "hwloc_use_hwthreads_as_cpus"] };
        Oversubscribe ["--oversubscribe"] [] "Allow more ranks than slots, without a warning"
            { parameters: &["rmaps_base_oversubscribe"] };
        NoOversubscribe ["--nooversubscribe"] [] "Refuse more ranks than slots"
            { parameters: &["rmaps_base_no_oversubscribe"] };
        TagOutput ["--tag-output"] [] "Start each line with its rank, in Open MPI's dialect as [1,RANK]<stdout>:"
            { parameters: &["orte_tag_output"] };
        OutputTree ["--output-filename", "--output-directory"] ["DIR[:nocopy]"]
            "Keep each rank's streams in DIR/1/rank.RANK/ as well\nnocopy keeps them off the console, and nojobid drops the 1.";
        OutputFiles ["--output-file-prefix"] ["NAME[:nocopy]"] "Keep each rank's streams in NAME.1.RANK.out and .err as well";
        MergeStderr ["--merge-stderr-to-stdout"] [] "Send each rank's stderr to its stdout"
            { parameters: &["iof_base_redirect_app_stderr_to_stdout"] };
        OutputList ["--output"] ["LIST"] "Any of tag, rank, timestamp, merge, dir=DIR and file=NAME, and nocopy"
            { repeat: Adds, parameters: &["prte_output", "ompi_output"] };
        DisplayMap ["--display-map", "--display-devel-map", "--display-diffable-map", "--display-topo"] []
            "Print each host's ranks, and each rank's CPUs"
            { parameters: &["rmaps_base_display_map", "rmaps_base_display_devel_map"] };
        DisplayAllocation ["--display-allocation", "--display-devel-allocation"] [] "Print the hosts and their slots"
            { parameters: &["ras_base_display_alloc", "orte_display_alloc"] };
        DisplayList ["--display"] ["LIST"] "Any of allocation, bindings and map"
            { repeat: Adds, parameters: &["prte_display"] };
        RuntimeList ["--runtime-options", "--rtos"] ["LIST"]
            "Any of donotlaunch, timeout=SECS, error-nonzero-status=BOOL, exec-agent=COMMAND and fwd-environment"
            { repeat: Adds };
        ProgramPath ["--path", "-gpath"] ["DIRS"] "Look for the program here before PATH" { per_segment: true };
        InstallPrefix ["--prefix"] ["DIR"] "Put DIR/bin and DIR/lib first on the ranks' PATH and LD_LIBRARY_PATH";
        NoEffect [
            "--allow-run-as-root", "--quiet", "--q", "--noprefix", "--novm", "--do-not-resolve", "--disable-recovery",
            "--report-state-on-timeout", "--get-stack-traces", "--show-progress", "--aggregate-help-messages",
            "--leave-session-attached", "--debug-daemons", "--debug-daemons-file", "--hetero-nodes", "--use-regexp",
            "--fwd-mpirun-port"
        ] [] "No effect, like the other spellings of this entry\nRoot is allowed, and a timeout always reports the ranks' stacks."
            { repeat: Adds };
    }
    Intel {
        RoundRobin ["-rr"] [] "As -ppn 1";
        PrintRankMap ["-print-rank-map"] [] "Print each host's ranks on stdout";
        Tool ["-gtool"] ["COMMAND:RANKS"] "As --wrap; a semicolon separates several" { repeat: Adds, parameters: &["I_MPI_GTOOL"] };
        GenvExcept ["-genvexcl"] ["NAMES"] "Pass on all variables but these";
        EnvExcept ["-envexcl"] ["NAMES"] "-genvexcl for this segment" { per_segment: true };
        Ilp64 ["-ilp64"] [] "Preload libmpi_ilp64.so, for programs with integers of 8 bytes";
        NoConfiguration ["-noconf"] [] "Read no configuration file but that of -configfile";
        NoIntelEffect ["-ordered-output", "-silent-abort"] [] "No effect: lines are always whole, and aborts reported"
            { repeat: Adds };
    }
}

/// Variables that no option stands for.
pub const OTHER_VARIABLES: &[(&str, &str)] = &[
    ("RANKRUN_LOG", "A tracing filter, such as debug, for the launcher and every proxy."),
    ("RANKRUN_SITE_FILE", "A file of site defaults, which come before those of /etc/rankrun.conf."),
    ("HYDRA_CONFIG_FILE", "The configuration file, if it can be read."),
    ("HYDRA_ENV", "all is -genvall; any other value is -genvnone."),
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
                assert_eq!(Definition::named(name.trim_start_matches('-')).unwrap().0.key, option.key, "{name}");
            }
        }
    }
}

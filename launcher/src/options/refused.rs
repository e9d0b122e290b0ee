//! What other launchers have and rankrun lacks, each with what to use in its place.

const DEBUGGER: &str = "--gdb opens the debugger console, and rankrun debug attaches it to a running job";
const RECOVERY: &str = "a failed rank is not restarted; -disable-auto-cleanup keeps the others running";
const STAGE: &str = "--stage FILE copies a file to every host";
const EVENTS: &str = "--events FILE writes the job's events as JSON";
const DAEMONS: &str = "rankrun daemon start keeps daemons on the hosts";
const WRAP: &str = "--wrap RANKS:COMMAND runs ranks under a command";
const LIST_CPUS: &str = "-bind-to user:0+1,2+3 lists each rank's CPUs";
const DRY_RUN: &str = "--dry-run with HWLOC_XMLFILE or HWLOC_SYNTHETIC shows a job on another machine";

/// Names without their dashes.
const OPTIONS: &[(&[&str], &str)] = &[
    (&["debugger", "tv", "tva", "gdba", "gdb-ia", "gdb-args", "stop-on-exec", "stop-in-init", "stop-in-app"], DEBUGGER),
    (&["enable-recovery", "max-restarts", "continuous", "with-ft", "recoverable", "autorestart"], RECOVERY),
    (&["preload-binary", "preload-files"], STAGE),
    (&["xml", "xml-file", "report-events", "output-proctable"], EVENTS),
    (&["dvm", "hnp", "report-uri", "max-vm-size"], DAEMONS),
    (&["xterm"], "--wrap 'RANKS:xterm -e' with -enable-x gives ranks their own windows"),
    (&["ompi-server"], "rankrun nameserver with -nameserver shares names between jobs"),
    (&["report-pid"], "rankrun jobs lists the running jobs with their process ids"),
    (&["add-host", "add-hostfile"], "name every host with --host or --hostfile"),
    (&["set-cwd-to-session-dir"], "-wdir DIR sets the working directory"),
    (&["launch-agent"], "-launcher-exec PROGRAM replaces ssh"),
    (&["index-argv-by-rank"], "a rank finds its number in OMPI_COMM_WORLD_RANK"),
    (&["report-child-jobs-separately"], "a spawned rank's failure always counts in the exit status"),
    (&["cartofile", "cf", "cpu-bind"], LIST_CPUS),
    (&["gtoolfile", "exec-agent"], WRAP),
    (&["aps", "mps"], "--wrap all:aps runs every rank under that tool"),
    (&["check_mpi", "check-mpi"], "--check is rankrun's checker, and -genv LD_PRELOAD libVTmc.so loads Intel's"),
    (
        &["trace", "trace-pt2pt", "trace-collectives", "trace-imbalance"],
        "-genv LD_PRELOAD libVT.so loads Intel's tracer",
    ),
    (&["stream-buffering"], "--mca ompi_stream_buffering N sets the library's buffering"),
    (&["initial-errhandler"], "--mca mpi_initial_errhandler NAME sets it"),
    (&["display-comm", "display-comm-finalize"], "--mca ompi_display_comm mpi_init shows the transports"),
    (&["forward-signals"], "signals such as USR1 and USR2 are always passed on"),
    (&["personality"], "--dialect chooses whose command line this is"),
    (&["prot"], "--report-bindings shows the pinning, and I_MPI_DEBUG=2 the fabric"),
];

const PARAMETERS: &[(&[&str], &str)] = &[
    (&["orte_enable_recovery", "prte_enable_recovery", "orte_max_restarts", "prte_max_restarts"], RECOVERY),
    (&["state_base_recoverable", "state_base_autorestart", "rmaps_resilient_fault_grp_file"], RECOVERY),
    (&["orte_xml_output", "orte_xml_file", "orte_report_events"], EVENTS),
    (&["orte_xterm", "orte_daemon_cores", "prte_daemon_cores", "I_MPI_JOB_CHECK_LIBS"], WRAP),
    (&["orte_max_vm_size", "prte_max_vm_size", "orte_server", "pmix_server_uri"], DAEMONS),
    (&["orte_launch_agent", "prte_launch_agent"], "-launcher-exec PROGRAM replaces ssh"),
    (&["hwloc_base_topo_file", "hwloc_use_topo_file", "rmaps_base_topology"], DRY_RUN),
    (&["ras_simulator_num_nodes", "ras_base_multiplier"], DRY_RUN),
    (&["rmaps_rank_file_physical", "I_MPI_PIN_MAP", "I_MPI_PIN_AFFINITY_LIST"], LIST_CPUS),
    (&["rmaps_dist_device"], "-bind-to ib0 binds ranks near a device"),
    (&["plm_rsh_chdir", "plm_ssh_chdir"], "-wdir DIR sets the working directory"),
    (&["I_MPI_BIND_NUMA", "I_MPI_HBW_POLICY"], "-membind sets the memory policy"),
    (&["I_MPI_JOB_TIMEOUT_SIGNAL"], "timeout --signal before the launcher sends a signal, which it passes on"),
];

pub fn option(name: &str) -> Option<&'static str> {
    find(OPTIONS, &name.trim_start_matches('-').to_ascii_lowercase())
}

pub fn parameter(name: &str) -> Option<&'static str> {
    find(PARAMETERS, name)
}

fn find(table: &[(&[&str], &'static str)], name: &str) -> Option<&'static str> {
    table.iter().find(|(names, _)| names.contains(&name)).map(|&(_, advice)| advice)
}

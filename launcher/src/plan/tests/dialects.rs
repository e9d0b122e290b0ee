//! Other launchers' command lines, variables and files, and the plans that they give.
//!
//! The placements and bindings themselves are compared with the real launchers in `tests/e2e/dialects`.

use insta::assert_snapshot;
use rankrun_protocol::Dialect;

use super::{placed, plan, plan_as, plan_with, variable};

const MACHINE: &str = "HWLOC_SYNTHETIC=package:2~[numa]~core:2~pu:2";

/// Each rank's host and CPUs as a dry run shows them, or the error.
fn bound(file: &str, line: &str) -> String {
    let text = match plan_with(file, &format!("{MACHINE} RANKRUN_NO_TUNING=1 {line}")) {
        Ok(plan) => plan.describe(),
        Err(error) => return error,
    };
    let lines = text.lines().filter(|line| line.starts_with("  ") || line.contains("  rank"));
    lines
        .flat_map(str::split_whitespace)
        .filter(|word| !["CPUs", "rank", "ranks"].contains(word))
        .collect::<Vec<_>>()
        .join(" ")
}

#[test]
fn spellings_choose_the_dialect_of_a_link_only() {
    for (name, line, dialect) in [
        ("mpirun", "-n 2 p", Dialect::Hydra),
        ("mpirun", "-x A p", Dialect::OpenMpi5),
        ("mpirun", "-N 2 p", Dialect::OpenMpi5),
        ("mpirun", "-x A -hosts a p", Dialect::Hydra),
        ("mpiexec", "-perhost 2 p", Dialect::Intel),
        ("mpiexec", "OMPI_MCA_orte_default_hostfile=@ p", Dialect::OpenMpi5),
        ("mpiexec", "I_MPI_HYDRA_HOST_FILE=@ p", Dialect::Intel),
        ("mpiexec", "I_MPI_HYDRA_BOOTSTRAP=ssh OMPI_MCA_plm_slurm_args=--external-launcher p", Dialect::Hydra),
        ("mpirun", "RANKRUN_DIALECT=intel -x A p", Dialect::Intel),
        ("rankrun", "-x A p", Dialect::Hydra),
        ("rankrun", "--dialect openmpi4 p", Dialect::OpenMpi4),
    ] {
        assert_eq!(
            plan_as(name, "a\n", &format!("PATH=/nowhere {line}")).unwrap().settings.dialect,
            dialect,
            "{name} {line}"
        );
    }
}

#[test]
fn another_launchers_words_keep_their_meaning_under_our_own_name() {
    for (line, hosts) in [
        ("-hosts a,b -N 2 p", "a b"),
        ("-hosts a,b -np 4 -N 2 p", "a a b b"),
        ("-H a,b,a,b -npernode 1 p", "a b"),
        ("-hostfile @ -host b p", "b"),
        ("OMPI_MCA_orte_default_hostfile=@ p", "a a b"),
        ("PRTE_MCA_prte_default_hostfile=@ -H c p", "c"),
        ("I_MPI_HYDRA_HOST_FILE=@ I_MPI_PERHOST=1 -n 3 p", "a b a"),
        ("-hosts a:2,b:2 --bynode p", "a b a b"),
        ("-hosts a,b -rr -n 3 p", "a b a"),
    ] {
        assert_eq!(placed("a slots=2\nb\n", line), hosts, "{line}");
    }
    assert_eq!(bound("", "-H a:2 --map-by socket:PE=1 p"), "a 0-1 [0] 0-1 [1] 4-5");
    assert_eq!(bound("", "I_MPI_PIN_DOMAIN=socket -H a:2 p"), "a 0-1 [0] 0-3 [1] 4-7");
    assert_eq!(bound("", "-H a:2 -npernode 2 p"), "a 0-1");
}

#[test]
fn each_segment_has_its_own_exports() {
    for (dialect, expected) in [("openmpi4", "1 -"), ("openmpi5", "1 b"), ("hydra", "1 b")] {
        let segments =
            plan(&format!("--dialect {dialect} -H a:2 -n 1 -x GPU=0 -x B=b p : -n 1 -x GPU=1 p")).world.segments;
        let values =
            |index: usize| ["GPU", "B"].map(|name| variable(&segments[index], name).unwrap_or("-".into())).join(" ");
        assert_eq!([values(0), values(1)], ["0 b", expected], "{dialect}");
    }
}

#[test]
fn a_parameter_comes_from_the_nearest_place() {
    let file = "\u{feff}# ours\r\nhwloc_base_binding_policy = socket\r\nbtl = \"self,tcp\"\r\n";
    let first_rank =
        |variables: &str, options: &str| bound(file, &format!("{variables} --dialect openmpi4 -H a {options} p"));
    let (in_file, in_variable) = ("OMPI_MCA_mca_base_param_files=@", "OMPI_MCA_hwloc_base_binding_policy=hwthread");
    assert_eq!(first_rank("", ""), "a 0 [0] 0-1");
    assert_eq!(first_rank(in_file, ""), "a 0 [0] 0-3");
    assert_eq!(first_rank("", "--tune @"), "a 0 [0] 0-3");
    assert_eq!(first_rank(in_variable, "--tune @"), "a 0 [0] 0");
    assert_eq!(first_rank(in_variable, "--mca hwloc_base_binding_policy none"), "a 0");
    assert_eq!(first_rank("", "--bind-to socket --mca hwloc_base_binding_policy none"), "a 0 [0] 0-3");
    let segment = &plan_with(file, "--tune @ --mca mca_base_env_list A=1;B=2 p").unwrap().world.segments[0];
    assert_eq!(["OMPI_MCA_btl", "B"].map(|name| variable(segment, name).unwrap()), ["self,tcp", "2"]);
}

#[test]
fn each_launchers_names_for_the_login_are_heeded() {
    let way = |line| plan(line).describe().lines().next().unwrap().split_once("by ").unwrap().1.to_owned();
    for (line, expected) in [
        ("-mca plm_rsh_args -p~2299 -H a p", "ssh -x -p 2299"),
        ("-mca plm_rsh_agent ssh~:~rsh -H a p", "SSH"),
        ("-mca plm_rsh_agent absent~:~/bin/sh~-e -H a p", "/bin/sh -x -e"),
        ("-bootstrap=ssh -bootstrap-exec-args -p~22 -hosts a p", "ssh -x -p 22"),
        ("SLURM_NODELIST=a SLURM_TASKS_PER_NODE=1 OMPI_MCA_plm_rsh_args=-q OMPI_MCA_plm_slurm_args=-l p", "srun -l"),
        ("SLURM_NODELIST=a SLURM_TASKS_PER_NODE=1 -mca plm ^slurm p", "SSH"),
        ("I_MPI_HYDRA_BOOTSTRAP=blaunch -hosts a p", "blaunch"),
    ] {
        assert_eq!(way(line), expected, "{line}");
    }
}

#[test]
fn open_mpis_files_as_people_save_them_give_the_same_job() {
    for file in ["a slots=2\nb slots=1\n", "\u{feff}a\tslots = 2 # big\r\n\r\nb count=1\r\n", "a\nb max-slots=1\na"] {
        assert_eq!(placed(file, "--dialect openmpi5 --hostfile @ p"), "a a b", "{file:?}");
    }
    for file in
        ["rank 0=b slot=1:0\nrank 1=a slot=0,2\n", "\u{feff}rank 1 = a slot = 0, 2 # two\r\n\r\nRank 0=b\tslot=1:0"]
    {
        assert_eq!(bound(file, "--rankfile @ p"), "b 0 [0] 4-5 a 1 [1] 0-1,4-5", "{file:?}");
    }
    assert_eq!(placed("-np 1 -H b p\r\n\r\n-np 2 --host a:2 q\r\n", "--dialect openmpi5 -H a:4,b:4 --app @"), "b a a");
}

#[test]
fn an_allocation_gives_its_slots_to_the_hosts_of_a_file() {
    let slurm = "SLURM_NODELIST=a,b,c SLURM_TASKS_PER_NODE=3(x3) RANKRUN_DIALECT=openmpi4";
    assert_eq!(placed("b\n", &format!("{slurm} --hostfile @ p")), "b b b");
    assert_eq!(placed("", &format!("{slurm} -H +n2:2,+n0 p")), "c c a");
    assert_eq!(placed("x\n", &format!("{slurm} OMPI_MCA_orte_default_hostfile=@ -N 1 p")), "a b c");
}

#[test]
fn what_cannot_be_done_is_refused_with_its_equivalent() {
    let cases = [
        ("", "--xterm 0 p"),
        ("", "-s p"),
        ("", "-check_mpi p"),
        ("", "--output xml p"),
        ("", "--mca orte_enable_recovery 1 p"),
        ("", "I_MPI_BIND_NUMA=1 --dialect intel p"),
        ("", "I_MPI_PIN_DOMAIN=half p"),
        ("", "--dialect intel -env I_MPI_PIN_DOMAIN 1 p : -env I_MPI_PIN_DOMAIN 2 q"),
        ("", "--map-by socket:PE=0 p"),
        ("", "--dialect openmpi --map-by socket:wide p"),
        ("", "-H a,b -npernode 2 -n 5 p"),
        ("", "-H a:2 -n 3 --nooversubscribe p"),
        ("a slots=1 max_slots=2\n", "--dialect openmpi -hostfile @ -n 3 p"),
        ("a port=22\n", "-hostfile @ p"),
        ("rank 0=a slot=0\nrank 0=b slot=1\n", "--rankfile @ p"),
        ("rank 0=a slot=0\nrank 2=b slot=1\n", "--rankfile @ p"),
        ("rank 0=a slot=x\n", "--rankfile @ p"),
        ("btl self\n", "--tune @ p"),
    ];
    assert_snapshot!(cases.map(|(file, line)| placed(file, line)).join("\n"), @r#"
    --xterm is not supported; --wrap 'RANKS:xterm -e' with -enable-x gives ranks their own windows
    -s is not supported; -s RANKS chooses who reads stdin, and --stage FILE copies a file to every host
    -check_mpi is not supported; --check is rankrun's checker, and -genv LD_PRELOAD libVTmc.so loads Intel's
    --output xml: xml is not supported; --events FILE writes the job's events as JSON
    --mca orte_enable_recovery 1: this is not supported; a failed rank is not restarted; -disable-auto-cleanup keeps the others running
    I_MPI_BIND_NUMA=1: this is not supported; -membind sets the memory policy
    I_MPI_PIN_DOMAIN=half: write auto, omp, a number of CPUs, core, socket, numa, node, cache1 to cache3, or masks in brackets
    -env I_MPI_PIN_DOMAIN 2: one pinning holds for all segments; list each rank's CPUs with -bind-to user:
    -map-by socket:PE=0: at least 1 is needed
    -map-by socket:wide: unknown qualifier 'wide'; there are PE=N, SPAN, OVERSUBSCRIBE, NOOVERSUBSCRIBE, NOLOCAL, HWTCPUS, FILE=PATH and ORDERED
    2 for each host makes 4 ranks, and -n asks for 5; name more hosts, or leave -n out
    a gets 3 ranks and has 2 slots, and oversubscription is forbidden
    3 ranks are more than the hosts' max_slots allow
    FILE:1: a port is not supported here; give the host a Port in ~/.ssh/config
    FILE:2: rank 0 is already placed in line 1
    the rank file FILE has no line for rank 1
    FILE:1: "x" is not a list of cores, such as 0,2-3 or SOCKET:0-3
    FILE:1: a line is NAME = VALUE, --mca NAME VALUE or -x NAME[=VALUE]
    "#);
}

#[test]
fn what_the_real_launcher_refuses_or_ignores_draws_a_warning() {
    let notes = |line: &str| plan(&format!("{MACHINE} {line}")).notes.join("\n");
    assert!(notes("--dialect openmpi -H a -n 2 p").starts_with("warning: a gets 2 ranks and has 1 slot;"));
    assert!(notes("--dialect intel -hosts a:3 p").contains("the counts are ignored"));
    assert_eq!(notes("OMPI_MCA_rmaps_base_oversubscribe=1 --dialect openmpi -H a -n 2 p"), "");
}

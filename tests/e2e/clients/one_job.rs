//! Whatever stands between us and the MPI library, the ranks form one job, or the job fails and says why.

use super::lines;
use crate::dynamic::Dynamic;
use crate::support::{Cluster, Mpi, RANKRUN, Sandbox, compile, need_root, python};

const ON_ONE_HOST: [&str; 2] = ["rank 0 of 2, 2 on this node", "rank 1 of 2, 2 on this node"];
const ON_TWO_HOSTS: [&str; 2] = ["rank 0 of 2, 1 on this node", "rank 1 of 2, 1 on this node"];

/// A command line in which neither the program nor any argument is linked to MPI.
fn in_a_script(program: &str) -> [String; 3] {
    ["sh".into(), "-c".into(), format!("{program}; exit")]
}

#[test]
fn a_script_is_one_job_on_every_library() {
    let Some(cluster) = Cluster::start(2) else { return };
    for library in ["openmpi", "openmpi-4.1.6", "openmpi-5", "mpich-4.3.2", "mpich-5.0.2", "mvapich"] {
        let Some(mpi) = Mpi::find(library) else { return };
        let job = cluster.rankrun(["-hosts", &cluster.hosts()]).args(in_a_script(&mpi.build("hello.c", &[])));
        let job = job.envs(mpi.env()).run().success();
        assert_eq!((lines(&job), &*job.stderr), (ON_TWO_HOSTS.to_vec(), ""), "{library}");
    }
    assert_eq!(cluster.temporary_files(), [""; 0]);
}

/// Rank 1 comes when rank 0's node has its server running and the outline has been sent.
#[test]
fn python_is_one_job_when_a_host_starts_mpi_late() {
    let (Some(mpi), Some(python), Some(cluster)) = (Mpi::find("openmpi-5"), python(), Cluster::start(2)) else {
        return;
    };
    let script = "import os, sys\n\
                  if os.environ['PMI_RANK'] == '1': sys.stdin.readline()\n\
                  from mpi4py import MPI\n\
                  print(MPI.COMM_WORLD.allreduce(1))";
    let job = cluster.rankrun(["--stdin", "1", "-hosts", &cluster.hosts(), &python, "-c", script]);
    let mut job = job.envs(mpi.python_env()).env("RANKRUN_LOG", "debug").start();
    job.wait_for_stderr("entered a fence");
    job.send("go\n");
    assert_eq!(job.finish().success().stdout, "2\n2\n");
}

#[test]
fn a_job_without_pmix_loads_no_server_and_plain_mpich_gains_no_variable() {
    let (Some(dynamic), sandbox) = (Dynamic::of("mpich-3.4.3"), Sandbox::new()) else { return };
    let job = sandbox.rankrun(["-n", "2", "sh", "-c", "grep -c libpmix /proc/$PPID/maps; ls $TMPDIR"]);
    assert_eq!(job.run().success().stdout, "0\n0\n");
    let job = dynamic.job(&sandbox, "-n 1", "system").arg("env").run().success();
    let is_gained = |line: &&str| ["PMIX_", "OMPI_COMM", "MPIR_CVAR_PMI"].iter().any(|name| line.starts_with(name));
    assert_eq!(job.stdout_has("PMI_RANK=0").stdout.lines().find(is_gained), None);
}

#[test]
fn two_libraries_in_one_job_are_named() {
    let (Some(mpich), Some(open_mpi)) = (Mpi::find("mpich-3.4.3"), Mpi::find("openmpi-5")) else { return };
    let Some(cluster) = Cluster::start(2) else { return };
    let programs = [&mpich.build("hello.c", &[]), ":", "-n", "1", &open_mpi.build("hello.c", &[])];
    let job = cluster.rankrun(["-hosts", &cluster.hosts(), "-n", "1"]).args(programs).envs(mpich.env()).run();
    job.exits(255)
        .stderr_has("mixes two MPI libraries")
        .stderr_has("mpich-3.4.3/lib/libmpi.so")
        .stderr_has("openmpi-5/lib/libmpi.so");
}

#[test]
fn a_script_may_run_programs_of_two_libraries_in_turn() {
    let (Some(mpich), Some(open_mpi)) = (Mpi::find("mpich-3.4.3"), Mpi::find("openmpi-5")) else { return };
    let both = format!("{} && {}", mpich.build("hello.c", &[]), open_mpi.build("hello.c", &[]));
    let job = Sandbox::new().rankrun(["-n", "2"]).args(in_a_script(&both)).envs(mpich.env()).run().success();
    assert_eq!(job.stdout.matches("of 2").count(), 4);
}

#[test]
fn a_script_may_run_two_open_mpi_programs_across_hosts() {
    let Some(cluster) = Cluster::start(2) else { return };
    for library in ["openmpi", "openmpi-5"] {
        let Some(mpi) = Mpi::find(library) else { return };
        let twice = format!("{0} && {0}", mpi.build("hello.c", &[]));
        let job = cluster.rankrun(["-hosts", &cluster.hosts()]).args(in_a_script(&twice)).envs(mpi.env());
        assert_eq!(job.run().success().stdout.matches("of 2, 1 on this node").count(), 4, "{library}");
    }
}

/// If `libpmix` sees the first program's connection close before it has noted its finalization, it counts the rank as
/// dead, and the second program's first fence never completes.
#[test]
fn a_second_open_mpi_program_starts_however_slow_the_proxy_is() {
    let slow = compile("slow_pmix_host.c", &["-shared", "-fPIC"]);
    for library in ["openmpi", "openmpi-5"] {
        let (Some(mpi), sandbox) = (Mpi::find(library), Sandbox::new()) else { return };
        let twice = format!("unset LD_PRELOAD; {0} && {0}", mpi.build("hello.c", &[]));
        let job = sandbox.rankrun(["-n", "2"]).args(in_a_script(&twice)).envs(mpi.env()).env("LD_PRELOAD", &slow);
        assert_eq!(job.run().success().stdout.matches("of 2, 2 on this node").count(), 4, "{library}");
    }
}

/// Its `MPI_Init` leaves `OMPI_MCA_ess=singleton` in the environment.
#[test]
fn an_open_mpi_program_that_started_alone_can_start_a_job() {
    let (Some(outer), sandbox) = (Dynamic::of("openmpi"), Sandbox::new()) else { return };
    let inner = format!("{RANKRUN} -n 2 {}", outer.mpi.build("hello.c", &[]));
    let job = sandbox.command(&outer.program).args(["system", &inner]).envs(outer.mpi.env());
    assert_eq!(job.run().success().sorted_lines(), ON_ONE_HOST);
}

#[test]
fn a_second_open_mpi_program_in_one_rank_is_named() {
    let (Some(outer), sandbox) = (Dynamic::of("openmpi-5"), Sandbox::new()) else { return };
    let job = outer.job(&sandbox, "-n 2", "system").arg(outer.mpi.build("hello.c", &[])).run();
    assert_eq!(job.failure().stderr_has("started a second MPI program").stdout, "");
}

#[test]
fn a_server_that_cannot_start_fails_the_job() {
    let Some(mpi) = Mpi::find("openmpi-5") else { return };
    let old = compile("old_pmix.c", &["-shared", "-fPIC"]);
    for (library, problem) in [("/missing/libpmix.so.2", "cannot be loaded"), (&old, "is too old (2.2.5)")] {
        let sandbox = Sandbox::new();
        let job = sandbox.rankrun(["-n", "2"]).args(in_a_script(&mpi.build("hello.c", &[]))).envs(mpi.env());
        let job = job.env("RANKRUN_PMIX_LIBRARY", library).run().exits(255);
        assert_eq!(job.stderr_has(&format!("{library} {problem}")).stdout, "");
    }
}

#[test]
fn a_call_that_libpmix_refuses_fails_the_job() {
    let (Some(mpi), Some(()), sandbox) = (Mpi::find("openmpi-5"), need_root("change group"), Sandbox::new()) else {
        return;
    };
    let job = sandbox.rankrun(["-n", "2", "setpriv", "--regid", "65534", "--clear-groups", &mpi.build("hello.c", &[])]);
    job.envs(mpi.env()).run().failure().stderr_has("refused its connection");
}

#[test]
fn a_full_temporary_folder_is_named() {
    let (Some(mpi), Some(()), sandbox) = (Mpi::find("openmpi"), need_root("mount"), Sandbox::new()) else { return };
    let script = format!(
        "mount -t tmpfs -o size=64k full $TMPDIR && ! cat /dev/zero >$TMPDIR/filler 2>&- && {RANKRUN} -n 2 {}",
        mpi.build("hello.c", &[])
    );
    let job = sandbox.command("unshare").args(["--mount", "sh", "-c", &script]).envs(mpi.env()).run();
    job.exits(255).stderr_has("No space left on device").stderr_has("set TMPDIR");
}

#[test]
fn without_loopback_open_mpi_fails_and_other_programs_run() {
    let (Some(mpi), Some(()), sandbox) = (Mpi::find("openmpi-5"), need_root("unshare"), Sandbox::new()) else { return };
    let (job, hello) = (sandbox.command("unshare").args(["--net", RANKRUN, "-n", "2"]), mpi.build("hello.c", &[]));
    assert_eq!(job.clone().args(["echo", "ran"]).run().success().stdout, "ran\nran\n");
    job.clone().arg(&hello).run().exits(255).stderr_has("Bring the loopback interface up");
    assert_eq!(job.args(in_a_script(&hello)).envs(mpi.env()).run().failure().stdout, "");
}

#[test]
fn intel_mpi_runs_when_the_site_names_a_pmix_library_for_it() {
    let (Some(mpi), sandbox) = (Mpi::find("intel"), Sandbox::new()) else { return };
    let job = sandbox.rankrun(["-n", "2", &mpi.build("hello.c", &[])]).envs(mpi.env());
    assert_eq!(job.env("I_MPI_PMI_LIBRARY", "libpmix.so").run().success().sorted_lines(), ON_ONE_HOST);
}

#[test]
fn hosts_may_be_aliases_that_only_ssh_knows() {
    let (Some(mpi), Some(cluster)) = (Mpi::find("mpich-3.4.3"), Cluster::with_namespaces(2)) else { return };
    let aliases = format!("Host one\nHostName {}\nHost two\nHostName {}", cluster.host(1), cluster.host(2));
    crate::ssh::configure_client(&cluster, &aliases);
    let job = cluster.rankrun(["-hosts", "one,two", &mpi.build("hello.c", &[])]).envs(mpi.env());
    assert_eq!(job.run().success().sorted_lines(), ON_TWO_HOSTS);
}

#[test]
fn bound_ranks_know_that_they_share_a_socket() {
    for library in ["openmpi", "openmpi-5"] {
        let (Some(mpi), sandbox) = (Mpi::find(library), Sandbox::new()) else { return };
        let program = mpi.build("socket_mates.c", &[]);
        let job = sandbox.rankrun(["-n", "2", "-bind-to", "core", &program]).envs(mpi.env());
        assert_eq!(job.run().success().stdout, "2\n2\n", "{library}");
    }
}

#[test]
fn all_hosts_get_one_key_for_omni_path_and_each_job_its_own() {
    let key = || {
        let sandbox = Sandbox::new();
        let job = sandbox.rankrun(["-launcher", "fork", "-hosts", "a,b", "printenv"]);
        let job = job.arg("OMPI_MCA_orte_precondition_transports").run().success();
        let [first, second] = job.sorted_lines()[..] else { panic!("{job}") };
        assert_eq!((first, first.len(), first.find('-')), (second, 33, Some(16)));
        first.to_owned()
    };
    assert_ne!(key(), key());
}

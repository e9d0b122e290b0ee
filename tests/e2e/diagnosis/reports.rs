//! The report on a job that failed, with no option given.

use super::report;
use crate::support::{Cluster, Mpi, Sandbox, compile};

#[test]
fn each_way_to_die_on_another_host_has_its_report() {
    let (Some(cluster), Some(mpi)) = (Cluster::start(2), Mpi::find("mpich")) else { return };
    let program = mpi.build("crashes.c", &["-O2"]);
    let reports = [("null", 11), ("abort", 4), ("exit", 3)].map(|(how, status)| {
        let done = cluster.rankrun(["-hosts", &cluster.hosts(), "-n", "3", &program, how]).envs(mpi.env()).run();
        assert_eq!(done.code() % 128, status, "{done}");
        cluster.normalise(&report(&done))
    });
    insta::assert_snapshot!(reports.join("\n"), @r"
    rankrun: BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES
    rank 2 on node1 (pid N) died of SIGSEGV after T
        store   crashes.c:16
        update  crashes.c:19
        crash   crashes.c:41
        main    crashes.c:62
      It used address 0x0, so a pointer was probably null.
    ranks 0-1 were stopped by rankrun

    rankrun: rank 2 on node1 (pid N) called MPI_Abort with code 4 after T
        MPI_Abort  libmpich.so.12
        crash      crashes.c:50
        main       crashes.c:62
    ranks 0-1 were stopped by rankrun

    rankrun: rank 2 on node1 (pid N) exited with code 3 after T, without calling MPI_Finalize
    ranks 0-1 were stopped by rankrun
    ");
}

#[test]
fn an_error_that_mpi_finds_names_the_call() {
    for mpi in ["mpich", "openmpi"].into_iter().filter_map(Mpi::find) {
        let done = Sandbox::new().rankrun(["-n", "2", &mpi.build("crashes.c", &[]), "misuse"]).envs(mpi.env()).run();
        done.failure().stderr_has(") failed in MPI_Send after ").stderr_has("crashes.c:51");
    }
}

#[test]
fn a_sigkill_from_elsewhere_points_to_the_out_of_memory_killer() {
    let script = "[ $PMI_RANK = 2 ] && echo allocating && kill -KILL $$; exec sleep 600";
    let done = Sandbox::new().rankrun(["-n", "3", "sh", "-c", script]).run().exits(9);
    let done = done.stderr_has("died of SIGKILL").stderr_has("its last output: allocating");
    done.stderr_has("out-of-memory killer").stderr_has("ranks 0-1 were stopped by rankrun");
}

#[test]
fn a_missing_library_is_named_whether_all_ranks_lack_it_or_one() {
    let Some(mpi) = Mpi::find("mpich") else { return };
    let library = compile("doze.c", &["-shared", "-fPIC", "-Wl,-soname,libabsent.so.1"]);
    let (broken, sound) = (mpi.build("hello.c", &["-Wl,--no-as-needed", &library]), mpi.build("hello.c", &[]));
    let run = |args: &[&str]| Sandbox::new().rankrun(args).envs(mpi.env()).run().exits(127);
    run(&["-n", "2", &broken])
        .stderr_has("The shared library libabsent.so.1 is missing on")
        .stderr_has("exited with code 127\n");
    run(&["-n", "1", &sound, ":", "-n", "1", &broken]).stderr_has("The shared library libabsent.so.1 is missing on");
}

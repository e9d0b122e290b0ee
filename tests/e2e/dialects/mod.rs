//! Standing in for Open MPI's and Intel's launchers.

mod differential;
mod lines;
mod tools;

use std::os::unix::fs::symlink;

use crate::support::{Cluster, Mpi, Sandbox};

const TWO_SOCKETS: (&str, &str) = ("HWLOC_SYNTHETIC", "package:2 [numa] core:2 pu:2");

/// A folder in which `rankrun links` has replaced this library's launcher. Returns the new `mpirun`.
fn replace_launcher(sandbox: &Sandbox, mpi: &Mpi, folder: &str) -> String {
    let folder = sandbox.path(folder);
    std::fs::create_dir_all(&folder).unwrap();
    symlink(mpi.tool("mpirun"), format!("{folder}/mpirun")).unwrap();
    sandbox.rankrun(["links", &folder]).run().success();
    format!("{folder}/mpirun")
}

#[test]
fn a_link_takes_the_dialect_of_the_program_or_else_of_what_it_replaced() {
    let sandbox = Sandbox::new();
    let plain_link = sandbox.link("mpirun");
    let libraries = [
        ("mpich", "Hydra"),
        ("mpich-5.0.2", "Hydra"),
        ("openmpi", "Open MPI 4"),
        ("openmpi-5", "Open MPI 5"),
        ("intel", "Intel MPI"),
    ];
    for (library, dialect) in libraries {
        let Some(mpi) = Mpi::find(library) else { continue };
        let (link, hello) = (replace_launcher(&sandbox, &mpi, library), mpi.build("hello.c", &[]));
        let says = |launcher: &str, words: &[&str], text: &str| {
            sandbox.command(launcher).arg("--dry-run").args(words).run().success().stdout_has(text);
        };
        says(&link, &["-n", "1", "true"], &format!("The dialect is {dialect}'s, because this link stands in for /"));
        says(
            &plain_link,
            &["-n", "1", "env", &hello],
            &format!("The dialect is {dialect}'s, because the program links /"),
        );
        let own_name = sandbox.rankrun(["--dry-run", &hello]).run().success();
        assert!(own_name.stdout.starts_with("1 rank on 1 host\n[0] "), "{own_name}");
    }
}

#[test]
fn open_mpis_defaults_keep_output_and_give_its_statuses() {
    let sandbox = Sandbox::new();
    let run = |dialect, script| sandbox.rankrun(["--dialect", dialect, "-n", "1", "sh", "-c", script]).run();
    run("openmpi4", "test -t 1 && ! test -t 2").success();
    run("intel", "! test -t 1").success();
    for (dialect, status) in [("hydra", 11), ("openmpi4", 139), ("openmpi5", 139), ("intel", 255)] {
        run(dialect, "ulimit -c 0; kill -SEGV $$").exits(status);
    }
    let script = "[ $OMPI_COMM_WORLD_RANK = 0 ] && exit 3; exec sleep 600";
    sandbox.rankrun(["--dialect", "openmpi", "-H", "localhost:2", "sh", "-c", script]).run().exits(3);
    sandbox.rankrun(["--dialect", "openmpi4", "--timeout", "0.1", "-n", "1", "sleep", "600"]).run().exits(110);
    sandbox.assert_nothing_left();
}

#[test]
fn open_mpis_output_options_give_its_tags_and_files() {
    let sandbox = Sandbox::new();
    sandbox.script("talk", "#!/bin/sh\necho out\necho err >&2\n");
    let run = |options: &str| sandbox.rankrun(options.split(' ')).arg("talk").run().success();
    let done = run("--dialect openmpi4 -H localhost:2 --tag-output --output-filename logs");
    assert_eq!(done.sorted_lines(), ["[1,0]<stdout>:out", "[1,1]<stdout>:out"]);
    done.stderr_has("[1,1]<stderr>:err\n");
    assert_eq!([sandbox.read("logs/1/rank.1/stdout"), sandbox.read("logs/1/rank.0/stderr")], ["out\n", "err\n"]);
    assert_eq!(run("--dialect openmpi5 -n 1 --output tag,merge").stdout, "[1,0]<stdout>: out\n[1,0]<stdout>: err\n");
    assert_eq!(run("--dialect openmpi5 -n 1 --output file=kept:nocopy").stdout, "");
    assert_eq!(sandbox.read("kept.1.0.out"), "out\n");
}

#[test]
fn reports_name_the_host_and_cpus_of_every_rank() {
    let sandbox = Sandbox::new();
    let run = |options: &str| {
        let job = sandbox.rankrun(["-launcher", "fork", "-hosts", "a:2,b"]).args(options.split(' ')).arg("true");
        let mut lines: Vec<_> = job.envs([TWO_SOCKETS]).run().success().stderr.lines().map(String::from).collect();
        lines.sort();
        lines.join("\n")
    };
    insta::assert_snapshot!(run("--report-bindings -bind-to user:2-5"), @r"
    rankrun: a: rank 0 is bound to CPUs 2-5 (sockets 0-1, cores 1-2)
    rankrun: a: rank 1 is not bound, and may use CPUs 0-7
    rankrun: b: rank 2 is bound to CPUs 2-5 (sockets 0-1, cores 1-2)
    ");
    insta::assert_snapshot!(run("--display-map --map-by ppr:1:socket:PE=1 -n 3"), @r"
    rankrun: a has ranks 0-1
    rankrun: a: rank 0 is bound to CPUs 0-1 (socket 0, core 0)
    rankrun: a: rank 1 is bound to CPUs 4-5 (socket 1, core 2)
    rankrun: b has rank 2
    rankrun: b: rank 2 is bound to CPUs 0-1 (socket 0, core 0)
    ");
}

#[test]
fn each_host_has_slots_for_its_own_cores_and_keeps_its_logins_variables() {
    let Some(cluster) = Cluster::with_namespaces(2) else { return };
    for (host, cores) in [(1, 3), (2, 1)] {
        let login = format!("export HWLOC_SYNTHETIC='package:1 core:{cores} pu:2' KEPT=login PASSED=login\n");
        cluster.write(&format!("{}/.bashrc", cluster.home(host)), login);
    }
    cluster.write("hosts", "node1\nnode2\n");
    let script = "echo $OMPI_COMM_WORLD_RANK $(hostname) $OMPI_UNIVERSE_SIZE $KEPT $PASSED $ONLY_HERE";
    let job = cluster.rankrun(["--dialect", "openmpi5", "--hostfile", "hosts", "-x", "PASSED", "sh", "-c", script]);
    let done = job.envs([("KEPT", "here"), ("PASSED", "here"), ("ONLY_HERE", "here")]).run().success();
    let expected = ["0 node1", "1 node1", "2 node1", "3 node2"].map(|rank| format!("{rank} 4 login here here"));
    assert_eq!(done.sorted_lines(), expected);
    cluster.assert_nothing_left();
}

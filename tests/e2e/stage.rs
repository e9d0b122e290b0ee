//! `--stage`: files for hosts that share no file system with the launcher.

use std::fs;

use crate::support::{Cluster, Mpi, Sandbox, Signal, peak_megabytes};

/// Makes `here`, with a program and its input, and hides it from all hosts but the login host.
fn private_directory(cluster: &Cluster, hosts: usize, program: &str) -> String {
    cluster.script("private/here/program", &format!("#!/bin/sh\n{program}\n"));
    cluster.write("private/here/input", "data\n");
    for host in 1..=hosts {
        cluster.on(host, "mount").args(["-t", "tmpfs", "tmpfs", &cluster.path("private")]).run().success();
    }
    cluster.path("private/here")
}

#[test]
fn a_program_and_its_input_reach_hosts_that_lack_the_directory() {
    let Some(cluster) = Cluster::with_namespaces(3) else { return };
    let here = private_directory(&cluster, 3, r#"echo $(hostname) $(cat "$1" input "$RANKRUN_STAGE_DIR/input")"#);
    // Node 2 cannot log in to node 3, so the tree changes its shape before the files are sent.
    fs::remove_file(cluster.home(2) + "/.ssh/id_ed25519").unwrap();
    let job = cluster.rankrun(["--fanout", "1", "-hosts", "node[0-3]", "--stage", "program", "--stage", "input"]);
    let done = job.args(["./program", &format!("{here}/input")]).current_dir(&here).run().success();
    assert_eq!(done.sorted_lines(), [0, 1, 2, 3].map(|host| format!("node{host} data data data")));
    assert_eq!((&*done.stderr, cluster.temporary_files()), ("", Vec::new()));
}

#[test]
fn what_ranks_write_beside_staged_files_is_kept() {
    let Some(cluster) = Cluster::with_namespaces(1) else { return };
    let here = private_directory(&cluster, 1, "echo 42 >result");
    let done =
        cluster.rankrun(["-hosts", "node1", "--stage", "program", "./program"]).current_dir(here).run().success();
    let kept = done.stderr.trim().rsplit_once("kept in ").expect("a note").1;
    assert_eq!(cluster.read(&format!("{kept}/result")), "42\n");
    assert_eq!(cluster.temporary_files().len(), 1);
}

#[test]
fn a_staged_file_that_a_rank_has_written_to_is_kept() {
    let sandbox = Sandbox::new();
    sandbox.write("state", "old\n");
    sandbox.write("input", "");
    let job = sandbox.rankrun(["--stage", "state", "--stage", "input", "sh", "-c", "echo new >$0", "state"]);
    let done = job.run().success();
    let kept = done.stderr.trim().rsplit_once("kept in ").expect("a note").1;
    assert_eq!((&*sandbox.read(&format!("{kept}/state")), sandbox.temporary_files().len()), ("new\n", 1));
}

#[test]
fn no_rank_starts_if_a_file_shrinks_before_it_has_been_sent() {
    let sandbox = Sandbox::new();
    sandbox.write("input", "whole\n");
    // The launcher has opened the file by the time it starts this stand-in for ssh.
    let login = sandbox.script("login", "#!/bin/sh\ntruncate -s 2 input; shift; exec sh -c \"$*\"\n");
    let job = sandbox.rankrun(["-launcher", "rsh", "-launcher-exec", &login, "-hosts", "far", "--stage", "input"]);
    let done = job.args(["cat", "input"]).run().exits(255).stderr_has("input: it has changed since the job began");
    assert_eq!((&*done.stdout, sandbox.temporary_files()), ("", Vec::new()));
}

#[test]
fn a_host_that_joins_by_a_spawn_gets_the_files_too() {
    let (Some(cluster), Some(mpi)) = (Cluster::with_namespaces(2), Mpi::find("mpich-3.4.3")) else { return };
    let here = private_directory(&cluster, 2, "");
    fs::copy(mpi.build("spawn_elsewhere.c", &[]), format!("{here}/spawner")).unwrap();
    let job = cluster.rankrun(["-hosts", "node1,node2", "-n", "1", "--stage", "spawner", "./spawner", "node2"]);
    assert_eq!(job.current_dir(here).envs(mpi.env()).run().success().stdout, "node1 spawned a rank on node2\n");
    assert_eq!(cluster.temporary_files(), [""; 0]);
}

#[test]
fn the_staged_program_is_the_one_that_runs() {
    let sandbox = Sandbox::new();
    let program = sandbox.script("build/true", "#!/bin/sh\necho $0\n");
    for spelling in ["true", "./build/true", &program] {
        sandbox.rankrun(["--stage", "build/true", spelling]).run().success().stdout_has("/stage/true");
    }
}

#[test]
fn a_large_file_goes_down_the_tree_in_bounded_memory() {
    let sandbox = Sandbox::new();
    sandbox.shell("seq 200000 >large; truncate -s 100M large; echo end >>large").run().success();
    let job = sandbox.rankrun(["-launcher", "fork", "--fanout", "1", "-hosts", "a,b,c", "--stage", "large"]);
    let mut job = job.args(["sh", "-c", r#"cmp large "$RANKRUN_STAGE_DIR/large" && echo same && sleep 600"#]).start();
    job.wait_for_lines(3, "same");
    for process in sandbox.processes() {
        let peak = peak_megabytes(process.pid);
        assert!(peak < 32, "{peak} MB in {process:?}");
    }
    job.signal(Signal::SIGKILL);
    job.finish();
    sandbox.assert_nothing_left();
    assert!(!sandbox.temporary_files().iter().any(|file| file.contains("large")));
}

#[test]
fn no_rank_starts_if_a_host_cannot_take_the_files() {
    let Some(cluster) = Cluster::with_namespaces(3) else { return };
    for (host, options) in [(1, "size=64k"), (2, "noexec")] {
        cluster
            .on(host, "mount")
            .args(["-t", "tmpfs", "-o", options, "tmpfs", &cluster.host_file(host, "tmp")])
            .run()
            .success();
    }
    cluster.script("program", &format!("#!/bin/sh\necho ran\n#{}\n", "x".repeat(2 << 20)));
    let done = cluster.rankrun(["--fanout", "1", "-hosts", &cluster.hosts(), "--stage", "program", "./program"]).run();
    let done = done.exits(255);
    assert_eq!((&*done.stdout, cluster.temporary_files()), ("", Vec::new()));
    insta::assert_snapshot!(done.stderr.replace(cluster.dir().trim_end_matches("/work"), ""), @r"
    rankrun: cannot start on node1: cannot stage files in /1/tmp: No space left on device
      Set TMPDIR, in the shell's start-up file there, to a directory with room that allows programs.
    cannot start on node2: cannot stage files in /2/tmp: it is mounted noexec
      Set TMPDIR, in the shell's start-up file there, to a directory with room that allows programs.
    ");
}

#[test]
fn what_cannot_be_staged_is_refused_at_once() {
    let sandbox = Sandbox::new();
    sandbox.write("a/input", "");
    sandbox.write("b/input", "");
    let refusal = |file| sandbox.rankrun(["--stage", "a/input", "--stage", file, "true"]).run().exits(255).stderr;
    insta::assert_snapshot!(["absent", "b", "b/input"].map(refusal).concat(), @r"
    rankrun: cannot stage absent: No such file or directory
    rankrun: cannot stage b: it is not a plain file; for a folder, stage an archive
    rankrun: cannot stage b/input: another staged file has the same name
    ");
}

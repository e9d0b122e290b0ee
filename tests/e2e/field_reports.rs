//! Set-ups in which users have reported that a launcher fails to start their job.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use crate::support::{Cluster, Mpi, RANKRUN};

#[test]
fn a_laptops_own_name_need_not_resolve() {
    let (Some(cluster), Some(mpi)) = (Cluster::with_namespaces(1), Mpi::find("mpich")) else { return };
    cluster.command("hostname").arg("laptop").run().success();
    for options in [&["-n", "2"][..], &["-n", "2", "-pmi-port"], &["-n", "2", "-hosts", "laptop"]] {
        let job = cluster.rankrun(options).arg(mpi.build("hello.c", &[])).envs(mpi.env());
        job.run().success().stdout_has("rank 1 of 2, 2 on this node");
    }
}

#[test]
fn no_rank_starts_if_a_host_lacks_the_directory_or_the_program() {
    let Some(cluster) = Cluster::with_namespaces(2) else { return };
    cluster.script("only/here/program", "#!/bin/sh\necho ran\n");
    for host in 1..=2 {
        cluster.on(host, "mount").args(["-t", "tmpfs", "tmpfs", &cluster.path("only")]).run().success();
    }
    let failure = |directory: &str, program: &str| {
        let job = cluster.rankrun(["-hosts", "node0,node1,node2", program]).current_dir(cluster.path(directory));
        let done = job.run().exits(255);
        assert_eq!(done.stdout, "");
        done.stderr.replace(&cluster.dir(), "")
    };
    insta::assert_snapshot!(failure("only/here", "hostname"), @r"
    rankrun: cannot start on node[1-2]: cannot enter the directory /only/here: No such file or directory
      Choose one that every host has, with -wdir.
    ");
    insta::assert_snapshot!(failure("", "only/here/program"), @r"
    rankrun: cannot start on node[1-2]: cannot run only/here/program: No such file or directory
      Check the path, and a script's #! line. --stage copies a program to hosts that lack it.
    ");
    cluster.assert_nothing_left();
}

#[test]
fn remote_ranks_get_the_launchers_limits_and_umask() {
    let Some(cluster) = Cluster::start(1) else { return };
    let script = r#"ulimit -Ss 54321; ulimit -Sc 1234; umask 027; exec "$0" -hosts "$1" bash -c "$2""#;
    let hosts = format!("{},{}", cluster.host(0), cluster.host(1));
    let job = cluster.command("bash").args(["-ec", script, RANKRUN, &hosts, "echo $(ulimit -s; ulimit -c; umask)"]);
    assert_eq!(job.run().success().stdout, "54321 1234 0027\n".repeat(2));
}

#[test]
fn a_start_up_file_that_ends_the_login_is_quoted() {
    let Some(cluster) = Cluster::with_namespaces(1) else { return };
    cluster.write(&format!("{}/.bashrc", cluster.home(1)), "echo 'Your account has expired'; exit 3\n");
    insta::assert_snapshot!(cluster.rankrun(["-hosts", "node1", "true"]).run().exits(255).stderr, @r"
    rankrun: cannot start on node1: the proxy did not start (exit status: 3): Your account has expired
      That comes from the launcher command or the login. Check the host list, HYDRA_LAUNCHER_EXTRA_ARGS and start-up files.
    ");
}

#[test]
fn any_words_and_a_huge_environment_reach_a_remote_rank() {
    let Some(cluster) = Cluster::start(1) else { return };
    let odd = OsStr::from_bytes(b"a b'\"$c\\\n!\xff");
    let directory = std::path::Path::new(&cluster.dir()).join(odd);
    fs::create_dir(&directory).unwrap();
    let script = r#"[ "$1" = "$ODD" ] && [ "${PWD##*/}" = "$ODD" ] && echo $# ${#BIG} $V4999"#;
    let job = cluster.rankrun(["-hosts", cluster.host(1), "sh", "-c", script, "sh"]).arg(odd).current_dir(directory);
    let job = job.args((1..20_000).map(|n| n.to_string())).env("ODD", odd).env("BIG", "x".repeat(120_000));
    let done = job.envs((0..5000).map(|n| (format!("V{n}"), n.to_string()))).run().success();
    assert_eq!(done.stdout, "20000 120000 4999\n");
}

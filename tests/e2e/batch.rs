//! Jobs under PBS and LSF, whose commands are played by the scripts of `tests/batch`.

use crate::support::{Cluster, Cmd, Mpi, RANKRUN};

const STAND_INS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/batch");

/// A job script's `rankrun`, in an allocation of one slot on each of the cluster's hosts.
fn job(cluster: &Cluster, system: &str) -> Cmd {
    let hosts = cluster.hosts();
    let each_host = |rest: &str| hosts.split(',').map(|host| format!("{host}{rest}")).collect::<String>();
    let variables = match system {
        "pbs" => vec![
            ("PBS_NODEFILE", cluster.write("nodes", each_host("\n"))),
            ("PBS_JOBID", "7.server".into()),
            ("PBS_ENVIRONMENT", "PBS_BATCH".into()),
        ],
        _ => vec![("LSB_MCPU_HOSTS", each_host(" 1 ")), ("LSF_BINDIR", STAND_INS.into()), ("LSB_JOBID", "7".into())],
    };
    let job = cluster.command("sh").args(["-c", r#"PATH=$0:$PATH exec "$@""#, STAND_INS, RANKRUN]);
    let job = job.envs(variables).env("BATCH_HOSTS", each_host(" "));
    if cluster.has_namespaces() { job } else { job.args(["-iface", "lo"]) }
}

fn forbid_ssh(cluster: &Cluster, hosts: usize) {
    for host in 1..=hosts {
        cluster.write(&format!("{}/.ssh/authorized_keys", cluster.home(host)), "");
    }
}

#[test]
fn ranks_are_tasks_of_the_batch_job_and_keep_their_streams_variables_and_directory() {
    let Some(cluster) = Cluster::start(3) else { return };
    forbid_ssh(&cluster, 3);
    for (system, task_variable) in [("pbs", "PBS_TASKNUM"), ("lsf", "LSF_PM_TASKID")] {
        let script = format!(r#"echo $PMI_RANK "$(cat)" $MINE $(pwd) ${{{task_variable}:+task}}"#);
        let job = job(&cluster, system).env("MINE", "mine").args(["--fanout", "2", "sh", "-c", &script]);
        let done = job.run_with_input("input").success();
        let rest = format!("mine {} task", cluster.dir());
        assert_eq!(done.sorted_lines(), [format!("0 input {rest}"), format!("1  {rest}"), format!("2  {rest}")]);
        assert_eq!(done.stderr, "", "{system}");
        cluster.assert_nothing_left();
    }
    assert_eq!(cluster.read("job.o") + &cluster.read("job.e"), "");
    assert_eq!(cluster.shell("ls -A ~").run().success().stdout, ".ssh\n");
}

#[test]
fn an_mpi_program_is_one_job_under_pbs() {
    let (Some(cluster), Some(mpi)) = (Cluster::start(2), Mpi::find("mpich")) else { return };
    forbid_ssh(&cluster, 2);
    let job = job(&cluster, "pbs").arg(mpi.build("hello.c", &[])).envs(mpi.env());
    job.run().success().stdout_has("rank 1 of 2, 1 on this node");
}

#[test]
fn no_secret_is_on_the_command_line_of_a_pbs_task_and_its_file_is_private() {
    let Some(cluster) = Cluster::start(1) else { return };
    let spy = "#!/bin/bash\necho \"$*\" >words; cp -p \"${@: -1}\" secret; exec pbs_tmrsh \"$@\"\n";
    job(&cluster, "pbs").args(["-launcher-exec", &cluster.script("spy", spy), "true"]).run().success();
    assert_eq!(cluster.command("stat").args(["-c", "%a %s", "secret"]).run().success().stdout, "600 64\n");
    assert!(!cluster.read("words").contains(&cluster.read("secret")) && !cluster.read("words").contains("--token"));
}

#[test]
fn a_host_where_a_pbs_task_fails_is_reached_by_ssh_unless_pbs_was_asked_for() {
    let Some(cluster) = Cluster::with_namespaces(3) else { return };
    // The first host does not share the launcher's home directory.
    cluster.on(1, "mount").args(["-t", "tmpfs", "tmpfs", &cluster.home(0)]).run().success();
    for fanout in ["1", "32"] {
        let done = job(&cluster, "pbs").args(["--fanout", fanout, "hostname"]).run().success();
        assert_eq!(done.stderr_has("logging in by SSH instead").sorted_lines(), ["node1", "node2", "node3"]);
    }
    let done = job(&cluster, "pbs").args(["-launcher", "pbs", "true"]).run().exits(255);
    done.stderr_has("node1: pbs_tmrsh ended before its proxy called back").stderr_has("job's error file");
    assert!(cluster.read("job.e").contains("cannot read the token in"));
    cluster.assert_nothing_left();
}

#[test]
fn a_host_outside_the_job_gets_the_commands_own_complaint() {
    let Some(cluster) = Cluster::with_namespaces(1) else { return };
    for (system, complaint) in [("pbs", "is not a node in job <7.server>"), ("lsf", "not in the job's allocation")] {
        let done = job(&cluster, system).args(["-launcher", system, "-hosts", "node9", "true"]).run().exits(255);
        done.stderr_has(complaint).stderr_has("comes from the launcher command");
    }
}

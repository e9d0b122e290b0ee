//! `rankrun jobs` and `rankrun logs`, from another terminal.

use std::process::Stdio;

use super::{job, sorted};
use crate::support::{Cluster, Mpi, Process, Sandbox, Signal, eventually, kill};

/// The rows of a table, as their cells.
fn rows(table: &str) -> Vec<Vec<&str>> {
    table.lines().map(|line| line.split("  ").map(str::trim).filter(|cell| !cell.is_empty()).collect()).collect()
}

fn number(cell: &str) -> f64 {
    cell.split(' ').next().unwrap().parse().unwrap()
}

#[test]
fn a_jobs_ranks_are_listed_with_their_state_cpu_and_memory() {
    let Some(cluster) = Cluster::start(2) else { return };
    let script = r#"case $R in 1) x=$(head -c 30000000 /dev/zero | tr '\0' x);; 3) exit 3;; esac
        echo $R is $$; [ $R = 2 ] && while :; do :; done; read go <pipe"#;
    cluster.shell("mkfifo pipe").run().success();
    let mut running = job(&cluster, "--fanout 1", script).start();
    let mut announced = running.wait_for_lines(3, " is ");
    announced.sort();
    let pids: Vec<_> = announced.iter().map(|line| line.rsplit(' ').next().unwrap()).collect();
    let list = || cluster.normalise(&cluster.rankrun(["jobs", &running.pid().to_string()]).run().success().stdout);
    eventually("rank 2 has computed", || number(rows(&list())[3][4]) >= 0.2);
    assert_eq!(rows(&list())[3][3], "running");
    kill(pids[2].parse().unwrap(), Signal::SIGSTOP);
    let states = |table: &str| rows(table).iter().map(|row| row[3].to_owned()).collect::<Vec<_>>();
    eventually("all have settled", || {
        states(&list()) == ["STATE", "sleeping", "sleeping", "stopped", "exited with code 3"]
    });

    let table = list();
    let rows = rows(&table);
    assert_eq!(rows[0], ["RANK", "HOST", "PID", "STATE", "CPU", "MEMORY"]);
    assert_eq!([&rows[1][..3], &rows[2][..3]], [["0", "node1", pids[0]], ["1", "node1", pids[1]]]);
    assert_eq!(rows[3][..3], ["2", "node2", pids[2]]);
    assert!(number(rows[1][4]) < 0.2 && number(rows[1][5]) < 20.0 && number(rows[2][5]) >= 28.0, "{table}");
}

#[test]
fn a_ranks_cpu_and_memory_are_those_of_all_its_processes() {
    let sandbox = Sandbox::new();
    let script = r"(x=$(head -c 30000000 /dev/zero | tr '\0' x); echo up; while :; do :; done); true";
    let mut running = sandbox.rankrun(["sh", "-c", script]).start();
    running.wait_for("up\n");
    eventually("the child's use shows", || {
        let table = sandbox.rankrun(["jobs", &running.pid().to_string()]).run().success().stdout;
        matches!(rows(&table)[1][3..], ["sleeping", cpu, memory] if cpu.ends_with(" s") && number(memory) >= 28.0)
    });
}

#[test]
fn logs_tell_spawned_worlds_apart() {
    let (sandbox, Some(mpi)) = (Sandbox::new(), Mpi::find("mpich-3.2.1")) else { return };
    let mut running = sandbox.rankrun(["--fold", &mpi.build("hangs.c", &[]), "spawn"]).envs(mpi.env()).start();
    let (first, spawned) = ("[0] rank 0: ready\n", "[1:0] rank 0: ready\n");
    assert_eq!(running.wait_for(spawned), [first, spawned].concat());
    let logs = |ranks| sandbox.rankrun(["logs", &running.pid().to_string(), "--ranks", ranks]).run();
    let shown = ["0", "1:0", "all"].map(|ranks| logs(ranks).success().stdout);
    assert_eq!(shown, [first, spawned, &[first, spawned].concat()]);
    logs("2:0").exits(255).stderr_has("the job has no spawned world 2; its ranks are 0 1:0");
}

#[test]
fn a_job_is_listed_for_as_long_as_its_launcher_lives() {
    // In a network namespace, since the list would otherwise reach the jobs of other tests and of whoever runs them.
    let Some(sandbox) = Cluster::with_namespaces(1) else { return };
    let start = |name| sandbox.rankrun(["-n", "2", "sh", "-c", "echo up; exec sleep 1000", name]).start();
    let mut jobs = [start("first"), start("second")];
    for job in jobs.iter_mut() {
        job.wait_for_lines(2, "up");
    }
    let [first, second] = jobs;
    let row_of = |pid: u32| {
        let table = sandbox.rankrun(["jobs"]).env("TMPDIR", "/elsewhere").run().success().stdout;
        rows(&table).into_iter().find(|row| row[0] == pid.to_string()).map(|row| [row[1], row[4]].join(" "))
    };
    let pid = first.pid();
    eventually("it is listed", || row_of(pid).is_some_and(|row| row == "2 sh -c echo up; exec sleep 1000 first"));
    sandbox.rankrun(["logs"]).run().exits(255).stderr_has("several jobs").stderr_has(&second.pid().to_string());

    first.signal(Signal::SIGTSTP);
    eventually("it has stopped", || Process::read(pid).is_some_and(|launcher| launcher.state == 'T'));
    assert_eq!(row_of(pid).unwrap(), "- (suspended, or not answering)");
    first.signal(Signal::SIGKILL);
    first.finish();
    assert_eq!(row_of(pid), None);
    sandbox.rankrun(["logs"]).run().success().stdout_has("[1] up\n");
    for command in ["jobs", "logs"] {
        sandbox.rankrun([command, &pid.to_string()]).run().exits(255).stderr_has(&format!("you have no job {pid}"));
    }
    drop(second);
    sandbox.assert_nothing_left();
    assert_eq!(sandbox.temporary_files(), [""; 0]);
}

#[test]
fn logs_show_recent_output_and_follow_it_without_a_gap() {
    let Some(cluster) = Cluster::start(2) else { return };
    let script = "echo early $R >&2; echo early $R; while read word; do echo $word $R; done";
    let mut running = job(&cluster, "--stdin all", script).start();
    running.wait_for_lines(4, "early");
    for _ in 0..4 {
        running.wait_for_stderr("early");
    }
    let logs = cluster.rankrun(["logs", &running.pid().to_string()]);

    let recent = logs.clone().args(["--ranks", "0,3"]).run().success();
    assert_eq!([sorted(&recent.stdout), sorted(&recent.stderr)], [["[0] early 0", "[3] early 3"]; 2]);
    assert_eq!(logs.clone().run().success().sorted_lines().len(), 4);
    logs.clone().args(["--ranks", "4"]).run().exits(255).stderr_has("the job has no rank 4");

    let mut follower = logs.args(["--ranks", "2", "--follow"]).start();
    follower.wait_for("[2] early 2\n");
    running.send("late\nlast\n");
    running.close_stdin();
    assert_eq!(follower.finish().success().stdout, "[2] early 2\n[2] late 2\n[2] last 2\n");
    assert_eq!(running.finish().success().sorted_lines().len(), 12);
}

#[test]
fn a_follower_that_stalls_does_not_slow_the_job_and_is_told_what_it_missed() {
    let sandbox = Sandbox::new();
    let script = "echo up >&2; read go; seq 3000000; echo written >&2; read go";
    let (input, mut typing) = std::io::pipe().unwrap();
    let mut running = sandbox.rankrun(["sh", "-c", script]).start_with(input, Stdio::null());
    running.wait_for_stderr("up");
    let follower = sandbox.rankrun(["logs", "-f", &running.pid().to_string()]);
    let mut follower = follower.start_with(Stdio::null(), Stdio::null());
    follower.wait_for_stderr("up");
    follower.signal(Signal::SIGSTOP);
    let mut go = || std::io::Write::write_all(&mut typing, b"go\n").unwrap();
    go();
    running.wait_for_stderr("written");
    follower.signal(Signal::SIGCONT);
    follower.wait_for_stderr("bytes came too fast to be shown here");
    go();
    running.finish().success();
    follower.finish().success();
}

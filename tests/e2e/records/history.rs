//! The records that jobs leave, `rankrun jobs --all` and `rankrun report`.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use crate::support::{Cluster, Mpi, RANKRUN, Sandbox, Signal, eventually, need, need_root};

fn folder(sandbox: &Sandbox) -> String {
    sandbox.home(0) + "/.local/state/rankrun/jobs"
}

/// On a busy machine a record's writer may outlast its launcher, so this waits for all of the sandbox's processes.
fn records(sandbox: &Sandbox) -> Vec<PathBuf> {
    sandbox.assert_nothing_left();
    fs::read_dir(folder(sandbox)).into_iter().flatten().map(|entry| entry.unwrap().path()).collect()
}

#[test]
fn a_failed_job_leaves_a_private_record_without_its_environment() {
    let Some(cluster) = Cluster::start(2) else { return };
    let script = "[ $PMI_RANK = 1 ] || { echo chatter-$PMI_RANK; exec sleep 600; }; echo boom >&2; kill -SEGV $$";
    let job = cluster.rankrun(["-hosts", &cluster.hosts(), "-genv", "TOKEN", "secret1", "env", "KEY=secret2"]);
    let job = job.args(["sh", "-c", script]).envs([("PASSWORD", "secret3"), ("SLURM_JOB_ID", "77")]).start();
    let pid = job.pid().to_string();
    let console = String::from_utf8(job.finish().failure().stderr_bytes).unwrap();

    let [record] = &records(&cluster)[..] else { panic!("not one record") };
    let mode = |path: &std::path::Path| fs::metadata(path).unwrap().mode() & 0o777;
    assert_eq!([mode(record), mode(record.parent().unwrap())], [0o600, 0o700]);
    let stored = fs::read_to_string(record).unwrap();
    assert!(!stored.contains("secret") && !stored.contains("chatter-0"), "{stored}");

    let report = cluster.rankrun(["report"]).run().success().stdout_has("The job failed with status ");
    let report = report.stdout_has(console.rsplit_once("rankrun: ").unwrap().1).stdout_has("Peak memory: ");
    let report = report.stdout_has("Command    env KEY=... sh -c '[ $PMI_RANK").stdout_has("Ranks      2 on ");
    for name in [&pid, "slurm:77", record.to_str().unwrap()] {
        assert_eq!(cluster.rankrun(["report", name]).run().success().stdout, report.stdout);
    }
    cluster.rankrun(["report", "1"]).run().exits(255).stderr_has("you have no record of job 1");
    cluster.rankrun(["jobs", "--all"]).run().success().stdout_has(&pid).stdout_has("rank 1 died of SIGSEGV");
}

#[test]
fn a_short_success_and_a_job_without_history_leave_nothing() {
    let sandbox = Sandbox::new();
    sandbox.rankrun(["true"]).run().success();
    sandbox.rankrun(["--no-history", "false"]).run().exits(1);
    sandbox.rankrun(["false"]).env("RANKRUN_NO_HISTORY", "1").run().exits(1);
    sandbox.shell("rankrun yes | head -1").run().success();
    assert_eq!(records(&sandbox), [] as [PathBuf; 0]);
    assert!(!fs::exists(folder(&sandbox)).unwrap());
    sandbox.rankrun(["report"]).run().exits(255).stderr_has("you have no record of a job that has ended");
}

#[test]
fn a_long_job_is_remembered_even_if_its_launcher_is_killed() {
    let sandbox = Sandbox::new();
    let [killed, mut finished] = [(); 2].map(|()| sandbox.rankrun(["cat"]).start());
    let [killed_pid, finished_pid] = [&killed, &finished].map(|job| job.pid().to_string());
    eventually("both are on record", || fs::read_dir(folder(&sandbox)).is_ok_and(|files| files.count() == 2));
    sandbox.rankrun(["report", &killed_pid]).run().exits(255).stderr_has("is still running");
    let list = sandbox.rankrun(["jobs", "--all"]).run().success().stdout;
    assert_eq!(list.lines().filter(|line| line.starts_with(&format!("{killed_pid} "))).count(), 1, "{list}");

    killed.signal(Signal::SIGKILL);
    killed.finish();
    finished.close_stdin();
    finished.finish().success();
    assert_eq!(records(&sandbox).len(), 2);
    sandbox.rankrun(["report", &killed_pid]).run().success().stdout_has("No end was recorded");
    sandbox.rankrun(["report"]).run().success().stdout_has("The job succeeded after ").stdout_has(&finished_pid);
}

#[test]
fn hosts_that_share_a_home_keep_their_records_apart() {
    let Some(cluster) = Cluster::with_namespaces(2) else { return };
    // In a namespace of its own, each launcher has the same process id.
    let jobs = [1, 2].map(|host| {
        let job = cluster.on(host, "unshare").args(["--pid", "--fork", "--mount-proc", "sh", "-c"]);
        job.args([&format!("\"$0\" sh -c 'exit {host}'; while pgrep -f store-recor[d]; do :; done"), RANKRUN])
            .env("HOME", cluster.home(0))
            .start()
    });
    for job in jobs {
        job.finish().success();
    }
    assert_eq!(records(&cluster).len(), 2);
    for host in [1, 2] {
        let name = format!("node{host}:2");
        cluster.rankrun(["jobs", "--all"]).run().success().stdout_has(&name);
        cluster.rankrun(["report", &name]).run().success().stdout_has(&format!("failed with status {host} "));
    }
}

#[test]
fn a_full_read_only_or_stalled_state_folder_changes_nothing_for_the_job() {
    let (Some(_), Some(())) = (need("bindfs", "bindfs"), need_root("mount")) else { return };
    let sandbox = Sandbox::new();
    // The server stays stopped until `cat` has seen the launcher's pipes close, so a launcher that waited would hang.
    let script = r#"mkdir full read-only disk stalled && touch disk/mounted
        mount -t tmpfs -o size=4k tmpfs full && head -c 4096 /dev/zero >full/filler
        mount -t tmpfs -o ro tmpfs read-only
        bindfs -f disk stalled & server=$!
        until [ -e stalled/mounted ]; do sleep 0.05; done
        kill -STOP $server
        for state in full read-only stalled; do
            { XDG_STATE_HOME=$PWD/$state "$0" sh -c 'exit 3' 2>&1 3>&1; echo "status $?"; } | cat
        done
        kill -CONT $server
        until ls disk/rankrun/jobs/*.jsonl >/dev/null 2>&1; do sleep 0.05; done
        find full/rankrun -type f; umount -l stalled"#;
    let done = sandbox.command("unshare").args(["-m", "sh", "-c", script, RANKRUN]).run().success();
    let is_expected = |line: &&str| line.contains("exited with code 3") || line.starts_with("the job ended at ");
    assert_eq!(Vec::from_iter(done.stdout.lines().filter(|line| !is_expected(line))), ["status 3"; 3], "{done}");
}

#[test]
fn root_leaves_nothing_in_another_users_home() {
    let Some(()) = need_root("give a folder away") else { return };
    let sandbox = Sandbox::new();
    fs::create_dir_all(sandbox.home(0)).unwrap();
    std::os::unix::fs::chown(sandbox.home(0), Some(12345), None).unwrap();
    sandbox.rankrun(["false"]).run().exits(1);
    sandbox.assert_nothing_left();
    assert!(!fs::exists(sandbox.home(0) + "/.local").unwrap());
}

#[test]
fn a_file_of_events_tells_where_a_job_hung_also_when_it_is_cut_short() {
    let (Some(cluster), Some(mpi)) = (Cluster::start(2), Mpi::find("mpich")) else { return };
    let job = cluster.rankrun(["--events", "events", "--hang-after", "1", "-hosts", &cluster.hosts(), "-n", "2"]);
    job.arg(mpi.build("recv_cycle.c", &[])).envs(mpi.env()).run().failure();
    let events = cluster.read("events");
    cluster.write("cut", &events[..events.len() - 40]);
    for (file, outcome) in [("events", "every rank waited in MPI for 1 s"), ("cut", "No end was recorded")] {
        let report = cluster.rankrun(["report", file]).run().success().stdout_has(outcome);
        assert_eq!(report.stdout_has("Where the ranks hung:").stdout_has("recv_cycle.c:").stderr, "");
    }
    cluster.write("notes", "hello\n");
    cluster.rankrun(["report", "notes"]).run().exits(255).stderr_has("cannot read notes: it holds no events");
    cluster.rankrun(["report", "events", "--html", "./events"]).run().exits(255).stderr_has("would replace");
    assert_eq!(cluster.read("events"), events);
}

//! Control groups, the systemd unit and NFS, on the machine that boots systemd.

use std::fs;
use std::os::unix::fs::symlink;

use nix::sys::statfs::{NFS_SUPER_MAGIC, statfs};

use super::{count_yielding, mpi};
use crate::support::{Cluster, Cmd, RANKRUN, Sandbox, Signal, eventually, kill};

/// The user's real home, which is on NFS.
const HOME: &str = "/home/user";

fn in_session(sandbox: &Sandbox, program: &str) -> Cmd {
    sandbox.command(program).envs([("HOME", HOME), ("XDG_RUNTIME_DIR", "/run/user/1000")])
}

/// rankrun in a control group of its own, as a batch system would start it.
fn limited(sandbox: &Sandbox, limit: &str) -> Cmd {
    in_session(sandbox, "systemd-run").args(["--user", "--scope", "--quiet", "--property", limit, RANKRUN])
}

#[test]
fn the_out_of_memory_killer_is_named_with_the_limit() {
    let (mpi, sandbox) = (mpi("mpich-3.4.3"), Sandbox::new());
    let job = limited(&sandbox, "MemoryMax=300M").args(["-n", "2", &mpi.build("holds_memory.c", &[]), "400"]);
    let done = job.envs(mpi.env()).run().failure().stderr_has("rank 1 on ").stderr_has("SIGKILL");
    done.stderr_has("out-of-memory killer: it has struck once").stderr_has("limited to 300 MB");
    sandbox.assert_nothing_left();
}

#[test]
fn a_quota_of_one_cpu_makes_two_ranks_a_crowd() {
    let (mpi, sandbox) = (mpi("mpich-3.4.3"), Sandbox::new());
    assert_ne!(count_yielding(limited(&sandbox, "CPUQuota=100%"), &mpi), 0);
    assert_eq!(count_yielding(limited(&sandbox, "CPUQuota=200%"), &mpi), 0);
}

#[test]
fn the_unit_serves_jobs_comes_back_after_a_crash_and_ends_its_jobs_when_stopped() {
    let (mpi, sandbox) = (mpi("mpich-3.4.3"), Sandbox::new());
    let systemctl = |args: &[&str]| in_session(&sandbox, "systemctl").arg("--user").args(args).run().success().stdout;
    let daemon = || systemctl(&["show", "--value", "--property", "MainPID", "rankrun"]).trim().parse::<u32>().unwrap();
    let job = || in_session(&sandbox, RANKRUN).args(["-launcher", "quic", "-hosts", "127.0.0.2"]).envs(mpi.env());
    let await_service = || eventually("the daemon serves", || job().arg("true").run().status.success());

    in_session(&sandbox, RANKRUN).args(["daemon", "keys"]).run().success();
    systemctl(&["enable", "--now", "rankrun"]);
    await_service();
    job().args(["cat", "/proc/self/cgroup"]).run().success().stdout_has("/rankrun.service\n");
    job().args(["-n", "2", &mpi.build("hello.c", &[])]).run().success().stdout_has("rank 1 of 2");

    let first = daemon();
    kill(first, Signal::SIGKILL);
    eventually("systemd starts another daemon", || ![0, first].contains(&daemon()));
    await_service();

    let mut running = job().args(["sh", "-c", "sleep 600 & echo started; wait"]).start();
    running.wait_for("started");
    systemctl(&["disable", "--now", "rankrun"]);
    running.finish().exits(255).stderr_has("127.0.0.2");
    sandbox.assert_nothing_left();
    let group = "/sys/fs/cgroup/user.slice/user-1000.slice/user@1000.service/app.slice/rankrun.service/cgroup.procs";
    eventually("the unit has no process", || fs::read_to_string(group).unwrap_or_default().is_empty());
}

#[test]
fn hosts_share_a_home_on_nfs() {
    let (mpi, cluster, shared) = (mpi("mpich-3.4.3"), Cluster::start(2).unwrap(), tempfile::tempdir_in(HOME).unwrap());
    let home = shared.path().to_str().unwrap();
    assert_eq!(statfs(home).unwrap().filesystem_type(), NFS_SUPER_MAGIC);
    cluster.command("cp").args(["-r", &(cluster.home(0) + "/.ssh"), home]).run().success();
    for host in 0..=2 {
        fs::remove_dir_all(cluster.home(host)).unwrap();
        symlink(home, cluster.home(host)).unwrap();
    }
    // Without its build id this is another build than the one on the PATH, so both hosts take a copy at once.
    let rankrun = format!("{home}/rankrun");
    cluster.command("cp").args([&mpi.build("crashes.c", &["-O2"]), home]).run().success();
    cluster.command("objcopy").args(["-R", ".note.gnu.build-id", RANKRUN, &rankrun]).run().success();
    let command = |args: &[&str]| cluster.command(&rankrun).args(args).current_dir(home).envs(mpi.env());
    let job = |args: &[&str]| command(&["-hybrid-hosts", "-hosts", &cluster.hosts(), "-n", "2"]).args(args).run();

    job(&["-outfile-pattern", "out.%r", "sh", "-c", "readlink /proc/$PPID/exe"]).success();
    for rank in 0..2 {
        let proxy = fs::read_to_string(format!("{home}/out.{rank}")).unwrap();
        assert!(proxy.starts_with(&format!("{home}/.cache/rankrun/rankrun-")) && !proxy.contains("deleted"), "{proxy}");
    }
    job(&[&format!("{home}/crashes"), "null"]).failure().stderr_has("crashes.c:16");
    eventually("the record is stored", || command(&["report"]).run().stdout.contains("crashes.c:16"));

    command(&["daemon", "start", "-hosts", &cluster.hosts()]).run().success();
    job(&["-launcher", "quic", "true"]).success();
    command(&["daemon", "stop"]).run().success();
    cluster.assert_nothing_left();
    // NFS gives this name to a file that was removed or replaced while it was open.
    assert_eq!(cluster.command("find").args([home, "-name", ".nfs*"]).run().success().stdout, "");
}

//! `rankrun stacks`.

use std::fs;

use regex::Regex;
use serde_json::{Value, json};

use super::started;
use crate::support::{
    Cluster, Mpi, RANKRUN, Running, Sandbox, Signal, compile, eventually, kill, need, need_root, python, source,
};

fn look(sandbox: &Sandbox, job: &Running, options: &[&str]) -> String {
    sandbox.rankrun(["stacks", &job.pid().to_string()]).args(options).run().success().stdout
}

/// What `rankrun stacks` says once the ranks have gone from "ready" to where they stay.
pub fn settled(sandbox: &Sandbox, job: &Running) -> String {
    let mut looks = std::iter::repeat_with(|| look(sandbox, job, &[])).take(20);
    let moves = |text: &String| text.contains("making progress") || text.contains("No rank is waiting");
    looks.find(|text| !moves(text)).unwrap_or_else(|| panic!("it never settled:\n{}", look(sandbox, job, &[])))
}

/// Three ranks on three hosts, each of which is reached through the one before.
fn across_hosts(file: &str, level: &str, options: &[&str], args: &[&str]) -> Option<String> {
    let (cluster, mpi) = (Cluster::start(3)?, Mpi::find("mpich")?);
    let job = cluster.rankrun(["--fanout", "1", "-hosts", &cluster.hosts(), "-n", "3"]).args(options);
    let job = started(job.arg(mpi.build(file, &[level])).args(args).envs(mpi.env()), 3);
    Some(cluster.normalise(&settled(&cluster, &job)))
}

fn on_two_ranks(mpi: &Mpi, command: &[&str]) -> String {
    let sandbox = Sandbox::new();
    settled(&sandbox, &started(sandbox.rankrun(["-n", "2"]).args(command).envs(mpi.python_env()), 2))
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts.iter() {
        assert!(text.contains(part), "expected {part:?} in:\n{text}");
    }
}

#[test]
fn a_skipped_collective_is_named() {
    let Some(text) = across_hosts("missing_gather.c", "-O0", &[], &[]) else { return };
    insta::assert_snapshot!(text, @r"
    main
    ├─ [0]    main  missing_gather.c:24 → collect_rows  missing_gather.c:13 → MPI_Gather
    └─ [1-2]  main  missing_gather.c:25 → MPI_Finalize
    Rank 0 waits in MPI_Gather at missing_gather.c:13.
    Ranks 1-2 wait in MPI_Finalize at missing_gather.c:25.
    The job looks stuck: MPI_Gather needs every rank of its communicator, and at least one of ranks 1-2 has not called it.
    Look for a branch or an early return that skips the call.
    Run with --check to see peers and tags, and the mistake itself.
    ");
}

#[test]
fn sends_that_always_wait_expose_a_root_that_skips_its_gather() {
    let Some(text) = across_hosts("missing_gather.c", "-O2", &["-genv", "UCX_RNDV_THRESH", "0"], &["root"]) else {
        return;
    };
    assert_has(&text, &["Rank 0 waits in MPI_Finalize", "in MPI_Gather at missing_gather.c:13.", "looks stuck"]);
}

#[test]
fn a_cycle_of_receives_is_named() {
    let Some(text) = across_hosts("recv_cycle.c", "-O2", &[], &[]) else { return };
    insta::assert_snapshot!(text, @r"
    [0-2]  main  recv_cycle.c:21 → exchange_halo  recv_cycle.c:10 → MPI_Recv
    All 3 ranks wait in MPI_Recv at recv_cycle.c:10.
    The job looks stuck: every rank is receiving and none is sending.
    Let some ranks send first, or use MPI_Sendrecv or MPI_Irecv.
    Run with --check to see peers and tags, and the mistake itself.
    ");
}

#[test]
fn a_rank_that_spins_is_found_with_its_host() {
    let Some(text) = across_hosts("one_rank_spins.c", "-O0", &[], &[]) else { return };
    insta::assert_snapshot!(text, @r"
    main
    ├─ [0,2]  main  one_rank_spins.c:18 → MPI_Allreduce
    └─ [1]    main  one_rank_spins.c:17 → relax  one_rank_spins.c:8     running, on node2
    Ranks 0,2 wait in MPI_Allreduce at one_rank_spins.c:18.
    Rank 1 has not reached it: it is still running in relax (one_rank_spins.c:8).
    If rank 1 is still there when you look again, that is where the job is held up.
    ");
}

#[test]
fn other_hangs_are_told_apart() {
    let Some(mpi) = Mpi::find("mpich") else { return };
    let hang = |level, how| on_two_ranks(&mpi, &[&mpi.build("hangs.c", &[level]), how]);
    assert_has(&hang("-O0", "mismatch"), &["Rank 0 waits in MPI_Bcast at hangs.c:46.", "in different collectives"]);
    assert_has(&hang("-O2", "send"), &["Both ranks wait in MPI_Ssend at hangs.c:48.", "every rank is sending"]);
    let text = hang("-O2", "sleep");
    assert_has(&text, &["MPI_Barrier, within synchronise at hangs.c:56.", "it is sleeping in hang (hangs.c:47)."]);
}

#[test]
fn awkward_stacks_lead_to_their_lines_in_each_kind_of_library() {
    for (library, level) in [("mpich", "-O0"), ("mpich-4.2.3", "-O2"), ("openmpi", "-O2")] {
        let Some(mpi) = Mpi::find(library) else { continue };
        let (sandbox, program) = (Sandbox::new(), mpi.build("hangs.c", &[level]));
        let ranks = ["poll", "thread", "large", "waitall"].map(|how| ["-n", "1", &program, how]).join(&":");
        let text = settled(&sandbox, &started(sandbox.rankrun(ranks).envs(mpi.env()), 4));
        let expected = [
            "Rank 0 polls with MPI_Test at hangs.c:19.",
            "Rank 1 waits in MPI_Recv at hangs.c:23.",
            "hangs.c:51 → receive_into_large_array  hangs.c:32 → MPI_Recv",
            "Rank 3 waits in MPI_Waitall at hangs.c:53.",
            "every rank waits for another",
        ];
        assert_has(&text, &expected);
    }
}

#[test]
fn spawned_ranks_are_shown_with_their_parents() {
    let (Some(cluster), Some(mpi)) = (Cluster::start(2), Mpi::find("mpich-3.2.1")) else { return };
    let job = cluster.rankrun(["-hosts", &cluster.hosts(), "-n", "1", &mpi.build("hangs.c", &[]), "spawn"]);
    let text = settled(&cluster, &started(job.envs(mpi.env()), 2));
    assert_has(&text, &["Rank 0 of spawned world 1 waits in MPI_Recv at hangs.c:23.", "Rank 0 waits in MPI_Barrier"]);
}

#[test]
fn fortran_and_cxx_read_as_they_were_written() {
    let (Some(mpi), Some(_)) = (Mpi::find("mpich"), need("gfortran", "gfortran")) else { return };
    let text = on_two_ranks(&mpi, &[&mpi.build("halo.f90", &["-O2"])]);
    assert_has(&text, &["[0-1]  heat  halo.f90:28 → halo::exchange  halo.f90:9 → MPI_Recv\n"]);
    let text = on_two_ranks(&mpi, &[&mpi.build("grid.cpp", &["-O2"]), "hang"]);
    assert_has(&text, &["main  grid.cpp:28 → mesh::Grid::total  grid.cpp:15 → MPI_Allreduce\n"]);
}

#[test]
fn a_python_rank_shows_its_own_lines_in_any_thread() {
    let (Some(mpi), Some(python)) = (Mpi::find("mpich-4.3.2"), python()) else { return };
    let text = on_two_ranks(&mpi, &[&python, &source("forgets_rank.py"), "thread"]);
    assert_has(&text, &["collect  forgets_rank.py:11 → MPI_", "sleeping in contribute (forgets_rank.py:17)"]);
}

#[test]
fn a_stripped_program_gives_calls_and_addresses() {
    let Some(mpi) = Mpi::find("mpich") else { return };
    let text = on_two_ranks(&mpi, &[&mpi.build("recv_cycle.c", &["-O2", "-s"])]);
    insta::assert_snapshot!(Regex::new("0x[0-9a-f]+").unwrap().replace_all(&text, "0xN"), @r"
    [0-1]  recv_cycle+0xN → MPI_Recv
    Compile with -g, and do not strip, to see source lines.
    Both ranks wait in MPI_Recv at recv_cycle+0xN.
    The job looks stuck: every rank is receiving and none is sending.
    Let some ranks send first, or use MPI_Sendrecv or MPI_Irecv.
    Run with --check to see peers and tags, and the mistake itself.
    ");
}

#[test]
fn a_program_that_was_rebuilt_keeps_its_symbols_and_json_has_them() {
    let Some(mpi) = Mpi::find("mpich") else { return };
    let sandbox = Sandbox::new();
    let install = |file| sandbox.command("install").args([&mpi.build(file, &[]), "solver"]).run().success();
    install("recv_cycle.c");
    let job = started(sandbox.rankrun(["-n", "2", "./solver"]).envs(mpi.env()), 2);
    install("hangs.c");
    assert_has(&settled(&sandbox, &job), &["Both ranks wait in MPI_Recv at recv_cycle.c:10."]);

    let data: Value = serde_json::from_str(&look(&sandbox, &job, &["--json"])).unwrap();
    let (verdict, group) = (&data["verdict"], &data["groups"][0]);
    assert_eq!(json!([data["version"], verdict["kind"], verdict["looks_stuck"]]), json!([1, "all_receiving", true]));
    assert_eq!(json!([group["ranks"], group["state"], group["call"]]), json!(["0-1", "waiting", "MPI_Recv"]));
    let frame = &group["frames"][1];
    assert_eq!(json!([frame["function"], frame["file"], frame["line"]]), json!(["exchange_halo", "recv_cycle.c", 10]));
}

#[test]
fn ranks_in_their_own_namespaces_keep_their_symbols() {
    let (Some(mpi), Some(())) = (Mpi::find("mpich-3.2.1"), need_root("make namespaces")) else { return };
    let hidden = "mount -t tmpfs none /mnt && cp \"$0\" /mnt/solver && /mnt/solver";
    let text =
        on_two_ranks(&mpi, &["unshare", "-mpf", "--mount-proc", "sh", "-c", hidden, &mpi.build("recv_cycle.c", &[])]);
    assert_has(&text, &["Both ranks wait in MPI_Recv at recv_cycle.c:10."]);
}

#[test]
fn a_host_that_forbids_ptrace_gets_a_note_and_the_rest_is_reported() {
    let (Some(cluster), Some(mpi)) = (Cluster::start(1), Mpi::find("mpich")) else { return };
    // The launcher's own host is under the filter; the other's proxy is a child of sshd.
    let job = cluster.command(compile("forbid_ptrace.c", &[])).args([RANKRUN, "-n", "2", "-hosts"]);
    let job = job.args([format!("{},localhost", cluster.host(1)), mpi.build("recv_cycle.c", &[])]).envs(mpi.env());
    let text = settled(&cluster, &started(job, 2));
    assert_has(&text, &["Rank 0 waits in MPI_Recv at", "No stack for rank 1 on", "ptrace is forbidden", "no telling"]);
}

#[test]
fn healthy_jobs_are_not_called_stuck_and_go_on_unharmed() {
    for (how, level, ranks, expected) in [
        ("reduce", "-O0", 2, "The job is making progress"),
        ("reduce", "-O2", 2, "The job is making progress"),
        ("serve", "-O2", 2, "The job is making progress"),
        ("overlap", "-O2", 1, "The job is making progress"),
        ("compute", "-O2", 1, "No rank is waiting in MPI"),
        ("epoll", "-O0", 1, "No rank is waiting in MPI"),
    ] {
        // Debian's MPICH loses a message between two threads of one rank, under any launcher.
        let Some(mpi) = Mpi::find(if how == "overlap" { "mpich-3.2.1" } else { "mpich" }) else { continue };
        let (sandbox, program) = (Sandbox::new(), mpi.build("healthy.c", &[level]));
        // As on the many systems that allow no hardware breakpoint.
        let job = sandbox.command(compile("forbid_ptrace.c", &["-DCALL=SYS_perf_event_open"]));
        let job = started(job.args([RANKRUN, "-n", &ranks.to_string(), &program, how]).envs(mpi.env()), ranks);
        assert_has(&look(&sandbox, &job, &[]), &[expected]);
        fs::write(sandbox.path("stop"), "").unwrap();
        assert_eq!(job.finish().success().stderr, "", "{how}");
    }
}

#[test]
fn a_loop_that_changes_no_variable_is_seen_to_make_progress() {
    let (Some(mpi), Some(())) = (Mpi::find("mpich"), need_root("be sure of a hardware breakpoint")) else { return };
    let sandbox = Sandbox::new();
    let job = started(sandbox.rankrun(["-n", "2", &mpi.build("endless.c", &["-O2"]), "barriers"]).envs(mpi.env()), 2);
    // Samples find rank 1 in the barrier, and rank 0 asleep. On a busy machine a look may see no round at all.
    let moves = || look(&sandbox, &job, &[]).contains("1 moved on");
    eventually("three looks in a row see rank 1 move", || (0..3).all(|_| moves()));
}

#[test]
fn a_rank_that_spins_in_its_own_reduction_is_not_waiting() {
    let Some(mpi) = Mpi::find("mpich") else { return };
    let text = on_two_ranks(&mpi, &[&mpi.build("endless.c", &[]), "operation"]);
    assert_has(&text, &["Rank 0 is outside MPI, still running in combine (endless.c:10)."]);
}

#[test]
fn a_stopped_rank_is_shown_and_stays_stopped() {
    let sandbox = Sandbox::new();
    let mut job = sandbox.rankrun(["sh", "-c", "echo $$; kill -STOP $$; echo resumed"]).start();
    let pid = job.wait_for("\n").trim().parse().unwrap();
    let is_stopped = || fs::read_to_string(format!("/proc/{pid}/status")).unwrap().contains("T (stopped)");
    eventually("the rank stops", is_stopped);
    assert_has(&look(&sandbox, &job, &[]), &["stopped by a signal"]);
    eventually("the rank is let go, and still stopped", is_stopped);
    kill(pid, Signal::SIGCONT);
    let launcher = job.pid().to_string();
    job.finish().success().stdout_has("resumed");
    sandbox.rankrun(["stacks", &launcher]).run().failure().stderr_has("you have no job");
}

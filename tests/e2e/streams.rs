//! The ranks' stdout, stderr and stdin, and readers that misbehave.

use std::fs::{self, File};
use std::io::{PipeReader, Read};
use std::process::Stdio;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::support::{Cluster, Cmd, Mpi, Running, Sandbox, Signal, eventually, peak_megabytes};

fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(2).fill(&mut bytes);
    bytes
}

/// Starts a job whose stdout is a pipe that nobody reads, and returns once that pipe is full.
fn stalled(job: Cmd) -> (Running, PipeReader) {
    let (reader, writer) = std::io::pipe().unwrap();
    let running = job.start_with(Stdio::null(), writer.try_clone().unwrap());
    eventually("the pipe is full", || {
        poll(&mut [PollFd::new(std::os::fd::AsFd::as_fd(&writer), PollFlags::POLLOUT)], PollTimeout::ZERO) == Ok(0)
    });
    (running, reader)
}

#[test]
fn stdout_and_stderr_stay_apart_and_exact() {
    let Some(cluster) = Cluster::start(1) else { return };
    let (out, err) = (noise(3 << 20), noise(200_001));
    cluster.write("out", &out);
    cluster.write("err", &err);
    for host in ["localhost", cluster.host(1)] {
        let done = cluster.rankrun(["-hosts", host, "sh", "-c", "cat err >&2 & cat out; wait"]).run().success();
        assert!(done.stdout_bytes == out && done.stderr_bytes == err, "the bytes from {host} differ");
    }
}

#[test]
fn ranks_do_not_cut_into_each_others_lines() {
    let Some(cluster) = Cluster::start(2) else { return };
    // `dd` writes blocks that end anywhere in a line, as stdio does.
    let script = "seq -f \"rank $PMI_RANK line %g\" 20000 | dd obs=4096 status=none";
    let done = cluster.rankrun(["-hosts", &cluster.hosts(), "-n", "4", "sh", "-c", script]).run().success();
    assert_eq!(done.stdout.lines().count(), 80_000);
    for rank in 0..4 {
        let own = done.stdout.lines().filter(|line| line.starts_with(&format!("rank {rank} ")));
        assert!(own.eq((1..=20_000).map(|line| format!("rank {rank} line {line}"))), "rank {rank} has damaged lines");
    }
}

#[test]
fn a_prompt_shows_before_its_line_ends_and_gets_one_label() {
    let Some(cluster) = Cluster::start(1) else { return };
    let script = r#"printf "N? "; read -r n; echo "got $n""#;
    let mut job = cluster.rankrun(["-l", "-hosts", cluster.host(1), "sh", "-c", script]).start();
    job.wait_for("N? ");
    job.send("5\n");
    assert_eq!(job.finish().success().stdout, "[0] N? got 5\n");
}

#[test]
fn a_gigabyte_on_one_line_takes_little_memory_and_one_label() {
    let sandbox = Sandbox::new();
    let (mut reader, writer) = std::io::pipe().unwrap();
    let script = "head -c 1G /dev/zero; echo; echo $PPID >&2; read -r _ || true";
    let mut job = sandbox.rankrun(["-l", "sh", "-c", script]).start_with(Stdio::piped(), writer);
    let expected = "[0] \n".len() as u64 + (1 << 30);
    assert_eq!(std::io::copy(&mut (&mut reader).take(expected), &mut std::io::sink()).unwrap(), expected);

    let proxy = job.wait_for_stderr("\n").trim_start_matches("[0]").trim().parse().unwrap();
    let peaks = [job.pid(), proxy].map(peak_megabytes);
    assert!(peaks.iter().all(|&peak| peak < 32), "launcher and proxy took {peaks:?} MB");
    job.close_stdin();
    job.finish().success();
    assert_eq!(reader.read(&mut [0]).unwrap(), 0, "there is more than one label");
}

#[test]
fn the_last_words_before_an_abort_arrive() {
    let (Some(cluster), Some(mpi)) = (Cluster::start(2), Mpi::find("mpich")) else { return };
    let script = format!("[ $PMI_RANK = 1 ] && seq 20000; exec {} abort", mpi.build("crashes.c", &[]));
    let job = cluster.rankrun(["-hosts", &cluster.hosts(), "-n", "2", "sh", "-c", &script]);
    let done = job.envs(mpi.env()).run().exits(4);
    assert!(done.stdout.lines().take(20_000).eq((1..=20_000).map(|line| line.to_string())), "{done}");
}

#[test]
fn large_input_waits_for_rank_zero_and_the_others_get_none() {
    let Some(cluster) = Cluster::start(2) else { return };
    let input = noise(5 << 20);
    for hosts in [format!("localhost,{}", cluster.host(2)), cluster.hosts()] {
        let job = cluster.rankrun(["-hosts", &hosts, "-n", "2", "sh", "-c", "cat > input.$PMI_RANK"]);
        job.run_with_input(input.clone()).success();
        assert!(fs::read(cluster.path("input.0")).unwrap() == input, "rank 0 on {hosts} read other bytes");
        assert_eq!(cluster.read("input.1"), "");
    }
}

#[test]
fn input_that_rank_zero_does_not_want_is_dropped() {
    let Some(cluster) = Cluster::start(1) else { return };
    let script = format!("yes | rankrun -hosts {} sh -c 'head -1; exec <&-; echo closed'", cluster.host(1));
    assert_eq!(cluster.shell(&script).run().success().stdout, "y\nclosed\n");
}

#[test]
fn closed_streams_read_as_empty_and_swallow_output() {
    let sandbox = Sandbox::new();
    assert_eq!(sandbox.shell("rankrun -n 2 wc -c <&-").run().success().stdout, "0\n0\n");
    sandbox.shell("rankrun -n 2 sh -c 'echo out; echo err >&2; touch ran' >&- 2>&-").run().success();
    assert_eq!(sandbox.read("ran"), "");
}

#[test]
fn a_loop_around_us_keeps_its_input() {
    let Some(cluster) = Cluster::start(1) else { return };
    for options in ["-n 1".into(), format!("--stdin none -hosts {}", cluster.host(1))] {
        let script = format!("seq 3 | while read -r i; do rankrun {options} echo $i; done");
        assert_eq!(cluster.shell(&script).run().success().stdout, "1\n2\n3\n");
    }
}

#[test]
fn a_reader_that_leaves_ends_the_job_silently() {
    let Some(cluster) = Cluster::start(2) else { return };
    let script = format!("(rankrun -hosts localhost,{} -n 3 yes; echo $? > status) | head -1", cluster.hosts());
    let done = cluster.shell(&script).run().success();
    assert_eq!((&*done.stdout, &*done.stderr, &*cluster.read("status")), ("y\n", "", "141\n"));
    cluster.assert_nothing_left();
}

#[test]
fn a_late_reader_of_a_pipe_that_does_not_block_loses_nothing() {
    let sandbox = Sandbox::new();
    let (mut reader, writer) = std::io::pipe().unwrap();
    fcntl(&writer, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).unwrap();
    let job = sandbox.rankrun(["-n", "3", "seq", "500000"]).start_with(Stdio::null(), writer);
    let (mut lines, mut piece) = (0, [0; 1000]);
    while let count @ 1.. = reader.read(&mut piece).unwrap() {
        lines += piece[..count].iter().filter(|&&byte| byte == b'\n').count();
    }
    job.finish().success();
    assert_eq!(lines, 1_500_000);
}

#[test]
fn a_stalled_reader_blocks_neither_signals_nor_the_time_limit() {
    let Some(cluster) = Cluster::start(1) else { return };
    let job = || cluster.rankrun(["-hosts", &format!("localhost,{}", cluster.host(1)), "-n", "3", "yes"]);
    for signal in [Signal::SIGINT, Signal::SIGTERM] {
        let (running, _reader) = stalled(job());
        eventually("every rank runs", || cluster.processes().iter().filter(|it| it.command == "yes").count() == 3);
        running.signal(signal);
        running.finish().exits(signal as i32);
    }
    let (_reader, writer) = std::io::pipe().unwrap();
    job().env("MPIEXEC_TIMEOUT", "1").start_with(Stdio::null(), writer).finish().exits(255).stderr_has("time limit");
    cluster.assert_nothing_left();
}

#[test]
fn a_full_disk_is_named_in_one_line() {
    let sandbox = Sandbox::new();
    for program in ["yes", "hostname"] {
        let full = File::options().write(true).open("/dev/full").unwrap();
        let done = sandbox.rankrun(["-n", "2", program]).start_with(Stdio::null(), full).finish().exits(255);
        assert_eq!(done.stderr_has("No space left on device").stderr.lines().count(), 1);
    }
    sandbox.assert_nothing_left();
}

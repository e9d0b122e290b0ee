//! Looking at a job never harms it, whatever state its files are in.

use std::fs;

use super::started;
use crate::support::{Mpi, RANKRUN, Running, Sandbox, Signal, eventually, kill, need, need_root};

/// Starts a healthy rank whose debug information is in the file `solver.debug`.
fn with_debug_file(sandbox: &Sandbox, mpi: &Mpi, file: &str, args: &[&str]) -> Running {
    let split =
        "objcopy --only-keep-debug \"$0\" solver.debug && objcopy -g --add-gnu-debuglink solver.debug \"$0\" solver";
    sandbox.shell(split).arg(mpi.build(file, &[])).run().success();
    started(sandbox.rankrun(args).envs(mpi.env()), 1)
}

fn stacks(sandbox: &Sandbox, job: &Running) -> String {
    sandbox.rankrun(["stacks", &job.pid().to_string()]).run().success().stdout
}

fn reader(sandbox: &Sandbox) -> Option<u32> {
    sandbox.processes().iter().find(|process| process.command == "rankrun --rankrun-read-stacks").map(|it| it.pid)
}

#[test]
fn a_debug_file_that_is_emptied_costs_only_its_lines() {
    let Some(mpi) = Mpi::find("mpich") else { return };
    let sandbox = Sandbox::new();
    let waits = ["-n", "1", "./solver", "epoll", ":", "-n", "1", "./solver", "serve"];
    let mut job = with_debug_file(&sandbox, &mpi, "healthy.c", &waits);
    job.wait_for_lines(1, "ready");
    assert!(stacks(&sandbox, &job).contains("wait_unprepared  healthy.c:"));
    fs::write(sandbox.path("solver.debug"), "").unwrap();
    // Rank 0 moves on, to a line that has not been looked up yet. Rank 1 keeps the job from ending.
    sandbox.write("stop", "");
    eventually("rank 0 is seen in MPI_Finalize", || stacks(&sandbox, &job).contains("MPI_Finalize"));
    assert!(stacks(&sandbox, &job).contains("serve"));
    job.wait_for_stderr("no source lines for solver, whose debug information has changed");
    job.signal(Signal::SIGTERM);
    job.finish().stderr_has("the job was ended by SIGTERM");
    sandbox.assert_nothing_left();
}

#[test]
fn a_debug_file_that_is_a_pipe_costs_only_its_lines_and_a_hang_is_still_ended() {
    let Some(mpi) = Mpi::find("mpich") else { return };
    let (sandbox, program) = (Sandbox::new(), mpi.build("hangs.c", &[]));
    let script = "objcopy --only-keep-debug \"$0\" solver.debug && objcopy -g --add-gnu-debuglink solver.debug \"$0\" solver \
                  && rm solver.debug && mkfifo solver.debug && rankrun --hang-after 0.5 -n 1 ./solver receive";
    let done = sandbox.shell(script).arg(program).envs(mpi.env()).run().exits(255);
    let done = done.stderr_has("no source lines for solver, whose debug information took too long to read");
    done.stderr_has("MPI_Recv, called from receive").stderr_has("(--hang-after)");
    sandbox.assert_nothing_left();
}

#[test]
fn the_reader_has_bounded_memory_and_is_replaced_when_it_dies() {
    let sandbox = Sandbox::new();
    let job = started(sandbox.rankrun(["sh", "-c", "echo ready; read line"]), 1);
    assert_eq!(reader(&sandbox), None);
    let before = stacks(&sandbox, &job);
    let first = reader(&sandbox).expect("a reader");
    let limits = fs::read_to_string(format!("/proc/{first}/limits")).unwrap();
    let data = limits.lines().find_map(|line| line.strip_prefix("Max data size")?.split_whitespace().next());
    assert!(data.unwrap().parse::<u64>().is_ok_and(|bytes| bytes <= 2 << 30), "{limits}");
    kill(first, Signal::SIGKILL);
    assert_eq!(stacks(&sandbox, &job), before);
    assert!(before.contains("read") && !before.contains("No stack"), "{before}");
}

/// Nobody asks for a stack here. The probe for `MPI_Finalize` comes by itself, and finds the library's server stopped.
#[test]
fn a_silent_job_outlives_a_stall_of_the_file_server_under_its_mpi_library() {
    let (Some(mpi), Some(_), Some(())) = (Mpi::find("mpich"), need("bindfs", "bindfs"), need_root("mount")) else {
        return;
    };
    let (sandbox, program) = (Sandbox::new(), mpi.build("healthy.c", &[]));
    let script = r#"mkdir disk served && cp "$(ldd "$1" | awk '/libmpich/ { print $3 }')" disk
        bindfs -f disk served & echo $! >server
        until [ -e served/libmpich.so.12 ]; do sleep 0.05; done
        "$0" --link-timeout 2 -env LD_LIBRARY_PATH "$PWD/served" "$1" epoll; status=$?; umount -l served; exit $status"#;
    let job =
        started(sandbox.command("unshare").args(["-m", "sh", "-c", script, RANKRUN, &program]).envs(mpi.env()), 1);
    let unprobed = Sandbox::new();
    let _other =
        started(unprobed.rankrun([&program, "epoll"]).env("RANKRUN_NO_FINALIZE_PROBE", "1").envs(mpi.env()), 1);
    let server = sandbox.read("server").trim().parse().unwrap();
    kill(server, Signal::SIGSTOP);
    let mut seen = Vec::new();
    eventually("a reader has stalled and been given up", || {
        seen.extend(reader(&sandbox));
        !seen.is_empty() && reader(&sandbox).is_none()
    });
    kill(server, Signal::SIGCONT);
    sandbox.write("stop", "");
    assert_eq!(job.finish().success().stderr, "");
    assert_eq!(reader(&unprobed), None);
}

use rankrun_protocol::evidence::{HostState, Space};
use rankrun_protocol::report::{Agent, OutOfMemory};

use super::super::samples::{causes, death, ended, layout, outcome, signal};
use super::*;

#[test]
fn every_cause_has_its_words() {
    let report = |cause: Cause| {
        let started = !matches!(cause, Cause::Unreachable(_) | Cause::NotReady(_));
        let stopped = started.then(|| ended("0-1", signal(libc::SIGKILL), Agent::Rankrun));
        of(&outcome(cause, stopped.into_iter().collect()), &layout(4, 2))
    };
    insta::assert_snapshot!(causes().into_iter().filter_map(report).collect::<Vec<_>>().join("\n\n"), @r#"
    cannot start on node[2-4]: connection refused
      Check that sshd runs.

    cannot start on node[1,3]: cannot enter the directory /scratch/run: No such file or directory
      Choose one that every host has, with -wdir.
    cannot start on node2: cannot run solver: No such file or directory
      It is not on PATH there. For a program in the working directory, write ./solver.

    BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES
    rank 2 on node2 (pid 4112) died of SIGSEGV after 0.4 s
      its last output: building team 1
      Try --backtrace for the stack, or --wrap '2:valgrind -q' to find the bad access.
    ranks 0-1 were stopped by rankrun

    rank 2 on node2 (pid 4112) called MPI_Abort with code 3 after 0.4 s
      its message: no input
    ranks 0-1 were stopped by rankrun

    rank 2 on node2 (pid 4112): it sent "hello" on PMI_FD
      Do not.
    ranks 0-1 were stopped by rankrun

    rank 2 on node2 did not start: cannot run ./script: Exec format error
      A script needs a #! line, and a binary must be built for that host's processor.
    ranks 0-1 were stopped by rankrun

    rank 2 on node2 (pid 4112) exited with code 0 after 0.4 s, without calling MPI_Finalize
      rank 0 on node1 was waiting for it
      Every rank must call MPI_Finalize before it exits.
    ranks 0-1 were stopped by rankrun

    lost node2: the connection to its proxy closed
      The proxy or its login was killed, or the host went down. See the system log of node2.
      Also lost, being reached through it: node[3-4]
    ranks 2-7 were lost
    ranks 0-1 were stopped by rankrun

    lost node4: it was silent for 10 min
      Check the host and its network. --link-timeout sets how long rankrun waits for a silent host.
    ranks 6-7 were lost
    ranks 0-1 were stopped by rankrun

    the job reached its time limit of 30 s
    ranks 0-1 were stopped by rankrun

    the job was ended by SIGTERM

    cannot write to stdout: No space left on device
    "#);
}

#[test]
fn advice_follows_the_evidence() {
    let deaths = [
        (signal(libc::SIGABRT), Stage::Initialized, "step 1\nmalloc(): corrupted top size\n"),
        (signal(libc::SIGKILL), Stage::Initialized, ""),
        (Exit::Code(139), Stage::Initialized, ""),
        (Exit::Code(3), Stage::Initialized, "1\n2\n3\n\n4\r5\n\x1b[2J6"),
        (Exit::Code(0), Stage::NoMpi, ""),
        (
            Exit::Code(127),
            Stage::NoMpi,
            "./a: error while loading shared libraries: libx.so.1: cannot open shared object file: No such file\n",
        ),
        (Exit::Code(15), Stage::NoMpi, "system msg for write_line failure : Bad file descriptor\nPMI_Init failed\n"),
    ];
    let reports = deaths.map(|(exit, stage, output)| {
        of(&outcome(Cause::Rank(death(exit, stage, output)), Vec::new()), &layout(4, 2)).unwrap()
    });
    insta::assert_snapshot!(reports.join("\n\n"), @r"
    BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES
    rank 2 on node2 (pid 4112) died of SIGABRT after 0.4 s
      its last output:
        step 1
        malloc(): corrupted top size
      The heap was damaged earlier, usually by a write past an array or a second free.
      Try --wrap '2:valgrind -q' to find where, or --backtrace for the stack.

    BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES
    rank 2 on node2 (pid 4112) died of SIGKILL after 0.4 s
      rankrun did not send that signal. The usual sender is the out-of-memory killer: see dmesg on node2.

    BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES
    rank 2 on node2 (pid 4112) exited with code 139 (probably SIGSEGV) after 0.4 s
      A shell exits with 128+N when signal N kills the program that it runs.
      Try --backtrace for the stack, or --wrap '2:valgrind -q' to find the bad access.

    rank 2 on node2 (pid 4112) exited with code 3 after 0.4 s, without calling MPI_Finalize
      its last output:
        2
        3
        4
        5
        \u{1b}[2J6

    rank 2 on node2 (pid 4112) exited with code 0 after 0.4 s
      It never called MPI_Init, which every rank of an MPI job must.

    rank 2 on node2 (pid 4112) exited with code 127 after 0.4 s
      its last output: ./a: error while loading shared libraries: libx.so.1: cannot open shared object file: No such file
      The shared library libx.so.1 is missing on node2.
      Install it there, or name its directory with -genv LD_LIBRARY_PATH DIR.

    rank 2 on node2 (pid 4112) exited with code 15 after 0.4 s
      its last output:
        system msg for write_line failure : Bad file descriptor
        PMI_Init failed
      The descriptor in PMI_FD was closed before MPI_Init, probably by a wrapper. Try -pmi-port.
    ");
}

#[test]
fn an_error_that_mpi_found_is_told_from_the_programs_own_abort() {
    let first_line = |kind, output| {
        let failure = Failure { kind, ..death(Exit::Code(1), Stage::Initialized, output) };
        failure::lines(&failure, None, &layout(4, 2))[0].replace("rank 2 on node2 (pid 4112) ", "")
    };
    let aborted = || FailureKind::Aborted { code: 6, message: String::new() };
    let exited = || FailureKind::Ended { exit: Exit::Code(139), stage: Stage::Initialized };
    let mpich = "Abort(6) on node 0 (rank 0 in comm 0): Fatal error in internal_Send: Invalid rank";
    assert_eq!(first_line(aborted(), mpich), "failed in MPI_Send after 0.4 s, and MPI aborted with code 6");
    assert_eq!(first_line(exited(), mpich), "failed in MPI_Send after 0.4 s, and exited with code 139");
    assert!(first_line(aborted(), "*** An error occurred in MPI_Recv\n").starts_with("failed in MPI_Recv after"));
    assert_eq!(first_line(aborted(), "Fatal error in solver: no mesh"), "called MPI_Abort with code 6 after 0.4 s");
    let alone = "Abort(139) on node 0: application called MPI_Abort(MPI_COMM_WORLD, 139) - process 0";
    assert_eq!(first_line(exited(), alone), "called MPI_Abort with code 139 after 0.4 s");
}

#[test]
fn evidence_of_a_lack_of_memory_is_quoted() {
    let report = |evidence| {
        let failure = Failure { out_of_memory: Some(evidence), ..death(signal(libc::SIGKILL), Stage::NoMpi, "") };
        failure::lines(&failure, None, &layout(4, 2))[2..].join("\n").replace("  ", "")
    };
    assert_eq!(
        report(OutOfMemory::Counted { kills: 2, limit: Some(3 << 29) }),
        "Probably the out-of-memory killer: it has struck 2 times in the rank's control group, which is limited to \
         1.5 GB.\nPut fewer ranks on each host (-ppn), or ask for more memory."
    );
    assert!(report(OutOfMemory::Logged("Killed process 4112".into())).contains("kernel says: Killed process 4112\n"));
}

#[test]
fn a_report_on_ten_thousand_ranks_is_short() {
    let every_other =
        |first| (first..10_000).step_by(2).map(|rank: u32| rank.to_string()).collect::<Vec<_>>().join(",");
    let mut ends = vec![
        ended(&every_other(100), signal(libc::SIGKILL), Agent::Rankrun),
        ended(&every_other(101), signal(libc::SIGSEGV), Agent::Itself),
    ];
    ends.extend((0..100).map(|rank| ended(&rank.to_string(), Exit::Code(rank / 10), Agent::Itself)));
    let cause = Cause::Rank(death(signal(libc::SIGFPE), Stage::Initialized, &"long ".repeat(1000)));
    insta::assert_snapshot!(of(&outcome(cause, ends), &layout(1000, 10)).unwrap(), @r"
    BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES
    rank 2 on node1 (pid 4112) died of SIGFPE after 0.4 s
      its last output: long long long long long long long long long long long long long long long long long long long long long long long long long long long long long long long long long long long long long long long long ...
      That is usually an integer division by zero, or a floating-point trap that the program enabled.
      Try --backtrace for the stack.
    ranks 101,103,105,107,109,111,113,115,117,119,121,123,125,127,129,... (4950 in all) died of SIGSEGV
    ranks 10-19 exited with code 1, without calling MPI_Finalize
    ranks 20-29 exited with code 2, without calling MPI_Finalize
    ranks 30-39 exited with code 3, without calling MPI_Finalize
    ranks 40-49 exited with code 4, without calling MPI_Finalize
    ranks 100,102,104,106,108,110,112,114,116,118,120,122,124,126,128,... (4950 in all) were stopped by rankrun
    59 more ended in other ways, which --events lists
    ");
}

/// Each output is what the library printed for that mistake.
#[test]
fn a_job_that_no_rank_ended_early_still_gets_the_cause_of_its_status() {
    let report = |stage, output| {
        let first_failure = Some(Box::new(death(Exit::Code(1), stage, output)));
        of(&Outcome { cause: None, first_failure, ..outcome(Cause::ReaderGone, Vec::new()) }, &layout(4, 2)).unwrap()
    };
    let mpich = "Attempting to use an MPI routine (internal_Comm_free) before initializing or after finalizing MPICH\n";
    let open_mpi = "*** The MPI_Comm_free() function was called after MPI_FINALIZE was invoked.\n";
    for output in [mpich, open_mpi] {
        assert!(report(Stage::Finalized, output).contains("It called MPI_Comm_free after MPI_Finalize."), "{output}");
    }
    assert!(report(Stage::NoMpi, mpich).contains("It called MPI_Comm_free before MPI_Init."));
    assert!(report(Stage::Finalized, "ERROR: bad input\n").ends_with("its last output: ERROR: bad input"));
    assert_eq!(report(Stage::NoMpi, "no match\n"), "rank 2 on node2 (pid 4112) exited with code 1 after 0.4 s");
}

#[test]
fn the_host_is_blamed_only_for_failures_that_it_can_cause() {
    let report = |exit, free: u64, output: &str| {
        let shared_memory = Some(Space { size: 64 << 20, free: free << 20 });
        let host = Box::new(HostState { shared_memory, ..HostState::default() });
        of(
            &outcome(Cause::Rank(Failure { host, ..death(exit, Stage::Initialized, output) }), Vec::new()),
            &layout(4, 2),
        )
        .unwrap()
    };
    assert!(report(signal(libc::SIGBUS), 4, "").contains("/dev/shm on node2 is full (4 MB of 64 MB free)"));
    assert!(report(signal(libc::SIGBUS), 64, "").contains("a mapped file was cut short"));
    assert!(!report(signal(libc::SIGSEGV), 0, "").contains("/dev/shm"));
    let warning = "connect() to 10.0.0.9:1024 failed\n";
    assert!(!report(Exit::Code(1), 64, warning).contains("firewall"));
    let fatal = report(Exit::Code(1), 64, &format!("{warning}*** An error occurred in Socket closed\n"));
    assert!(fatal.contains("failed in the MPI library") && fatal.contains("could not reach 10.0.0.9:1024"), "{fatal}");
}

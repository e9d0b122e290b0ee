//! The same findings from every library, binary interface and language binding.

use super::*;
use crate::support::{cache, need, python};

fn on_one_host(sandbox: &Sandbox, mpi: &Mpi, ranks: &str) -> Cmd {
    sandbox.rankrun(["--check", "--yield", "--events", "events", "-n", ranks]).envs(mpi.env())
}

#[test]
fn every_library_gives_the_same_findings() {
    let sandbox = Sandbox::new();
    let standard_abi = format!("{}/mpich-5.0.2", cache().display());
    let standard_abi = ["-DMPI_ABI", &format!("-L{standard_abi}/lib"), "-Wl,--as-needed", "-lmpi_abi"];
    let libraries =
        ["mpich-3.2.1", "mpich-3.4.3", "mpich-5.0.2", "mvapich", "intel", "openmpi-5"].map(|name| (name, &[][..]));
    for (name, flags) in libraries.into_iter().chain([("mpich-5.0.2", &standard_abi[..])]) {
        let Some(mpi) = Mpi::find(name) else { continue };
        let job = on_one_host(&sandbox, &mpi, "3").arg(mpi.build("mistakes.c", flags));
        let done = job.args(HARMLESS.map(|(case, _)| case)).arg("large").run().exits(1);
        let mut expected = Vec::from_iter(HARMLESS.map(|(_, kind)| kind).into_iter().chain(["leak"]));
        expected.extend(said(&sandbox, &done, "mistakes.c").contains("<large>").then_some("wrong_type"));
        assert!(name != "mpich-5.0.2" || expected.len() == HARMLESS.len() + 2, "{}", done.stderr);
        expected.sort_unstable();
        assert_eq!(kinds(&sandbox, &done), expected, "{name} {flags:?}: {}", done.stderr);
    }
}

#[test]
fn each_fortran_binding_gets_its_own_lines() {
    let (sandbox, Some(_)) = (Sandbox::new(), need("gfortran", "gfortran")) else { return };
    for mpi in libraries() {
        let done = on_one_host(&sandbox, &mpi, "2").arg(mpi.build("mistakes.f90", &[])).run().exits(1);
        let text = said(&sandbox, &done, "mistakes.f90");
        assert_eq!(kinds(&sandbox, &done), ["different_operations", "leak", "wrong_type"], "{text}");
        for line in ["<header>", "<module>", "<modern send>", "<modern receive>"] {
            assert!(text.contains(line), "no {line} in:\n{text}");
        }
    }
}

/// mpi4py asks for `MPI_THREAD_MULTIPLE`, so the other threads decide whether ranks that wait are deadlocked.
#[test]
fn python_gets_the_lines_of_its_script_and_a_sleeping_thread_may_still_send() {
    let (sandbox, Some(python)) = (Sandbox::new(), python()) else { return };
    for (mpi, delay) in ["mpich-5.0.2", "openmpi"].into_iter().filter_map(Mpi::find).zip(["2.5", "0"]) {
        let job = on_one_host(&sandbox, &mpi, "2").envs(mpi.python_env());
        let done = job.args([&python, &source("mistakes.py"), delay]).run().exits(1).stdout_has("the thread has sent");
        insta::allow_duplicates!(insta::assert_snapshot!(said(&sandbox, &done, "mistakes.py"), @r"
        error: deadlock on MPI_COMM_WORLD
          rank 0 waits for rank 1  MPI_Mprobe, tag 3    main  <deadlock>
          rank 1 waits for rank 0  MPI_Mprobe, tag 3    main  <deadlock>
        "));
    }
}

//! `--summary`, against programs whose imbalance, messages and size are known.

use regex::Regex;
use serde_json::{Value, json};

use crate::support::{Cluster, Cmd, Finished, Mpi, Sandbox, Signal, need, python, source};

const RANKS: usize = 3;

/// Ranks 0 and 2 run on the first host, and rank 1 on the second.
fn job(cluster: &Cluster, mpi: &Mpi) -> Cmd {
    cluster
        .rankrun(["--summary", "--yield", "--events", "events", "-hosts", &cluster.hosts(), "-n", "3"])
        .envs(mpi.env())
}

fn libraries() -> impl Iterator<Item = Mpi> {
    ["mpich", "openmpi"].into_iter().filter_map(Mpi::find)
}

/// The event, whose text the console must have shown.
#[track_caller]
fn summary(sandbox: &Sandbox, done: Finished) -> Value {
    let events = sandbox.read("events");
    let line = events.lines().find(|line| line.contains(r#""event":"summary""#)).expect(&events);
    let summary: Value = serde_json::from_str(line).unwrap();
    done.stderr_has(summary["text"].as_str().unwrap());
    summary
}

/// The place of the line in `tests/programs` that ends with this comment, such as `cg.c:88`.
fn place(file: &str, comment: &str) -> String {
    let text = std::fs::read_to_string(source(file)).unwrap();
    let line = text.lines().position(|line| line.trim_end_matches(" */").ends_with(comment)).unwrap();
    format!("{file}:{}", line + 1)
}

#[track_caller]
fn assert_says(summary: &Value, pattern: &str) {
    let text = summary["text"].as_str().unwrap();
    assert!(Regex::new(pattern).unwrap().is_match(text), "no {pattern} in:\n{text}");
}

#[track_caller]
fn assert_near(figure: f64, truth: f64, summary: &Value) {
    assert!((figure / truth - 1.0).abs() < 0.05, "{figure} is not near {truth}: {summary:#}");
}

/// By rank, the seconds that `late_rank.c` ran and was in MPI, by its own clock.
fn own_times(done: &Finished) -> Vec<(f64, f64)> {
    let number = |line: &str, word| line.split(' ').nth(word).unwrap().parse().unwrap();
    done.sorted_lines().into_iter().map(|line| (number(line, 3), number(line, 5))).collect()
}

#[test]
fn a_late_rank_is_named_with_the_true_times_and_messages() {
    let Some(cluster) = Cluster::start(2) else { return };
    for mpi in libraries() {
        let done = job(&cluster, &mpi).args([&mpi.build("late_rank.c", &[]), "1"]).run().success();
        let (truth, summary) = (own_times(&done), summary(&cluster, done));
        let figure = |pointer: &str| summary.pointer(pointer).and_then(Value::as_f64).unwrap();
        assert_says(&summary, r"^3 ranks on 2 hosts ran for [\d.]+ s, \d+% of it in MPI\n");
        assert_says(&summary, &format!("Rank 1 on {} holds the others up", cluster.host(2)));
        assert_says(&summary, &format!("they wait .* in MPI_Allreduce at {}", place("late_rank.c", "waits")));
        assert_says(&summary, &format!(r"while it is in refine \({}\)\.", place("late_rank.c", "refine")));

        let (span, in_mpi) = truth.iter().fold((0.0, 0.0), |sum, rank| (sum.0 + rank.0, sum.1 + rank.1));
        assert_near(figure("/seconds"), truth.iter().map(|rank| rank.0).fold(0.0, f64::max), &summary);
        assert_near(figure("/mpi_share"), in_mpi / span, &summary);
        assert_near(figure("/by_rank/0/mpi_share"), truth[0].1 / truth[0].0, &summary);
        assert_near(figure("/holdup/wait_seconds"), f64::midpoint(truth[0].1, truth[2].1) - truth[1].1, &summary);

        let sites = summary["sites"].as_array().unwrap();
        let reduction = sites.iter().find(|site| site["call"] == "MPI_Allreduce").unwrap();
        assert_eq!([&reduction["ranks"], &reduction["calls"]], [3, 15]);
        let sent = |from: usize| {
            let to = (from + RANKS - 1) % RANKS;
            json!({"from": from.to_string(), "to": to.to_string(), "messages": 10, "bytes": 80_000})
        };
        assert_eq!(summary["traffic"], Value::from_iter((0..RANKS).map(sent)));
    }
    cluster.assert_nothing_left();
}

#[test]
fn a_balanced_job_is_called_balanced() {
    let Some(cluster) = Cluster::start(2) else { return };
    for mpi in libraries() {
        let summary =
            summary(&cluster, job(&cluster, &mpi).args([&mpi.build("late_rank.c", &[]), "-1"]).run().success());
        assert_says(&summary, "The work is balanced: no rank holds the others up");
        assert_eq!(summary["holdup"], Value::Null);
    }
}

#[test]
fn the_rank_with_the_most_memory_is_named() {
    let Some(cluster) = Cluster::start(2) else { return };
    for mpi in libraries() {
        let done = job(&cluster, &mpi).args([&mpi.build("holds_memory.c", &[]), "200"]).run().success();
        assert_says(
            &summary(&cluster, done),
            r"Peak memory: (4[89]|5[0-2]) MB for ranks 0-1, (19|20)\d MB for rank 2\.",
        );
    }
}

#[test]
fn it_comes_when_a_rank_crashes() {
    let Some(cluster) = Cluster::start(2) else { return };
    for mpi in libraries() {
        let done = job(&cluster, &mpi).args([&mpi.build("late_rank.c", &[]), "1", "crash"]).run().failure();
        assert_says(&summary(&cluster, done.stderr_has("died of SIGABRT")), "Rank 1 on .* holds the others up");
    }
    cluster.assert_nothing_left();
}

#[test]
fn it_comes_when_the_job_is_killed_and_counts_the_calls_that_never_returned() {
    let Some(cluster) = Cluster::start(2) else { return };
    for mpi in libraries() {
        let mut job = job(&cluster, &mpi).args([&mpi.build("late_rank.c", &[]), "1", "hang"]).start();
        job.wait_for("hanging");
        let stacks = cluster.rankrun(["stacks"]).run().success();
        let waiting = format!("{} → MPI_Barrier", place("late_rank.c", "last"));
        assert!(stacks.stdout.contains(&waiting), "our hooks must not show:\n{}", stacks.stdout);
        job.signal(Signal::SIGTERM);
        let summary = summary(&cluster, job.finish().failure());
        assert_says(&summary, "Rank 1 on .* holds the others up");
        let last = summary["sites"].as_array().unwrap().iter().find(|site| site["call"] == "MPI_Barrier").unwrap();
        assert!(last["seconds"].as_f64().unwrap() >= 0.2, "{last}");
    }
    cluster.assert_nothing_left();
}

#[test]
fn fortran_gets_its_own_lines() {
    let (Some(cluster), Some(_)) = (Cluster::start(2), need("gfortran", "gfortran")) else { return };
    for mpi in libraries() {
        let summary = summary(&cluster, job(&cluster, &mpi).arg(mpi.build("late_rank.f90", &[])).run().success());
        assert_says(&summary, &format!("Rank 2 on .* in MPI_Allreduce at {}", place("late_rank.f90", "waits")));
    }
}

#[test]
fn python_gets_the_lines_of_its_script() {
    let (Some(cluster), Some(python)) = (Cluster::start(2), python()) else { return };
    // PyPI's mpi4py needs a libmpi.so.12, which Debian's MPICH lacks.
    for mpi in ["mpich-5.0.2", "openmpi"].into_iter().filter_map(Mpi::find) {
        let done = job(&cluster, &mpi).envs(mpi.python_env()).args([&python, &source("late_rank.py")]).run().success();
        let summary = summary(&cluster, done);
        assert_says(&summary, &format!("Rank 2 on .* in MPI_Barrier at {}", place("late_rank.py", "waits")));
        assert_says(&summary, &format!(r"while it is in refine \({}\)\.", place("late_rank.py", "refine")));
        assert_says(&summary, &format!(r"% +MPI_Barrier +solve \({}\)", place("late_rank.py", "waits")));
    }
}

#[test]
fn lammps_on_an_uneven_system_waits_for_the_rank_with_the_atoms() {
    let (Some(cluster), Some(mpi), Some(lammps)) = (Cluster::start(2), Mpi::find("openmpi"), need("lmp", "lammps"))
    else {
        return;
    };
    // The atoms fill a third of the box, which is rank 0's part.
    let input = ["-log", "none", "-in", &source("slab.lammps"), "-var", "filled", "0.33"];
    let done = job(&cluster, &mpi).arg(lammps).args(input).run().success().stdout_has("on 3 procs for 300 steps");
    assert_says(&summary(&cluster, done), "Rank 0 on .* holds the others up: .* from LAMMPS_NS::Comm");
}

#[test]
fn a_job_without_mpi_gets_its_memory() {
    let sandbox = Sandbox::new();
    let done = sandbox.rankrun(["--summary", "--events", "events", "-n", "2", "true"]).run().success();
    assert_says(&summary(&sandbox, done), "^no rank called MPI after MPI_Init\n  Peak memory: ");
}

#[test]
fn a_job_that_never_started_has_no_summary() {
    let done = Sandbox::new().rankrun(["--summary", "./absent"]).run().failure();
    assert!(done.stderr.starts_with("rankrun: cannot start on "), "{}", done.stderr);
}

#[test]
fn ranks_that_cannot_be_timed_are_named_with_the_reason() {
    let (sandbox, Some(mpi), Some(strace)) = (Sandbox::new(), Mpi::find("mpich"), need("strace", "strace")) else {
        return;
    };
    let hello = mpi.build("hello.c", &[]);
    let job = sandbox.rankrun(["--summary", "--events", "events", "-n", "1", &hello, ":", "-n", "1", &strace]);
    let done = job.args(["-o", "/dev/null", "-e", "trace=none", &hello]).envs(mpi.env()).run().success();
    assert_says(&summary(&sandbox, done), "Rank 1 could not be timed: .*another tool traces the program");
}

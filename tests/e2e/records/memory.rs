//! Peak memory and its course over time, against programs of a known size.

use regex::Regex;
use serde_json::Value;

use crate::support::{Cluster, Mpi, Sandbox, eventually};

const LARGE: f64 = 240.0;
const SMALL: f64 = LARGE / 4.0;

fn memory_event(sandbox: &Sandbox) -> Value {
    let events = sandbox.read("events");
    serde_json::from_str(events.lines().find(|line| line.contains(r#""event":"memory""#)).expect(&events)).unwrap()
}

#[track_caller]
fn assert_near(bytes: &Value, megabytes: f64) {
    let measured = bytes.as_f64().unwrap() / f64::from(1 << 20);
    assert!((measured / megabytes - 1.0).abs() < 0.05, "{measured} MB is not near {megabytes} MB");
}

/// Three ranks have run, of which the last was the large one.
#[track_caller]
fn assert_peaks(memory: &Value) {
    let (last, others) = memory["peaks"].as_array().unwrap().split_last().unwrap();
    assert_eq!(last["ranks"], "2", "{memory}");
    assert_near(&last["bytes"], LARGE);
    assert!(others.len() == 2 || others[0]["ranks"] == "0-1", "{memory}");
    for peak in others {
        assert_near(&peak["bytes"], SMALL);
    }
}

#[test]
fn a_peak_that_was_given_back_is_known_on_every_host() {
    let Some(cluster) = Cluster::start(2) else { return };
    for mpi in ["mpich", "openmpi"].into_iter().filter_map(Mpi::find) {
        let job = cluster.rankrun(["--events", "events", "-hosts", &cluster.hosts(), "-n", "3"]);
        job.args([&mpi.build("holds_memory.c", &[]), "240"]).envs(mpi.env()).run().success();
        assert_peaks(&memory_event(&cluster));
    }
}

#[test]
fn readings_of_all_hosts_are_merged() {
    let (Some(cluster), Some(mpi)) = (Cluster::start(2), Mpi::find("mpich")) else { return };
    let job = cluster.rankrun(["--events", "events", "-hosts", &cluster.hosts(), "-n", "3"]);
    let job = job.args([&mpi.build("holds_memory.c", &[]), "240", "wait"]).env("RANKRUN_LOG", "debug");
    let mut job = job.envs(mpi.env()).start();
    job.wait_for_lines(3, "ready");
    // The first reading to arrive may have been taken earlier.
    let read = || std::fs::read_to_string(cluster.path("events")).unwrap().matches("read the ranks' memory").count();
    let before = read();
    eventually("both hosts have been asked again", || read() >= before + 5);
    cluster.write("go", "");
    job.finish().success();
    let memory = memory_event(&cluster);
    let fullest = memory["timeline"].as_array().unwrap().iter().max_by_key(|point| point["total"].as_u64()).unwrap();
    assert_eq!([&fullest["count"], &fullest["rank"]], [3, 2]);
    assert_near(&fullest["smallest"], SMALL);
    assert_near(&fullest["largest"], LARGE);
    assert_near(&fullest["total"], LARGE + 2.0 * SMALL);
}

#[test]
fn a_killed_rank_is_reported_with_its_peak_its_limit_and_the_time_of_day() {
    let (Some(cluster), Some(mpi)) = (Cluster::start(2), Mpi::find("mpich")) else { return };
    let program = mpi.build("holds_memory.c", &[]);
    let limit = "(node1 has|its control group on node1 is limited to)";
    let memory = Regex::new(&format!(r"its peak memory: 2[34]\d MB; {limit} [\d.]+ [MG]B")).unwrap();
    let time = Regex::new(r"\nthe job ended at \d{4}-\d\d-\d\d \d\d:\d\d:\d\d XYZ\n").unwrap();
    for wrapper in [&[][..], &["sh", "-c", "\"$@\"; exit", "wrapper"]] {
        let job = cluster.rankrun(["--events", "events", "-hosts", &cluster.hosts(), "-n", "3"]).args(wrapper);
        let done = job.args([&program, "240", "kill"]).envs(mpi.env()).env("TZ", "XYZ-5:30").run().failure();
        let report = cluster.normalise(&String::from_utf8_lossy(&done.stderr_bytes));
        assert!(memory.is_match(&report), "{report}");
        assert!(time.is_match(&report), "{report}");
        assert_peaks(&memory_event(&cluster));
    }
}

#[test]
fn a_killed_rank_that_the_job_survives_gets_the_same_facts() {
    let sandbox = Sandbox::new();
    let job = ["-disable-auto-cleanup", "-n", "2", "sh", "-c", "[ $PMI_RANK = 0 ] || kill -KILL $$"];
    let done = sandbox.rankrun(job).env("TZ", "XYZ-5:30").run();
    let facts = Regex::new(r"goes on .*\n  its peak memory: .*\n  it ended at [-\d]{10} [:\d]{8} XYZ\n").unwrap();
    assert!(facts.is_match(&done.stderr), "{}", done.stderr);
}

#[test]
fn a_parent_that_is_large_does_not_count_towards_its_ranks() {
    let sandbox = Sandbox::new();
    sandbox
        .shell("filler=$(head -c 50000000 /dev/zero | tr '\\0' x); exec rankrun --events events true")
        .run()
        .success();
    assert!(memory_event(&sandbox)["peaks"][0]["bytes"].as_u64().unwrap() < 30 << 20);
}

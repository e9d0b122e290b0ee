//! `--events`, from real jobs.

use serde_json::{Value, json};

use super::job;
use crate::support::{Cluster, Sandbox, Signal, eventually};

const MANUAL: &str = include_str!("../../../docs/events.md");

/// Checks what holds for every file: the version, the order, the last line, and that the manual has every name.
fn read(sandbox: &Sandbox) -> Vec<Value> {
    let events: Vec<Value> = sandbox.read("events").lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(events.is_sorted_by_key(|event| event["time"].as_f64().unwrap()));
    assert_eq!(events.iter().position(|event| event["event"] == "finished"), Some(events.len() - 1));
    for event in &events {
        assert_eq!(event["version"], 1);
        let mut names = event.as_object().unwrap().keys().map(String::as_str).chain(event["event"].as_str());
        assert_eq!(names.find(|name| !MANUAL.contains(&format!("`{name}`"))), None, "{event}");
    }
    events
}

fn of_kind<'a>(events: &'a [Value], kind: &'a str) -> impl Iterator<Item = &'a Value> {
    events.iter().filter(move |event| event["event"] == kind)
}

fn first<'a>(events: &'a [Value], kind: &'a str) -> &'a Value {
    of_kind(events, kind).next().unwrap_or_else(|| panic!("no {kind} in {events:?}"))
}

#[test]
fn a_healthy_job_is_told_from_start_to_finish() {
    let Some(cluster) = Cluster::start(2) else { return };
    cluster.write("events", "an earlier job's\n");
    let script = r#"case $R in 1) echo 'a "b" cé';; 2) printf '\377' >&2;; esac"#;
    let done = job(&cluster, "--events events -l", script).run().success();
    assert_eq!(done.stdout, "[1] a \"b\" cé\n");
    let events = read(&cluster);
    let placement = json!([{"host": cluster.host(1), "ranks": "0-1"}, {"host": cluster.host(2), "ranks": "2-3"}]);
    assert_eq!(first(&events, "started")["placement"], placement);
    let output = |event: &Value| json!([event["ranks"], event["stream"], event["text"], event["base64"]]).to_string();
    let mut outputs: Vec<_> = of_kind(&events, "output").map(output).collect();
    outputs.sort();
    assert_eq!(outputs, [r#"["1","stdout","a \"b\" cé\n",null]"#, r#"["2","stderr",null,"/w=="]"#]);
    let last = first(&events, "finished");
    let ended = json!([{"world": 0, "ranks": "0-3", "code": 0, "stage": "no_mpi", "by": "itself"}]);
    assert_eq!([&last["status"], &last["cause"], &last["ended"]], [&json!(0), &Value::Null, &ended]);
}

#[test]
fn the_last_event_has_the_cause_and_the_report_that_the_console_shows() {
    let Some(cluster) = Cluster::start(2) else { return };
    let script = "[ $R = 3 ] || exec sleep 1000; echo $$; kill -SEGV $$";
    let done = job(&cluster, "--events events", script).run().failure();
    let events = read(&cluster);
    let (last, pid) = (first(&events, "finished"), done.stdout.trim().parse::<u32>().unwrap());
    let failure = &last["cause"]["failure"];
    assert_eq!(last["status"], done.code());
    assert_eq!(
        json!([last["cause"]["kind"], failure["rank"], failure["host"], failure["pid"], failure["signal"]]),
        json!(["rank", 3, cluster.host(2), pid, libc::SIGSEGV])
    );
    done.stderr_has(&format!("rankrun: {}\n", last["report"].as_str().unwrap()));

    cluster.rankrun(["--events", "events", "-hosts", &cluster.hosts(), "./absent"]).run().failure();
    let cause = first(&read(&cluster), "finished")["cause"].clone();
    assert_eq!(cause["kind"], "not_ready");
    assert_eq!(cause["problems"][0]["hosts"][0], cluster.host(1));
}

#[test]
fn events_are_written_as_they_happen() {
    let sandbox = Sandbox::new();
    // A spawn of a program that is not there, in PMI's own words.
    let spawn = r"printf 'mcmd=spawn\nnprocs=1\nexecname=absent\ntotspawns=1\nendcmd\n' >&$PMI_FD; read no <&$PMI_FD";
    let running = sandbox.rankrun(["bash", "-c", &format!("{spawn}; exec sleep 1000")]).env("RANKRUN_EVENTS", "events");
    let running = running.start();
    let written = || std::fs::read_to_string(sandbox.path("events")).unwrap_or_default();
    eventually("the spawn has failed", || written().contains("spawn_failed"));
    running.signal(Signal::SIGTERM);
    running.finish().failure();
    let events = read(&sandbox);
    assert_eq!(first(&events, "spawn_failed")["cause"]["kind"], "not_ready");
    assert_eq!(first(&events, "forwarded")["signal"], libc::SIGTERM);
    assert_eq!(first(&events, "finished")["cause"], json!({"kind": "signal", "signal": libc::SIGTERM}));
}

#[test]
fn a_timeout_is_an_outcome_too() {
    let sandbox = Sandbox::new();
    sandbox.shell("rankrun --events - --timeout 0.5 sleep 1000 >events").run().failure();
    assert_eq!(first(&read(&sandbox), "finished")["cause"], json!({"kind": "timeout", "seconds": 0.5}));
}

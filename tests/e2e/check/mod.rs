//! `--check`: what it says of each kind of mistake, on several hosts and in every library and language.

mod endings;
mod findings;
mod languages;

use regex::Regex;
use serde_json::Value;

use crate::support::{Cluster, Cmd, Finished, Mpi, Sandbox, source};

/// The cases of `mistakes.c` after which the job goes on, and the kind of finding that each gives.
const HARMLESS: [(&str, &str); 10] = [
    ("operators", "different_operations"),
    ("signatures", "different_signatures"),
    ("arrays", "different_signatures"),
    ("teams", "different_signatures"),
    ("buffered", "hidden_deadlock"),
    ("types", "wrong_type"),
    ("changed", "send_buffer_changed"),
    ("overlap", "buffers_overlap"),
    ("unreceived", "unreceived"),
    ("leaks", "leak"),
];

/// Ranks 0 and 2 run on the first host, and rank 1 on the second.
fn job(cluster: &Cluster, mpi: &Mpi) -> Cmd {
    cluster.rankrun(["--check", "--yield", "--events", "events", "-hosts", &cluster.hosts(), "-n", "3"]).envs(mpi.env())
}

fn mistakes(cluster: &Cluster, mpi: &Mpi, cases: &str) -> Cmd {
    job(cluster, mpi).arg(mpi.build("mistakes.c", &[])).args(cases.split(' '))
}

fn libraries() -> impl Iterator<Item = Mpi> {
    ["mpich", "openmpi"].into_iter().filter_map(Mpi::find)
}

/// The events, whose texts the console must have shown.
#[track_caller]
fn findings(sandbox: &Sandbox, done: &Finished) -> Vec<Value> {
    let events = sandbox.read("events");
    let lines = events.lines().filter(|line| line.contains(r#""event":"finding""#));
    let findings: Vec<Value> = lines.map(|line| serde_json::from_str(line).unwrap()).collect();
    for finding in &findings {
        assert_eq!(done.stderr.matches(finding["text"].as_str().unwrap()).count(), 1, "{}", done.stderr);
    }
    findings
}

#[track_caller]
fn kinds(sandbox: &Sandbox, done: &Finished) -> Vec<String> {
    let mut kinds = Vec::from_iter(findings(sandbox, done).iter().map(|it| it["kind"].as_str().unwrap().to_owned()));
    kinds.sort();
    kinds
}

/// The findings' texts without their advice, and with the comment at the end of each line of `file` for its number.
#[track_caller]
fn said(sandbox: &Sandbox, done: &Finished, file: &str) -> String {
    let text =
        |it: &Value| it["text"].as_str().unwrap().replace(&format!("\n  {}", it["advice"].as_str().unwrap()), "");
    by_comment(&Vec::from_iter(findings(sandbox, done).iter().map(text)).join("\n"), file)
}

fn by_comment(text: &str, file: &str) -> String {
    let lines = std::fs::read_to_string(source(file)).unwrap();
    let comment = Regex::new(r"(?:/\*|!|#) ([a-z ]+?)(?: \*/)?$").unwrap();
    let name = |place: &regex::Captures<'_>| {
        let line = lines.lines().nth(place[1].parse::<usize>().unwrap() - 1).unwrap();
        comment.captures(line).map_or(place[0].to_owned(), |found| format!("<{}>", &found[1]))
    };
    Regex::new(&format!(r"{file}:(\d+)")).unwrap().replace_all(text, name).into_owned()
}

#[track_caller]
fn assert_silent(done: Finished) {
    let done = done.success();
    assert!(!done.stderr.contains("rankrun"), "{}", done.stderr);
}

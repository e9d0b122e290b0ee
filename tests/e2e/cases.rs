//! Command lines and what they must give, as data in `tests/cases`.

use std::collections::BTreeMap;
use std::fs;
use std::sync::Mutex;

use serde::Deserialize;

use crate::support::Sandbox;

/// Runs in a folder of its own, with `home` as `HOME` and `bin` first on `PATH`. The file `launcher.pid` lets a rank
/// signal the launcher.
#[derive(Deserialize)]
struct Case {
    name: String,
    /// Those in `bin`, and those that start with `#!`, are executable.
    #[serde(default)]
    files: BTreeMap<String, String>,
    #[serde(default)]
    env: BTreeMap<String, String>,
    args: Vec<String>,
    #[serde(default)]
    stdin: String,
    stdin_repeat: Option<usize>,
    /// Sorted.
    stdout: Vec<String>,
    exit: i32,
    /// The sorted lines of files afterwards; `null` for one that must not exist.
    #[serde(default)]
    after: BTreeMap<String, Option<Vec<String>>>,
    #[serde(default)]
    stderr_has: String,
}

#[test]
fn hydras_command_lines_give_hydras_results_or_the_corrected_ones() {
    check_all(include_str!("../cases/command-line.json"));
}

#[test]
fn the_rarer_options_do_their_jobs() {
    check_all(include_str!("../cases/rarer-options.json"));
}

fn check_all(json: &str) {
    let cases: Vec<Case> = serde_json::from_str(json).unwrap();
    let sandbox = Sandbox::new();
    // So that no made-up host is ever contacted.
    for name in ["ssh", "rsh", "srun", "blaunch", "qrsh"] {
        sandbox.script(&format!("refusals/{name}"), "#!/bin/sh\necho \"unexpected call of $0\" >&2\nexit 255\n");
    }
    let mpiexec = sandbox.link("mpiexec");
    let (queue, failures) = (Mutex::new(cases.iter()), Mutex::new(Vec::new()));
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                while let Some(case) = { queue.lock().unwrap().next() } {
                    let failure = case.failure(&sandbox, &mpiexec);
                    failures.lock().unwrap().extend(failure);
                }
            });
        }
    });
    let failures = failures.into_inner().unwrap();
    assert!(failures.is_empty(), "{} of {} cases failed:\n\n{}", failures.len(), cases.len(), failures.join("\n\n"));
    sandbox.assert_nothing_left();
}

impl Case {
    fn failure(&self, sandbox: &Sandbox, mpiexec: &str) -> Option<String> {
        let folder = sandbox.path(&self.name);
        fs::create_dir_all(format!("{folder}/home")).unwrap();
        for (name, text) in &self.files {
            let path = format!("{folder}/{name}");
            if name.starts_with("bin/") || text.starts_with("#!") {
                sandbox.script(&path, text)
            } else {
                sandbox.write(&path, text)
            };
        }
        let done = sandbox
            .command("/bin/sh")
            .args(["-c", "umask 022 && echo $$ >launcher.pid && exec \"$@\"", "sh", mpiexec])
            .args(&self.args)
            .current_dir(&folder)
            .env("PATH", format!("{folder}/bin:{}:/usr/bin:/bin", sandbox.path("refusals")))
            .env("HOME", format!("{folder}/home"))
            .envs([("LC_ALL", "C"), ("RES_OPTIONS", "attempts:0")])
            .envs(&self.env)
            .run_with_input(self.stdin.repeat(self.stdin_repeat.unwrap_or(1)));
        let read = |name: &String| fs::read_to_string(format!("{folder}/{name}")).ok().map(|text| sorted_lines(&text));
        let after: BTreeMap<_, _> = self.after.keys().map(|name| (name.clone(), read(name))).collect();
        let expected = (Some(self.exit), &self.stdout, &self.after);
        let passed = (done.status.code(), &sorted_lines(&done.stdout), &after) == expected;
        (!passed || !done.stderr.contains(&self.stderr_has)).then(|| {
            format!("{}: expected {expected:?} and {:?}, got files {after:?} and {done}", self.name, self.stderr_has)
        })
    }
}

/// Cut at newlines only, so that a stray carriage return shows.
fn sorted_lines(text: &str) -> Vec<String> {
    let mut lines: Vec<_> = text.split_terminator('\n').map(str::to_owned).collect();
    lines.sort();
    lines
}

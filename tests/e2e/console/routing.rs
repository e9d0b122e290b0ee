//! Hydra's options for output: prefixes, files and `-output-from`.

use std::os::unix::fs::PermissionsExt;

use super::{job, names_in, sorted};
use crate::support::{Cluster, RANKRUN, Sandbox, need};

#[test]
fn a_prefix_starts_every_line_of_both_streams_once() {
    let Some(cluster) = Cluster::start(2) else { return };
    let done = job(&cluster, "-n 3 -prepend-pattern %r/%g/%p/%h/%%:", "echo out; echo; echo err >&2").run().success();
    let labels = ["0/0/0/node1/%:", "1/0/0/node1/%:", "2/0/1/node2/%:"];
    let expected: Vec<_> = labels.iter().flat_map(|label| [label.to_string(), format!("{label}out")]).collect();
    assert_eq!(sorted(&cluster.normalise(&done.stdout)), expected);
    assert_eq!(sorted(&cluster.normalise(&done.stderr)), labels.map(|label| format!("{label}err")));

    let mut prompt = job(&cluster, "-n 1 -l", "printf 'N? '; read n; printf '%s\\nlast' $n").start();
    prompt.wait_for("[0] N? ");
    prompt.send("5\n");
    assert_eq!(prompt.finish().success().stdout, "[0] N? 5\n[0] last");
}

#[test]
fn a_prefix_can_count_seconds() {
    let done = Sandbox::new().rankrun(["-prepend-pattern", "%t ", "sh", "-c", "sleep 1; echo"]).run().success();
    assert!((1..90).contains(&done.stdout.trim().parse::<u32>().unwrap()), "{done}");
}

#[test]
fn files_are_named_by_pattern_and_replace_the_streams() {
    let Some(cluster) = Cluster::start(2) else { return };
    cluster.write("logs/out.0", "left by an earlier job, and longer than what follows\n");
    let options = "-l -outfile-pattern logs/out.%r -errfile-pattern logs/err.%p -wdir /";
    let done = job(&cluster, options, "[ $R = 3 ] && exit; echo out $R; echo err $R >&2").run().success();
    assert_eq!((done.stdout.as_str(), done.stderr.as_str()), ("", ""));
    assert_eq!(names_in(&cluster, "logs"), "err.0 err.1 out.0 out.1 out.2");
    assert_eq!([cluster.read("logs/out.0"), cluster.read("logs/out.2")], ["[0] out 0\n", "[2] out 2\n"]);
    assert_eq!(sorted(&cluster.read("logs/err.0")), ["[0] err 0", "[1] err 1"]);
}

#[test]
fn equal_names_share_a_file_that_honours_the_umask() {
    let sandbox = Sandbox::new();
    let script = "umask 027; rankrun -n 2 -outfile all -errfile ./all sh -c 'echo out; echo err >&2'";
    sandbox.shell(script).run().success();
    assert_eq!(sorted(&sandbox.read("all")), ["err", "err", "out", "out"]);
    assert_eq!(std::fs::metadata(sandbox.path("all")).unwrap().permissions().mode() & 0o777, 0o640);
}

#[test]
fn bad_routes_end_the_job_with_one_message() {
    let sandbox = Sandbox::new();
    for option in ["-prepend-pattern", "-outfile-pattern", "-errfile-pattern"] {
        let done = sandbox.rankrun([option, "x%q", "touch", "ran"]).run().exits(255);
        assert_eq!(done.stderr_has("the unknown code \"%q\"").stderr.lines().count(), 1);
    }
    for option in ["--events", "--output-dir"] {
        sandbox
            .rankrun([option, "/dev/null/x", "touch", "ran"])
            .run()
            .exits(255)
            .stderr_has("cannot create /dev/null/x");
    }
    assert!(!std::fs::exists(sandbox.path("ran")).unwrap());
    for script in ["echo a", "echo a; exec sleep 1000"] {
        let done = sandbox.rankrun(["-outfile-pattern", "absent/%r", "sh", "-c", script]).run().exits(255);
        done.stderr_has("cannot write to absent/0: No such file or directory");
    }
    sandbox.assert_nothing_left();
}

#[test]
fn output_from_keeps_only_the_chosen_ranks() {
    let Some(cluster) = Cluster::start(2) else { return };
    let script = "echo out $R; echo err $R >&2";
    let one = job(&cluster, "-output-from 2", script).run().success();
    assert_eq!((one.stdout.as_str(), one.stderr.as_str()), ("out 2\n", "err 2\n"));
    assert_eq!(job(&cluster, "-output-from 0,3", script).run().success().sorted_lines(), ["out 0", "out 3"]);
    // A failure report still has the last words of a rank that was not listened to.
    let crash = job(&cluster, "-output-from 0", "[ $R = 3 ] && echo why && kill -SEGV $$; exec sleep 1000").run();
    assert_eq!(crash.failure().stderr_has("its last output: why").stdout, "");
}

#[test]
fn routing_agrees_with_hydra() {
    let Some(_) = need("mpiexec.hydra", "mpich") else { return };
    let sandbox = Sandbox::new();
    for options in [
        "-l",
        "-prepend-pattern %r.%g.%p.%h.%%:",
        "-l -output-from 2",
        "-l -outfile-pattern files/o.%r -errfile-pattern files/e.%h",
        "-outfile files/both -errfile files/both",
    ] {
        let outcome = |launcher: &str| {
            let ranks = r#"-launcher fork -hosts a:2,b sh -c 'printf "a\n\nb$PMI_RANK\n"; echo e >&2'"#;
            let job = format!("mkdir files; {launcher} {options} {ranks} >files/stdout 2>files/stderr");
            let done = sandbox
                .shell(&format!("{job} && grep -r '' files | sort; rm -r files"))
                .run_with_open_stdin()
                .success();
            assert!(done.stdout.contains("b2"), "{done}");
            done.stdout
        };
        assert_eq!(outcome(RANKRUN), outcome("/usr/bin/mpiexec.hydra"), "{options}");
    }
}

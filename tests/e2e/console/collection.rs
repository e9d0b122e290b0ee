//! `--fold`, `--timestamps`, `--output-dir`, `--stdin`, and the notice of a slow start.

use regex::Regex;

use super::{job, names_in, sorted};
use crate::support::{Cluster, Sandbox, Signal, eventually, kill};

/// The lines that `rank` wrote, from under the rank sets of folded output.
fn unfolded(output: &str, rank: u32) -> Vec<&str> {
    let lines = output.lines().map(|line| line.strip_prefix('[').and_then(|line| line.split_once("] ")).unwrap());
    let covers = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        (first.parse().unwrap()..=last.parse().unwrap()).contains(&rank)
    };
    lines.filter(|(set, _)| set.split(',').any(covers)).map(|(_, text)| text).collect()
}

#[test]
fn equal_lines_fold_across_a_tree_of_hosts() {
    let Some(cluster) = Cluster::start(3) else { return };
    // One line of input sets all ranks off at once, however long they took to start.
    let script = "touch up.$R; read go; printf 'start\\nparity %s\\nend\\n' $((R % 2)); echo warning >&2";
    for tree in ["", "--fanout 1"] {
        cluster.shell("rm -f up.*").run().success();
        let mut running = job(&cluster, &format!("--fold --stdin all {tree}"), script).start();
        eventually("all ranks are up", || names_in(&cluster, ".").matches("up.").count() == 6);
        running.send("go\n");
        let done = running.finish().success();
        assert_eq!(done.sorted_lines(), ["[0,2,4] parity 0", "[0-5] end", "[0-5] start", "[1,3,5] parity 1"]);
        assert_eq!(unfolded(&done.stdout, 5), ["start", "parity 1", "end"]);
        assert_eq!(done.stderr, "[0-5] warning\n");
    }
}

#[test]
fn lines_are_folded_before_they_reach_the_launcher() {
    let sandbox = Sandbox::new();
    // In place of ssh, and keeping what each host sends up.
    let tap = sandbox.script("tap", "#!/bin/sh\nshift $(($# - 2))\nsh -c \"$2\" | tee sent-by-$1\n");
    let copies_sent = |options: &[&str]| {
        let job = sandbox.rankrun(["-launcher-exec", &tap, "-hosts", "a:1,b:15", "--fanout", "1"]).args(options);
        job.args(["echo", "the same line"]).run().success();
        sandbox.assert_nothing_left();
        String::from_utf8_lossy(&std::fs::read(sandbox.path("sent-by-a")).unwrap()).matches("the same line\n").count()
    };
    assert_eq!(copies_sent(&[]), 16);
    // One, unless the machine is so busy that ranks start far apart.
    assert!((1..8).contains(&copies_sent(&["--fold"])));
}

#[test]
fn folding_loses_nothing_and_keeps_each_ranks_order() {
    let Some(cluster) = Cluster::start(3) else { return };
    let done = job(&cluster, "--fold --fanout 1", "seq 1 $((R + 1)) 30000; printf unfinished").run().success();
    for rank in 0..6 {
        let numbers = (1..=30_000).step_by(rank + 1).map(|number| number.to_string());
        assert!(unfolded(&done.stdout, rank as u32).into_iter().eq(numbers.chain(["unfinished".into()])), "{rank}");
    }
}

#[test]
fn folded_lines_show_while_the_job_runs_and_before_its_report() {
    let Some(cluster) = Cluster::start(2) else { return };
    let script = "[ $R = 0 ] || exec sleep 1000; echo waiting; read go; echo last; kill -SEGV $$";
    let mut running = job(&cluster, "--fold -prepend-pattern > -errfile /dev/stdout", script).start();
    running.wait_for(">[0] waiting\n");
    running.send("go\n");
    running.finish().failure().stdout_has(">[0] last\n").stderr_has("died of SIGSEGV");
}

#[test]
fn timestamps_are_the_launchers_local_time() {
    let Some(cluster) = Cluster::start(2) else { return };
    let now = || cluster.command("date").arg("+%F %T.%3N").env("TZ", "XXX-5").run().success().stdout;
    let before = now();
    let done = job(&cluster, "--timestamps -l", "echo out; echo err >&2").env("TZ", "XXX-5").run().success();
    let (after, line) = (now(), Regex::new(r"^(\S+ \S+) \[[0-3]\] (out|err)$").unwrap());
    let stamps: Vec<_> =
        done.stdout.lines().chain(done.stderr.lines()).filter_map(|text| line.captures(text)).collect();
    assert_eq!(stamps.len(), 8, "{done}");
    assert!(stamps.iter().all(|stamp| (before.trim()..=after.trim()).contains(&&stamp[1])), "{before}{after}{done}");
}

#[test]
fn a_directory_keeps_each_ranks_streams_as_they_were_written() {
    let Some(cluster) = Cluster::start(2) else { return };
    let script = "seq 20000; printf 'no newline %s' $R; [ $R != 1 ] || printf '\\377' >&2";
    let done = job(&cluster, "--output-dir logs/first --fold --timestamps", script).run().success();
    assert!(done.stdout.contains("] 20000\n"));
    assert_eq!(names_in(&cluster, "logs/first"), "rank0.out rank1.err rank1.out rank2.out rank3.out");
    let numbers: String = (1..=20_000).map(|number| format!("{number}\n")).collect();
    (0..4)
        .for_each(|r| assert!(cluster.read(&format!("logs/first/rank{r}.out")) == format!("{numbers}no newline {r}")));
    assert_eq!(std::fs::read(cluster.path("logs/first/rank1.err")).unwrap(), b"\xff");

    // The same directory again: no rank keeps what it wrote in the earlier job, and all are kept though one is shown.
    cluster.write("logs/first/rank1.notes", "mine");
    let done = job(&cluster, "--output-dir logs/first -output-from 2", "[ $R = 0 ] || echo $R").run().success();
    assert_eq!(done.stdout, "2\n");
    assert_eq!(names_in(&cluster, "logs/first"), "rank1.notes rank1.out rank2.out rank3.out");
    assert_eq!(cluster.read("logs/first/rank3.out"), "3\n");
}

#[test]
fn stdin_goes_whole_to_each_chosen_rank() {
    let Some(cluster) = Cluster::start(3) else { return };
    let input: String = (0..400_000).map(|number| format!("{number}\n")).collect();
    let sum = cluster.command("cksum").run_with_input(input.clone()).stdout;
    for (readers, expected) in [("all", "012345"), ("1,4-5", "145"), ("none", "")] {
        let done = job(&cluster, &format!("-l --fanout 1 --stdin {readers}"), "cksum").run_with_input(input.clone());
        let sum_of = |rank: char| if expected.contains(rank) { sum.trim() } else { "4294967295 0" };
        let expected: Vec<_> = ('0'..='5').map(|rank| format!("[{rank}] {}", sum_of(rank))).collect();
        assert_eq!(sorted(&done.success().stdout), expected);
    }
    // A reader that leaves early holds up no other.
    let done = job(&cluster, "--stdin 0-2", "[ $R != 2 ] || cksum").run_with_input(input.clone()).success();
    assert_eq!(done.stdout, sum);
    // Nor does one that waits for another to finish reading, on its own host or elsewhere.
    let script = "[ $R = 0 ] || until [ -e read ]; do sleep 0.1; done; cksum; touch read";
    assert_eq!(job(&cluster, "--stdin all", script).run_with_input(input).success().stdout, sum.repeat(6));
    job(&cluster, "--stdin 6", "true").run().exits(255).stderr_has("the job has only ranks 0-5");
}

#[test]
fn a_slow_start_names_the_hosts_that_it_waits_for() {
    let Some(cluster) = Cluster::start(3) else { return };
    let sshd = std::fs::read_to_string(cluster.host_file(3, "pid")).unwrap().trim().parse().unwrap();
    for tree in ["", "--fanout 1"] {
        kill(sshd, Signal::SIGSTOP);
        let mut running = job(&cluster, tree, "echo $R").start();
        // On a busy machine the first notice may name other hosts too.
        running.wait_for_stderr(&format!("rankrun: waiting for {}\n", cluster.host(3)));
        kill(sshd, Signal::SIGCONT);
        assert_eq!(running.finish().success().sorted_lines().len(), 6);
    }
}

//! What changes when our stdout is a terminal.

use super::job;
use crate::support::Cluster;

const WHAT_IS_STDOUT: &str = "[ -t 1 ] && echo terminal || echo pipe";

#[test]
fn a_remote_ranks_buffered_output_shows_at_once() {
    let Some(cluster) = Cluster::start(2) else { return };
    // sed writes through stdio, and flushes only when that sees a terminal.
    let sed = |options| job(&cluster, &format!("--stdin 3 {options}"), "exec sed s/^/got:/");
    let mut on_terminal = sed("").start_on_terminal();
    on_terminal.send("one\n");
    on_terminal.wait_for("got:one\r\n");
    on_terminal.send("\x04");
    on_terminal.finish().success();

    let mut on_pipes = sed("--pty").start();
    on_pipes.send("one\n");
    on_pipes.wait_for("got:one\n");
    on_pipes.close_stdin();
    on_pipes.finish().success();
}

#[test]
fn ranks_get_a_terminal_when_we_have_one_unless_told_otherwise() {
    let Some(cluster) = Cluster::start(1) else { return };
    let asking = |options| job(&cluster, &format!("-n 1 {options}"), WHAT_IS_STDOUT);
    assert_eq!(asking("").run().success().stdout, "pipe\n");
    assert_eq!(asking("--pty").run().success().stdout, "terminal\n");
    assert_eq!(asking("").start_on_terminal().finish().success().stdout, "terminal\r\n");
    assert_eq!(asking("--no-pty").start_on_terminal().finish().success().stdout, "pipe\r\n");
    asking("-outfile out").start_on_terminal().finish().success();
    assert_eq!(cluster.read("out"), "pipe\n");
}

#[test]
fn a_ranks_terminal_has_the_size_of_ours_or_the_customary_one() {
    let Some(cluster) = Cluster::start(1) else { return };
    let asking = job(&cluster, "-n 1 --pty", "stty size <&1");
    assert_eq!(asking.clone().start_on_terminal().finish().success().stdout, "50 200\r\n");
    assert_eq!(asking.run().success().stdout, "24 80\n");
}

#[test]
fn a_ranks_terminal_changes_no_byte_and_loses_none_at_the_end() {
    let Some(cluster) = Cluster::start(2) else { return };
    let mut random = fastrand::Rng::with_seed(1);
    let bytes: Vec<_> = (0..300_000).map(|_| random.u8(..)).collect();
    cluster.write("bytes", &bytes);
    job(&cluster, "--pty -outfile-pattern out.%r", "exec cat bytes").run().success();
    for rank in 0..4 {
        assert!(std::fs::read(cluster.path(&format!("out.{rank}"))).unwrap() == bytes);
    }
}

#[test]
fn labels_are_coloured_only_on_a_terminal_that_wants_it() {
    let Some(cluster) = Cluster::start(1) else { return };
    let labelled = job(&cluster, "-l", "echo text");
    let coloured = labelled.clone().env("NO_COLOR", "").start_on_terminal().finish().success();
    assert_eq!(coloured.sorted_lines(), ["\x1b[32m[1] \x1b[0mtext", "\x1b[36m[0] \x1b[0mtext"]);
    for (name, value) in [("NO_COLOR", "1"), ("TERM", "dumb")] {
        let plain = labelled.clone().env(name, value).start_on_terminal().finish().success();
        assert_eq!(plain.sorted_lines(), ["[0] text", "[1] text"]);
    }
    assert_eq!(labelled.env("TERM", "xterm").run().success().sorted_lines(), ["[0] text", "[1] text"]);
}

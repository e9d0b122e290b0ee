//! The console through a pseudo-terminal.

use super::*;
use crate::support::eventually;

const PROMPT: &str = "(rankrun 0-1) ";

#[test]
fn keys_and_output_behave_under_gdb() {
    let Some(cluster) = cluster(2) else { return };
    let program = compile("ticker.c", &[]);
    let mut console = cluster.rankrun(["--gdb", "-hosts", &cluster.hosts(), "-n", "2", &program]).start_on_terminal();
    let mut type_at_prompt = |keys: &str, answer: &str| {
        console.wait_for(PROMPT);
        console.send(keys);
        console.wait_for(answer)
    };
    type_at_prompt("print gree\t[0]\r", "[0-1] 104 'h'");
    type_at_prompt("\x1b[A + 1\r", "[0-1] 105");
    type_at_prompt("next\r", "pthread_create(");
    type_at_prompt("\r", "setvbuf(");
    // Lines that are typed ahead are not lost.
    type_at_prompt("set var chatty = 1\rcontinue\r", "tick 3");

    console.send("\x03");
    console.wait_for(" stopped in ");
    console.wait_for(PROMPT);
    console.send("continue &\rprint 1234");
    console.wait_for("print 1234");
    console.wait_for("tick ");
    console.wait_for(&format!("{PROMPT}print 1234"));

    console.send("\x03");
    console.wait_for(" stopped in ");
    console.wait_for(PROMPT);
    console.send("\x04");
    console.finish().success();
    assert!(
        cluster.read(&format!("{}/.local/state/rankrun/debug-history", cluster.home(0))).contains("print greeting[0]")
    );
    cluster.assert_nothing_left();
}

#[test]
fn an_attached_console_shows_output_and_restores_the_terminal_when_the_job_ends() {
    let Some(sandbox) = sandbox() else { return };
    let ticker = Ticker::start(&sandbox, &[], 2);
    let mut console = sandbox.shell(&format!("rankrun debug {}; stty -a", ticker.id())).start_on_terminal();
    console.wait_for(PROMPT);
    console.send("set var chatty = rank\rcontinue &\r");
    console.wait_for("[1] tick ");
    eventually("the ranks run", || !ticker.pids.iter().any(|&pid| is_stopped(pid)));
    ticker.finish(&sandbox);
    console.finish().success().stdout_has("the job has ended").stdout_has(" icanon ");
}

#[test]
fn the_line_editor_works_on_after_ctrl_z() {
    let Some(sandbox) = sandbox() else { return };
    let ticker = Ticker::start(&sandbox, &[], 2);
    sandbox.link("rankrun");
    for command in [format!("--gdb -n 2 {}", compile("ticker.c", &[])), format!("debug {}", ticker.id())] {
        let mut shell = sandbox.command("bash").args(["--norc", "-i"]).env("PS1", "shell> ").start_on_terminal();
        shell.wait_for("shell> ");
        shell.send(format!("rankrun {command}\r"));
        shell.wait_for(PROMPT);
        shell.send("print gree\x1a");
        shell.wait_for("Stopped");
        shell.wait_for("shell> ");
        shell.send("fg\r");
        shell.wait_for(&format!("{PROMPT}print gree"));
        // A terminal in the shell's modes would hold this back until the end of the line.
        shell.send("\t");
        shell.wait_for("greeting");
        shell.send("[0]\r");
        shell.wait_for("[0-1] 104 'h'");
        shell.wait_for(PROMPT);
        shell.send("quit\r");
        shell.wait_for("shell> ");
        shell.send("exit\r");
        shell.finish().success();
    }
    ticker.finish(&sandbox);
}

//! A user's own gdb, through `rankrun gdbserver`.

use super::*;
use crate::support::{Signal, eventually};

fn own_gdb(sandbox: &Sandbox, target: &str, commands: &[&str]) -> Running {
    sandbox.link("rankrun");
    let target = format!("target remote | exec rankrun gdbserver {target}");
    let words = [&*target].into_iter().chain(commands.iter().copied()).flat_map(|command| ["-ex", command]);
    sandbox.command("gdb").args(["-nx", "-batch"]).args(words).start()
}

#[test]
fn a_remote_rank_comes_with_its_symbols_and_can_be_interrupted_under_a_wrapper() {
    let (Some(cluster), Some(_)) = (cluster(2), need("gdbserver", "gdbserver")) else { return };
    let wrapper = cluster.script("wrapper", "#!/bin/sh\nexec \"$@\"\n");
    let ticker = Ticker::start(&cluster, &["-hosts", &cluster.hosts(), "--wrap", &format!("all:{wrapper}")], 2);
    let commands = ["tbreak tick", "continue", "print rank", "set var chatty = 1", "continue", "print greeting"];
    let mut ticker = ticker;
    let gdb = own_gdb(&cluster, &format!("{} --rank 1", ticker.id()), &commands);
    ticker.job.wait_for("tick ");
    gdb.signal(Signal::SIGINT);
    gdb.finish().success().stdout_has("$1 = 1\n").stdout_has("received signal SIGINT").stdout_has("\"hello\"");
    ticker.finish(&cluster);
}

#[test]
fn a_gdb_that_dies_during_continue_leaves_no_breakpoint_or_watchpoint() {
    let (Some(sandbox), Some(_)) = (sandbox(), need("gdbserver", "gdbserver")) else { return };
    let mut ticker = Ticker::start(&sandbox, &[], 1);
    let commands = ["break ticker.c:33", "watch ticks if ticks < 0", "set var chatty = 1", "continue"];
    let gdb = own_gdb(&sandbox, &format!("{} --rank 0", ticker.id()), &commands);
    ticker.job.wait_for("tick ");
    gdb.signal(Signal::SIGKILL);
    eventually("the rank is free", || tracer_of(ticker.pids[0]).is_none());
    ticker.finish(&sandbox);
}

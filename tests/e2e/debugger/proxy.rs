//! `--proxy HOST`: debugging rankrun itself.

use super::*;

#[test]
fn a_proxy_stops_in_its_read_function_for_longer_than_the_link_timeout() {
    let Some(cluster) = cluster(3) else { return };
    // A chain, so that the second host's proxy has a parent and a child that must both be patient.
    let ticker = Ticker::start(&cluster, &["-hosts", &cluster.hosts(), "--fanout", "1", "--link-timeout", "3"], 3);
    let script = "break rankrun_link::channel::Channel::handle_read\ncontinue\nshell sleep 4\nbt\n";
    let console = cluster.rankrun(["debug", &ticker.id(), "--proxy", cluster.host(2)]);
    let done = console.run_with_input(script).success();
    done.stdout_has("(rankrun proxy) continue").stdout_has("Breakpoint 1, ").stdout_has("Link::read");
    ticker.finish(&cluster);
}

#[test]
fn a_users_gdb_reaches_a_proxy() {
    let (Some(cluster), Some(_)) = (cluster(1), need("gdbserver", "gdbserver")) else { return };
    let ticker = Ticker::start(&cluster, &["-hosts", &cluster.hosts()], 1);
    let proxy = Process::read(ticker.pids[0]).unwrap().parent;
    let target = format!("target remote | rankrun gdbserver {} --proxy {}", ticker.id(), cluster.host(1));
    let gdb = cluster.command("gdb").args(["-nx", "-batch", "-readnever", "-iex", "set sysroot /", "-ex", &target]);
    gdb.args(["-ex", "info inferiors"]).run().success().stdout_has(&format!("process {proxy} "));
    cluster.rankrun(["debug", &ticker.id(), "--proxy", "absent"]).run().failure().stderr_has("has no host \"absent\"");
    ticker.finish(&cluster);
}

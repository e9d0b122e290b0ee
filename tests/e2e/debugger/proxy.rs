//! `--proxy HOST`: debugging rankrun itself.

use super::*;

#[test]
fn a_proxy_stops_in_its_read_function_for_longer_than_the_link_timeout() {
    let Some(cluster) = cluster(3) else { return };
    // A chain, so that the second host's proxy has a parent and a child that must both be patient.
    let ticker = Ticker::start(&cluster, &["-hosts", &cluster.hosts(), "--fanout", "1", "--link-timeout", "6"], 3);
    let line =
        include_str!("../../../link/src/link.rs").lines().position(|line| line.contains("match read_more(")).unwrap();
    let steps = [
        ("", "[proxy] stopped in "),
        (&format!("break link.rs:{}", line + 1), "[proxy] Breakpoint 1 at 0x"),
        ("continue", "match read_more("),
        ("shell sleep 7", ""),
        ("bt", "  link.rs:"),
    ];
    converse(cluster.rankrun(["debug", &ticker.id(), "--proxy", cluster.host(2)]), &steps).success();
    ticker.finish(&cluster);
}

#[test]
fn a_users_gdb_reaches_a_proxy() {
    let (Some(cluster), Some(_)) = (cluster(1), need("gdbserver", "gdbserver")) else { return };
    let ticker = Ticker::start(&cluster, &["-hosts", &cluster.hosts()], 1);
    let proxy = Process::read(ticker.pids[0]).unwrap().parent;
    cluster.link("rankrun");
    let target = format!("target remote | rankrun gdbserver {} --proxy {}", ticker.id(), cluster.host(1));
    let gdb = cluster.command("gdb").args(["-nx", "-batch", "-readnever", "-iex", "set sysroot /", "-ex", &target]);
    gdb.args(["-ex", "info inferiors"]).run().success().stdout_has(&format!("process {proxy} "));
    cluster.rankrun(["debug", &ticker.id(), "--proxy", "absent"]).run().failure().stderr_has("has no host \"absent\"");
    ticker.finish(&cluster);
}

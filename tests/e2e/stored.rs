//! Files that earlier releases really wrote, which `tests/stored/make` has collected.

use std::fs;
use std::path::PathBuf;

use serde_json::Value;

use crate::support::{Cluster, RANKRUN, Sandbox, Signal};

const RELEASE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored/8ce76c7");

#[test]
fn an_event_log_of_the_last_release_gives_its_outcome_as_text_and_as_a_page() {
    let sandbox = Sandbox::new();
    let logs: Vec<PathBuf> =
        fs::read_dir(format!("{RELEASE}/events")).unwrap().map(|log| log.unwrap().path()).collect();
    assert_eq!(logs.len(), 17);
    for log in &logs {
        let last: Value = serde_json::from_str(fs::read_to_string(log).unwrap().lines().last().unwrap()).unwrap();
        let outcome = match last["status"].as_u64().unwrap() {
            0 => "The job succeeded after ".to_owned(),
            status => format!("The job failed with status {status} after "),
        };
        let text = sandbox.rankrun(["report"]).arg(log).run().success().stdout_has(&outcome);
        assert_eq!(text.stdout_has(last["report"].as_str().unwrap_or_default()).stderr, "");
        sandbox.rankrun(["report", "--html", "-"]).arg(log).run().success().stdout_has(&outcome);
    }
    let codes = sandbox.rankrun(["report", &format!("{RELEASE}/events/codes.jsonl")]).run();
    codes.stdout_has("\nrank 1 exited with code 1\n");
    let page = |name| sandbox.rankrun(["report", "--html", "-", &format!("{RELEASE}/events/{name}.jsonl")]).run();
    page("crashed").stdout_has("Where rank 1 failed").stdout_has("<td>update</td><td>crashes.c:");
    page("hung").stdout_has("Where the ranks hung").stdout_has("waiting in MPI_Recv at recv_cycle.c:");
}

#[test]
fn the_daemon_keys_and_records_of_the_last_release_still_serve() {
    // The records hold addresses of the test cluster, which must not be called on a real network.
    let Some(cluster) = Cluster::with_namespaces(2) else { return };
    // Git does not keep the files' modes.
    let install = |names: &str, folder: &str| {
        cluster.shell(&format!("cd \"$0\" && install -D -m 600 -t {} {names}", cluster.path(folder)))
    };
    let rankrun = |folder: &str, words: &str| cluster.rankrun(words.split(' ')).env("RANKRUN_DAEMON_DIR", folder);
    for (names, folder) in [("daemon.key user.pub", "host"), ("user.key daemon.pub", "user"), ("*", "all")] {
        install(names, folder).arg(format!("{RELEASE}/daemons")).run().success();
    }

    let mut served = cluster.on(1, RANKRUN).args(["daemon", "serve", "--dir", "host"]).start();
    served.wait_for_stderr("listens on port");
    assert_eq!(rankrun("user", "-launcher quic -hosts node1 hostname").run().success().stdout, "node1\n");
    served.signal(Signal::SIGTERM);
    served.finish().success();

    let status = rankrun("all", "daemon status").run().exits(1).stdout;
    assert_eq!(status.split_whitespace().collect::<Vec<_>>().join(" "), "node1 not running root@node2 not running");
    rankrun("all", "daemon start -hosts node1").run().success();
    assert_eq!(rankrun("all", "-launcher quic -hosts node1 hostname").run().success().stdout, "node1\n");
    rankrun("all", "daemon stop -hosts node1").run().success();
    let stored = |name| fs::read_to_string(format!("{RELEASE}/daemons/{name}")).unwrap();
    assert_eq!(cluster.read("all/user.key"), stored("user.key"));
    assert_eq!(cluster.read("all/hosts").lines().last(), stored("hosts").lines().last());
}

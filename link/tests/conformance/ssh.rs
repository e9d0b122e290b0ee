//! Built-in SSH, against the real servers of a test cluster.

use std::path::Path;
use std::process::Command;

use rankrun_link::Connector;
use rankrun_link::transport::{self, Event, Target};
use rankrun_protocol::transport::{Host, Method};

use crate::{config, suite};

#[test]
fn built_in_ssh_conforms() {
    let Ok(hosts) = std::env::var("CLUSTER_HOSTS") else { return run_again_in_a_cluster() };
    let hosts: Vec<&str> = hosts.split(',').collect();

    let mut connector = Connector::new().unwrap();
    connector.connect(&config(Method::Ssh), vec![Target { id: 0, host: Host::named(hosts[0]) }]);
    let arrival = suite::next_event(&mut connector);
    assert!(matches!(arrival, Event::Arrived { .. }), "{arrival:?}");
    for thread in std::fs::read_dir("/proc/self/task").unwrap() {
        let children = std::fs::read_to_string(thread.unwrap().path().join("children")).unwrap_or_default();
        assert_eq!(children, "", "the system's ssh carries the link");
    }

    suite::check(|| transport::open(&config(Method::Ssh), None), &hosts);
}

fn run_again_in_a_cluster() {
    if !Path::new("/usr/sbin/sshd").exists() {
        return crate::skip::skip("sshd is missing; install the package openssh-server and run tests/setup");
    }
    let mut cluster = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/cluster"));
    cluster.args(["run", "3"]).arg(std::env::current_exe().unwrap()).args(["--exact", "ssh::built_in_ssh_conforms"]);
    let output = cluster.output().unwrap();
    let text = [output.stdout, output.stderr].concat();
    let text = String::from_utf8_lossy(&text);
    assert!(output.status.success() && text.contains("1 passed"), "{text}");
}

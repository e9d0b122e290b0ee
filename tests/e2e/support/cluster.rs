//! A sandbox with more hosts, each behind a real sshd. `tests/cluster` builds it.

use std::ffi::OsStr;
use std::ops::Deref;
use std::process::Command;

use super::sandbox::CLUSTER_SCRIPT;
use super::tools::text;
use super::{Cmd, Sandbox, need, skip};

/// Hosts count from 1. The sandbox's commands run on host 0, the login host.
pub struct Cluster(Sandbox);

impl Cluster {
    /// Hosts in network namespaces for root, else on loopback addresses. `None` means that the test was skipped.
    #[track_caller]
    pub fn start(hosts: usize) -> Option<Cluster> {
        need("sshd", "openssh-server")?;
        Some(Cluster(Sandbox::with_hosts(hosts)))
    }

    /// For a test that needs hosts named `node1`, `node2` and so on, each with its own host name, network, mounts and
    /// `passwd`.
    #[track_caller]
    pub fn with_namespaces(hosts: usize) -> Option<Cluster> {
        let cluster = Cluster::start(hosts)?;
        if !cluster.has_namespaces() {
            skip("it needs network namespaces, which only root can make");
            return None;
        }
        Some(cluster)
    }

    pub fn host(&self, host: usize) -> &str {
        &self.0.names[host]
    }

    /// The value for `-hosts`.
    pub fn hosts(&self) -> String {
        self.0.names[1..].join(",")
    }

    /// A command on one host, without SSH.
    pub fn on(&self, host: usize, program: impl AsRef<OsStr>) -> Cmd {
        self.0.command_on(host, program.as_ref())
    }

    /// A host's `sshd_config`, `passwd`, `pid` (of sshd), `log` (of sshd), `tmp` or `run`.
    pub fn host_file(&self, host: usize, name: &str) -> String {
        text(self.0.root.join(host.to_string()).join(name))
    }

    /// Replaces a host's name by `nodeK` in `text`, so that one snapshot serves both kinds of cluster.
    pub fn normalise(&self, text: &str) -> String {
        let names = self.0.names.iter().enumerate().rev();
        names.fold(text.to_owned(), |text, (host, name)| text.replace(name, &format!("node{host}")))
    }

    /// Unplugs a host: its packets vanish. Needs namespaces.
    pub fn cut(&self, host: usize) {
        self.cable("cut", &[host]);
    }

    pub fn mend(&self, host: usize) {
        self.cable("mend", &[host]);
    }

    /// Makes a host's cable delay and lose packets, both ways. `None` means that the test was skipped.
    #[track_caller]
    pub fn wear(&self, host: usize, milliseconds: usize, percent: usize) -> Option<()> {
        need("vde_switch", "vde-switch").and(need("wirefilter", "vde-wirefilter"))?;
        self.cable("wear", &[host, milliseconds, percent]);
        Some(())
    }

    /// Adds a rule of nftables for the packets that come to a host.
    #[track_caller]
    pub fn firewall(&self, host: usize, rule: &str) -> Option<()> {
        let table = format!("table inet t {{ chain in {{ type filter hook input priority 0; {rule}; }}; }}");
        self.on(host, need("nft", "nftables")?).arg(table).run().success();
        Some(())
    }

    /// Gives a host the idle bridge that Docker makes, which has the same address on every host. Needs namespaces.
    pub fn add_docker_bridge(&self, host: usize) {
        let script =
            "PATH=$PATH:/usr/sbin; ip link add docker0 up type bridge && ip addr add 172.17.0.1/16 dev docker0";
        self.on(host, "sh").args(["-c", script]).run().success();
    }

    fn cable(&self, verb: &str, numbers: &[usize]) {
        let numbers = numbers.iter().map(usize::to_string);
        let status = Command::new(CLUSTER_SCRIPT).arg(verb).arg(&self.0.root).args(numbers).status();
        assert!(status.expect("run tests/cluster").success());
    }
}

impl Deref for Cluster {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.0
    }
}

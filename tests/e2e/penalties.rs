//! OpenSSH 10's server, which locks out an address whose connections end without a login (`PerSourcePenalties`).
//!
//! `RANKRUN_TEST_JOBS=100` runs each series at that length.

use crate::ssh::{configure_server, in_dot_ssh};
use crate::support::{Cluster, Cmd, Running, cache, eventually, skip};

/// A cluster whose last host has OpenSSH 10 on port 22, with its default penalties.
struct Site {
    _server: Running,
    cluster: Cluster,
    host: usize,
}

impl Site {
    fn start(hosts: usize) -> Option<Site> {
        let sshd = cache().join("openssh-10/bin/sshd");
        if !sshd.exists() {
            skip("OpenSSH 10 is missing; install micromamba and run tests/setup");
            return None;
        }
        let cluster = Cluster::with_namespaces(hosts)?;
        let settings = cluster.read(&cluster.host_file(hosts, "sshd_config")).replace("PidFile", "#");
        let settings = cluster.write("sshd_config", settings + "PidFile none\nLogLevel DEBUG1\n");
        configure_server(&cluster, hosts, "Port 2222");
        // This build wants the directory for its unprivileged child, which Debian lacks.
        cluster.on(hosts, "sh").args(["-ec", "mount -t tmpfs tmpfs /var; mkdir -m 755 /var/empty"]).run().success();
        let log = cluster.write("sshd.log", "");
        let server = cluster.on(hosts, sshd).args(["-D", "-f", &settings, "-E", &log]).start();
        eventually("sshd 10 listens", || cluster.read("sshd.log").contains("Server listening on"));
        Some(Site { _server: server, cluster, host: hosts })
    }

    fn job(&self) -> Cmd {
        self.cluster.rankrun(["-hosts", &self.cluster.hosts(), "hostname"])
    }

    /// Runs a series of jobs, all of which must succeed, and returns how many connections were penalised.
    #[track_caller]
    fn penalties_of(&self, run: impl Fn()) -> usize {
        let jobs = std::env::var("RANKRUN_TEST_JOBS").map_or(3, |count| count.parse().unwrap());
        let count = |words: &[&str]| {
            self.cluster.read("sshd.log").lines().filter(|line| words.iter().any(|word| line.contains(word))).count()
        };
        let penalties = || count(&["deferred penalty", "active penalty"]);
        let (before, logins_before) = (penalties(), count(&["Accepted publickey"]));
        for _ in 0..jobs {
            run();
        }
        assert_eq!(count(&["Accepted publickey"]) - logins_before, jobs, "logins at host {}", self.host);
        penalties() - before
    }

    #[track_caller]
    fn penalties_of_job(&self, job: Cmd) -> usize {
        self.penalties_of(|| {
            job.clone().run().success();
        })
    }
}

#[test]
fn a_set_up_that_needs_the_system_ssh_costs_no_connection() {
    let Some(site) = Site::start(1) else { return };
    for lines in [
        "",
        "UserKnownHostsFile /dev/null\nStrictHostKeyChecking no",
        "ForwardAgent yes",
        "ControlMaster auto\nControlPath ~/.ssh/%C",
        "ProxyJump node0",
    ] {
        site.cluster.write(&format!("{}/.ssh/config", site.cluster.home(0)), format!("Host node1\n{lines}\n"));
        assert_eq!(site.penalties_of_job(site.job()), 0, "{lines}");
    }
}

#[test]
fn built_in_ssh_takes_the_settings_of_a_current_client() {
    let Some(site) = Site::start(1) else { return };
    let job = site.job().env("PATH", format!("{}/openssh-10/bin:/usr/bin:/bin", cache().display()));
    let job = job.env("RANKRUN_LOG", "rankrun_link=debug");
    let run = || {
        job.clone().run().success().stderr_has("logged in with built-in SSH");
    };
    assert_eq!(site.penalties_of(run), 0);
}

#[test]
fn a_login_that_built_in_ssh_cannot_make_is_tried_once_at_most() {
    let Some(site) = Site::start(1) else { return };
    let cluster = &site.cluster;
    in_dot_ssh(cluster, "ssh-keygen -p -a 1 -P '' -N secret -f id_ed25519");
    let asking = site.job().env("SSH_ASKPASS", cluster.script("ask", "#!/bin/sh\necho secret\n"));
    let asking = asking.env("SSH_ASKPASS_REQUIRE", "force");
    assert_eq!(site.penalties_of_job(asking.clone().env("SSH_AUTH_SOCK", cluster.path("no-agent"))), 0);

    // Built-in SSH can read only this key, which the server refuses.
    in_dot_ssh(cluster, "ssh-keygen -q -t ecdsa -N '' -f id_ecdsa");
    assert_eq!(site.penalties_of_job(asking), 1);

    // Without a helper, `ssh` is first run unattended, and then with the terminal.
    let at_the_terminal = || {
        let mut job = site.job().start_on_terminal();
        job.wait_for("passphrase");
        job.send("secret\n");
        job.finish().success();
    };
    assert_eq!(site.penalties_of(at_the_terminal), 1);
}

#[test]
fn a_proxy_without_keys_tries_its_child_once() {
    let Some(site) = Site::start(2) else { return };
    std::fs::remove_file(format!("{}/.ssh/id_ed25519", site.cluster.home(1))).unwrap();
    let job = site.cluster.rankrun(["--fanout", "1", "-hosts", "node1,node2", "hostname"]);
    assert_eq!(site.penalties_of_job(job), 1);
}

//! `rankrun doctor` on real hosts.

use crate::support::{Cluster, RANKRUN, Sandbox, need};

/// The lines of `checks`, with their remedies. The other checks depend on the machine.
fn only(report: &str, checks: &[&str]) -> String {
    let mut wanted = false;
    let keep = |line: &&str| {
        wanted = if line.starts_with(' ') { wanted } else { checks.iter().any(|check| line.starts_with(check)) };
        wanted
    };
    report.split_inclusive('\n').filter(keep).collect()
}

#[test]
fn healthy_hosts_fold_into_one_line_for_each_check() {
    let Some(cluster) = Cluster::with_namespaces(3) else { return };
    let report = cluster.rankrun(["doctor", "-hosts", "node[0-3]", "-wdir", "/", "true"]).run().success().stdout;
    let checks: Vec<_> = report.lines().filter_map(|line| line.split(' ').next()).collect();
    assert!(["limits", "ptrace", "gdb"].iter().all(|check| checks.contains(check)), "{report}");
    let report = only(&report, &["login", "binary", "directory", "program", "libraries", "names", "network"]);
    insta::assert_snapshot!(report.replace(RANKRUN, "/usr/bin/rankrun"), @r"
    login      ok       node[0-3]
    binary     ok       node[0-3]: /usr/bin/rankrun
    directory  ok       node[0-3]: /
    program    ok       node[0-3]: true
    libraries  ok       node[0-3]
    names      ok       node[0-3]
    network    ok       node[0-3]
    ");
    cluster.assert_nothing_left();
}

#[test]
fn each_fault_is_found_on_its_host() {
    let (Some(cluster), Some(_)) = (Cluster::with_namespaces(7), need("cc", "gcc")) else { return };
    let build = r#"mkdir job; cd job
        echo 'int version(void) { return V; }' >lib.c; echo 'int version(void); int main() { return version(); }' >main.c
        cc -shared -DV=1 lib.c -o libsolver.so; cc -shared -DV=2 lib.c -o newer.so; cc main.c -L. -lsolver -o solver
        cp solver rebuilt; echo >>rebuilt; mkdir ../lib; mv libsolver.so ../lib"#;
    cluster.shell(build).run().success();
    let on = |host, script: &str| cluster.on(host, "sh").args(["-c", script]).run().success();
    on(2, "mount --bind job/rebuilt job/solver; mount --bind job/newer.so lib/libsolver.so");
    on(3, "mount -t tmpfs tmpfs lib; echo 'echo Welcome' >~/.bashrc");
    on(4, "grep -v -e node4 -e node1 /etc/hosts >hosts; mount --bind hosts /etc/hosts");
    on(5, "mount -t tmpfs tmpfs $PWD");
    on(6, ": >~/.ssh/authorized_keys");
    on(7, &format!("prlimit --pid $(cat {}) --nofile=256:256", cluster.host_file(7, "pid")));

    let doctor = cluster.rankrun(["doctor", "-hosts", &cluster.hosts(), "-wdir", "job", "./solver"]);
    let report =
        doctor.env("LD_LIBRARY_PATH", cluster.path("lib")).run().exits(1).stdout_has("node7: only 256 open files");
    let report = only(&report.stdout, &["login", "directory", "program", "libraries", "names"]);
    insta::assert_snapshot!(report.replace(&cluster.dir(), ""), @r"
    login      ok       node[1-2,4-5,7]
    login      warning  node3: the login prints text, which every job shows
                        Print it only in interactive shells.
    login      problem  node6: the SSH login was refused
                        Check the user name. Load your key with `ssh-add`, or install it with `ssh-copy-id HOST`.
    directory  ok       node[1-4,7]: /job
    directory  problem  node5: cannot enter /job: No such file or directory
                        Choose one that every host has, with -wdir.
    program    ok       node[1,3-4,7]: ./solver
    program    problem  node5: cannot run ./solver: No such file or directory
                        Install it, or send it with the job by --stage.
    program    problem  node2: ./solver differs from that on node[1,3-4,7]
                        Copy it again, or send it with the job by --stage.
    libraries  ok       node[1,4,7]
    libraries  warning  node2: libsolver.so differs from that on node[1,4,7]
                        Install the same version on every host.
    libraries  problem  node3: libsolver.so is not found
                        Install it, or add its directory to LD_LIBRARY_PATH.
    names      ok       node[1-3,5,7]
    names      warning  node4: cannot resolve node1, which some MPI libraries connect to by name
                        Add the job's hosts to /etc/hosts there, or to DNS.
    names      problem  node4: its own name does not resolve, and MPI_Init may look it up
                        Add it to /etc/hosts there.
    ");
}

#[test]
fn without_hosts_it_checks_this_machine() {
    let done = Sandbox::new().rankrun(["doctor", "./absent"]).run().exits(1);
    done.stdout_has("cannot run ./absent: No such file or directory").stdout_has("login      ok");
}

#[test]
fn firewalls_and_a_shared_address_are_found_on_their_hosts() {
    let Some(cluster) = Cluster::with_namespaces(4) else { return };
    let Some(()) = cluster.firewall(2, "tcp dport != { 22, 5000-5009 } tcp flags == syn drop") else { return };
    cluster.firewall(3, "ip saddr 10.77.0.2 tcp dport != 5000-5009 tcp flags == syn reject");
    cluster.add_docker_bridge(1);
    cluster.add_docker_bridge(4);
    let doctor = || cluster.rankrun(["doctor", "-hosts", &cluster.hosts()]);
    insta::assert_snapshot!(only(&doctor().run().exits(1).stdout, &["network"]), @r"
    network    warning  node[1,4]: each has the address 172.17.0.1, on docker0, where Open MPI looks for the others
                        Keep Open MPI off it with -genv OMPI_MCA_btl_tcp_if_exclude lo,docker0.
    network    problem  node2: the other hosts cannot connect to it on eth0: Connection timed out
                        Let the firewall pass TCP between the job's hosts, and check their routes.
    network    problem  node3: node1 cannot connect to it on eth0: Connection refused
                        Let the firewall pass TCP between the job's hosts, and check their routes.
    ");
    doctor().env("MPIR_CVAR_CH3_PORT_RANGE", "5000:5009").run().success().stdout_has("network    ok       node[2-3]");
    cluster.assert_nothing_left();
}

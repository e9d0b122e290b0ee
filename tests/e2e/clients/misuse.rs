//! Ranks that misuse their PMI socket, and hosts that mislead an MPI library.

use std::fs;

use crate::support::{Cluster, Finished, Mpi, Sandbox, compile};

/// A PMI-1 client in bash.
const CLIENT: &str = r#"pmi() { echo "cmd=$*" >&$PMI_FD; until read -r reply <&$PMI_FD; do :; done; }
    init() { pmi init pmi_version=1 pmi_subversion=1; }
    "#;

/// Rank 1, on the second host, runs `script`, while rank 0 sleeps.
fn second_rank_runs(cluster: &Cluster, script: &str) -> Finished {
    let script = format!("{CLIENT} [ $PMI_RANK = 0 ] || {{ {script}; }}; exec sleep 600");
    let job = cluster.rankrun(["-hosts", &cluster.hosts(), "bash", "-c", &script]).run().exits(255);
    cluster.assert_nothing_left();
    job.stderr_has(&format!("rank 1 on {}", cluster.host(2)))
}

#[test]
fn what_is_not_pmi_is_quoted_with_its_rank() {
    let Some(cluster) = Cluster::start(2) else { return };
    for (sent, report) in [
        ("echo hello", r#"something that is not PMI: "hello\n""#),
        (r"printf '\377\0\33[2J'", r#"something that is not PMI: "\xff\x00\x1b[2J""#),
        ("echo cmd=dance", r#"an unknown PMI command: "cmd=dance\n""#),
        ("echo cmd=put", r#"without a valid key: "cmd=put\n""#),
        (r"printf 'cmd=put key=k value='; head -c 100M /dev/zero | tr '\0' x", "a PMI line of over 64 KB"),
        ("echo cmd=init pmi_version=2 pmi_subversion=0; echo hello again", "something that is not PMI"),
    ] {
        second_rank_runs(&cluster, &format!("{{ {sent}; }} >&$PMI_FD")).stderr_has(report).stderr_has("PMI_FD");
    }
}

#[test]
fn a_flood_of_puts_meets_a_limit() {
    let Some(cluster) = Cluster::start(2) else { return };
    let flood = r#"cat <&$PMI_FD >/dev/null & seq -f "cmd=put key=k%.0f value=$(printf %01000d 0)" 999999 >&$PMI_FD"#;
    second_rank_runs(&cluster, flood).stderr_has("stored more than PMI allows (32 MB a rank");
}

#[test]
fn half_a_command_or_unread_replies_hold_up_no_other_rank() {
    // The flood has filled its socket once `dd` cannot write.
    let script = format!(
        r#"{CLIENT}
        case $PMI_RANK in
        0) until [ -e half -a -e full ]; do sleep 0.01; done; init; pmi get_appnum; echo "$reply"; pmi finalize; : >over;;
        1) printf cmd=get_ap >&$PMI_FD; : >half;;
        2) yes cmd=get_maxes | dd bs=1400 iflag=fullblock oflag=nonblock >&$PMI_FD 2>&-; : >full;;
        esac
        until [ -e over ]; do sleep 0.01; done
        [ $PMI_RANK != 1 ] || {{ echo pnum >&$PMI_FD; head -1 <&$PMI_FD; }}"#
    );
    let job = Sandbox::new().rankrun(["-n", "3", "bash", "-c", &script]).run().success();
    assert_eq!((&*job.stdout, &*job.stderr), ("cmd=appnum rc=0 appnum=0\ncmd=appnum rc=0 appnum=0\n", ""));
}

#[test]
fn a_rank_that_starts_an_mpi_program_is_told_how_to() {
    for (library, version) in [("mpich", "1"), ("mpich-4.2.3", "2")] {
        let Some(mpi) = Mpi::find(library) else { return };
        let (sandbox, hello) = (Sandbox::new(), mpi.build("hello.c", &[]));
        let run = |command: &str| {
            let job = sandbox.rankrun(["-n", "2", &mpi.build("dynamic.c", &[]), "system", command]);
            job.envs(mpi.env()).env("MPIR_CVAR_PMI_VERSION", version).run()
        };
        run(&hello).exits(255).stderr_has("rank 0 on").stderr_has("started a second MPI program");
        sandbox.assert_nothing_left();
        // The two remedies that the report offers.
        let alone = format!("env -u PMI_FD -u PMI_RANK -u PMI_SIZE MPIR_CVAR_PMI_VERSION=1 {hello}");
        run(&alone).success().stdout_has("rank 0 of 1,");
        run(&format!("{} -n 2 {hello}", sandbox.link("mpiexec"))).success().stdout_has("rank 1 of 2,");
    }
}

#[test]
fn a_script_may_run_mpi_programs_one_after_another() {
    let script = format!("{0} && {0} && echo twice", compile("pmi_exchange.c", &[]));
    let job = Sandbox::new().rankrun(["-launcher", "fork", "-hosts", "a,b", "sh", "-c", &script]).run();
    assert_eq!(job.success().stdout, "twice\ntwice\n");
}

#[test]
fn a_wrapper_that_closes_the_socket_is_sent_to_the_port() {
    for library in ["mpich-3.4.3", "mpich-5.0.2"] {
        let Some(mpi) = Mpi::find(library) else { return };
        let script = format!(r#"[ -z "$PMI_FD" ] || eval "exec $PMI_FD>&-"; {}"#, mpi.build("hello.c", &[]));
        let sandbox = Sandbox::new();
        let run = |options: &[&str]| sandbox.rankrun(options).args(["bash", "-c", &script]).envs(mpi.env()).run();
        run(&["-n", "2"]).exits(15).stderr_has("Try -pmi-port");
        run(&["-n", "2", "-pmi-port"]).success().stdout_has("rank 1 of 2, 2 on this node");
    }
}

/// Debian's installer writes such a line, and MPICH's ch3 device would hand that address to other hosts.
#[test]
fn a_host_may_know_its_own_name_as_loopback() {
    let Some(cluster) = Cluster::with_namespaces(2) else { return };
    for host in 0..=2 {
        let shared = cluster.on(host, "cat").arg("/etc/hosts").run().success().stdout;
        let own = format!("node{host}");
        let others: Vec<_> = shared.lines().filter(|line| !line.ends_with(&own)).collect();
        let file = cluster.host_file(host, "hosts");
        fs::write(&file, format!("127.0.1.1 {own}\n{}\n", others.join("\n"))).unwrap();
        cluster.on(host, "mount").args(["--bind", &file, "/etc/hosts"]).run().success();
    }
    for library in ["mpich-3.2.1", "mpich", "mpich-5.0.2", "openmpi-5"] {
        let Some(mpi) = Mpi::find(library) else { return };
        let job = cluster.rankrun(["-hosts", "node0,node1,node2", &mpi.build("neighbours.c", &[])]).envs(mpi.env());
        assert_eq!(super::lines(&job.run().success()), ["0: 0", "1: 1", "2: 2"], "{library}");
    }
}

//! Past the limits of docs/limits.md, the refusal is clear and costs the machine little.

use crate::support::{Cluster, Cmd, Process, RANKRUN, Sandbox, eventually};

/// With so little memory and processor time that trying the job would fail in another way.
fn confined(sandbox: &Sandbox, arguments: &str) -> Cmd {
    sandbox.shell(&format!("ulimit -v 1000000; ulimit -t 30; exec rankrun --dry-run {arguments}"))
}

#[test]
fn absurd_jobs_are_refused_in_one_line() {
    let sandbox = Sandbox::new();
    sandbox.write("segments", "p\n".repeat(20_000));
    sandbox.write("copies", format!("-genv A {}\n-n 1 ", "a".repeat(1 << 20)) + &"p\n".repeat(10_000));
    sandbox.write("words", "x ".repeat(1_100_000));
    sandbox.write("users", format!("n[1-1000000] user={}\n", "u".repeat(100_000)));
    for (arguments, problem) in [
        ("-n 2000000000 p", "-n 2000000000: that is more than the limit of 16777216"),
        ("-n 99999999999999999999999 p", "more than the limit of 16777216"),
        ("-n 16777216 p : -n 1 q", "16777217 ranks are more than the limit of 16777216"),
        ("-n 32769 p", "more than the limit of 32768 ranks on one machine"),
        ("-hosts a,b -rankmap '[[0]x4000000000]x4000000000' -n 16000000 p", "32768 ranks on one machine"),
        ("-hosts 'n[1-9999999999]' p", "-hosts n[1-9999999999]: that is more than the limit of 1048576 hosts"),
        ("-hosts 'r[1-9999]n[1-9999]' p", "more than the limit of 1048576 hosts"),
        ("-hosts a:9999999999 p", "more than the limit of 16777216"),
        ("-f users p", "users:1: a user name is longer than the limit of 255 bytes"),
        ("-f /dev/zero p", "cannot read the host file /dev/zero"),
        ("-configfile segments", "more than the limit of 16384 segments"),
        ("-configfile copies", "more than the limit of 256 MB"),
        ("-configfile words", "words:1: the file has more than the limit of 1048576 words"),
        ("-bind-to user:0-4000000000 p", "is not a list of CPUs"),
        ("-n 2 --stdin 0-4000000000 p", "the job has only ranks 0-1"),
    ] {
        let done = confined(&sandbox, arguments).run().exits(255).stderr_has(problem);
        assert_eq!(done.stderr.lines().count(), 1, "{done}");
    }
    let slurm = [("SLURM_JOB_NODELIST", "n[1-2]"), ("SLURM_TASKS_PER_NODE", "1(x9999999999)")];
    confined(&sandbox, "p").envs(slurm).run().exits(255).stderr_has("for at most 1048576 hosts");
}

#[test]
fn the_largest_real_jobs_are_within_the_limits() {
    let sandbox = Sandbox::new();
    confined(&sandbox, "-hosts 'n[1-160000]:48' p").run().success().stdout_has("7680000 ranks on 160000 hosts");
    sandbox.write("ensemble", (0..5000).map(|n| format!("-n 4 -env N {n} -host n{n} p\n")).collect::<String>());
    confined(&sandbox, "-configfile ensemble").run().success().stdout_has("20000 ranks on 5000 hosts");
}

#[test]
fn a_flood_on_the_pmi_socket_ends_the_job_and_names_its_rank() {
    let Some(cluster) = Cluster::start(2) else { return };
    let put = r#"v=$(printf %060000d 0); cat <&$PMI_FD >/dev/null & yes "cmd=put kvsname=k key=k value=$v""#;
    for (flood, problem) in [
        (put, "stored more than PMI allows (32 MB a rank"),
        (r"printf 'cmd=put '; yes | tr -d '\n'", "sent a PMI line of over 64 KB"),
        ("echo mcmd=spawn; yes arg1=$(printf %01000d 0)", "sent a spawn request of over 4 MB"),
        ("seq -f 'cmd=barrier_in group=0-1:%.0f' 99999", "opened more than 4096 barriers at once"),
    ] {
        let script = format!("[ $PMI_RANK = 1 ] && {{ {flood}; }} >&$PMI_FD; exec sleep 1000");
        let done = cluster.rankrun(["-hosts", &cluster.hosts(), "bash", "-c", &script]).run().failure();
        done.stderr_has(&format!("rank 1 on {}", cluster.host(2))).stderr_has(problem);
    }
    cluster.assert_nothing_left();
}

#[test]
fn a_rank_that_floods_and_never_reads_holds_up_no_other() {
    let sandbox = Sandbox::new();
    let ask = "read go; echo cmd=get_appnum >&$PMI_FD; head -n 1 <&$PMI_FD; kill $(cat flooder)";
    let flood = "yes cmd=get_maxes >&$PMI_FD & echo $! >flooder; echo flooding; wait";
    let mut job = sandbox.rankrun(["bash", "-c", ask, ":", "bash", "-c", flood]).start();
    job.wait_for("flooding");
    let flooder = sandbox.read("flooder").trim().parse().unwrap();
    let is_blocked = |process: Process| process.state == 'S' && process.command.starts_with("yes");
    eventually("the flood is held back", || Process::read(flooder).is_some_and(is_blocked));
    job.send("go\n");
    job.finish().success().stdout_has("cmd=appnum rc=0 appnum=0");
}

#[test]
fn clients_are_turned_away_before_they_take_the_descriptors_that_the_job_needs() {
    let sandbox = Sandbox::new();
    let ranks = "-n 8 sh -c 'echo up; until [ -e go ]; do sleep 0.05; done; echo late >&2'";
    let mut job = sandbox.shell(&format!("ulimit -n 100; exec rankrun -errfile-pattern err.%r {ranks}")).start();
    job.wait_for_lines(8, "up");
    let follow = || sandbox.rankrun(["logs", "--follow", &job.pid().to_string()]);
    let mut clients = Vec::new();
    for _ in 0..4 {
        clients.push(follow().start());
        clients.last_mut().unwrap().wait_for("up");
    }
    follow().run().failure().stderr_has("no room for another client");
    sandbox.write("go", "");
    job.finish().success();
    assert_eq!(sandbox.read("err.7"), "late\n");
}

#[test]
fn a_limit_on_processes_is_named_wherever_it_strikes() {
    let Some(cluster) = Cluster::with_namespaces(2) else { return };
    // Root is exempt from the limit. It counts all processes of a user, so this test needs a user of its own.
    let uid = 100_000 + std::process::id();
    let prepare = format!(
        "install {RANKRUN} rankrun; chmod 755 ~ ~/..; chown -R {uid} ~/.ssh; echo me:x:{uid}:{uid}::$HOME:/bin/sh >>/etc/passwd"
    );
    cluster.shell(&prepare).run().success();
    for hosts in ["-hosts root@node1,root@node2", "-launcher fork -hosts a,b"] {
        let user = format!("setpriv --reuid={uid} --regid={uid} --clear-groups");
        let mut limits = 1..40;
        loop {
            let limit = limits.next().expect("some limit is high enough");
            let done = cluster.shell(&format!("exec {user} prlimit --nproc={limit} ./rankrun {hosts} true")).run();
            if done.code() == 0 {
                break;
            }
            // The report of a rank that cannot start names the limit, but does not know its value on that host.
            let expected =
                if done.stderr.starts_with("rankrun: rank ") { String::new() } else { format!(" is {limit}") };
            assert!(done.stderr.contains(&format!("ulimit -u{expected}")) && !done.stderr.contains("panic"), "{done}");
            cluster.assert_nothing_left();
        }
    }
}

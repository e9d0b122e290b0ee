//! Reaching hosts beyond the login itself: the launch tree, other launchers, and copies of our binary.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::support::{Cluster, Cmd, Mpi, RANKRUN, Sandbox, Signal, kill, need};

/// Prints the address that the proxy's login came from, and the one that it went to.
const WHO_CALLED: [&str; 3] = ["sh", "-c", "set -- $SSH_CONNECTION; echo $1 $3"];

/// How many hosts were reached from the login host itself.
fn reached_directly(cluster: &Cluster) -> usize {
    let job = cluster.rankrun(["--fanout", "2", "-hosts", &cluster.hosts()]).args(WHO_CALLED);
    let done = job.run().success();
    assert_eq!((done.sorted_lines().len(), &*done.stderr), (7, ""));
    done.stdout.lines().filter(|line| line.starts_with("10.77.0.1 ")).count()
}

#[test]
fn proxies_log_in_to_proxies_or_hand_them_back() {
    let Some(cluster) = Cluster::with_namespaces(7) else { return };
    assert_eq!(reached_directly(&cluster), 2);
    for host in 1..=7 {
        fs::remove_file(cluster.home(host) + "/.ssh/id_ed25519").unwrap();
    }
    assert_eq!(reached_directly(&cluster), 7);
    cluster.assert_nothing_left();
}

#[test]
fn an_mpi_job_runs_through_the_tree() {
    let (Some(cluster), Some(mpi)) = (Cluster::start(4), Mpi::find("mpich")) else { return };
    let job = cluster.rankrun(["--fanout", "1", "-hosts", &cluster.hosts(), &mpi.build("hello.c", &[])]);
    assert_eq!(job.envs(mpi.env()).run().success().sorted_lines().len(), 4);
}

#[test]
fn a_lost_inner_host_is_named_and_those_below_it_clean_up() {
    let Some(cluster) = Cluster::start(4) else { return };
    let script = "sleep 600 & echo rank $PMI_RANK proxy $PPID; wait";
    let mut job = cluster.rankrun(["--fanout", "1", "-hosts", &cluster.hosts(), "sh", "-c", script]).start();
    let lines = job.wait_for_lines(4, "proxy");
    kill(lines.iter().find_map(|line| line.strip_prefix("rank 1 proxy ")).unwrap().parse().unwrap(), Signal::SIGKILL);
    job.finish().failure().stderr_has(&format!("lost {}", cluster.host(2))).stderr_has("reached through it");
    cluster.assert_nothing_left();
}

#[test]
fn each_launcher_gets_its_own_command_line() {
    let sandbox = Sandbox::new();
    for (launcher, program, options, run) in [
        ("rsh", "rsh", "", r#"sh -c "$*""#),
        ("lsf", "blaunch", "", r#"sh -c "$*""#),
        ("sge", "qrsh", "-inherit -V ", r#"sh -c "$*""#),
        ("pbs", "pbs_tmrsh", "", r#""$@""#),
    ] {
        let script =
            format!("#!/bin/sh\nuntil [ $1 = far ]; do VIA=\"$VIA$1 \"; shift; done\nshift\nexport VIA\nexec {run}\n");
        sandbox.script(&format!("../bin/{program}"), &script);
        let job = sandbox.rankrun(["-launcher", launcher, "-hosts", "far", "sh", "-c", r#"echo "$VIA""#]);
        let done = job.env("HYDRA_LAUNCHER_EXTRA_ARGS", "-extra").run().success();
        assert_eq!(done.stdout, format!("{options}-extra \n"), "{launcher}");
    }
}

#[test]
fn a_launcher_that_fails_is_quoted_once() {
    let sandbox = Sandbox::new();
    let failure =
        |program: &str| sandbox.rankrun(["-launcher-exec", program, "-hosts", "a1,a2", "true"]).run().exits(255);
    sandbox.script("hop", "#!/bin/sh\necho 'no slots left' >&2\nexit 1\n");
    insta::assert_snapshot!(failure("./hop").stderr, @"");
    insta::assert_snapshot!(failure("./absent").stderr, @"");
}

#[test]
fn a_terminal_from_ssh_is_refused() {
    let Some(cluster) = Cluster::start(1) else { return };
    let job = cluster.rankrun(["-hosts", cluster.host(1), "true"]).env("HYDRA_LAUNCHER_EXTRA_ARGS", "-tt");
    job.run().exits(255).stderr_has("Remove -t");
}

/// A job that prints the binary of host 1's proxy.
fn which_binary(cluster: &Cluster) -> Cmd {
    cluster.rankrun(["-hosts", cluster.host(1), "sh", "-c", "readlink /proc/$PPID/exe"])
}

/// Host 1 sees `stand_in` where the launcher has its binary.
fn replace_binary(cluster: &Cluster, stand_in: &str) {
    cluster.on(1, "mount").args(["--bind", stand_in, RANKRUN]).run().success();
}

fn mount(cluster: &Cluster, options: &str, directory: &str) {
    fs::create_dir_all(directory).unwrap();
    cluster.on(1, "mount").args(["-t", "tmpfs", "-o", options, "tmpfs", directory]).run().success();
}

#[test]
fn jobs_that_start_together_share_one_private_copy() {
    let Some(cluster) = Cluster::with_namespaces(1) else { return };
    replace_binary(&cluster, "/dev/null");
    let jobs: Vec<_> = (0..3).map(|_| which_binary(&cluster).start()).collect();
    let cache = cluster.home(1) + "/.cache/rankrun";
    for job in jobs {
        assert_eq!(job.finish().success().stdout_has(&cache).stderr, "");
    }
    let copies: Vec<_> = fs::read_dir(&cache).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(copies.len() == 1 && fs::read(&copies[0]).unwrap() == fs::read(RANKRUN).unwrap(), "{copies:?}");
    assert_eq!(fs::metadata(&cache).unwrap().permissions().mode() & 0o777, 0o700);
    assert!(!which_binary(&cluster).env("RANKRUN_LOG", "debug").run().success().stderr.contains("sending a copy"));
}

#[test]
fn another_build_or_a_damaged_copy_is_replaced() {
    let (Some(cluster), Some(_)) = (Cluster::with_namespaces(1), need("objcopy", "binutils")) else { return };
    cluster.command("objcopy").args(["-S", "-R", ".note.gnu.build-id", RANKRUN, "other"]).run().success();
    replace_binary(&cluster, &cluster.path("other"));
    let forbidden = which_binary(&cluster).env("RANKRUN_NO_SELF_COPY", "1").run().exits(255);
    insta::assert_snapshot!(forbidden.stderr, @"");

    let copy = which_binary(&cluster).run().success().stdout;
    assert!(copy.contains("/.cache/rankrun/"));
    cluster.assert_nothing_left();
    fs::write(copy.trim(), b"\x7fELF").unwrap();
    let done = which_binary(&cluster).run().success();
    assert_eq!((done.stdout, &*done.stderr), (copy, ""));
}

#[test]
fn a_full_noexec_or_foreign_directory_is_passed_over_or_named() {
    let Some(cluster) = Cluster::with_namespaces(1) else { return };
    replace_binary(&cluster, "/dev/null");
    mount(&cluster, "size=64k", &(cluster.home(1) + "/.cache"));
    mount(&cluster, "noexec", &cluster.host_file(1, "tmp"));
    mount(&cluster, "rw", "/var/tmp");
    let on_host = |script: &str| cluster.on(1, "sh").args(["-c", script]).run().success().stdout;
    on_host("mkdir /var/tmp/rankrun-bin-root && chown nobody /var/tmp/rankrun-bin-root");
    let refusal = which_binary(&cluster).run().exits(255).stderr.replace(&cluster.host_file(1, ""), "/");
    insta::assert_snapshot!(refusal, @"");
    assert_eq!(on_host("find ~/.cache $TMPDIR /var/tmp -type f"), "");

    on_host("rmdir /var/tmp/rankrun-bin-root");
    which_binary(&cluster).run().success().stdout_has("/var/tmp/rankrun-bin-root/rankrun-");
}

/// A job on a host that has no rankrun, and whose `tool` is `script`.
fn job_with_odd_tool(tool: &str, script: &str) -> String {
    let sandbox = Sandbox::new();
    sandbox.script(&format!("far/{tool}"), &format!("#!/bin/sh\n{script}\n"));
    sandbox.script("hop", "#!/bin/sh\nPATH=$PWD/far:/usr/bin:/bin exec sh -c \"$3\"\n");
    sandbox.rankrun(["-hybrid-hosts", "-launcher-exec", "./hop", "-hosts", "far", "true"]).run().exits(255).stderr
}

#[test]
fn another_architecture_is_named() {
    assert!(job_with_odd_tool("uname", "echo Linux riscv64").contains("the host is Linux riscv64, and this rankrun"));
}

#[test]
fn a_copy_with_the_wrong_hash_is_never_run() {
    assert!(job_with_odd_tool("head", r#"/usr/bin/head "$@"; echo extra"#).contains("the copy arrived damaged"));
}

#[test]
fn a_binary_that_was_removed_still_starts_proxies() {
    let sandbox = Sandbox::new();
    let script =
        r#"cp "$(command -v rankrun)" gone; exec 7<gone; rm gone; /dev/fd/7 -launcher fork -hosts a,b,c echo up"#;
    assert_eq!(sandbox.shell(script).run().success().stdout, "up\n".repeat(3));
}

#[test]
fn any_words_and_a_huge_environment_reach_a_remote_rank() {
    use std::ffi::OsStr;
    use std::os::unix::ffi::OsStrExt;
    let Some(cluster) = Cluster::start(1) else { return };
    let odd = OsStr::from_bytes(b"a b'\"$c\\\n!\xff");
    let directory = std::path::Path::new(&cluster.dir()).join(odd);
    fs::create_dir(&directory).unwrap();
    let script = r#"[ "$1" = "$ODD" ] && [ "${PWD##*/}" = "$ODD" ] && echo $# ${#BIG} $V4999"#;
    let job = cluster.rankrun(["-hosts", cluster.host(1), "sh", "-c", script, "sh"]).arg(odd).current_dir(directory);
    let job = job.args((1..20_000).map(|n| n.to_string())).env("ODD", odd).env("BIG", "x".repeat(120_000));
    let done = job.envs((0..5000).map(|n| (format!("V{n}"), n.to_string()))).run().success();
    assert_eq!(done.stdout, "20000 120000 4999\n");
}

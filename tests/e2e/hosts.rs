//! Reaching hosts beyond the login itself: other launchers, the site's file, and copies of our binary.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::support::{Cluster, Cmd, RANKRUN, Sandbox, need};

#[test]
fn a_launcher_that_fails_is_quoted_once() {
    let sandbox = Sandbox::new();
    let failure =
        |program: &str| sandbox.rankrun(["-launcher-exec", program, "-hosts", "a1,a2", "true"]).run().exits(255);
    sandbox.script("hop", "#!/bin/sh\necho 'no slots left' >&2\nexit 1\n");
    insta::assert_snapshot!(failure("./hop").stderr, @r"
    rankrun: cannot start on a[1-2]: the proxy did not start (exit status: 1): no slots left
      That comes from the launcher command or the login. Check the host list, HYDRA_LAUNCHER_EXTRA_ARGS and start-up files.
    ");
    insta::assert_snapshot!(failure("./absent").stderr, @r"
    rankrun: cannot start on a[1-2]: cannot run ./absent: No such file or directory
      Install it, or choose another way to reach hosts with -launcher or -launcher-exec.
    ");
}

#[test]
fn ctrl_c_reaches_the_ranks_and_spares_the_launcher_command() {
    let Some(cluster) = Cluster::start(2) else { return };
    let script = "trap 'echo caught; exit 7' INT; echo started; while :; do sleep 0.1; done";
    let job = cluster.rankrun(["-launcher-exec", "ssh", "-hosts", &cluster.hosts(), "sh", "-c", script]);
    let mut job = job.start_on_terminal();
    job.wait_for_lines(2, "started");
    job.send("\x03");
    job.wait_for_lines(2, "caught");
    job.finish().exits(7);
    cluster.assert_nothing_left();
}

#[test]
fn a_terminal_from_ssh_is_refused() {
    // An sshd that is not root's cannot hand out a terminal.
    let Some(cluster) = Cluster::with_namespaces(1) else { return };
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
        let done = job.finish().success().stdout_has(&cache);
        assert!(done.stderr.is_empty() && !done.stdout.contains("(deleted)"), "{}{}", done.stdout, done.stderr);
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
    insta::assert_snapshot!(forbidden.stderr, @r"
    rankrun: cannot start on node1: its rankrun is another build, and copying is turned off
      Install this build of rankrun there, at the same path or on the PATH.
    ");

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
    insta::assert_snapshot!(refusal, @r"
    rankrun: cannot start on node1: no directory can hold a copy of rankrun (/home/.cache/rankrun: No space left on device; /tmp/rankrun-bin-root: it is mounted noexec; /var/tmp/rankrun-bin-root: it belongs to another user)
      Install this build of rankrun there, at the same path or on the PATH, or point XDG_CACHE_HOME there at a directory with room that allows programs.
    ");
    assert_eq!(on_host("find ~/.cache $TMPDIR /var/tmp -type f"), "");

    on_host("rmdir /var/tmp/rankrun-bin-root");
    which_binary(&cluster).run().success().stdout_has("/var/tmp/rankrun-bin-root/rankrun-");
}

#[test]
fn a_proxy_that_is_a_copy_does_not_trust_its_own_path_on_the_next_host() {
    let Some(cluster) = Cluster::with_namespaces(2) else { return };
    replace_binary(&cluster, "/dev/null");
    let copy = which_binary(&cluster).run().success().stdout;
    let namesake = cluster.script("namesake", "#!/bin/sh\ntouch $CLUSTER/work/ran\n");
    cluster.on(2, "mount").args(["--bind", &namesake, copy.trim()]).run().success();
    cluster.rankrun(["--fanout", "1", "-hosts", "node1,node2", "true"]).run().success();
    assert!(!fs::exists(cluster.path("ran")).unwrap());
}

/// Gives one host an `/etc/rankrun.conf`, in a copy of `/etc` that only it sees.
fn configure_site(cluster: &Cluster, host: usize, options: &str) {
    let script = format!("cp -a /etc etc{host}; echo '{options}' >etc{host}/rankrun.conf; mount --bind etc{host} /etc");
    cluster.on(host, "sh").args(["-ec", &script]).run().success();
}

#[test]
fn the_site_file_of_either_host_turns_off_daemons_and_copies() {
    let Some(cluster) = Cluster::with_namespaces(2) else { return };
    let copying = |host| cluster.rankrun(["-hybrid-hosts", "-hosts", host, "true"]).env("RANKRUN_NO_SELF_COPY", "0");
    let starting = |host| cluster.rankrun(["daemon", "start", "-hosts", host]).env("RANKRUN_NO_DAEMONS", "0");
    for (configured, target) in [(1, "node1"), (0, "node2")] {
        configure_site(&cluster, configured, "-l --no-daemons --no-self-copy");
        copying(target).run().exits(255).stderr_has("copying is turned off");
        starting(target).run().failure().stderr_has("daemons are turned off");
    }
    let done = cluster.rankrun(["-launcher", "quic", "-hosts", "node2", "hostname"]).run().success();
    assert_eq!(done.stderr_has("-launcher quic is ignored").stdout, "[0] node2\n");
    cluster.assert_nothing_left();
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

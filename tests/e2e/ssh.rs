//! Built-in SSH against real servers: it does what the user's `ssh` would, or leaves the host to it.

use crate::support::{Cluster, Cmd, Finished, Signal, eventually, kill, need};

/// The size of what `BULK` prints.
const BULK_BYTES: usize = 6_888_896;
const BULK: [&str; 2] = ["seq", "1000000"];

#[derive(Debug, PartialEq)]
enum Client {
    BuiltIn,
    System,
}

fn job(cluster: &Cluster, command: &[&str]) -> Cmd {
    cluster.rankrun(["-hosts", &cluster.hosts()]).args(command).env("RANKRUN_LOG", "rankrun_link::transport=debug")
}

/// Runs a job that must succeed, and tells which client carried it.
#[track_caller]
fn client(command: Cmd) -> Client {
    let done = command.arg("true").run().success();
    match (done.stderr.contains("logged in with built-in SSH"), done.stderr.contains("using the system's ssh")) {
        (true, false) => Client::BuiltIn,
        (false, true) => Client::System,
        _ => panic!("no single client: {}", done.stderr),
    }
}

#[track_caller]
fn refused(cluster: &Cluster) -> String {
    let done = cluster.rankrun(["-hosts", &cluster.hosts(), "touch", "ran"]).run().exits(255);
    assert!(!std::path::Path::new(&cluster.path("ran")).exists());
    cluster.normalise(&done.stderr)
}

/// Runs a script in the login host's `~/.ssh`. `$HOST_KEY` is every host's public key.
#[track_caller]
pub fn in_dot_ssh(cluster: &Cluster, script: &str) -> Finished {
    let script = format!(r#"set -e; cd ~/.ssh; HOST_KEY=$(cat "$CLUSTER/host_key.pub"); {script}"#);
    cluster.shell(&script).env("HOST", cluster.host(1)).env("REMOTE", cluster.home(1)).run().success()
}

/// Puts `lines` first in a file, where they win.
fn prepend(cluster: &Cluster, file: &str, lines: &str) {
    cluster.write(file, format!("{lines}\n{}", std::fs::read_to_string(file).unwrap_or_default()));
}

pub fn configure_client(cluster: &Cluster, lines: &str) {
    prepend(cluster, &format!("{}/.ssh/config", cluster.home(0)), &format!("{lines}\nHost *"));
}

pub fn configure_server(cluster: &Cluster, host: usize, lines: &str) {
    prepend(cluster, &cluster.host_file(host, "sshd_config"), lines);
    let starts = || cluster.read(&cluster.host_file(host, "log")).matches("Server listening on").count();
    let before = starts();
    kill(cluster.read(&cluster.host_file(host, "pid")).trim().parse().unwrap(), Signal::SIGHUP);
    eventually("sshd listens again", || starts() > before);
}

fn server_log(cluster: &Cluster) -> String {
    cluster.read(&cluster.host_file(1, "log"))
}

#[test]
fn a_plain_job_asks_ssh_once_and_starts_no_client() {
    let Some(cluster) = Cluster::start(3) else { return };
    let done = job(&cluster, &["true"]).run().success();
    assert_eq!(done.stderr.matches("logged in with built-in SSH").count(), 3);
    assert_eq!(done.stderr.matches("asking ssh -G").count(), 1);
    cluster.assert_nothing_left();
}

#[test]
fn each_host_gets_its_own_settings() {
    let Some(cluster) = Cluster::with_namespaces(3) else { return };
    configure_client(&cluster, "Host third\n HostName node3\nHost node2\n HostName node1");
    let done = cluster.rankrun(["-l", "-hosts", "node1,node2,third,node3", "hostname"]).run().success();
    assert_eq!(done.sorted_lines(), ["[0] node1", "[1] node1", "[2] node3", "[3] node3"]);
}

#[test]
fn known_hosts_may_be_hashed_wild_or_certified() {
    let Some(cluster) = Cluster::start(1) else { return };
    for script in ["ssh-keygen -H -f known_hosts", r#"echo "?*,!other $HOST_KEY" >known_hosts"#] {
        in_dot_ssh(&cluster, script);
        assert_eq!(client(job(&cluster, &[])), Client::BuiltIn, "{script}");
    }
    in_dot_ssh(
        &cluster,
        r#"ssh-keygen -q -t ecdsa -N '' -f ca; ssh-keygen -s ca -I host -h -n "$HOST" "$CLUSTER/host_key.pub"
           echo "@cert-authority * $(cat ca.pub)" >known_hosts"#,
    );
    configure_server(&cluster, 1, &format!("HostCertificate {}", cluster.path("../host_key-cert.pub")));
    assert_eq!(client(job(&cluster, &[])), Client::BuiltIn);
}

#[test]
fn an_unknown_changed_or_revoked_host_key_stops_the_job() {
    let Some(cluster) = Cluster::start(1) else { return };
    in_dot_ssh(&cluster, r#"echo "@revoked * $HOST_KEY" >>known_hosts"#);
    insta::assert_snapshot!(refused(&cluster), @r"
    rankrun: cannot start on node1: the host key is revoked
      Do not use the host until its administrator replaces the key.
    ");
    in_dot_ssh(&cluster, r#"echo "* $(cat id_ed25519.pub)" >known_hosts"#);
    insta::assert_snapshot!(refused(&cluster), @r"
    rankrun: cannot start on node1: the host key has changed
      Ask the administrator why. If the change is genuine, run `ssh-keygen -R HOST`, then `ssh HOST true`.
    ");
    in_dot_ssh(&cluster, ": >known_hosts");
    insta::assert_snapshot!(refused(&cluster), @r"
    rankrun: cannot start on node1: the host key is not known
      Run `ssh HOST true` once and check the fingerprint, or add the key to ~/.ssh/known_hosts.
    ");
    assert!(!server_log(&cluster).contains("Accepted"));
    cluster.assert_nothing_left();
}

#[test]
fn a_new_host_key_is_accepted_aloud_if_the_user_says_so() {
    let Some(cluster) = Cluster::start(1) else { return };
    in_dot_ssh(&cluster, ": >known_hosts");
    configure_client(&cluster, "StrictHostKeyChecking accept-new");
    cluster.rankrun(["-hosts", cluster.host(1), "true"]).run().success().stderr_has("Permanently added");
    assert_eq!(client(job(&cluster, &[])), Client::BuiltIn);

    in_dot_ssh(&cluster, ": >known_hosts");
    let findings = cluster.rankrun(["doctor", "-hosts", cluster.host(1)]).run().stdout;
    assert!(findings.lines().any(|line| line.split_whitespace().take(2).eq(["login", "ok"])), "{findings}");
}

#[test]
fn an_error_of_ssh_is_reported_by_its_first_complaint() {
    let Some(cluster) = Cluster::with_namespaces(1) else { return };
    let job = cluster.rankrun(["-hosts", "node1", "true"]);
    let done = job.clone().env("HYDRA_LAUNCHER_EXTRA_ARGS", "-Z").run().exits(255).stderr_has("unknown option -- Z");
    assert!(!done.stderr.contains("[-"), "{done}");
    // Slurm sets this for its own sake.
    job.env("HYDRA_LAUNCHER_EXTRA_ARGS", "--external-launcher").run().success();

    in_dot_ssh(&cluster, "chmod 644 id_ed25519");
    assert!(refused(&cluster).contains(r#"id_ed25519": bad permissions"#));
    configure_client(&cluster, "Host node1\nProxyJump gate");
    assert!(refused(&cluster).contains("Could not resolve hostname gate"));
    configure_client(&cluster, "ProxyJump gate");
    assert!(refused(&cluster).contains("jumphost loop via gate"));
    configure_client(&cluster, "Prot 22");
    assert!(refused(&cluster).contains("line 1: Bad configuration option: prot"));
}

#[test]
fn on_a_terminal_ssh_asks_its_questions() {
    let Some(cluster) = Cluster::start(1) else { return };
    in_dot_ssh(&cluster, ": >known_hosts; ssh-keygen -p -a 1 -P '' -N secret -f id_ed25519");
    let script = "trap 'echo caught; exit' INT; echo started; while :; do sleep 1; done";
    let mut job = cluster.rankrun(["-hosts", cluster.host(1), "sh", "-c", script]).start_on_terminal();
    job.wait_for("continue connecting");
    job.send("yes\n");
    job.wait_for("passphrase");
    job.send("secret\n");
    job.wait_for("started");
    // This `ssh` shares our terminal, and Ctrl-C must not take the link with it.
    job.send("\x03");
    job.wait_for("caught");
    job.finish();
    cluster.assert_nothing_left();
}

#[test]
fn keys_of_each_type_and_certificates_log_in() {
    let Some(cluster) = Cluster::start(1) else { return };
    configure_client(&cluster, &format!("IdentityFile {}/.ssh/key", cluster.home(0)));
    for options in ["-t ecdsa", "-t rsa -b 2048", "-t rsa -b 2048 -m PEM"] {
        let make = format!("rm -f key; ssh-keygen -q {options} -N '' -f key");
        in_dot_ssh(&cluster, &format!(r#"{make}; cp key.pub "$REMOTE/.ssh/authorized_keys""#));
        assert_eq!(client(job(&cluster, &[])), Client::BuiltIn, "{options}");
    }
    in_dot_ssh(
        &cluster,
        r#"ssh-keygen -s id_ed25519 -I me -n "$(id -un)" key.pub
           echo "cert-authority $(cat id_ed25519.pub)" >"$REMOTE/.ssh/authorized_keys""#,
    );
    assert_eq!(client(job(&cluster, &[])), Client::BuiltIn);
    assert!(server_log(&cluster).contains("RSA-CERT"));
}

#[test]
fn the_agent_signs_for_keys_and_certificates() {
    let Some(cluster) = Cluster::start(1) else { return };
    let socket = cluster.path("agent");
    let mut agent = cluster.command("ssh-agent").args(["-D", "-a", &socket]).start();
    agent.wait_for("SSH_AUTH_SOCK");
    let with_agent = |script: &str| in_dot_ssh(&cluster, &format!("export SSH_AUTH_SOCK={socket}; {script}"));
    with_agent("ssh-keygen -q -t ecdsa -N '' -f wrong; ssh-add wrong id_ed25519; rm id_ed25519");
    assert_eq!(client(job(&cluster, &[]).env("SSH_AUTH_SOCK", &socket)), Client::BuiltIn);

    // A certificate on disk, whose key only the agent has.
    with_agent(
        r#"ssh-keygen -s wrong -I me -n "$(id -un)" id_ed25519.pub
           echo "cert-authority $(cat wrong.pub)" >"$REMOTE/.ssh/authorized_keys""#,
    );
    configure_client(&cluster, &format!("IdentityAgent {socket}"));
    assert_eq!(client(job(&cluster, &[])), Client::BuiltIn);
}

#[test]
fn a_refused_key_gets_its_remedy() {
    let Some(cluster) = Cluster::start(1) else { return };
    in_dot_ssh(&cluster, r#": >"$REMOTE/.ssh/authorized_keys""#);
    insta::assert_snapshot!(refused(&cluster), @r"
    rankrun: cannot start on node1: the SSH login was refused
      Check the user name. Load your key with `ssh-add`, or install it with `ssh-copy-id HOST`.
    ");
    configure_client(&cluster, "LogLevel QUIET");
    assert!(refused(&cluster).contains("the SSH login was refused"));
}

#[test]
fn a_jump_host_is_left_to_the_system_ssh() {
    let Some(cluster) = Cluster::start(2) else { return };
    configure_client(&cluster, &format!("Host {}\n ProxyJump {}", cluster.host(2), cluster.host(1)));
    let command = cluster.rankrun(["-hosts", cluster.host(2)]).env("RANKRUN_LOG", "debug");
    assert_eq!(client(command), Client::System);
    assert!(server_log(&cluster).contains("Accepted publickey"));
    assert!(!cluster.read(&cluster.host_file(2, "log")).contains("Connection closed"), "we dialled past the jump host");
    cluster.assert_nothing_left();
}

#[test]
fn a_site_script_named_ssh_is_used() {
    let Some(cluster) = Cluster::start(1) else { return };
    let script = format!("#!/bin/sh\necho \"$1 $2\" >{}\nPATH=${{PATH#*:}} exec ssh \"$@\"\n", cluster.path("called"));
    cluster.script("site/ssh", &script);
    cluster.shell(&format!("PATH=$PWD/site:$PATH rankrun -hosts {} true", cluster.host(1))).run().success();
    assert_eq!(cluster.read("called"), format!("-x {}\n", cluster.host(1)));
}

#[test]
fn configured_algorithms_are_honoured() {
    let Some(cluster) = Cluster::start(1) else { return };
    configure_server(&cluster, 1, "LogLevel DEBUG1");
    configure_client(&cluster, "KexAlgorithms ecdh-sha2-nistp384,curve25519-sha256\nCiphers aes128-ctr");
    assert_eq!(client(job(&cluster, &[])), Client::BuiltIn);
    let log = server_log(&cluster);
    assert!(log.contains("kex: algorithm: ecdh-sha2-nistp384") && log.contains("cipher: aes128-ctr"), "{log}");

    configure_client(&cluster, "KexAlgorithms sntrup761x25519-sha512@openssh.com,curve25519-sha256");
    assert_eq!(client(job(&cluster, &[])), Client::System);
    assert!(server_log(&cluster).contains("kex: algorithm: sntrup761"));
}

#[test]
fn a_job_survives_rekeying_and_keep_alives() {
    let Some(cluster) = Cluster::start(1) else { return };
    configure_server(&cluster, 1, "LogLevel DEBUG1\nRekeyLimit 200K\nClientAliveInterval 1\nClientAliveCountMax 2");
    configure_client(&cluster, "RekeyLimit 300K");
    let script = format!("{}; cat; sleep 4", BULK.join(" "));
    let done = job(&cluster, &["sh", "-c", &script]).run_with_input(vec![b'\n'; 3 << 20]).success();
    assert!(done.stderr.contains("logged in with built-in SSH"));
    assert_eq!(done.stdout.len(), BULK_BYTES + (3 << 20));
    assert!(server_log(&cluster).matches("SSH2_MSG_NEWKEYS received").count() > 5);
}

#[test]
fn a_job_that_is_stopped_answers_keep_alives() {
    let Some(cluster) = Cluster::start(1) else { return };
    configure_server(&cluster, 1, "LogLevel DEBUG1\nClientAliveInterval 1\nClientAliveCountMax 3");
    let mut running = job(&cluster, &["sh", "-c", "echo ready; cat"]).start();
    running.wait_for("ready");
    let is_stopped = |name: &str| cluster.processes().iter().any(|p| p.command.contains(name) && p.state == 'T');
    running.signal(Signal::SIGTSTP);
    eventually("the launcher is stopped", || is_stopped("-hosts"));
    let answers = || server_log(&cluster).matches("for keepalive").count();
    let before = answers();
    eventually("more are answered than sshd would wait for", || answers() > before + 4);
    eventually("the launcher is stopped again", || is_stopped("-hosts"));
    running.signal(Signal::SIGCONT);
    running.send("awake\n");
    running.close_stdin();
    running.finish().success().stdout_has("awake").stderr_has("logged in with built-in SSH");
}

#[test]
fn a_server_with_one_session_for_each_login_takes_a_copy() {
    let Some(cluster) = Cluster::with_namespaces(1) else { return };
    configure_server(&cluster, 1, "MaxSessions 1");
    cluster.script("broken/rankrun", "#!/bin/sh\nexit 3\n");
    cluster.write(&format!("{}/.bashrc", cluster.home(1)), format!("PATH={}:$PATH\n", cluster.path("broken")));
    cluster.rankrun(["-hybrid-hosts", "-hosts", "node1", "hostname"]).run().success().stdout_has("node1");
}

#[test]
fn max_startups_slows_a_job_but_does_not_fail_it() {
    let Some(cluster) = Cluster::with_namespaces(1) else { return };
    // Of this keyword, the last line counts.
    let file = cluster.host_file(1, "sshd_config");
    cluster.write(&file, cluster.read(&file).replace("MaxStartups 200", ""));
    configure_server(&cluster, 1, "MaxStartups 1");
    configure_client(&cluster, "Host alias*\n HostName node1");
    let job = || cluster.rankrun(["-hosts", "alias[1-4]", "hostname"]);
    assert_eq!(job().run().success().stdout, "node1\n".repeat(4));
    assert_eq!(job().env("HYDRA_LAUNCHER_EXEC", "ssh").run().success().stdout, "node1\n".repeat(4));
    assert!(server_log(&cluster).contains("MaxStartups"));
}

#[test]
fn any_login_shell_and_any_greeting_will_do() {
    let shells = ["bash", "dash", "zsh", "tcsh", "fish"];
    let Some(cluster) = Cluster::with_namespaces(shells.len()) else { return };
    for (host, shell) in (1..).zip(shells) {
        let Some(path) = need(shell, shell) else { return };
        let passwd = cluster.host_file(host, "passwd");
        cluster.write(&passwd, cluster.read(&passwd).replacen("/bin/bash", &path, 1));
        for file in [".bashrc", ".zshenv", ".tcshrc", ".config/fish/config.fish"] {
            cluster.write(&format!("{}/{file}", cluster.home(host)), "printf Welcome\n");
        }
    }
    // The binary's path goes through those shells, and so does the script that takes a copy.
    let odd = "it's $a \"b\" \\\\ !c\nd é";
    let install = cluster.shell(r#"mkdir "$ODD"; cp "$(command -v rankrun)" "$ODD""#).env("ODD", odd);
    install.run().success();
    let job = |options: &[&str]| {
        let command = cluster.command(cluster.path(&format!("{odd}/rankrun"))).args(options);
        let done = command.args(["-hosts", &cluster.hosts(), "echo", "data"]).run().success();
        assert_eq!(done.stdout, "data\n".repeat(shells.len()));
        assert_eq!(done.stderr.matches("Welcome").count(), shells.len() - 1, "{}", done.stderr);
        (1..=shells.len()).filter(|&host| std::fs::exists(cluster.home(host) + "/.cache/rankrun").unwrap()).count()
    };
    assert_eq!(job(&[]), 0);
    assert_eq!(job(&["-hybrid-hosts"]), shells.len());
}

#[test]
fn hosts_that_do_not_answer_are_named() {
    let Some(cluster) = Cluster::with_namespaces(3) else { return };
    let failure = |hosts: &str| cluster.rankrun(["-hosts", hosts, "echo", "ran"]).run().exits(255);
    insta::assert_snapshot!(failure("node1,nodee2").stderr, @r"
    rankrun: cannot start on nodee2: the host name does not resolve
      Check its spelling in the host list.
    ");
    configure_client(&cluster, "Host node2\n Port 2222");
    insta::assert_snapshot!(failure("node1,node2").stderr, @r"
    rankrun: cannot start on node2: the connection was refused
      Check that sshd runs there, and on which port.
    ");
    cluster.cut(3);
    let done = failure("node1,node3").stderr_has("waiting for");
    assert_eq!(done.stdout, "");
    insta::assert_snapshot!(done.stderr, @r"
    rankrun: cannot start on node3: the host cannot be reached
      Check that it is up and on the network, or leave it out of the host list.
    ");
    cluster.assert_nothing_left();
}

#[test]
fn the_launcher_is_never_called_back() {
    let Some(cluster) = Cluster::with_namespaces(1) else { return };
    let Some(()) = cluster.firewall(0, "tcp flags & (syn | ack) == syn drop; meta l4proto udp drop") else { return };
    let hosts = cluster.write("hosts", "127.0.1.1 node0 node1\n");
    cluster.on(1, "mount").args(["--bind", &hosts, "/etc/hosts"]).run().success();

    let mut job = cluster.rankrun(["-hosts", "node1", "sh", "-c", "hostname; cat"]).start();
    job.wait_for("node1");
    let listeners = cluster.command("ss").args(["-Hlntup"]).run().success();
    assert!(!listeners.stdout.contains("rankrun"), "{}", listeners.stdout);
    job.close_stdin();
    job.finish().success();
}

#[test]
fn a_killed_ssh_client_ends_the_job_and_names_its_host() {
    let Some(cluster) = Cluster::start(2) else { return };
    let mut job = cluster.rankrun(["-launcher-exec", "ssh", "-hosts", &cluster.hosts()]);
    job = job.args(["sh", "-c", "echo up; exec sleep 600"]);
    let mut job = job.start();
    job.wait_for_lines(2, "up");
    let to_second = format!(" {} sh -c", cluster.host(2));
    kill(cluster.processes().iter().find(|process| process.command.contains(&to_second)).unwrap().pid, Signal::SIGKILL);
    job.finish().failure().stderr_has(cluster.host(2));
    cluster.assert_nothing_left();
}

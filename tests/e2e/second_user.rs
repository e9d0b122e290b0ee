//! Two ordinary users on one machine, who exist only as numbers in the cluster's namespaces.

use crate::support::{Cluster, Cmd, RANKRUN, need};

const ANN: u32 = 4001;
const BOB: u32 = 4002;

/// Prints what the abstract socket in its argument says first.
const LISTEN: &str = "import socket, sys
s = socket.socket(socket.AF_UNIX)
s.connect('\\0' + sys.argv[1])
print(len(s.recv(99)))";

/// A script in the user's own home, with a `TMPDIR` that both share.
fn as_user(cluster: &Cluster, uid: u32, script: &str) -> Cmd {
    let home = cluster.path(&uid.to_string());
    let ids = [format!("--reuid={uid}"), format!("--regid={uid}"), "--clear-groups".into()];
    let command = cluster.command("setpriv").args(ids).args(["sh", "-c", script]).current_dir(&home);
    let path = format!("{}:/usr/bin:/bin", cluster.path("bin"));
    let variables = [("HOME", home), ("TMPDIR", cluster.path("tmp")), ("USER", uid.to_string()), ("PATH", path)];
    command.envs(variables).env_remove("XDG_RUNTIME_DIR")
}

#[test]
fn everything_works_for_one_user_and_nothing_of_it_for_another() {
    let Some(cluster) = Cluster::with_namespaces(1) else { return };
    let Some(_) = need("python3", "python3").and(need("gdb", "gdb")) else { return };
    // The homes are open, so that only rankrun's own modes keep the other user out.
    let prepare = format!(
        "install -D {RANKRUN} bin/rankrun; install -d -m 1777 tmp; for u in {ANN} {BOB}; do install -d -o $u $u; done"
    );
    cluster.shell(&prepare).run().success();
    cluster.write("listen.py", LISTEN);
    // A host without the binary, which therefore gets a copy.
    let hop = cluster.script("hop", "#!/bin/sh\nshift $(($# - 1))\nPATH=/usr/bin:/bin exec sh -c \"$1\"\n");
    let start = format!("umask 0; rankrun daemon start -launcher-exec {hop} -hybrid-hosts -hosts far");
    let ann = |script: &str| as_user(&cluster, ANN, script);
    let bob = |script: &str| as_user(&cluster, BOB, script);

    ann(&start).run().success();
    let mut job = ann("umask 0; exec rankrun -launcher quic -hosts far --stage ../hop sh -c 'id -u; exec cat'").start();
    job.wait_for("4001\n");
    let pid = job.pid();
    ann(&format!("rankrun logs {pid}")).run().success().stdout_has("4001");
    ann(&format!("rankrun stacks {pid}")).run().success().stdout_has("read");
    ann(&format!("rankrun debug {pid}")).run_with_input("backtrace\n").success().stdout_has("read");

    assert!(!bob("rankrun jobs").run().stdout.contains(&pid.to_string()));
    for command in ["jobs", "logs", "stacks", "debug"] {
        bob(&format!("rankrun {command} {pid}")).run().failure().stderr_has("no job");
    }
    let listen = format!("python3 ../listen.py $(grep -om1 'rankrun/{ANN}/.*' /proc/net/unix)");
    assert_ne!(ann(&listen).run().success().stdout, "0\n");
    assert_eq!(bob(&listen).run().success().stdout, "0\n");
    let within_reach = format!("find ../{ANN} ../tmp -user {ANN} ! -type d '(' -readable -o -writable ')'");
    assert_eq!(bob(&within_reach).run().stdout, "");
    ann("ls .cache/rankrun/rankrun-* .local/state/rankrun/user.key ../tmp/rankrun-*/stage/hop").run().success();

    // He has a daemon of his own beside hers, and her record of hosts gets him nowhere.
    bob(&start).run().success();
    bob("rankrun -launcher quic -hosts far id -u").run().success().stdout_has("4002");
    bob("rankrun daemon stop").run().success();
    cluster.shell(&format!("cat {ANN}/.local/state/rankrun/hosts >{BOB}/.local/state/rankrun/hosts")).run().success();
    for attempt in ["rankrun -launcher quic -hosts far id", "rankrun daemon status", "rankrun daemon stop"] {
        bob(attempt).run().failure().stderr_has("does not accept your key");
    }

    job.close_stdin();
    assert_eq!(job.finish().success().stderr, "");
    ann("rankrun daemon stop").run().success();
    cluster.assert_nothing_left();
}

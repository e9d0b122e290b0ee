//! Jobs of a real Grid Engine, which `tests/gridengine` starts in the cluster's namespaces.

use std::path::Path;

use crate::support::{Cluster, Cmd, Mpi, Process, RANKRUN, cache, eventually, skip};

struct Grid {
    cluster: Cluster,
    root: String,
}

impl Grid {
    /// No host lets SSH in, so every proxy is a task of the job.
    fn start(nodes: usize) -> Option<Grid> {
        let cluster = Cluster::with_namespaces(nodes)?;
        if !cache().join("gridengine").exists() {
            skip("Debian's Grid Engine is missing; run tests/setup");
            return None;
        }
        for host in 1..=nodes {
            cluster.write(&format!("{}/.ssh/authorized_keys", cluster.home(host)), "");
        }
        let root = Path::new(&cluster.dir()).parent()?.to_owned();
        let mut script = std::process::Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/gridengine"));
        let started = script.arg(root).arg(nodes.to_string()).output().expect("run tests/gridengine");
        assert!(started.status.success(), "{}", String::from_utf8_lossy(&started.stderr));
        Some(Grid { cluster, root: String::from_utf8_lossy(&started.stdout).trim().into() })
    }

    /// A script on the login host.
    fn shell(&self, script: &str) -> Cmd {
        self.cluster.shell(script).env("SGE_ROOT", &self.root)
    }

    /// Submits `script`, whose streams both go to the file `out`, and returns the job's id.
    fn submit(&self, options: &str, script: &str, variables: &[(&str, String)]) -> String {
        self.cluster.write("out", "");
        self.cluster.write("batch", format!("{script}\necho status $?\n"));
        // Grid Engine signals all of a job's processes only if their user or their group is not root.
        let qsub = "setpriv --regid daemon --clear-groups qsub";
        let qsub = self.shell(&format!("{qsub} -terse -cwd -V -v PATH -j y -o out {options} batch"));
        qsub.envs(variables.to_vec()).run().success().stdout.trim().into()
    }

    /// Runs a job to its end, and returns the sorted lines that it wrote.
    fn run(&self, options: &str, script: &str, variables: &[(&str, String)]) -> Vec<String> {
        self.submit(options, script, variables);
        self.await_output(&["status "]);
        self.await_end();
        self.output()
    }

    /// Runs `qmod` or `qdel`. A shepherd misses a signal that comes while it is still passing on the last one.
    fn signal(&self, command: &str, id: &str) {
        let is_busy = |process: &Process| process.command.starts_with("sge_shepherd") && process.state != 'S';
        eventually("the shepherds are idle", || !self.cluster.processes().iter().any(is_busy));
        self.shell(&format!("{command} {id}")).run().success();
    }

    fn await_end(&self) {
        let is_daemon = |process: &Process| process.command.starts_with("/usr/lib/gridengine/sge_");
        eventually("only Grid Engine's daemons are left", || self.cluster.processes().iter().all(is_daemon));
    }

    /// Without the note that any start may draw on a busy machine.
    fn output(&self) -> Vec<String> {
        let mut lines = Vec::from_iter(self.cluster.read("out").lines().map(str::to_owned));
        lines.retain(|line| !line.starts_with("rankrun: waiting for "));
        lines.sort();
        lines
    }

    fn await_output(&self, texts: &[&str]) {
        eventually(&texts.join(", "), || texts.iter().all(|text| self.cluster.read("out").contains(text)));
    }
}

#[test]
fn mpi_programs_run_on_the_slots_of_a_parallel_environment() {
    let Some(grid) = Grid::start(3) else { return };
    for mpi in ["mpich", "openmpi"].into_iter().filter_map(Mpi::find) {
        let script = format!("rankrun --fanout 1 {}", mpi.build("hello.c", &[]));
        let lines = grid.run("-pe mpi 5", &script, &mpi.env());
        let expected = (0..5).map(|rank| format!("rank {rank} of 5, {} on this node", if rank < 4 { 2 } else { 1 }));
        assert_eq!(lines, Vec::from_iter(expected.chain(["status 0".into()])));
    }

    // Ranks get our variables, directory and input, and the folder that Grid Engine has made for their task.
    let script = r#"printf '\377\0\n' | TEXT="$(printf 'a,\nb')" rankrun --stdin all sh -c '
        [ -d "$TMP" ] && [ -e batch ] && echo $(hostname) $JOB_ID $TEXT $(od -An -tx1)'"#;
    let lines = grid.run("-pe spread 3", script, &[]);
    let id = lines[0].split(' ').nth(1).unwrap();
    let expected = (1..=3).map(|node| format!("node{node} {id} a, b ff 00 0a"));
    assert_eq!(lines, Vec::from_iter(expected.chain(["status 0".into()])));

    let refusal = grid.run("-pe loose 2", "rankrun true", &[]).join("\n");
    assert!(refusal.contains("control_slaves TRUE") && refusal.contains("status 255"), "{refusal}");
}

#[test]
fn a_job_outlasts_its_suspension_hears_each_warning_once_and_leaves_nothing_when_deleted() {
    let Some(grid) = Grid::start(2) else { return };
    let rank = r#"#!/usr/bin/perl
        use POSIX;
        $| = 1;
        sub hear { print "rank $ENV{PMI_RANK} got $_[0]\n" }
        sigaction $_, POSIX::SigAction->new(\&hear) for SIGUSR1, SIGUSR2;
        print "ready $ENV{PMI_RANK}\n";
        while (1) { select undef, undef, undef, 0.1; open my $ticks, ">>", "ticks"; print $ticks "." }"#;
    grid.cluster.script("rank", rank);
    grid.cluster.write("ticks", "");
    let id = grid.submit("-notify -pe spread 2", "exec rankrun --link-timeout 2 ./rank", &[]);
    grid.await_output(&["ready 0", "ready 1"]);

    // Grid Engine warns with USR1, and then stops the first host alone. The other rank ticks past the link's timeout.
    grid.signal("qmod -sj", &id);
    let is_stopped = |process: &Process| process.state == 'T' && process.command.starts_with("rankrun");
    eventually("the launcher has stopped", || grid.cluster.processes().iter().any(is_stopped));
    let before = grid.cluster.read("ticks").len();
    eventually("the other rank has run on", || grid.cluster.read("ticks").len() > before + 30);
    grid.signal("qmod -usj", &id);
    eventually("the launcher goes on", || !grid.cluster.processes().iter().any(is_stopped));

    // It warns every process with USR2, and then kills them. A launcher that is last in that reports a lost host.
    grid.signal("qdel", &id);
    grid.await_end();
    let heard = Vec::from_iter(grid.output().into_iter().filter(|line| line.contains(" got ")));
    assert_eq!(heard, ["rank 0 got USR1", "rank 0 got USR2", "rank 1 got USR1", "rank 1 got USR2"]);

    // A proxy that is stopped has no chance to clean up.
    let id = grid.submit("-q all.q@node1 -pe mpi 1", "exec rankrun ./rank", &[]);
    grid.await_output(&["ready 0"]);
    let folders = || grid.cluster.on(1, "sh").args(["-c", "ls /dev/shm | grep -c rankrun"]).run().stdout;
    grid.signal("qmod -sj", &id);
    eventually("launcher and proxy have stopped", || {
        grid.cluster.processes().iter().filter(|it| is_stopped(it)).count() == 2
    });
    grid.signal("qdel", &id);
    grid.await_end();
    assert_eq!(folders(), "1\n");
    grid.cluster.on(1, RANKRUN).args(["sh", "-c", "true"]).run().success();
    assert_eq!(folders(), "0\n", "the next job frees the shared memory of a killed one");
}

//! Jobs inside allocations of a real Slurm, which `tests/slurm` starts in the cluster's namespaces.

use std::path::Path;

use crate::support::{Cluster, Cmd, Mpi, eventually, need};

struct Slurm {
    cluster: Cluster,
    configuration: String,
}

impl Slurm {
    fn start(nodes: usize) -> Option<Slurm> {
        need("slurmctld", "slurm-wlm")?;
        need("munged", "munge")?;
        let cluster = Cluster::with_namespaces(nodes)?;
        let root = Path::new(&cluster.dir()).parent()?.to_owned();
        let mut script = std::process::Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/slurm"));
        let started = script.arg(root).arg(nodes.to_string()).output().expect("run tests/slurm");
        assert!(started.status.success(), "{}", String::from_utf8_lossy(&started.stderr));
        Some(Slurm { cluster, configuration: String::from_utf8_lossy(&started.stdout).trim().into() })
    }

    /// A script on the login host.
    fn shell(&self, script: &str) -> Cmd {
        self.cluster.shell(script).env("SLURM_CONF", &self.configuration)
    }

    /// Submits `script`, and returns the job's id once two ranks have said `ready`.
    fn submit(&self, options: &str, script: &str) -> String {
        self.cluster.write("out", "");
        self.cluster.script("batch", &format!("#!/bin/sh\n{script}\necho status $?\n"));
        let submitted = self.shell(&format!("sbatch --parsable --output out {options} batch")).run().success();
        self.await_output(["ready 0", "ready 1"]);
        submitted.stdout.trim().into()
    }

    fn await_output(&self, texts: [&str; 2]) {
        eventually(&texts.join(", "), || texts.iter().all(|text| self.cluster.read("out").contains(text)));
    }
}

#[test]
fn eight_jobs_share_an_allocation() {
    let Some(slurm) = Slurm::start(3) else { return };
    // No rank leaves before all 48 have come, so the jobs must run at the same time.
    let rank =
        "#!/bin/sh\necho >>came\nuntil [ $(wc -l <came) = 48 ]; do sleep 0.2; done\necho $PMI_HOSTNAME=$(hostname)\n";
    slurm.cluster.script("rank", rank);
    slurm
        .cluster
        .script("jobs", "#!/bin/sh\nfor fanout in 1 2 3 4 5 6 7 8; do rankrun --fanout $fanout ./rank & done; wait\n");
    let done = slurm.shell("salloc --quiet --nodes 3 --ntasks-per-node 2 ./jobs").run().success();
    let expected: Vec<String> = (0..48).map(|line| format!("node{0}=node{0}", line / 16 + 1)).collect();
    assert_eq!(done.sorted_lines(), expected);
    assert_eq!(done.stderr, "");

    let reordered = slurm.shell("salloc --quiet --nodes 3 rankrun -l -hosts node3,node2 hostname").run().success();
    assert_eq!(reordered.sorted_lines(), ["[0] node3", "[1] node2"]);
    let settings = "salloc --quiet --cpus-per-task 2 rankrun sh -c 'echo $SLURM_CPUS_PER_TASK ${SLURM_MPI_TYPE-unset}'";
    assert_eq!(slurm.shell(settings).run().success().stdout, "2 unset\n");
    slurm.shell("salloc --quiet --nodes 1 rankrun -hosts node1,node3 true").run().failure().stderr_has("srun: error");
    slurm.cluster.assert_nothing_left();
}

#[test]
fn a_spawn_gets_a_step_of_its_own() {
    let Some(slurm) = Slurm::start(3) else { return };
    let Some(mpi) = Mpi::find("mpich-3.4.3") else { return };
    let program = mpi.build("spawn_elsewhere.c", &[]);
    let job = slurm.shell(&format!("salloc --quiet --nodes 3 rankrun -n 1 {program} node3")).envs(mpi.env());
    assert_eq!(job.run().success().stdout, "node1 spawned a rank on node3\n");
    slurm.cluster.assert_nothing_left();
}

#[test]
fn a_batch_job_hears_signals_and_is_cancelled() {
    let Some(slurm) = Slurm::start(2) else { return };
    let ranks =
        r#"rankrun sh -c 'trap "echo warned on $(hostname)" USR1; echo ready $PMI_RANK; while :; do sleep 0.1; done'"#;
    let id = slurm.submit("--nodes 2 --export PATH,SLURM_CONF,CLUSTER --time 60 --signal USR1@600", ranks);
    // This brings the warning forward to now. Slurm looks at time limits every 30 s.
    slurm.shell(&format!("scontrol update JobId={id} TimeLimit=5")).run().success();
    slurm.await_output(["warned on node1", "warned on node2"]);
    slurm.shell(&format!("scancel {id}")).run().success();
    slurm.cluster.assert_nothing_left();
}

#[test]
fn a_rank_hears_each_signal_of_scancel_once() {
    let Some(slurm) = Slurm::start(2) else { return };
    let rank = r#"#!/usr/bin/perl
        use POSIX;
        $| = 1;
        sub hear { print "rank $ENV{PMI_RANK} got $_[0]\n" }
        sigaction $_, POSIX::SigAction->new(\&hear) for SIGUSR1, SIGUSR2;
        print "ready $ENV{PMI_RANK}\n";
        sleep 1 while 1;"#;
    slurm.cluster.script("rank", rank);
    let id = slurm.submit("--nodes 2", "exec rankrun ./rank");
    // This Slurm signals every process of a step, but only the shell of a batch script.
    for (options, signal) in [("", "USR1"), ("--batch", "USR2")] {
        slurm.shell(&format!("scancel {options} --signal {signal} {id}")).run().success();
        slurm.await_output([&format!("rank 0 got {signal}"), &format!("rank 1 got {signal}")]);
    }
    assert_eq!(slurm.cluster.read("out").matches(" got ").count(), 4, "{}", slurm.cluster.read("out"));
    slurm.shell(&format!("scancel {id}")).run().success();
    slurm.cluster.assert_nothing_left();
}

#[test]
fn a_batch_job_is_reached_from_the_login_host() {
    let Some(slurm) = Slurm::start(2) else { return };
    let Some(_) = need("gdb", "gdb") else { return };
    let id = slurm.submit("--nodes 2", "rankrun sh -c 'echo ready $PMI_RANK; exec sleep 600' & echo $! >pid; wait");
    eventually("the script has noted the launcher", || {
        std::fs::metadata(slurm.cluster.path("pid")).is_ok_and(|file| file.len() > 0)
    });
    for job in [format!("slurm:{id}"), format!("node1:{}", slurm.cluster.read("pid").trim())] {
        slurm.shell(&format!("rankrun logs {job} --ranks 1")).run().success().stdout_has("ready 1");
        slurm.shell(&format!("rankrun stacks {job}")).run().success().stdout_has("nanosleep");
        slurm.shell(&format!("rankrun debug {job}")).run_with_input("print 6 * 7\n").success().stdout_has("42");
    }
    slurm.shell("rankrun stacks slurm:999").run().failure().stderr_has("999");
    slurm.shell("rankrun stacks node2:1").run().failure().stderr_has("node2");
    slurm.shell(&format!("scancel {id}")).run().success();
    slurm.cluster.assert_nothing_left();
}

//! Jobs inside allocations of a real Slurm, which `tests/slurm` starts in the cluster's namespaces.

use std::path::Path;

use crate::support::{Cluster, Cmd, Mpi, Sandbox, eventually, need};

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
    let refused = slurm.shell("salloc --quiet --nodes 1 rankrun -hosts node1,node3 true").run().failure();
    refused.stderr_has("srun: error").stderr_has("comes from the launcher command");
    slurm.cluster.assert_nothing_left();
}

#[test]
fn ranks_get_all_that_the_job_has_on_their_node() {
    let Some(slurm) = Slurm::start(3) else { return };
    slurm.cluster.script("rank", "#!/bin/sh\necho $(hostname):$SLURM_CPUS_ON_NODE:$CUDA_VISIBLE_DEVICES\n");
    // Each rank prints its node, the step's CPUs there, and its GPUs.
    for (request, variables, ranks) in [
        ("-N2 --ntasks-per-node=2 --gpus-per-task=1", "", "node1:2:0,1 node1:2:0,1 node2:2:0,1 node2:2:0,1"),
        ("-n5 --gpus-per-task=1", "", "node1:2:0,1 node1:2:0,1 node2:2:0,1 node2:2:0,1 node3:1:0"),
        ("-N1 --gres=gpu:2 --ntasks-per-gpu=1", "", "node1:2:0,1 node1:2:0,1"),
        ("-N2 --gpus=5", "", "node1:1:0,1,2,3 node2:1:0"),
        ("-N2 --gpus-per-node=2 --gpu-bind=single:1", "", "node1:1:0,1 node2:1:0,1"),
        ("-N1 -n2", "SLURM_EXACT=1 SRUN_EXPORT_ENV=NONE", "node1:2: node1:2:"),
        ("-n1 : -N1 -n2 --gpus-per-task=1", "", "node1:1: node2:2:0,1 node2:2:0,1"),
    ] {
        let done = slurm.shell(&format!("salloc --quiet {request} env {variables} rankrun ./rank")).run().success();
        assert_eq!((done.sorted_lines().join(" ").as_str(), done.stderr.as_str()), (ranks, ""), "{request}");
        eventually("Slurm has freed the nodes", || slurm.shell("squeue --noheader").run().stdout.is_empty());
    }
    slurm.cluster.assert_nothing_left();
}

/// The test Slurm has no control groups, so the variables are set as `ConstrainDevices` would set them.
#[test]
fn a_rank_is_bound_near_its_gpu_whether_or_not_slurm_has_renumbered_it() {
    let sandbox = Sandbox::new();
    let package = |index: u32| {
        let cpus = format!(r#"cpuset="{:#x}""#, 1 << index);
        let gpu = format!(r#"<object type="PCIDev" pci_busid="0000:0{index}:00.0" pci_type="0302 [10de:1]"/>"#);
        format!(r#"<object type="Package" {cpus}><object type="PU" os_index="{index}" {cpus}/>{gpu}</object>"#)
    };
    let packages: String = (0..4).map(package).collect();
    let machine = format!(r#"<topology><object type="Machine" cpuset="0xf">{packages}</object></topology>"#);
    let job = sandbox.rankrun(["--dry-run", "-n", "2", "-bind-to", "gpu", "true"]);
    let job = job.env("HWLOC_XMLFILE", sandbox.write("machine.xml", machine)).env("SLURM_STEP_GPUS", "1,3");
    for list in ["0,1", "1,3"] {
        let done = job.clone().env("CUDA_VISIBLE_DEVICES", list).run().success();
        done.stdout_has("[0] CPUs 1").stdout_has("[1] CPUs 3");
    }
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
        slurm.shell(&format!("rankrun top {job} --seconds 1")).run().success().stdout_has("2 ranks on 2 hosts");
        slurm.shell(&format!("rankrun debug {job}")).run_with_input("print 6 * 7\n").success().stdout_has("42");
    }
    slurm.shell("rankrun stacks slurm:999").run().failure().stderr_has("999");
    slurm.shell("rankrun stacks node2:1").run().failure().stderr_has("node2");
    slurm.shell(&format!("scancel {id}")).run().success();
    slurm.cluster.assert_nothing_left();
}

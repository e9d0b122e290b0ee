//! What a library is spared as it starts, and that it ends up with the same transports.

use std::collections::BTreeSet;

use crate::support::{Cluster, Cmd, Mpi, Sandbox, compile, python, skip};

/// What Open MPI says of its transports: the components that it opened, and those that it went on to use.
#[track_caller]
fn components(job: Cmd, command: &[&str]) -> (BTreeSet<String>, BTreeSet<String>) {
    let verbose = ["btl", "mtl", "pml"].map(|framework| (format!("OMPI_MCA_{framework}_base_verbose"), "10"));
    let done = job.envs(verbose).args(command).run().success();
    let lines = || done.stderr.lines().filter_map(|line| Some(line.split_once("] ")?.1));
    let opened =
        lines().filter_map(|line| line.strip_prefix("mca: base: components_register: found loaded component "));
    let used = lines().filter(|line| {
        line.ends_with("returned success") || (line.starts_with("select: component") && line.ends_with(" selected"))
    });
    (opened.map(str::to_owned).collect(), used.map(str::to_owned).collect())
}

/// These tests mean nothing on a machine that has the hardware.
fn without_fabric(name: &str) -> Option<Mpi> {
    if std::fs::read_dir("/sys/class/infiniband").is_ok_and(|mut devices| devices.next().is_some()) {
        skip("this machine has an RDMA adapter");
        return None;
    }
    Mpi::find(name)
}

#[test]
fn open_mpi_skips_only_components_that_would_fail() {
    for (library, skipped) in [("openmpi", vec!["psm", "psm2"]), ("openmpi-5", vec!["ofi"])] {
        let (Some(mpi), sandbox) = (without_fabric(library), Sandbox::new()) else { return };
        let hello = mpi.build("hello.c", &[]);
        let (opened, used) = components(sandbox.rankrun(["--no-tuning", "-n", "2"]), &[&hello]);
        let (tuned_opened, tuned_used) = components(sandbox.rankrun(["-n", "2"]), &[&hello]);
        assert_eq!(opened.difference(&tuned_opened).collect::<Vec<_>>(), skipped);
        // Debian's own file leaves some components out, and they must stay out.
        assert!(tuned_opened.is_subset(&opened) && used.contains("select: component ob1 selected"), "{used:?}");
        assert_eq!(tuned_used, used);
    }
}

#[test]
fn open_mpi_keeps_what_the_user_has_said_anywhere() {
    let (Some(mpi), Some(python), sandbox) = (without_fabric("openmpi"), python(), Sandbox::new()) else { return };
    let tries_psm2 = |command: &[&str]| {
        let job = sandbox.rankrun(["-n", "1"]).env("MPI4PY_LIBMPI", "libmpi.so.40");
        components(job, command).0.contains("psm2")
    };
    let hello = mpi.build("hello.c", &[]);
    assert!(!tries_psm2(&[&python, "-c", "from mpi4py import MPI"]));
    assert!(tries_psm2(&["env", "OMPI_MCA_mtl=^ofi,psm", &hello]));
    let late = "import os; os.environ['OMPI_MCA_mtl_psm2_priority'] = '1'; from mpi4py import MPI";
    assert!(tries_psm2(&[&python, "-c", late]));
    sandbox.write(&format!("{}/.openmpi/mca-params.conf", sandbox.home(0)), "mtl = psm2\n");
    assert!(tries_psm2(&[&hello]));
}

#[test]
fn one_host_with_a_device_keeps_the_search_on_all() {
    let (Some(mpi), Some(cluster)) = (without_fabric("openmpi"), Cluster::with_namespaces(2)) else { return };
    let hello = mpi.build("hello.c", &[]);
    // Only rank 0, on the first host, is heard.
    let first_tries_psm2 = || {
        let job = cluster.rankrun(["-hosts", &cluster.hosts(), "-n", "2"]);
        components(job, &["sh", "-c", "[ $PMI_RANK = 0 ] || exec 2>/dev/null; exec $0", &hello]).0.contains("psm2")
    };
    assert!(!first_tries_psm2());
    let add_device = "mount -t tmpfs none /sys/class && mkdir -p /sys/class/net /sys/class/infiniband/mlx5_0";
    cluster.on(2, "sh").args(["-c", add_device]).run().success();
    assert!(first_tries_psm2());
}

#[test]
fn libfabric_skips_verbs_and_offers_the_same_providers() {
    let (Some(mpi), sandbox) = (without_fabric("mpich-4.2.3"), Sandbox::new()) else { return };
    let providers = |options: &[&str]| {
        let job = sandbox.rankrun(options).envs([("MPIR_CVAR_DEBUG_SUMMARY", "1"), ("FI_LOG_LEVEL", "info")]);
        let done = job.args(["-n", "1", &mpi.build("hello.c", &[])]).run().success();
        // The address after each name may hold a process id.
        let offers =
            done.stdout.lines().filter(|line| line.contains("provider: ")).filter_map(|it| it.split(" [").next());
        (offers.map(str::to_owned).collect::<Vec<_>>(), done.stderr.contains("\"verbs\" filtered by provider"))
    };
    let (plain, tuned) = (providers(&["--no-tuning"]), providers(&[]));
    assert!(plain.0.iter().any(|line| line.starts_with("libfabric provider: ")), "{plain:?}");
    assert_eq!((tuned.0, tuned.1, plain.1), (plain.0, true, false));
    assert!(!providers(&["-genv", "FI_PROVIDER", "^udp"]).1);
}

/// UCX prints its settings, and the protocol that it uses for each size of message.
fn ucx_choices(job: Cmd, program: &str) -> (String, BTreeSet<String>) {
    let job = job.envs([("UCX_PROTO_INFO", "y"), ("UCX_LOG_LEVEL", "info"), ("MPIR_CVAR_NOLOCAL", "1")]);
    let done = job.args(["-n", "2", program, "100000", "1"]).run().success();
    let lines = || done.stdout.lines().chain(done.stderr.lines());
    let settings = lines().filter(|line| line.contains("env variable")).collect();
    (settings, lines().filter_map(|line| Some(line[line.find('|')?..].to_owned())).collect())
}

#[test]
fn ucx_without_its_wait_chooses_the_same_protocols() {
    let (Some(mpi), sandbox) = (Mpi::find("mpich-5.0.2"), Sandbox::new()) else { return };
    let program = mpi.build("ping_pong.c", &[]);
    let (_, plain) = ucx_choices(sandbox.rankrun(["--no-tuning"]), &program);
    let (settings, tuned) = ucx_choices(sandbox.rankrun(["-ppn", "2"]), &program);
    assert!(plain.iter().any(|row| row.contains("rendezvous")) && !settings.contains("unused"), "{settings}");
    assert_eq!(tuned, plain);
}

#[test]
fn ucx_keeps_its_wait_if_there_may_be_threads_or_the_user_has_set_it() {
    let (Some(mpi), Some(old), sandbox) = (Mpi::find("mpich-5.0.2"), Mpi::find("mpich"), Sandbox::new()) else {
        return;
    };
    // The loader only lists the libraries, since the plan for the start is all that matters here.
    let is_shortened = |program: &str| {
        let job = sandbox.rankrun(["-n", "1", "-genv", "LD_TRACE_LOADED_OBJECTS", "1", program]);
        job.env("RANKRUN_LOG", "debug").run().success().stderr_has("tuned").stderr.contains("GRACE_DURATION")
    };
    let hello = mpi.build("hello.c", &[]);
    assert!(is_shortened(&hello));
    assert!(!is_shortened(&old.build("hello.c", &[])));
    let library = compile("starts_thread.c", &["-shared", "-fPIC", "-pthread"]);
    assert!(!is_shortened(&mpi.build("hello.c", &["-Wl,--no-as-needed", &library])));
    sandbox.write("ucx.conf", "UCX_MEM_BISTRO_GRACE_DURATION=20ms\n");
    assert!(!is_shortened(&hello));
}

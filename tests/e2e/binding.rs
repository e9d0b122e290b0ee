//! Binding as the ranks see it, and beside Hydra on machines larger than this one.

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

use crate::support::{Cluster, Mpi, Sandbox, compile, need, skip};

const SHOW_CPUS: [&str; 5] = ["-l", "sed", "-n", "s/^Cpus_allowed_list:\\s*//p", "/proc/self/status"];

/// Two CPUs that this test may use.
fn two_cpus() -> Option<[usize; 2]> {
    let mask = sched_getaffinity(Pid::from_raw(0)).unwrap();
    let cpus: Vec<_> = (0..CpuSet::count()).filter(|&cpu| mask.is_set(cpu).unwrap()).collect();
    if cpus.len() < 2 {
        skip("it needs two CPUs");
    }
    cpus.first_chunk().copied()
}

#[test]
fn ranks_are_bound_inside_the_inherited_mask() {
    let Some([first, second]) = two_cpus() else { return };
    let sandbox = Sandbox::new();
    let under = |mask: String, bind_to: &str| {
        let rankrun = ["-c", &mask, &sandbox.link("rankrun"), "-n", "3", "-bind-to", bind_to];
        sandbox.command("taskset").args(rankrun).args(SHOW_CPUS).run()
    };
    let lines = |cpus: [usize; 3]| [0, 1, 2].map(|rank| format!("[{rank}] {}", cpus[rank]));
    assert_eq!(under(format!("{first},{second}"), "rr").success().sorted_lines(), lines([first, second, first]));
    assert_eq!(under(second.to_string(), "core").success().sorted_lines(), lines([second; 3]));

    let refused = under(second.to_string(), &format!("user:{first}")).exits(255);
    assert_eq!(refused.stderr_has(&format!("cannot bind to CPU {first}: this job may use only {second}")).stdout, "");
}

#[test]
fn each_host_binds_its_own_ranks_and_the_host_file_overrules() {
    let Some([first, second]) = two_cpus() else { return };
    let Some(cluster) = Cluster::start(2) else { return };
    let hosts =
        cluster.write("hosts", format!("{}:2\n{}:2 binding=user:{first}x2\n", cluster.host(1), cluster.host(2)));
    let job = cluster.rankrun(["-f", &hosts]).env("HYDRA_BINDING", format!("user:{second},{first}")).args(SHOW_CPUS);
    let expected = [format!("[0] {second}"), format!("[1] {first}"), format!("[2] {first}"), format!("[3] {first}")];
    assert_eq!(job.run().success().sorted_lines(), expected);
}

#[test]
fn the_report_comes_first_and_another_machines_topology_binds_nothing() {
    let sandbox = Sandbox::new();
    let unbound = sandbox.rankrun(["-n", "1"]).args(SHOW_CPUS).run().success().stdout;
    let job = sandbox.rankrun(["-n", "1", "-bind-to", "core", "-report-bindings"]).args(SHOW_CPUS);
    let done = job.env("HWLOC_SYNTHETIC", "package:2 core:4 pu:1").run().success();
    assert_eq!(done.stdout, format!("[0] process 0 binding: 10000000\n{unbound}"));
}

#[test]
fn the_memory_policy_reaches_the_rank_without_any_cpu_binding() {
    if !std::path::Path::new("/proc/self/numa_maps").exists() {
        return skip("it needs a kernel with NUMA");
    }
    let sandbox = Sandbox::new();
    for (policy, shown) in [("bind:0", " bind:0 "), ("interleave:0", " interleave:0 "), ("firsttouch", " local ")] {
        sandbox.rankrun(["-membind", policy, "head", "-1", "/proc/self/numa_maps"]).run().success().stdout_has(shown);
    }
}

#[test]
fn gpus_are_dealt_from_the_visible_list() {
    let sandbox = Sandbox::new();
    let job = sandbox.rankrun(["-l", "-n", "3", "-gpus-per-proc", "2", "printenv", "CUDA_VISIBLE_DEVICES"]);
    assert_eq!(job.env("CUDA_VISIBLE_DEVICES", "4,6,7").run().success().sorted_lines(), ["[0] 4,6", "[1] 7", "[2] -1"]);
}

#[test]
fn bindings_equal_hydras_on_larger_machines() {
    let Some(mpich) = Mpi::find("mpich-5.0.2") else { return };
    let sandbox = Sandbox::new();
    let interleaved = "package:2 [numa] l3:2 core:3 pu:2(indexes=core:package)";
    sandbox.command(mpich.tool("lstopo-no-graphics")).args(["-i", interleaved, "machine.xml"]).run().success();
    let machines = [
        ("HWLOC_SYNTHETIC", "package:4 l3:1 core:5 pu:4".to_owned()),
        ("HWLOC_SYNTHETIC", interleaved.to_owned()),
        ("HWLOC_XMLFILE", sandbox.path("machine.xml")),
    ];
    let requests = [
        "rr",
        "user:0+2,1-3,7,4x2",
        "machine",
        "numa",
        "socket -map-by core",
        "l3cache:2",
        "core:5",
        "core -map-by socket",
        "core:2 -map-by l3cache",
        "hwthread",
        "hwthread -map-by core:2",
    ];
    for ((variable, machine), request) in machines.iter().flat_map(|own| requests.map(|request| (own, request))) {
        let report = |launcher: String| {
            let job = sandbox.command(launcher).args(["-n", "13", "-report-bindings", "-bind-to"]);
            job.args(request.split(' ')).arg("true").env(variable, machine).run_with_open_stdin().success()
        };
        let (ours, hydras) = (report(sandbox.link("mpiexec")), report(mpich.tool("mpiexec")));
        assert!(!hydras.stdout.is_empty());
        assert_eq!(ours.sorted_lines(), hydras.sorted_lines(), "-bind-to {request} on {machine}");
    }
}

#[test]
fn ranks_that_share_a_node_share_one_hardware_scan() {
    let Some(_) = need("lstopo-no-graphics", "hwloc-nox") else { return };
    let sandbox = Sandbox::new();
    let ask = compile("topology_file.c", &[]);
    let done = sandbox.rankrun(["-n", "2", &ask]).run().success();
    let lines = done.sorted_lines();
    assert!(lines.len() == 2 && lines[0] == lines[1] && lines[0].contains(" <?xml"), "{done}");
    assert!(!std::path::Path::new(lines[0].split(' ').next().unwrap()).exists());

    assert_eq!(sandbox.rankrun(["-n", "1", &ask]).run().success().stdout, "none\n");
    let described = sandbox.rankrun(["-n", "2", &ask]).env("HWLOC_SYNTHETIC", "pu:2");
    assert_eq!(described.run().success().stdout, "none\nnone\n");
}

#[test]
fn mpich_reads_the_topology_file() {
    let Some(_) = need("strace", "strace") else { return };
    let opened = regex::Regex::new(r#""/proc/\d+/fd/\d+", O_RDONLY"#).unwrap();
    for name in ["mpich-4.1.2", "mpich-5.0.2"] {
        let Some(mpi) = Mpi::find(name) else { return };
        let sandbox = Sandbox::new();
        let trace = ["strace", "-z", "-e", "trace=openat", &mpi.build("hello.c", &[])];
        let done = sandbox.rankrun(["-n", "2"]).args(trace).envs(mpi.env()).run().success().stdout_has("rank 1 of 2");
        assert!(opened.is_match(&done.stderr), "{name}: {done}");
    }
}

//! Spawning, published names, singletons, `-pmi-port`, and jobs that outlive a rank.

use std::net::{TcpListener, TcpStream};
use std::path::Path;

use crate::clients::{hosts, slurm_client};
use crate::support::{Cluster, Cmd, Mpi, Running, Sandbox, Signal, compile, eventually, kill, need_root};

/// `dynamic.c`, built for one library.
pub struct Dynamic {
    pub mpi: Mpi,
    pub program: String,
}

impl Dynamic {
    pub fn of(library: &str) -> Option<Self> {
        let mpi = Mpi::find(library)?;
        Some(Self { program: mpi.build("dynamic.c", &[]), mpi })
    }

    /// `options` and `args` are split at spaces.
    pub fn job(&self, sandbox: &Sandbox, options: &str, args: &str) -> Cmd {
        self.with_env(sandbox.rankrun(options.split_whitespace()).arg(&self.program).args(args.split(' ')))
    }

    fn with_env(&self, command: Cmd) -> Cmd {
        // MPICH over UCX hangs in some spawns, under any launcher.
        command.envs(self.mpi.env()).env("MPIR_CVAR_CH4_NETMOD", "ofi")
    }
}

/// Nested spawns onto hosts that the job has not used, two programs in one spawn, and names.
pub fn check_dynamic_processes(library: &str, env: &[(&str, &str)]) {
    let (Some(dynamic), Some(cluster)) = (Dynamic::of(library), Cluster::start(3)) else { return };
    let run = |numbered, args: &str| {
        let job = dynamic.job(&cluster, &format!("-hosts {}", hosts(&cluster, numbered)), args);
        cluster.normalise(&job.envs(env.iter().copied()).run().success().sorted_lines().join("\n"))
    };
    let nested = run("1", &format!("spawn 2 {} spawn 1 {} say hello", cluster.host(2), cluster.host(3)));
    assert_eq!(nested, "1 spawned 2\n2 spawned 1\nrank 0 of 1, program 0, on node3: hello");
    let two = "2 spawned 2\nrank 0 of 2, program 0, on node1: a b=c;d\\e\nrank 1 of 2, program 1, on node2: second";
    assert_eq!(run("1,2", "multiple"), two);
    assert_eq!(run("1,2", "names"), "ocean is pacific\nocean is unknown");
}

#[test]
fn an_old_client_spawns_and_publishes() {
    check_dynamic_processes("mpich-3.4.3", &[]);
}

#[test]
fn a_new_client_spawns_and_publishes() {
    check_dynamic_processes("mpich-5.0.2", &[]);
}

#[test]
fn a_pmi_2_client_spawns_and_publishes() {
    check_dynamic_processes("mpich-4.2.3", &[("MPIR_CVAR_PMI_VERSION", "2")]);
}

#[test]
fn a_pmi_2_abort_keeps_its_code() {
    let Some(dynamic) = Dynamic::of("mpich-4.2.3") else { return };
    dynamic.job(&Sandbox::new(), "-n 2", "abort").env("MPIR_CVAR_PMI_VERSION", "2").run().exits(17);
}

#[test]
fn a_failed_spawn_is_an_error_for_the_caller_alone() {
    let Some(dynamic) = Dynamic::of("mpich-4.2.3") else { return };
    dynamic.job(&Sandbox::new(), "-n 1", "missing").run().success().stdout_has("refused").stderr_has("./missing");
}

#[test]
fn an_abort_in_a_spawned_world_ends_the_job() {
    let Some(dynamic) = Dynamic::of("mpich-3.4.3") else { return };
    let sandbox = Sandbox::new();
    dynamic.job(&sandbox, "-n 1", "spawn 2 - abort").run().exits(17).stderr_has("spawned world 1");
    sandbox.assert_nothing_left();
}

#[test]
fn a_parent_does_not_wait_for_ever_for_children_that_never_reach_mpi() {
    let Some(dynamic) = Dynamic::of("mpich-3.4.3") else { return };
    let sandbox = Sandbox::new();
    let script = sandbox
        .script("parent", &format!("#!/bin/bash\n[ $PMI_SPAWNED ] && exit 3\nexec -a $0 {} $*", dynamic.program));
    let job = dynamic.with_env(sandbox.rankrun([&script, "spawn", "1", "-", "wait"])).run();
    job.exits(3).stderr_has("spawned world 1").stderr_has("was waiting for it");
}

fn singleton(dynamic: &Dynamic, sandbox: &Sandbox, args: &str) -> Cmd {
    sandbox.link("mpiexec");
    dynamic.with_env(sandbox.command(&dynamic.program).args(args.split(' ')))
}

#[test]
fn a_program_that_started_alone_can_spawn() {
    for library in ["mpich-3.4.3", "mpich-5.0.2"] {
        let Some(dynamic) = Dynamic::of(library) else { return };
        let sandbox = Sandbox::new();
        let job = singleton(&dynamic, &sandbox, "spawn 2 - say hello").run().success();
        assert_eq!(job.stdout_has("1 spawned 2").stdout_has("rank 1 of 2").stderr, "");
        sandbox.assert_nothing_left();
    }
}

#[test]
fn a_singleton_and_its_children_end_together() {
    let Some(dynamic) = Dynamic::of("mpich-3.4.3") else { return };
    let sandbox = Sandbox::new();
    singleton(&dynamic, &sandbox, "spawn 2 - abort").run().failure().stderr_has("MPI_Abort");
    let mut parent = singleton(&dynamic, &sandbox, "spawn 1 - wait").start();
    parent.wait_for("waiting");
    parent.signal(Signal::SIGKILL);
    sandbox.assert_nothing_left();
}

/// Returns the server and its address.
fn name_server(sandbox: &Sandbox) -> (Running, String) {
    let mut server = sandbox.rankrun(["nameserver", "-port", "0"]).start();
    server.wait_for_stderr("serving names on ");
    let address = server.wait_for_stderr("\n").trim().to_owned();
    assert!(address.starts_with("127.0.0.1:"), "{address}");
    (server, address)
}

#[test]
fn hydras_jobs_and_ours_share_our_name_server() {
    let Some(dynamic) = Dynamic::of("mpich-3.4.3") else { return };
    let sandbox = Sandbox::new();
    let (_server, address) = name_server(&sandbox);
    let _idle = TcpStream::connect(&address).unwrap();
    let ours = |args| dynamic.job(&sandbox, &format!("-n 1 -nameserver {address}"), args).run().success().stdout;
    let hydras = |args: &str| {
        let hydra = sandbox.command(dynamic.mpi.tool("mpiexec")).args(["-n", "1", "-nameserver", &address]);
        dynamic.with_env(hydra.arg(&dynamic.program).args(args.split(' '))).run_with_open_stdin().success().stdout
    };
    assert_eq!(ours("lookup sea"), "sea is unknown\n");
    assert_eq!(ours("publish sea north"), "published\n");
    assert_eq!(ours("publish sea red"), "refused\n");
    assert_eq!(hydras("lookup sea"), "sea is north\n");
    assert_eq!(hydras("publish lake erie"), "published\n");
    assert_eq!(ours("lookup lake"), "lake is erie\n");
}

#[test]
fn our_jobs_use_hydras_name_server() {
    // That server listens on every interface, so it gets a network of its own.
    let (Some(dynamic), Some(hydra)) = (Dynamic::of("mpich-3.4.3"), Mpi::find("mpich-5.0.2")) else { return };
    let Some(cluster) = Cluster::with_namespaces(1) else { return };
    let _server = cluster.on(1, hydra.tool("hydra_nameserver")).start();
    let run = |args| dynamic.job(&cluster, "-n 1 -nameserver node1", args).run().success().stdout;
    eventually("the server listens", || run("publish sea north") == "published\n");
    assert_eq!(run("lookup sea"), "sea is north\n");
    assert_eq!(run("names"), "ocean is pacific\nocean is unknown\n");
}

#[test]
fn a_name_server_that_hangs_up_is_named() {
    let Some(dynamic) = Dynamic::of("mpich-3.4.3") else { return };
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || listener.accept().map(drop));
    let job = dynamic.job(&Sandbox::new(), &format!("-n 1 -nameserver {address}"), "publish sea north").run();
    job.success().stdout_has("refused").stderr_has(&format!("rank 0 cannot use the name server at {address}"));
}

#[test]
fn the_pmi_port_serves_both_versions_and_spawned_worlds() {
    let (Some(dynamic), Some(slurm)) = (Dynamic::of("mpich-3.4.3"), slurm_client()) else { return };
    let sandbox = Sandbox::new();
    let options = "-pmi-port -launcher fork -hosts 127.0.0.1,127.0.0.2";
    dynamic.job(&sandbox, options, "spawn 2 - say hello").run().success().stdout_has("2 spawned 2");
    dynamic.job(&sandbox, options, "abort").run().exits(17);
    let job = sandbox.rankrun(options.split(' ')).args(["-n", "3", &slurm]).run().success();
    assert_eq!(job.sorted_lines(), ["0: 0 2", "1: 1", "2: 0 2"]);
    let job = sandbox.rankrun(["-pmi-port", "sh", "-c", "echo $PMI_ID ${PMI_PORT%:*} $PMI_FD $PMI_RANK"]).run();
    assert_eq!(job.success().stdout, "0 127.0.0.1\n");
}

#[test]
fn the_pmi_port_is_closed_to_other_users() {
    let Some(()) = need_root("act as another user") else { return };
    let script = r#"ask='exec 9<>/dev/tcp/${PMI_PORT/://}; echo cmd=initack pmiid=0 >&9; read -r line <&9; echo "[$line]"'
        setpriv --reuid 65534 bash -c "trap '' PIPE; $ask"; bash -c "$ask""#;
    let job = Sandbox::new().rankrun(["-pmi-port", "bash", "-c", script]).run().success();
    assert_eq!(job.stdout, "[]\n[cmd=initack]\n");
}

#[test]
fn survivors_learn_who_died_and_carry_on() {
    let script = r#"pmi() { echo "cmd=$*" >&$PMI_FD; until read -r reply <&$PMI_FD; do :; done; }
        trap 'told=told' USR1
        pmi init pmi_version=1 pmi_subversion=1
        pmi barrier_in
        [ $PMI_RANK != 1 ] || kill -KILL $$
        pmi barrier_in
        pmi get key=PMI_dead_processes
        echo "$told ${reply##*=}"
        pmi finalize"#;
    let options = "-disable-auto-cleanup -launcher fork -hosts a,b,c";
    let job = Sandbox::new().rankrun(options.split(' ')).args(["bash", "-c", script]).run().exits(9);
    assert_eq!(job.stdout, "told 1\ntold 1\n");
}

#[test]
fn a_rank_can_start_a_job_of_its_own() {
    let program = compile("pmi_exchange.c", &[]);
    let script = format!("rankrun -n 2 sh -c 'rankrun -n 3 {program} && {program} && echo $PMI_SIZE'");
    assert_eq!(Sandbox::new().shell(&script).run().success().stdout, "2\n2\n");
}

/// The files under `/dev/shm` that a waiting rank of `dynamic.c` has mapped and that still exist.
pub fn shared_memory_of(job: &mut Running) -> (u32, Vec<String>) {
    job.wait_for("waiting as ");
    let pid = job.wait_for("\n").trim().parse().unwrap();
    let maps = std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    let files = maps.lines().filter_map(|line| line.split_whitespace().last()).filter(|it| it.starts_with("/dev/shm/"));
    (pid, files.map(str::to_owned).collect())
}

/// Kills a rank, and in a second job the proxy, and expects the library's shared memory to go.
pub fn check_nothing_stays_in_shared_memory(library: &str, name: &str) {
    let Some(dynamic) = Dynamic::of(library) else { return };
    for kills_proxy in [false, true] {
        let sandbox = Sandbox::new();
        let mut job = dynamic.job(&sandbox, "-n 2", "wait").start();
        let (rank, mut files) = shared_memory_of(&mut job);
        files.retain(|file| file.contains(name));
        assert!(files.iter().any(|file| Path::new(file).exists()), "{files:?}");
        let proxy = crate::support::Process::read(rank).unwrap().parent;
        kill(if kills_proxy { proxy } else { rank }, Signal::SIGKILL);
        job.finish().failure();
        assert!(!files.iter().any(|file| Path::new(file).exists()), "{files:?}");
        assert_eq!(sandbox.temporary_files(), [""; 0]);
    }
}

#[test]
fn a_killed_job_leaves_none_of_mpichs_shared_memory() {
    check_nothing_stays_in_shared_memory("mpich-5.0.2", "mpich_shm_");
}

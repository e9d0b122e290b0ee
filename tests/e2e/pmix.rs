//! Programs that start through PMIx. Their placement on several hosts is tested in `clients`.

use std::io::Read;
use std::net::TcpStream;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Duration;

use crate::clients::hosts;
use crate::dynamic::{Dynamic, check_dynamic_processes, check_nothing_stays_in_shared_memory, shared_memory_of};
use crate::support::{
    Cluster, Mpi, Process, RANKRUN, Sandbox, Signal, cache, compile, eventually, kill, need, need_root,
};

const LIBRARIES: [&str; 2] = ["openmpi", "openmpi-5"];

#[test]
fn open_mpi_4_spawns_and_publishes() {
    check_dynamic_processes("openmpi", &[]);
}

#[test]
fn open_mpi_5_spawns_and_publishes() {
    check_dynamic_processes("openmpi-5", &[]);
}

/// Debian's headers serve both releases, which share one ABI.
fn direct_clients() -> Option<[String; 2]> {
    let folder = format!("/usr/lib/{}-linux-gnu/pmix2", std::env::consts::ARCH);
    need(&format!("{folder}/include/pmix.h"), "libpmix-dev")?;
    Mpi::find("openmpi-5")?;
    Some([format!("{folder}/lib"), format!("{}/openmpi-5/lib", cache().display())].map(|libraries| {
        let flags = format!("-I{folder}/include -L{folder}/lib -Wl,-rpath,{libraries} -lpmix");
        compile("pmix_client.c", &flags.split(' ').collect::<Vec<_>>())
    }))
}

#[test]
fn a_client_of_libpmix_learns_the_nodes_and_fetches_its_peers_data() {
    let (Some(clients), Some(cluster)) = (direct_clients(), Cluster::with_namespaces(3)) else { return };
    let cards = "card-0 is program 0 on node1\ncard-1 is program 0 on node2\n\
                 card-2 is program 0 on node3\ncard-3 is program 1 on node1\n";
    for client in clients {
        let job =
            cluster.rankrun(["--fanout", "1", "-hosts", &cluster.hosts(), "-n", "3", &client, ":", "-n", "1", &client]);
        let (nodes, names) = ("node1 has 0 3\nnode2 has 1\nnode3 has 2\n", "ocean is pacific\nocean is unknown\n");
        assert_eq!(job.run().success().stdout, [cards, nodes, names].concat());
    }
}

#[test]
fn the_server_outlives_two_ranks_that_die_at_once_around_a_fence() {
    for client in direct_clients().into_iter().flatten() {
        let sandbox = Sandbox::new();
        let job = sandbox.rankrun(["-disable-auto-cleanup", "-n", "3", &client, "stall"]);
        // With these, glibc turns the use of freed memory into a crash.
        let mut job = job.env("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0").env("MALLOC_PERTURB_", "165").start();
        let mut lines = job.wait_for_lines(3, "waits as");
        lines.sort();
        let pid = |rank: usize| lines[rank].rsplit(' ').next().unwrap().parse().unwrap();
        let proxy = Process::read(pid(0)).unwrap().parent;
        kill(proxy, Signal::SIGSTOP);
        eventually("the proxy stops", || thread_states(proxy).iter().all(|&state| state == 'T'));
        for rank in [pid(1), pid(0)] {
            kill(rank, Signal::SIGKILL);
            eventually("the rank dies", || thread_states(rank) == ['Z']);
        }
        kill(proxy, Signal::SIGCONT);
        sandbox.write("go", "");
        job.finish().exits(9).stdout_has("ocean is pacific");
    }
}

fn thread_states(pid: u32) -> Vec<char> {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    threads.filter_map(|thread| Some(Process::read(thread.file_name().to_str()?.parse().ok()?)?.state)).collect()
}

#[test]
fn a_client_of_libpmix_meets_its_children_without_connecting() {
    let (Some(clients), Some(cluster)) = (direct_clients(), Cluster::start(2)) else { return };
    for (client, host) in clients.iter().flat_map(|client| [(client, 1), (client, 2)]) {
        let job = cluster.rankrun(["-hosts", cluster.host(1), client, cluster.host(host)]).run().success();
        assert_eq!(job.sorted_lines(), [&["2 children"; 3][..], &["rank 0 says hello"; 2]].concat());
    }
}

#[test]
fn a_rank_can_start_a_job_of_either_protocol() {
    let (Some(outer), Some(other)) = (Dynamic::of("openmpi-5"), Mpi::find("mpich-5.0.2")) else { return };
    let Some(cluster) = Cluster::start(1) else { return };
    for inner in [&outer.mpi, &other] {
        let hello = inner.build("hello.c", &[]);
        let command = format!("{RANKRUN} -hosts localhost:2,{}:2 {hello}", cluster.host(1));
        let job = outer.job(&cluster, "-n 1", "system").arg(command).run().success();
        assert!(!job.stderr.contains("rankrun:"), "{job}");
        assert_eq!(job.stdout.matches("of 4, 2 on this node").count(), 4, "{job}");
    }
}

#[test]
fn an_abort_keeps_its_code_and_the_librarys_words() {
    let Some(cluster) = Cluster::start(2) else { return };
    for library in LIBRARIES {
        let Some(dynamic) = Dynamic::of(library) else { return };
        let job = dynamic.job(&cluster, &format!("-hosts {}", cluster.hosts()), "abort").run().exits(17);
        job.stderr_has(&format!("rankrun: rank 1 on {}", cluster.host(2))).stderr_has("MPI_ABORT was invoked");
        cluster.assert_nothing_left();
    }
}

#[test]
fn a_message_that_open_mpi_5_sends_to_the_server_is_its_ranks_output() {
    let Some(dynamic) = Dynamic::of("openmpi-5") else { return };
    dynamic.job(&Sandbox::new(), "-l -n 2", "abort").run().exits(17).stderr_has("[1] MPI_ABORT was invoked");
}

#[test]
fn data_that_no_fence_carried_is_fetched_through_the_tree() {
    let (Some(mpi), Some(cluster)) = (Mpi::find("openmpi-5"), Cluster::start(3)) else { return };
    let job = cluster.rankrun(["--fanout", "1", "-hosts", &hosts(&cluster, "1,2,3"), &mpi.build("neighbours.c", &[])]);
    let job = job.envs(mpi.env()).env("OMPI_MCA_pmix_base_collect_data", "0").env("RANKRUN_LOG", "debug").run();
    assert_eq!(job.success().stderr_has("fetching PMIx data").sorted_lines(), ["0: 0", "1: 1", "2: 2"]);
}

#[test]
fn a_session_makes_a_communicator_across_hosts() {
    let (Some(mpi), Some(cluster)) = (Mpi::find("openmpi-5"), Cluster::start(2)) else { return };
    let job = cluster.rankrun(["-hosts", &cluster.hosts(), &mpi.build("session_group.c", &[])]).envs(mpi.env());
    assert_eq!(job.run().success().stdout, "2\n2\n");
}

#[test]
fn an_mpich_without_pmix_is_not_misled() {
    let (Some(mpich), Some(open_mpi)) = (Mpi::find("mpich-5.0.2"), Mpi::find("openmpi")) else { return };
    let (sandbox, hello) = (Sandbox::new(), mpich.build("hello.c", &[]));
    for words in [["--pmi", "pmix", &hello], [&hello, "--input", &open_mpi.build("hello.c", &[])]] {
        sandbox.rankrun(["-n", "2"]).args(words).envs(mpich.env()).run().success().stdout_has("rank 1 of 2");
    }
}

#[test]
fn a_rank_that_leaves_before_mpi_init_ends_the_job() {
    let Some(dynamic) = Dynamic::of("openmpi") else { return };
    dynamic.job(&Sandbox::new(), "-n 1 true : -n 1", "wait").run().failure().stderr_has("rank 0");
}

#[test]
fn only_oversubscribed_ranks_yield() {
    let allowed = nix::sched::sched_getaffinity(nix::unistd::Pid::this()).unwrap();
    let cpu = (0..).find(|&cpu| allowed.is_set(cpu).unwrap()).unwrap().to_string();
    for library in LIBRARIES {
        let (Some(mpi), sandbox) = (Mpi::find(library), Sandbox::new()) else { return };
        for (ranks, expected) in [("1", "spins\n"), ("2", "yields\nyields\n")] {
            let job = sandbox.command("taskset").args(["-c", &cpu, RANKRUN, "-n", ranks]);
            let job = job.arg(mpi.build("yields.c", &["-rdynamic"])).envs(mpi.env());
            assert_eq!(job.run().success().stdout, expected, "{library}");
        }
    }
}

#[test]
fn crashes_and_hangs_are_explained_as_under_pmi() {
    let (Some(mpi), Some(cluster)) = (Mpi::find("openmpi"), Cluster::start(2)) else { return };
    let job = || cluster.rankrun(["-hosts", &cluster.hosts()]).envs(mpi.env());
    let crashed = job().args(["--backtrace", &mpi.build("crashes.c", &[]), "null"]).run().failure();
    crashed
        .stderr_has(&format!("rank 1 on {}", cluster.host(2)))
        .stderr_has("died of SIGSEGV")
        .stderr_has("crashes.c:16");
    let hung = job().args(["--hang-after", "1", &mpi.build("recv_cycle.c", &[])]).run().failure();
    hung.stderr_has("MPI_Recv at recv_cycle.c:10");
    cluster.assert_nothing_left();
}

#[test]
fn the_debugger_stops_a_program_and_one_behind_a_script() {
    let (Some(mpi), Some(_), sandbox) = (Mpi::find("openmpi"), need("gdb", "gdb"), Sandbox::new()) else { return };
    let (hello, wrapper) = (mpi.build("hello.c", &[]), sandbox.script("wrapper", "#!/bin/sh\n\"$@\"\nexit\n"));
    let job = sandbox.rankrun(["--gdb", &hello, ":", &wrapper, &hello]).envs(mpi.env());
    let job = job.run_with_input("break hello.c:15\ncontinue\nwait\nprint size * 21\ncontinue\nwait\n").success();
    job.stdout_has("[0-1] 42").stdout_has("rank 1 of 2");
}

#[test]
fn the_servers_files_are_private_and_go_with_a_killed_launcher() {
    let (Some(dynamic), Some(cluster)) = (Dynamic::of("openmpi"), Cluster::start(1)) else { return };
    let mut job = dynamic.job(&cluster, &format!("-hosts localhost,{}", cluster.host(1)), "wait").start();
    job.wait_for_lines(2, "waiting as");
    let entries = |host| std::fs::read_dir(cluster.host_file(host, "tmp")).unwrap().map(Result::unwrap);
    for host in [0, 1] {
        let modes: Vec<_> = entries(host).map(|entry| entry.metadata().unwrap().mode() & 0o777).collect();
        assert!(!modes.is_empty() && modes.iter().all(|&mode| mode == 0o700), "{modes:?}");
    }
    job.signal(Signal::SIGKILL);
    cluster.assert_nothing_left();
    assert_eq!(entries(0).chain(entries(1)).map(|entry| entry.path()).collect::<Vec<_>>(), [""; 0].map(PathBuf::from));
}

#[test]
fn the_servers_port_is_closed_to_other_users() {
    for library in ["openmpi", "openmpi-5"] {
        let (Some(mpi), Some(()), sandbox) = (Mpi::find(library), need_root("act as another user"), Sandbox::new())
        else {
            return;
        };
        let script = r#"address=${PMIX_SERVER_URI4##*//}
            setpriv --reuid 65534 bash -c "cat < /dev/tcp/${address/://}" && exec "$0""#;
        let job = sandbox.rankrun(["bash", "-c", script, &mpi.build("hello.c", &[])]).env("RANKRUN_LOG", "debug");
        let done = job.envs(mpi.env()).run().success().stdout_has("rank 0 of 1");
        assert_eq!(done.stderr.matches("turned another user away").count(), 1, "{done}");
    }
}

#[test]
fn the_librarys_own_port_admits_nobody() {
    let (Some(dynamic), sandbox) = (Dynamic::of("openmpi"), Sandbox::new()) else { return };
    let mut job = dynamic.job(&sandbox, "-n 1", "wait").start();
    let (rank, _) = shared_memory_of(&mut job);
    let proxy = Process::read(rank).unwrap().parent;
    let descriptors = std::fs::read_dir(format!("/proc/{proxy}/fd")).unwrap().flatten();
    let held: Vec<_> = descriptors.filter_map(|entry| std::fs::read_link(entry.path()).ok()).collect();
    let environment = std::fs::read_to_string(format!("/proc/{rank}/environ")).unwrap();
    let mut ports = Vec::new();
    for line in std::fs::read_to_string("/proc/net/tcp").unwrap().lines().skip(1) {
        let fields: Vec<_> = line.split_whitespace().collect();
        let (port, is_listening) = (u16::from_str_radix(&fields[1][9..], 16).unwrap(), fields[3] == "0A");
        let is_offered = environment.contains(&format!("127.0.0.1:{port}\0"));
        if is_listening && !is_offered && held.contains(&format!("socket:[{}]", fields[9]).into()) {
            ports.push(port);
        }
    }
    let [port] = ports[..] else { panic!("{ports:?}") };
    let mut caller = TcpStream::connect(("127.0.0.1", port)).unwrap();
    caller.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    assert_eq!(caller.read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_killed_job_leaves_no_files() {
    check_nothing_stays_in_shared_memory("openmpi", "_segment");
}

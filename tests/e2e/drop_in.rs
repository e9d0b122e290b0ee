//! What it takes to stand in for Hydra: its names, its version text, and the software that calls it.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;

use crate::support::{Cluster, Mpi, RANKRUN, Sandbox, eventually, need, need_root, source};

#[test]
fn links_replace_hydra_and_give_it_back() {
    let sandbox = Sandbox::new();
    sandbox.script("mpi/mpiexec.hydra", "#!/bin/sh\necho the old one\n");
    symlink("mpiexec.hydra", sandbox.path("mpi/mpiexec")).unwrap();
    let on_path = |script: &str| sandbox.shell(&format!("PATH=$PWD/mpi:$PATH; {script}")).run().success();
    // A second time must not take our own links for something to keep.
    for _ in 0..2 {
        assert_eq!(on_path("rankrun links mpi").stderr, "");
    }
    assert_eq!(on_path("for name in mpiexec mpirun mpiexec.hydra; do $name echo new; done").stdout, "new\n".repeat(3));
    on_path("rankrun links mpi --undo");
    assert_eq!(on_path("mpiexec; ls mpi").stdout, "the old one\nmpiexec\nmpiexec.hydra\n");
}

#[test]
fn links_warn_of_an_mpiexec_that_comes_first() {
    let sandbox = Sandbox::new();
    let first = sandbox.script("conda/mpiexec", "#!/bin/sh\n");
    let done = sandbox.shell("PATH=$PWD/conda:$PWD/mine:$PATH; rankrun links mine").run().success();
    done.stderr_has(&format!("{first} comes first on PATH"));
}

#[test]
fn a_commands_name_is_a_program_under_hydras_names_and_after_two_dashes() {
    let sandbox = Sandbox::new();
    sandbox.link("mpirun");
    sandbox.script("own/links", "#!/bin/sh\necho mine\n");
    let done = sandbox.shell("PATH=$PWD/own:$PATH; mpirun links && rankrun -- links").run().success();
    assert_eq!(done.stdout, "mine\nmine\n");
}

#[test]
fn the_version_reads_as_hydras_and_as_no_other_launchers() {
    let text = Sandbox::new().rankrun(["--version"]).run().success().stdout;
    assert!(text.starts_with("HYDRA build details:\n    Version: "), "{text}");
    assert!(text.contains("mpich") && text.contains(concat!("rankrun ", env!("CARGO_PKG_VERSION"))), "{text}");
    assert!(!["Open MPI", "OpenRTE", "Intel"].iter().any(|name| text.contains(name)), "{text}");
}

#[test]
fn an_option_has_its_own_help() {
    let sandbox = Sandbox::new();
    sandbox.rankrun(["-help", "all"]).run().success().stdout_has("-ppn COUNT");
    insta::assert_snapshot!(sandbox.rankrun(["-n", "2", "-machinefile", "-h"]).run().success().stdout, @r"
    -f, -hostfile, -machinefile FILE
        Read the hosts from a file.
        Each line is NAME[:SLOTS] [slots=N] [user=NAME] [binding=SPEC].
        Variable: HYDRA_HOST_FILE
        Parameter: I_MPI_HYDRA_HOST_FILE
    ");
}

#[test]
fn profile_counts_the_pmi_requests_of_every_node() {
    let rank = r#"for request in "init pmi_version=1 pmi_subversion=1" barrier_in finalize; do
        echo cmd=$request >&$PMI_FD; read -r <&$PMI_FD
    done"#;
    let job = ["-profile", "-launcher", "fork", "-hosts", "a:2,b,c", "--fanout", "2", "bash", "-c", rank];
    Sandbox::new().rankrun(job).run().success().stdout_has("] Number of PMI calls seen by the server: 12\n");
}

#[test]
fn groff_reads_the_man_page_without_a_warning() {
    let Some(groff) = need("groff", "groff-base") else { return };
    let sandbox = Sandbox::new();
    sandbox.write("page", sandbox.rankrun(["generate", "man"]).run().success().stdout);
    let done = sandbox.command(groff).args(["-man", "-ww", "-Tascii", "-P-cbu", "page"]).run().success();
    assert_eq!(done.stdout_has("-ppn, -perhost, -grr COUNT").stderr, "");
}

#[test]
fn shells_complete_options_values_and_commands() {
    let sandbox = Sandbox::new();
    sandbox.link("rankrun");
    sandbox.write("nodes.txt", "");
    let zsh_start = "fpath+=($PWD); autoload compinit; compinit -uD";
    for (shell, flags, start) in [
        ("bash", &["--norc", "-i"][..], "source _rankrun"),
        ("zsh", &["-fi"], zsh_start),
        ("fish", &["-Ni"], "source _rankrun"),
    ] {
        let Some(path) = need(shell, shell) else { continue };
        sandbox.write("_rankrun", sandbox.rankrun(["generate", shell]).run().success().stdout);
        let mut terminal = sandbox.command(path).args(flags).start_on_terminal();
        terminal.send(format!("{start}; echo set''up\r"));
        terminal.wait_for("setup");
        for (typed, completed) in [
            ("-n 2 -bind-t", "-n 2 -bind-to"),
            ("--hang", "--hang-after"),
            ("-l -launcher fo", "-l -launcher fork"),
            ("-f node", "-f nodes.txt"),
            ("namese", "nameserver"),
            ("daemon ke", "daemon keys"),
            ("daemon start -hostf", "daemon start -hostfile"),
            ("links --un", "links --undo"),
        ] {
            // Ctrl-A goes to the start of the completed line, which is then printed and not run.
            terminal.send(format!("rankrun {typed}\t\x01printf '%s+' \r"));
            terminal.wait_for(&format!("rankrun+{}+", completed.replace(' ', "+")));
        }
    }
}

#[test]
fn a_range_and_an_ipv6_address_reach_real_hosts() {
    let Some(cluster) = Cluster::with_namespaces(3) else { return };
    for (host, address) in [(0, "fd00::1/64"), (3, "fd00::4/64")] {
        cluster.on(host, "ip").args(["address", "add", address, "dev", "eth0", "nodad"]).run().success();
    }
    cluster.shell("sed -i 's/^node3,/&fd00::4,/' ~/.ssh/known_hosts").run().success();
    cluster.write("hosts", "\u{feff}node[1-2]\t# small\r\n[fd00::4]:2");
    for launcher in [&[][..], &["-launcher", "rsh", "-launcher-exec", "ssh"]] {
        let done = cluster.rankrun(launcher).args(["-f", "hosts", "-l", "hostname"]).run().success();
        assert_eq!(done.sorted_lines(), ["[0] node1", "[1] node2", "[2] node3", "[3] node3"]);
    }
}

#[test]
fn cmake_finds_the_link_and_ctest_runs_through_it() {
    let (Some(cluster), Some(mpi), Some(_)) = (Cluster::start(3), Mpi::find("mpich"), need("cmake", "cmake")) else {
        return;
    };
    cluster.rankrun(["links", "mpi/bin"]).run().success();
    symlink(mpi.tool("mpicc"), cluster.path("mpi/bin/mpicc")).unwrap();
    let build = "PATH=$PWD/mpi/bin:$PATH; cmake -S \"$SOURCE\" -B build && cmake --build build";
    cluster.shell(build).env("SOURCE", source("cmake")).run().success();
    let cache = cluster.read("build/CMakeCache.txt");
    let found = cache.lines().find_map(|line| line.strip_prefix("MPIEXEC_EXECUTABLE:FILEPATH=")).unwrap();
    assert_eq!(fs::canonicalize(found).unwrap(), fs::canonicalize(RANKRUN).unwrap());

    let ctest = cluster.command("ctest").args(["--test-dir", "build", "--verbose"]).envs(mpi.env());
    ctest.clone().run().success().stdout_has("rank 2 of 3, 3 on this node");
    let hosts = cluster.write("hosts", cluster.hosts().replace(',', "\n"));
    ctest.env("HYDRA_HOST_FILE", hosts).run().success().stdout_has("rank 2 of 3, 1 on this node");
}

#[test]
fn gdb_reads_the_mpir_table_of_a_stripped_launcher() {
    let Some(gdb) = need("gdb", "gdb") else { return };
    let sandbox = Sandbox::new();
    sandbox.command("strip").args(["-o", "mpiexec", RANKRUN]).run().success();
    let script = r#"
        break MPIR_Breakpoint
        run
        set $entry = *(char ***)&MPIR_proctable
        set $rank = 0
        while $rank < *(int *)&MPIR_proctable_size && *(int *)&MPIR_debug_state == 1
            printf "table %d %s %s %d\n", $rank, $entry[0], $entry[1], *(int *)($entry + 2)
            set $entry = $entry + 3
            set $rank = $rank + 1
        end
        continue
    "#;
    let rank = "echo rank $PMI_RANK $PMI_HOSTNAME $0 $$";
    let done = sandbox
        .command(gdb)
        .args(["-batch", "-nx", "-x", &sandbox.write("script", script), "--args", "./mpiexec", "-launcher", "fork"])
        .args(["-outfile", "out", "-hosts", "a,b", "-n", "20", "sh", "-c", rank, ":", "-n", "1", "/bin/sh", "-c", rank])
        .run()
        .success();
    let marked = |text: &str, mark| -> BTreeSet<_> {
        text.lines().filter_map(|line| line.strip_prefix(mark).map(str::to_owned)).collect()
    };
    let ranks = marked(&sandbox.read("out"), "rank ");
    assert_eq!((marked(&done.stdout, "table "), ranks.len()), (ranks.clone(), 21), "{done}");
}

#[test]
fn a_debugger_that_attaches_later_finds_the_mpir_table() {
    let (Some(gdb), Some(())) = (need("gdb", "gdb"), need_root("attach to any process")) else { return };
    let sandbox = Sandbox::new();
    let job = sandbox.rankrun(["-n", "3", "sleep", "1000"]).start();
    let ask =
        ["-batch", "-nx", "-readnever", "-p", &job.pid().to_string(), "-ex", "print *(int *)&MPIR_proctable_size"];
    eventually("the table is filled", || sandbox.command(&gdb).args(ask).run().stdout.contains("$1 = 3"));
}

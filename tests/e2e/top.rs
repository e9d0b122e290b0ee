//! `rankrun top`. These tests assert only what holds on a busy machine; the benchmark's `top` rows check the figures.

use std::time::{Duration, Instant};

use serde_json::Value;

use crate::support::{
    Cluster, Cmd, Mpi, RANKRUN, Running, Sandbox, Signal, compile, eventually, kill, need, python, source,
};

const FOR_EVER: &str = "1000000000";

fn start(job: Cmd, ranks: usize) -> Running {
    let mut job = job.start();
    job.wait_for_lines(ranks, "is ready");
    job
}

/// Asks again until the answer is as wanted, since a busy machine may take long to give enough samples.
#[track_caller]
fn json_where(sandbox: &Sandbox, job: &str, is_wanted: impl Fn(&Value) -> bool) -> Value {
    let mut top = Value::Null;
    eventually("rankrun top says what is expected", || {
        top = serde_json::from_str(&sandbox.rankrun(["top", job, "--json", "--seconds", "1"]).run().success().stdout)
            .unwrap();
        println!("{} {}", top["verdict"], top["notes"]);
        is_wanted(&top)
    });
    top
}

fn note<'a>(top: &'a Value, kind: &str) -> Option<&'a str> {
    top["notes"].as_array()?.iter().find(|note| note["kind"] == kind)?["text"].as_str()
}

fn line_of(marker: &str) -> usize {
    std::fs::read_to_string(source("uneven.c")).unwrap().lines().position(|line| line.contains(marker)).unwrap() + 1
}

fn finds_the_slow_and_large_rank(library: &str, options: &[&str]) {
    let (Some(cluster), Some(mpi)) = (Cluster::start(2), Mpi::find(library)) else { return };
    let program = mpi.build("uneven.c", &[]);
    let words = ["-hosts", &cluster.hosts(), "-n", "2", &program, FOR_EVER, "3000", "1", "20", "200", "0"];
    let job = start(cluster.rankrun(options).args(words).envs(mpi.env()), 2);
    let pid = job.pid().to_string();

    let top = json_where(&cluster, &pid, |top| top["verdict"]["kind"] == "held_up");
    let text = cluster.normalise(top["verdict"]["text"].as_str().unwrap());
    let places = format!(
        "MPI_Allreduce at uneven.c:{}, while it is in refine (uneven.c:{}).",
        line_of("/* wait */"),
        line_of("/* work */")
    );
    assert!(text.starts_with("Rank 1 on node2 holds the others up") && text.ends_with(&places), "{text}");
    let megabytes = |rank: usize| top["ranks"][rank]["resident_bytes"].as_f64().unwrap() / f64::from(1 << 20);
    assert!((megabytes(1) - megabytes(0) - 200.0).abs() < 10.0, "{top}");

    let remote = format!("{}:{pid}", cluster.host(0));
    let screen =
        cluster.on(1, RANKRUN).args(["top", &remote, "--seconds", "1", "--sort", "memory"]).run().success().stdout;
    let first_row = screen.lines().skip_while(|line| !line.contains("MEMORYv")).nth(1).unwrap();
    assert!(first_row.contains(&format!("1 {}", cluster.host(2))), "{screen}");
}

#[test]
fn the_rank_that_holds_mpich_up_is_named_with_its_place_and_size() {
    finds_the_slow_and_large_rank("mpich", &[]);
}

#[test]
fn the_rank_that_holds_open_mpi_up_is_named_with_its_place_and_size() {
    finds_the_slow_and_large_rank("openmpi", &[]);
}

#[test]
fn our_own_library_is_not_taken_for_the_caller() {
    finds_the_slow_and_large_rank("mpich", &["--summary"]);
}

#[test]
fn lammps_on_an_uneven_system_waits_for_the_rank_with_the_atoms() {
    let (Some(cluster), Some(mpi), Some(lammps)) = (Cluster::start(2), Mpi::find("openmpi"), need("lmp", "lammps"))
    else {
        return;
    };
    // The atoms fill half of the box, which is rank 0's part.
    let input = ["-log", "none", "-in", &source("slab.lammps"), "-var", "filled", "0.5", "-var", "steps", FOR_EVER];
    let job = cluster.rankrun(["--pty", "-hosts", &cluster.hosts(), "-n", "2", &lammps]).args(input);
    let mut job = job.envs(mpi.env()).start();
    job.wait_for("Setting up");
    json_where(&cluster, &job.pid().to_string(), |top| {
        let text = cluster.normalise(top["verdict"]["text"].as_str().unwrap());
        text.starts_with("Rank 0 on node1 holds the others up") && text.contains("is in LAMMPS_NS::PairLJCut::compute")
    });
}

#[test]
fn a_python_rank_is_found_at_its_line() {
    let (sandbox, Some(mpi), Some(python)) = (Sandbox::new(), Mpi::find("mpich-4.3.2"), python()) else { return };
    let script = "from mpi4py.MPI import COMM_WORLD as world\nimport time\nprint('it is ready', flush=True)\n\
        while True:\n  if world.rank == 0: time.sleep(0.3)\n  world.Barrier()\n";
    let job = sandbox.rankrun(["-n", "2", &python, &sandbox.write("naps.py", script)]).envs(mpi.python_env());
    let job = start(job, 2);
    let top = json_where(&sandbox, &job.pid().to_string(), |top| top["verdict"]["kind"] == "held_up");
    let text = top["verdict"]["text"].as_str().unwrap();
    assert!(
        text.starts_with("Rank 0 on") && text.contains("MPI_Barrier at naps.py:6") && text.contains("naps.py:5"),
        "{text}"
    );
}

#[test]
fn ranks_on_one_cpu_and_a_leak_are_pointed_out() {
    let (sandbox, Some(mpi)) = (Sandbox::new(), Mpi::find("mpich")) else { return };
    let allowed = nix::sched::sched_getaffinity(nix::unistd::Pid::this()).unwrap();
    let cpu = (0..).find(|&cpu| allowed.is_set(cpu) == Ok(true)).unwrap().to_string();
    let words = ["-n", "2", "taskset", "-c", &cpu, &mpi.build("uneven.c", &[]), FOR_EVER, "3000", "1", "1", "0", "3"];
    let job = start(sandbox.rankrun(words).envs(mpi.env()), 2);
    let has_both = |top: &Value| note(top, "shared_cpus").and(note(top, "growing_memory")).is_some();
    let top = json_where(&sandbox, &job.pid().to_string(), has_both);
    let (shared, growing) = (note(&top, "shared_cpus").unwrap(), note(&top, "growing_memory").unwrap());
    assert!(shared.starts_with("Ranks 0-1 on") && shared.contains(&format!("share CPU {cpu}")), "{shared}");
    assert!(growing.starts_with("Rank 1 on") && top["ranks"][0]["growth_bytes_per_second"].is_null(), "{growing}");
}

#[test]
fn no_system_call_of_a_rank_is_cut_short() {
    let sandbox = Sandbox::new();
    let job = start(sandbox.rankrun(["-n", "4", &compile("uninterrupted.c", &[])]), 4);
    let has_samples = |rank: &Value| rank["samples"].as_u64() >= Some(40);
    let top =
        json_where(&sandbox, &job.pid().to_string(), |top| top["ranks"].as_array().unwrap().iter().all(has_samples));
    assert!(top["sites"].as_array().unwrap().iter().any(|site| site["call"] == "epoll_wait"), "{top}");
    sandbox.write("stop", "");
    job.finish().success();
}

#[test]
fn json_has_every_rank_of_a_job_that_needs_several_answers() {
    let sandbox = Sandbox::new();
    let job = start(sandbox.rankrun(["-n", "450", "sh", "-c", "echo it is ready; exec sleep 600"]), 450);
    let top = json_where(&sandbox, &job.pid().to_string(), |_| true);
    assert!(top["ranks"].as_array().unwrap().iter().map(|rank| rank["rank"].as_u64().unwrap()).eq(0..450));
}

/// A thread that only computes gives up its CPU of its own accord only when it is stopped.
fn stops_of(pid: u32) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:")).unwrap().trim().parse().unwrap()
}

#[test]
fn sampling_ends_when_the_viewer_stalls_or_is_killed() {
    let sandbox = Sandbox::new();
    let mut job =
        sandbox.rankrun(["-n", "1", "nice", "-n", "5", "sh", "-c", "echo $$ is ready; while :; do :; done"]).start();
    let rank = job.wait_for(" ").trim().parse().unwrap();
    let viewer = sandbox.rankrun(["top", &job.pid().to_string()]).start_on_terminal();
    for (signal, sampling) in [(Signal::SIGSTOP, "begins"), (Signal::SIGKILL, "begins again")] {
        let before = stops_of(rank);
        viewer.signal(Signal::SIGCONT);
        eventually(&format!("sampling {sampling}"), || stops_of(rank) > before + 5);
        viewer.signal(signal);
        let mut last = (stops_of(rank), Instant::now());
        eventually("the rank is left alone", || {
            if stops_of(rank) != last.0 {
                last = (stops_of(rank), Instant::now());
            }
            last.1.elapsed() > Duration::from_millis(700)
        });
    }
    assert!(job.is_running());
}

/// A terminal that can say what it shows. It runs a shell.
struct Tmux<'a> {
    sandbox: &'a Sandbox,
}

impl Tmux<'_> {
    fn run(&self, words: &[&str]) -> String {
        let tmux = self.sandbox.command("tmux").args(["-u", "-f", "/dev/null", "-S", "tmux.socket"]);
        tmux.args(words).env("LANG", "C.UTF-8").run().success().stdout
    }

    /// Presses keys, and waits until the screen shows all of the texts.
    #[track_caller]
    fn press(&self, keys: &[&str], texts: &[&str]) -> String {
        self.run(&[&["send-keys"], keys].concat());
        let mut screen = String::new();
        eventually(&format!("the screen shows {texts:?}"), || {
            let shown = self.run(&["capture-pane", "-p"]);
            if shown != std::mem::replace(&mut screen, shown.clone()) {
                println!("{shown}");
            }
            texts.iter().all(|text| screen.contains(text))
        });
        screen
    }
}

#[test]
fn the_live_view_follows_keys_a_resize_a_suspension_and_the_end_of_the_job() {
    let (sandbox, Some(_)) = (Sandbox::new(), need("tmux", "tmux")) else { return };
    let script = "echo rank $PMI_RANK is ready, pid $$; exec sleep 600";
    let mut job = sandbox.rankrun(["-n", "40", "sh", "-c", script]).start();
    let ready = job.wait_for_lines(40, "is ready");
    let pid_of_7 =
        ready.iter().find_map(|line| line.strip_prefix("rank 7 is ready, pid ")).unwrap().trim().parse().unwrap();
    let tmux = Tmux { sandbox: &sandbox };
    tmux.run(&["new-session", "-d", "-x", "80", "-y", "24", "bash --norc", ";", "set", "status", "off"]);
    let top = format!("{RANKRUN} top {}; echo status $?", job.pid());

    tmux.press(&[&top, "Enter"], &["40 ranks on 1 host", "MPI▲", "sleeping", "Hottest call sites", "q quit"]);
    assert!(tmux.run(&["capture-pane", "-p", "-e"]).contains("38;5;"));
    tmux.press(&["Left", "Left", "Left", "r"], &["RANK▼"]);
    tmux.press(&["Down", "Enter"], &["Rank 38 on", "nanosleep", "rank 38 is ready"]);
    tmux.press(&["1", "2", "Enter"], &["Rank 12 on", "rank 12 is ready"]);
    tmux.press(&["Escape"], &["RANK▼"]);
    tmux.press(&["End"], &["-40 of 40"]);
    kill(pid_of_7, Signal::SIGSTOP);
    tmux.run(&["resize-window", "-x", "150", "-y", "70"]);
    tmux.press(&["Home"], &["Rank 7 on", "is stopped by a signal", "  39  ", "   0  "]);
    tmux.press(&["C-z"], &["Stopped"]);
    tmux.press(&["fg", "Enter"], &["RANK▼"]);
    tmux.press(&["r"], &["RANK▲"]);
    assert!(!tmux.press(&["q"], &["Stopped"]).contains("RANK"));

    tmux.press(&[&format!("clear; NO_COLOR=1 LANG=C {top}"), "Enter"], &["MPI^", "is stopped by a signal"]);
    let plain = tmux.run(&["capture-pane", "-p", "-e"]);
    assert!(plain.is_ascii() && !plain.contains("38;5;"), "{plain}");
    job.signal(Signal::SIGKILL);
    tmux.press(&[], &["the job has ended", "is stopped by a signal", "status 0"]);
    tmux.run(&["kill-server"]);
    sandbox.assert_nothing_left();
}

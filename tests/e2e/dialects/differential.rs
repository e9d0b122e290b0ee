//! The same command lines under the real launchers and under rankrun, comparing each rank's host, CPUs and variables.
//!
//! `DIALECT_SEEDS=100..400` replaces the sample of generated lines.

use std::collections::{BTreeMap, BTreeSet};

use super::lines::{self, Peer};
use crate::support::{Cluster, Mpi, RANKRUN, compile};

/// Both have two sockets of four cores, where CPU n and CPU n + 8 are threads of one core.
const MACHINES: [&str; 2] = [
    "package:2 [numa] l3:2 l2:2 l1:1 core:1 pu:2(indexes=0,8,1,9,2,10,3,11,4,12,5,13,6,14,7,15)",
    "package:2 l3:2 [numa] l2:2 l1:1 core:1 pu:2(indexes=0,8,1,9,2,10,3,11,4,12,5,13,6,14,7,15)",
];

const RANK: &str = r#"#!/bin/sh
read -r host </proc/sys/kernel/hostname
if [ -z "$MASKS" ]; then cpus=$(sed -n 's/^Cpus_allowed_list:\s*//p' /proc/$$/status)
elif [ -e "$MASKS/$$" ]; then read -r cpus <"$MASKS/$$"
else cpus=0-15; fi
if [ "$1" = intel ]; then numbers="$PMI_RANK $PMI_SIZE $cpus local=$MPI_LOCALRANKID/$MPI_LOCALNRANKS"
else
  numbers="$OMPI_COMM_WORLD_RANK $OMPI_COMM_WORLD_SIZE $cpus"
  numbers="$numbers local=$OMPI_COMM_WORLD_LOCAL_RANK/$OMPI_COMM_WORLD_LOCAL_SIZE"
  [ -z "$ONE_HOST" ] || numbers="$numbers universe=$OMPI_UNIVERSE_SIZE"
fi
echo "RANK $numbers $host A=$A B=$B in $PWD"
"#;

/// Ends the launcher once every rank has spoken, since Open MPI 5 at times hangs after ranks that exit at once.
const UNTIL_ALL_HAVE_SPOKEN: &str = r#"#!/bin/bash
exec 3< <(exec "$@" </dev/null)
launcher=$! count=0
while read -r word rank size rest <&3; do
  [[ $word == RANK ]] || continue
  echo "$word $rank $size $rest"
  ((++count < size)) || break
done
kill -9 "$launcher" 2>/dev/null
exit 0
"#;

const FILES: [(&str, &str); 10] = [
    ("bare", "node1\nnode2\n"),
    ("slots", "node1 slots=3\nnode2 slots=2\n"),
    ("wide", "node2 slots=8 # big\n\nnode1 slots = 4\n"),
    ("repeats", "node1\nnode2\nnode1\nnode2\nnode1\n"),
    ("login", "node1 cpu=2\nnode0 slots=2\n"),
    ("counts", "node1:3\nnode2:2\n"),
    ("ranks", "rank 0=node2 slot=1:0-1\nrank 1=node1 slot=0:1\nrank 2=node1 slot=2-3\n"),
    ("app", "-np 1 -H node2 -x A=1 ./rank\n-np 2 -H node1:2 -x A=2 ./rank\n"),
    ("config", "-n 1 -host node2 -env A 1 ./rank intel\n-n 2 -host node1 -env A 2 ./rank intel\n"),
    ("tune", "-x A=1\n--mca hwloc_base_binding_policy socket\n"),
];

#[test]
fn open_mpi_4_starts_the_same_jobs() {
    compare(Peer::OpenMpi4);
}

#[test]
fn open_mpi_5_starts_the_same_jobs() {
    compare(Peer::OpenMpi5);
}

#[test]
fn intel_mpi_starts_the_same_jobs() {
    compare(Peer::Intel);
}

/// Each rank's CPUs and its other facts.
type Job = BTreeMap<u32, (BTreeSet<u32>, String)>;

struct Bench {
    cluster: Cluster,
    peer: Peer,
    launcher: String,
}

fn compare(peer: Peer) {
    let (Some(cluster), Some(mpi)) = (Cluster::with_namespaces(2), Mpi::find(peer.library())) else { return };
    cluster.script("rank", RANK);
    cluster.script("until-all-have-spoken", UNTIL_ALL_HAVE_SPOKEN);
    for (name, text) in FILES {
        cluster.write(name, text);
    }
    let bench = Bench { cluster, peer, launcher: mpi.tool("mpiexec") };
    let seeds = std::env::var("DIALECT_SEEDS").unwrap_or("0..5".into());
    let (first, end) = seeds.split_once("..").expect("FIRST..END");
    let seeds = first.parse::<u64>().unwrap()..end.parse().unwrap();

    let on_real_hardware = lines::on_real_hardware(peer).iter().map(|line| (line.to_string(), None, true));
    let from_the_field = lines::from_the_field(peer).iter().map(|line| (line.to_string(), Some(0), true));
    let generated = seeds.map(|seed| (lines::generate(peer, seed), Some(seed as usize % MACHINES.len()), false));
    let (mut same, mut refused, mut differences) = (0, 0, Vec::new());
    for (line, machine, must_run) in on_real_hardware.chain(from_the_field).chain(generated) {
        let described = machine.map(|index| MACHINES[index]);
        let (theirs, their_errors) = bench.theirs(&line, described);
        if theirs.is_empty() && !must_run {
            refused += 1;
            continue;
        }
        let (ours, our_errors) = bench.ours(&line, described);
        if theirs == ours && !ours.is_empty() {
            same += 1;
        } else {
            let (theirs, ours) = (show(&theirs, &ours, &their_errors), show(&ours, &theirs, &our_errors));
            differences.push(format!("{line}  (machine {machine:?})\n  theirs: {theirs}\n  ours:   {ours}"));
        }
    }
    println!("{peer:?}: {same} the same, {} different, {refused} refused by the peer", differences.len());
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

impl Bench {
    fn theirs(&self, line: &str, machine: Option<&str>) -> (Job, String) {
        let mut variables =
            vec![("OMPI_ALLOW_RUN_AS_ROOT", "1".into()), ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1".into())];
        if let Some(machine) = machine {
            let masks = self.cluster.path("masks");
            let _ = std::fs::remove_dir_all(&masks);
            std::fs::create_dir(&masks).unwrap();
            variables.extend([("HWLOC_SYNTHETIC", machine.to_owned()), ("HWLOC_THISSYSTEM", "1".into())]);
            variables.extend([("LD_PRELOAD", compile("described_cpus.c", &["-shared", "-fPIC"])), ("MASKS", masks)]);
        }
        self.set_login_variables(&variables);
        let (own_variables, words) = self.words(line);
        let command = self.cluster.command("./until-all-have-spoken").arg(&self.launcher).args(words);
        let done = command.envs(variables).envs(own_variables).run();
        (self.read_job(line, &done.stdout), done.stderr)
    }

    /// A binding on a described machine is only reported, so there the CPUs come from the report.
    fn ours(&self, line: &str, machine: Option<&str>) -> (Job, String) {
        self.set_login_variables(&[]);
        let (variables, words) = self.words(line);
        let command = self.cluster.command(RANKRUN).args(["--dialect", self.peer.dialect(), "--report-bindings"]);
        let done = command.args(words).envs(variables).envs(machine.map(|text| ("HWLOC_SYNTHETIC", text))).run();
        let mut job = self.read_job(line, &done.stdout);
        for (rank, (cpus, _)) in job.iter_mut().filter(|_| machine.is_some()) {
            let report = done.stderr.lines().find(|line| line.contains(&format!(": rank {rank} is "))).unwrap();
            *cpus = read_cpus(report.split_once("CPU").unwrap().1.split(' ').nth(1).unwrap());
        }
        (job, if done.status.success() { String::new() } else { done.stderr })
    }

    /// The peers' daemons get these from the login, as they pass on few of the launcher's variables.
    fn set_login_variables(&self, variables: &[(&str, String)]) {
        let script: String = variables.iter().map(|(name, value)| format!("export {name}='{value}'\n")).collect();
        for host in 1..=2 {
            self.cluster.write(&format!("{}/.bashrc", self.cluster.home(host)), &script);
        }
    }

    /// Splits `NAME=VALUE... WORDS...`, where `P` is the program.
    fn words<'a>(&self, line: &'a str) -> (Vec<(&'a str, &'a str)>, Vec<String>) {
        let mut words = line.split_whitespace().peekable();
        let variables = std::iter::from_fn(|| words.next_if(|word| !word.starts_with('-') && word.contains('=')));
        let mut variables: Vec<_> = variables.filter_map(|pair| pair.split_once('=')).collect();
        // Open MPI adds the launcher's cores to the universe even if its host is not listed, and we do not.
        if !["-H", "hostfile", "rankfile", "--app"].iter().any(|option| line.contains(option)) {
            variables.push(("ONE_HOST", "1"));
        }
        let program = [self.cluster.path("rank"), self.peer.dialect().to_owned()];
        (variables, words.flat_map(|word| if word == "P" { program.to_vec() } else { vec![word.to_owned()] }).collect())
    }

    fn read_job(&self, line: &str, stdout: &str) -> Job {
        // Open MPI 5 counts local ranks as it maps them to objects in turn, and we in the order of their ranks.
        let is_interleaved =
            ["by socket", "by numa", "by L3cache", "to socket", "to numa"].iter().any(|it| line.contains(it));
        let mut job = Job::new();
        for (_, text) in stdout.lines().filter_map(|text| text.split_once("RANK ")) {
            let [rank, _, cpus, mut facts] = text.splitn(4, ' ').collect::<Vec<_>>()[..] else { panic!("{text}") };
            if self.peer == Peer::OpenMpi5 && is_interleaved {
                facts = facts.split_once('/').unwrap().1;
            }
            job.insert(rank.parse().unwrap(), (read_cpus(cpus), facts.to_owned()));
        }
        job
    }
}

fn read_cpus(list: &str) -> BTreeSet<u32> {
    let ranges = list.split(',').map(|item| item.split_once('-').unwrap_or((item, item)));
    ranges.flat_map(|(first, last)| first.parse::<u32>().unwrap()..=last.parse().unwrap()).collect()
}

/// Each rank's host and CPUs, and the other facts of the first rank whose facts differ.
fn show(job: &Job, other: &Job, errors: &str) -> String {
    let mut text = String::new();
    for (cpus, facts) in job.values() {
        let host = facts.split(' ').find(|word| word.starts_with("node")).unwrap_or_default();
        let mask: u32 = cpus.iter().filter_map(|&cpu| 1u32.checked_shl(cpu)).sum();
        text += &format!("{host}:{mask:04x} ");
    }
    let differs = |(rank, (_, facts)): &(&u32, &(_, String))| other.get(rank).is_some_and(|(_, own)| own != facts);
    text.extend(job.iter().find(differs).map(|(rank, (_, facts))| format!("[{rank}: {facts}]")));
    if job.is_empty() { errors.to_owned() } else { text }
}

//! Command lines and the plans that they give. Nothing here starts a process or reaches a host.

mod dialects;

use std::ffi::OsString;
use std::fs;

use insta::assert_snapshot;
use rankrun_pmi::{Program, Spawn, WorldId};
use rankrun_protocol::spec::{NodeSpec, Segment, WorldSpec};
use rankrun_protocol::transport::Method;

use super::*;
use crate::options::given::Layer;
use crate::options::scan::{Scanned, scan};
use crate::options::{Origin, Request};

/// Plans a line of the form `NAME=VALUE... WORDS...`, in which `@` is the path of a file that holds `file`.
fn plan_with(file: &str, line: &str) -> Result<Plan, String> {
    plan_as("rankrun", file, line)
}

fn plan_as(called_as: &str, file: &str, line: &str) -> Result<Plan, String> {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("file").into_os_string().into_string().unwrap();
    fs::write(&path, file).unwrap();
    let word = |word: &str| if word == "@" { path.clone() } else { word.replace('~', " ") };
    let mut words = line.split_whitespace().peekable();
    let variables = std::iter::from_fn(|| words.next_if(|word| !word.starts_with('-') && word.contains('=')));
    let environment = variables.filter_map(|pair| pair.split_once('=')).map(|(name, value)| (word(name), word(value)));
    let environment = environment.collect();
    let planned =
        scan(words.map(|text| word(text).into()), Layer::CommandLine, &Origin::CommandLine).and_then(|scanned| {
            let Scanned::Parts(parts) = scanned else { panic!("{line} asks for no job") };
            Plan::resolve(&Request::gather(called_as.as_ref(), parts, environment)?, None)
        });
    planned.map_err(|error| error.to_string().replace(&path, "FILE"))
}

fn plan(line: &str) -> Plan {
    plan_with("", line).unwrap()
}

fn hosts_of(world: &WorldSpec, nodes: &[NodeSpec]) -> String {
    let names = world.placement.runs().flat_map(|(node, ranks)| ranks.map(move |_| &*nodes[node.0 as usize].host.name));
    names.collect::<Vec<_>>().join(" ")
}

/// Each rank's host, or the error.
fn placed(file: &str, line: &str) -> String {
    plan_with(file, line).map_or_else(|error| error, |plan| hosts_of(&plan.world, &plan.nodes))
}

fn variable(segment: &Segment, name: &str) -> Option<String> {
    segment.variable(name).map(|value| value.to_string_lossy().into_owned())
}

#[test]
fn ranks_are_placed() {
    for (line, hosts) in [
        ("-hosts a:2,b -n 5 p", "a a b a a"),
        ("--HOSTS=a:2,b -NP=2 p : -n 2 q", "a a b a"),
        ("-hosts a:2:ignored,,b: p : q", "a a b a a b"),
        ("-H n[08-10]:2 -n 5 -- -p", "n08 n08 n09 n09 n10"),
        ("-hosts 2001:db8::1,[2001:db8::2]:2 p", "2001:db8::1 2001:db8::2 2001:db8::2"),
        ("-hosts a,a,b,a -ppn 2 p", "a a b b a a"),
        ("-hosts a,b:3,c:2 -order-nodes UP p", "a c c b b b"),
        ("-hosts localhost,a -skip-launch-node p", "a"),
        ("-host a:2 p : -host b,c -n 3 q : r", "a a b c b a a b c"),
        ("-host a,b -n 1 p : -host a,b -n 1 q", "a b"),
        ("-n 1 p : -hosts a,b -n 1 q", "a b"),
        ("-hosts a,b,c -rankmap (vector,[0,(1,2,2)]x2,2) -n 12 p", "a b b c c a b b c c c a"),
        ("-hosts a,b -rankmap [[1]x4000000000]x4000000000 -n 2 p", "b b"),
        ("-hosts a:3,b:2 --map-by node -n 6 p", "a b a b a a"),
        ("-hosts a,b --map-by ppr:2:node:OVERSUBSCRIBE p", "a a b b"),
        ("SLURM_NODELIST=n[08-09],m1 SLURM_TASKS_PER_NODE=2(x2),1 p", "n08 n08 n09 n09 m1"),
        ("LSF_BINDIR=/x LSB_MCPU_HOSTS=a~1~b~2~ p", "a b b"),
    ] {
        assert_eq!(placed("", line), hosts, "{line}");
    }
}

#[test]
fn files_as_people_save_them_give_the_same_job() {
    for file in
        ["a:2\nb\n", "\u{feff}# ours\r\n\r\n\ta:2\t# big\r\nb", "a\ra\rb#small\r", "a slots=2 max_slots=4\nb\u{a0}\n"]
    {
        assert_eq!(placed(file, "-f @ p"), "a a b", "{file:?}");
        assert_eq!(placed(file, "PBS_NODEFILE=@ p"), "a a b", "{file:?}");
    }
    assert_eq!(placed("a 2 all.q@a UNDEFINED\nb 1 q\n", "SGE_ROOT=/x ARC=x PE_HOSTFILE=@ p"), "a a b");
    let configuration = "\u{feff}-hosts a,b\r\n-n \\\r\n 1 p # one\r\n-n 2 q :\r\n-n 1 r";
    assert_eq!(placed(configuration, "-configfile @"), "a b a b");
}

#[test]
fn a_hosts_later_line_keeps_its_user_and_binding() {
    let plan = plan_with("a:2\na user=ann binding=rr\na\n", "-f @ p").unwrap();
    let NodeSpec { host, binding, .. } = &plan.nodes[0];
    assert_eq!(
        (plan.world.size(), host.user.as_deref(), binding.as_deref()),
        (4, Some("ann"), Some(&"rr".parse().unwrap()))
    );
}

#[test]
fn mistakes_are_named() {
    let lines = [
        "-hots a p",
        "-n2 p",
        "-zzz p",
        "-l=3 p",
        "-l -l p",
        "-n 2 -n 3 p",
        "-l -prepend-pattern x p",
        "-ppn",
        "-genv A",
        "-n 2x p",
        "-n 0 p",
        "-n 2000000000 p",
        "-hosts a -n 40000 p",
        "-hosts n[1-9999999999] p",
        "-hosts a:x p",
        "-hosts -oProxyCommand=x p",
        "-hosts a,b -rankmap 0,2 p",
        "-rankmap (0,0,1) p",
        "-n 1 p :",
        ": p",
        "-n 1",
        "-launcher persist p",
        "-launcher shh p",
        "-rmk pbs p",
        "-n 2 --stdin 2 p",
        "--wrap 0 p",
        "HYDRA_DEBUG=maybe p",
        "--gdb --gdb-on-crash p",
        "-iface absent0 p",
    ];
    assert_snapshot!(lines.map(|line| placed("", line)).join("\n"), @r#"
    unknown option -hots; did you mean -host?
    unknown option -n2; did you mean -n 2?
    unknown option -zzz; --help lists the options
    -l 3: this option takes no value
    -l is given twice
    -n 3 conflicts with -n 2; give only one
    -prepend-pattern x conflicts with -l; give only one
    -ppn: COUNT must follow
    -genv A: VALUE must follow
    -n 2x: a whole number is needed
    -n 0: at least 1 is needed
    -n 2000000000: that is more than the limit of 16777216
    a would get more than the limit of 32768 ranks on one machine; name more hosts
    -hosts n[1-9999999999]: that is more than the limit of 1048576 hosts
    -hosts a:x: "x" is not a number of slots: a whole number is needed
    -hosts -oProxyCommand=x: "-oProxyCommand=x" is not a host name
    -rankmap 0,2: host 2 is not in the list, whose indices end at 1
    -rankmap (0,0,1): cannot be read from "0,1)" on; items are HOST, (FIRST,HOSTS,EACH) and [ITEMS]xN, with counts from 1
    segment 2 has no program; a : goes between two programs
    segment 1 has no program; a : goes between two programs
    no program to run; try rankrun -n 2 ./program, or --help
    -launcher persist: use rankrun daemon start and -launcher quic, which check who is asking
    -launcher shh: choose one of ssh, rsh, fork, quic, slurm, lsf, sge, pbs, manual
    -rmk pbs needs PBS_NODEFILE, which is not set
    --stdin 2: the job has only ranks 0-1
    --wrap 0: RANKS:COMMAND is needed, such as '2:valgrind -q', with every quote closed
    HYDRA_DEBUG=maybe: write 1, yes, true or on; or 0, no, false or off
    --gdb-on-crash conflicts with --gdb; give only one
    -iface absent0: this machine has no such interface; ip link lists them
    "#);
    let files = [
        ("a\nb ifhn=c\n", "-f @ p"),
        ("a,b", "-f @ p"),
        ("# none\n", "-f @ p"),
        ("a\0\n\0", "-f @ p"),
        ("\n-n x p", "-configfile @"),
        ("-n 2 q", "-configfile @ p"),
        ("", "-configfile @"),
        ("fanout = 4", "RANKRUN_SITE_FILE=@ p"),
    ];
    assert_snapshot!(files.map(|(file, line)| placed(file, line)).join("\n"), @r#"
    FILE:2: unexpected "ifhn=c"; a line is NAME[:SLOTS] [slots=N] [user=NAME] [binding=SPEC]
    FILE:1: "a,b" is not a host name
    the host file FILE names no host
    cannot read the host file FILE: it has NUL bytes, as UTF-16 has; save it as UTF-8
    FILE:2: -n x: a whole number is needed
    FILE:1: "q" is not an option, and the command line already names the program
    -configfile FILE: neither this file nor the command line names a program
    FILE:1: "fanout" is not an option, and a site file holds only options, such as --fanout 16
    "#);
}

#[test]
fn nearer_places_win() {
    let fanout = |line| plan_with("--fanout 2", line).unwrap().settings.fanout;
    assert_eq!(fanout("RANKRUN_SITE_FILE=@ p"), 2);
    assert_eq!(fanout("RANKRUN_SITE_FILE=@ RANKRUN_FANOUT=3 p"), 3);
    assert_eq!(fanout("HYDRA_CONFIG_FILE=@ RANKRUN_FANOUT=3 p"), 2);
    assert_eq!(fanout("HYDRA_CONFIG_FILE=@ --fanout 4 p"), 4);
    assert_eq!(placed("-hosts a -n 3 p", "-n 2 -hosts b -configfile @"), "b b");
    assert_eq!(placed("-hosts a", "RANKRUN_SITE_FILE=@ LSF_BINDIR=/x LSB_MCPU_HOSTS=b~1 p"), "b");
    assert!(!plan_with("--fold", "RANKRUN_SITE_FILE=@ RANKRUN_FOLD=0 p").unwrap().output.fold);
    assert!(plan("RANKRUN_NO_PTY=1 --pty p").settings.pty);
}

#[test]
fn a_user_cannot_undo_what_a_site_forbids() {
    let line = "RANKRUN_SITE_FILE=@ RANKRUN_NO_DAEMONS=0 RANKRUN_NO_SELF_COPY=0 -launcher quic p";
    let plan = plan_with("--no-daemons\n--no-self-copy\n", line).unwrap();
    assert_eq!((plan.settings.transport.method, plan.settings.transport.copy_self), (Method::Ssh, false));
    assert!(plan.notes[0].contains("turned off"));
}

#[test]
fn the_way_to_a_host_is_chosen() {
    let way = |line| plan(line).describe().lines().next().unwrap().split_once("by ").map(|(_, way)| way.to_owned());
    for (line, expected) in [
        ("-hosts localhost p", None),
        ("HYDRA_LAUNCHER_AUTOFORK=off -hosts localhost p", Some("SSH")),
        ("HYDRA_LAUNCHER_EXTRA_ARGS=-p~22 -enable-x -hosts a p", Some("ssh -X -p 22")),
        ("-launcher sge -hosts a p", Some("qrsh -inherit -V")),
        ("-launcher quic -hosts a p", Some("daemons")),
        ("SLURM_JOB_ID=1 -launcher quic -hosts a p", Some("SSH")),
        ("SLURM_NODELIST=a SLURM_TASKS_PER_NODE=1 -launcher quic p", Some("srun")),
    ] {
        assert_eq!(way(line).as_deref(), expected, "{line}");
    }
}

#[test]
fn the_environment_is_layered() {
    let line =
        "A=1 B=2 C=3 PATH=/bin DISPLAY=:0 PMI_FD=9 -genvlist A,DISPLAY -x C -genv D=g -env D e p : -envall --mca x y q";
    let segments = plan(line).world.segments;
    let values = |segment| ["A", "B", "C", "D", "DISPLAY", "PMI_FD", "OMPI_MCA_x"].map(|name| variable(segment, name));
    let values = |segment| values(segment).map(|value| value.unwrap_or("-".into())).join(" ");
    assert_eq!(values(&segments[0]), "1 - 3 e - - y");
    assert_eq!(values(&segments[1]), "1 2 3 g - - y");
    assert_eq!(segments[0].withheld, ["B", "C", "PMI_FD"]);
}

#[test]
fn a_node_keeps_what_its_batch_system_set() {
    let line = "SLURM_NODELIST=a SLURM_TASKS_PER_NODE=1 SLURM_PROCID=0 CUDA_VISIBLE_DEVICES=3 p";
    let segment = &plan(line).world.segments[0];
    assert_eq!((variable(segment, "SLURM_PROCID"), variable(segment, "CUDA_VISIBLE_DEVICES")), (None, None));
    assert!(segment.withheld.is_empty());
    assert_eq!(variable(&plan("CUDA_VISIBLE_DEVICES=3 p").world.segments[0], "CUDA_VISIBLE_DEVICES").unwrap(), "3");
}

#[test]
fn a_wrappers_quotes_group_words() {
    let wrappers = plan("-n 3 --wrap 1-2:sh~-c~'a~\"b\"'~'' p").settings.wrappers;
    assert_eq!(wrappers[0].ranks.to_string(), "1-2");
    assert_eq!(wrappers[0].command, ["sh", "-c", "a \"b\"", ""]);
}

#[test]
fn spawned_ranks_top_up_the_hosts_and_then_cycle() {
    let Plan { spawner, world, mut nodes, .. } = plan("-hosts a:2,b:2,c:2 -genv G 1 -env E 1 -wdir /elsewhere -n 1 p");
    let mut spawn = |count, info: &[(&str, &str)], running: &[u32]| {
        let info = info.iter().map(|&(key, value)| (key.to_owned(), OsString::from(value))).collect();
        let program = Program { count, path: "child".into(), info, ..Program::default() };
        let request = Spawn { programs: vec![program], ..Spawn::default() };
        let spawned = spawner.world(WorldId(1), &world, &request, &mut nodes, running).ok()?;
        Some((hosts_of(&spawned, &nodes), spawned.segments[0].clone()))
    };
    let (hosts, segment) = spawn(4, &[], &[1]).unwrap();
    assert_eq!(hosts, "a b b c");
    assert_eq!((variable(&segment, "G").is_some(), variable(&segment, "E")), (true, None));
    assert_eq!(segment.directory.unwrap(), std::env::current_dir().unwrap());
    assert_eq!(spawn(4, &[], &[2, 2, 1]).unwrap().0, "c a a b");
    let (hosts, segment) = spawn(3, &[("host", "new,a"), ("path", "/opt"), ("wdir", "/tmp")], &[1]).unwrap();
    assert_eq!((&*hosts, segment.program, segment.directory), ("new a new", "/opt/child".into(), Some("/tmp".into())));
    assert!(spawn(0, &[], &[1]).is_none() && spawn(100_000, &[("host", "other")], &[1]).is_none());
    assert_eq!(nodes.len(), 4);
}

#[test]
fn a_million_ranks_are_one_block() {
    let plan = plan("-hosts n[00001-10000] -ppn 100 p");
    assert_eq!((plan.world.size(), plan.nodes.len(), plan.world.placement.blocks().len()), (1_000_000, 10_000, 1));
}

#[test]
fn a_dry_run_shows_hosts_placement_and_binding() {
    let line = "HWLOC_SYNTHETIC=package:2~core:2~pu:2 -f @ -bind-to core -wdir /run -n 1 ./p a~b : -wdir /run -n 4 q";
    assert_snapshot!(plan_with("localhost:2\nn1 user=ann binding=socket\n", &format!("RANKRUN_NO_TUNING=1 {line}")).unwrap().describe(), @r#"
    5 ranks on 2 hosts, reached by SSH
    [0] ./p "a b"  in /run
    [1-4] q  in /run
    localhost (local)  ranks 0-1,3-4
      [0] CPUs 0-1
      [1] CPUs 2-3
      [3] CPUs 4-5
      [4] CPUs 6-7
    ann@n1             rank 2
      [2] CPUs 0-3
    Bindings are shown for this machine's hardware; each host uses its own.
    Tuning: none
    Crash stacks: MPI ranks get a handler for fatal signals (--no-backtrace turns it off)
    "#);
}

//! Fuzz targets for what ranks and peers send, and for sets as people write them.

use bytes::Bytes;
use rankrun_fuzz::run;

use crate::table::{self, Table};
use crate::{Event, Fence, NameReply, NodeId, Process, Rank, RankSet, Server, WorldId, WorldInfo, publish};

const PMI1: [&str; 4] = [
    "cmd=init pmi_version=1 pmi_subversion=1\ncmd=get_maxes\ncmd=get_appnum\ncmd=get_my_kvsname\ncmd=get_universe_size\n\
     cmd=put kvsname=K key=card value=a=b\ncmd=barrier_in\ncmd=get kvsname=K key=card\ncmd=finalize\n",
    "cmd=initack pmiid=0\ncmd=singinit\ncmd=get key=PMI_process_mapping\ncmd=get key=PMI_hwloc_xmlfile\n\
     cmd=barrier_in group=0:7\ncmd=barrier_in group=NODE:8\ncmd=barrier_in group=0,2-3:9\n",
    "cmd=publish_name service=sea port=tag#0$\ncmd=lookup_name service=sea\ncmd=unpublish_name service=sea\n\
     cmd=abort exitcode=3 message=no input\n",
    "mcmd=spawn\nnprocs=2\nexecname=a\ntotspawns=2\narg1=x y\npreput_key_0=k\npreput_val_0=v\ninfo_key_0=host\n\
     info_val_0=n1\nendcmd\nmcmd=spawn\nnprocs=1\nexecname=b\ntotspawns=2\nendcmd\n",
];

/// A message on each line, without its length.
const PMI2: [&str; 4] = [
    "cmd=fullinit;pmirank=0;\ncmd=job-getid;\ncmd=kvs-put;key=a;value=b;;c;\ncmd=kvs-fence;thrid=7;\n\
     cmd=kvs-get;jobid=K;key=a;\ncmd=finalize;",
    "cmd=info-putnodeattr;key=a;value=b;\ncmd=info-getnodeattr;key=a;wait=TRUE;\ncmd=info-getjobattr;key=universeSize;\n\
     cmd=job-connect;\ncmd=job-disconnect;\ncmd=ring;",
    "cmd=name-publish;name=sea;port=p;\ncmd=name-lookup;name=sea;\ncmd=name-unpublish;name=sea;\ncmd=abort;exitcode=3;msg=m;",
    "cmd=spawn;ncmds=1;ppkey0=k;ppval0=v;subcmd=a;maxprocs=2;argc=1;argv0=x;y=z;infokey0=host;infoval0=n1;",
];
const INIT_2: &str = "cmd=init pmi_version=2 pmi_subversion=0\n";

/// Serves the one rank that this node has of four, and answers at once whatever it asks of other nodes.
fn converse<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> Vec<Event> {
    let mut server = Server::new();
    let placement = (0..4).map(NodeId).collect();
    server.add_world(WorldInfo { name: "K".into(), placement, segments: vec![4], ..WorldInfo::default() });
    let client = server.connect(Process { world: WorldId(0), rank: Rank(0) });
    let mut events = Vec::new();
    for piece in pieces {
        server.handle_bytes(client, piece);
        loop {
            server.consume(client, usize::MAX);
            let Some(event) = server.poll_event() else { break };
            match &event {
                Event::Output(_) => continue,
                Event::Fence { fence, data } => server.handle_release(fence, &publish(fence, vec![data.clone()], 0).0),
                Event::Spawn { process, .. } => server.handle_spawned(*process, Some("child")),
                Event::Name { process, .. } => server.handle_name(*process, &NameReply::Found("port".into())),
                Event::WantsTopologyFile => server.handle_topology_file(None),
                Event::Fault { fault, .. } => {
                    let problem = fault.to_string();
                    assert!(problem.len() < 500 && !problem.contains(char::is_control), "{problem}");
                    assert!(!server.wants_input(client));
                }
                _ => {}
            }
            events.push(event);
        }
    }
    events
}

/// A line of PMI-2 with its length in front.
fn framed(line: &[u8]) -> Vec<u8> {
    [format!("{:6}", line.len()).as_bytes(), line].concat()
}

#[test]
fn pmi_1_and_lengths() {
    let second = PMI2.map(|lines| [INIT_2.into()].into_iter().chain(lines.lines().map(|line| framed(line.as_bytes()))));
    run(PMI1.map(Vec::from).into_iter().chain(second.map(|frames| frames.flatten().collect())), |input| {
        let (whole, cut) = (converse([input.bytes]), converse(input.pieces()));
        // What a fault quotes depends on how much had come.
        let served = |events: &[Event]| events.iter().filter(|event| !matches!(event, Event::Fault { .. })).count();
        // Requests go on during a group's barrier, so one may or may not find it still open.
        if !input.text().contains("group=") {
            assert_eq!(whole[..served(&whole)], cut[..served(&cut)]);
        }
        whole
    });
}

#[test]
fn pmi_2_fields() {
    run(PMI2, |input| {
        let frames: Vec<_> = input.bytes.split(|&byte| byte == b'\n').map(framed).collect();
        converse([INIT_2.as_bytes()].into_iter().chain(frames.iter().map(Vec::as_slice)))
    });
}

#[test]
fn key_value_tables() {
    run([table::encode(&[(b"", b"0"), (b"card", b"tag#0$"), (b"key", b"")])], |input| {
        let fence = Fence { members: Vec::new(), tag: String::new() };
        publish(&fence, vec![Bytes::copy_from_slice(input.bytes)], 0);
        Table::new(input.bytes).get(b"card").is_some()
    });
}

#[test]
fn rank_sets() {
    run(["all", "0,4-7", "9, 1-3,2"], |input| {
        let set = input.text().parse::<RankSet>().ok()?;
        assert_eq!(set.to_string().parse(), Ok(set.clone()));
        Some(set)
    });
}

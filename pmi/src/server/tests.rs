//! Servers on pretend nodes, driven by transcripts and by hostile clients.

use super::*;
use crate::{Names, NodeId, Rank, publish};

/// One world's servers, with the relay and the launcher played in place.
struct Job {
    servers: Vec<Server>,
    /// Each rank's node and connection.
    clients: Vec<(usize, ClientId)>,
    fences: Vec<(Fence, Vec<Bytes>)>,
    blocks: Vec<Bytes>,
    fetches: usize,
    names: Names,
    /// The events that a transcript spells out.
    log: VecDeque<String>,
}

fn process(rank: usize) -> Process {
    Process { world: WorldId(0), rank: Rank(rank as u32) }
}

impl Job {
    fn new(nodes: &[usize], connect: fn(&mut Server, Process) -> ClientId) -> Self {
        let server = |node| {
            let mut server = Server::new();
            server.add_world(WorldInfo {
                name: "K".into(),
                parent: Some("P".into()),
                placement: nodes.iter().map(|&node| NodeId(node as u32)).collect(),
                node: NodeId(node as u32),
                segments: vec![1, nodes.len() as u32 - 1],
                preput: vec![("PARENT_ROOT_PORT_NAME".into(), "tag#0$".into())],
                ..WorldInfo::default()
            });
            server
        };
        let mut servers: Vec<_> = (0..=*nodes.iter().max().unwrap()).map(server).collect();
        let clients =
            (0..).zip(nodes).map(|(rank, &node)| (node, connect(&mut servers[node], process(rank)))).collect();
        let (fences, blocks, names, log) = Default::default();
        Self { servers, clients, fences, blocks, fetches: 0, names, log }
    }

    fn send(&mut self, rank: usize, bytes: &[u8]) {
        let (node, client) = self.clients[rank];
        self.servers[node].handle_bytes(client, bytes);
        self.settle();
    }

    fn receive(&mut self, rank: usize) -> String {
        let (node, client) = self.clients[rank];
        let text = String::from_utf8_lossy(self.servers[node].output(client)).into_owned();
        self.servers[node].consume(client, usize::MAX);
        self.settle();
        text
    }

    fn call(&mut self, rank: usize, line: &str) -> String {
        self.send(rank, format!("{line}\n").as_bytes());
        self.receive(rank)
    }

    fn settle(&mut self) {
        let next = |servers: &mut [Server]| (0..).zip(servers).find_map(|(node, it)| Some((node, it.poll_event()?)));
        while let Some((node, event)) = next(&mut self.servers) {
            self.handle(node, event);
        }
    }

    fn handle(&mut self, node: usize, event: Event) {
        let server = &mut self.servers[node];
        match event {
            Event::Output(_) => {}
            Event::Init { process, .. } => self.log.push_back(format!("{process} init")),
            Event::Finalize { process } => self.log.push_back(format!("{process} finalize")),
            Event::Abort { process, code, message } => {
                self.log.push_back(format!("{process} abort {code} {message:?}"))
            }
            Event::Fault { fault, .. } => self.log.push_back(fault.to_string()),
            Event::Spawn { process, spawn } => {
                self.log.extend(
                    spawn.programs.iter().map(|it| format!("{} {:?} {:?} {:?}", it.count, it.path, it.args, it.info)),
                );
                self.log.push_back(format!("preput {:?}", spawn.preput));
                server.handle_spawned(process, (spawn.programs[0].path != "missing").then_some("K2"));
            }
            Event::Name { process, request } => server.handle_name(process, &self.names.handle(request)),
            Event::WantsTopologyFile => server.handle_topology_file(Some(b"/tmp/topology.xml")),
            Event::Fence { fence, data } => self.enter(fence, data),
            Event::Fetch { table, block } => {
                self.fetches += 1;
                server.handle_block(table, block, self.blocks[block as usize].clone());
            }
        }
    }

    fn enter(&mut self, fence: Fence, data: Bytes) {
        let index = self.fences.iter().position(|(open, _)| *open == fence).unwrap_or_else(|| {
            self.fences.push((fence.clone(), Vec::new()));
            self.fences.len() - 1
        });
        self.fences[index].1.push(data);
        let nodes: HashSet<_> = fence.members[0].1.iter().map(|rank| self.clients[rank.0 as usize].0).collect();
        if self.fences[index].1.len() == nodes.len() {
            let (release, blocks) = publish(&fence, self.fences.remove(index).1, 7);
            self.blocks = blocks;
            for node in nodes {
                self.servers[node].handle_release(&fence, &release);
            }
        }
    }
}

/// `job MODE NODE...` starts a job, `R>` and `R<` are what rank R sends and receives, `!` is an
/// event and `dead` buries ranks. A message that ends in `;` is PMI-2's. Nothing may go unlisted.
fn play(transcript: &str, chunk: usize) {
    let mut job = Job::new(&[0], Server::connect);
    let mut expected = Vec::new();
    for line in transcript.lines().chain(["job fd 0"]).filter(|line| !line.is_empty() && !line.starts_with('#')) {
        let (head, text) = line.split_once(' ').unwrap();
        let wire = if text.ends_with(';') { format!("{:6}{text}", text.len()) } else { format!("{text}\n") };
        if let Some(rank) = head.strip_suffix('<') {
            expected.resize(job.clients.len(), String::new());
            expected[rank.parse::<usize>().unwrap()] += &wire;
            continue;
        } else if head == "!" {
            assert_eq!(job.log.pop_front().as_deref(), Some(text));
            continue;
        }
        expected.resize(job.clients.len(), String::new());
        let received: Vec<_> = (0..job.clients.len()).map(|rank| job.receive(rank)).collect();
        assert_eq!(received, std::mem::take(&mut expected), "before {line}");
        assert_eq!(job.log.pop_front(), None, "before {line}");
        match head {
            "job" => {
                let (mode, nodes) = text.split_once(' ').unwrap();
                let nodes: Vec<_> = nodes.split(' ').map(|node| node.parse().unwrap()).collect();
                job = match mode {
                    "port" => Job::new(&nodes, |server, process| server.connect_port(process.world)),
                    _ => Job::new(&nodes, Server::connect),
                };
            }
            "dead" => {
                for server in job.servers.iter_mut() {
                    server.handle_dead(WorldId(0), &text.parse().unwrap());
                }
                job.settle();
            }
            _ => {
                let rank = head.trim_end_matches('>').parse().unwrap();
                for bytes in wire.replace("\\n", "\n").as_bytes().chunks(chunk) {
                    job.send(rank, bytes);
                }
            }
        }
    }
}

const TRANSCRIPTS: [&str; 2] = [include_str!("transcripts/pmi1.txt"), include_str!("transcripts/pmi2.txt")];

#[test]
fn transcripts_hold_however_the_bytes_are_cut() {
    for transcript in TRANSCRIPTS {
        for chunk in [usize::MAX, 7, 1] {
            play(transcript, chunk);
        }
    }
}

#[test]
fn faults_quote_what_was_sent() {
    play(include_str!("transcripts/faults.txt"), usize::MAX);
}

#[test]
fn damaged_requests_cause_no_panic() {
    let requests: Vec<_> =
        TRANSCRIPTS.iter().flat_map(|text| text.lines()).filter_map(|line| line.split_once("> ")).collect();
    let mut random = fastrand::Rng::with_seed(4);
    let mut faults = 0;
    for _ in 0..20_000 {
        let mut job = Job::new(&[0, 0], Server::connect);
        let text = random.choice(&requests).unwrap().1.replace("\\n", "\n");
        let mut bytes = match text.ends_with(';') {
            true => format!("cmd=init pmi_version=2\n{:6}{text}", text.len()).into_bytes(),
            false => format!("{text}\n").into_bytes(),
        };
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..bytes.len());
            bytes[at] = *random.choice(b"=; \n09\xff").unwrap();
        }
        job.send(0, &bytes);
        faults += job.log.iter().filter(|line| line.starts_with("sent")).count();
    }
    assert!((1000..19_000).contains(&faults), "{faults}");
}

#[test]
fn much_data_is_fetched_block_by_block() {
    let mut job = Job::new(&[0, 1, 1], Server::connect);
    let value = |index: usize| format!("{index:01000}");
    for index in 0..5000 {
        job.call(0, &format!("cmd=put kvsname=K key=k{index} value={}", value(index)));
    }
    for rank in 0..3 {
        job.send(rank, b"cmd=barrier_in\n");
    }
    for rank in 0..3 {
        assert!(job.receive(rank).starts_with("cmd=barrier_out"));
    }
    let get_all = |job: &mut Job, rank| {
        for index in 0..5000 {
            let reply = job.call(rank, &format!("cmd=get kvsname=K key=k{index}"));
            assert_eq!(reply, format!("cmd=get_result rc=0 value={}\n", value(index)));
        }
    };
    get_all(&mut job, 0);
    assert_eq!(job.fetches, 0);
    get_all(&mut job, 1);
    get_all(&mut job, 2);
    assert!(job.fetches > 100 && job.fetches == job.blocks.len());
    assert!(job.call(1, "cmd=get kvsname=K key=zzz").contains("rc=1"));
}

#[test]
fn a_client_that_never_reads_is_held_back_and_loses_nothing() {
    let mut job = Job::new(&[0, 0], Server::connect);
    let client = job.clients[0].1;
    let mut sent = 0;
    while job.servers[0].wants_input(client) {
        job.send(0, &b"cmd=get_maxes\n".repeat(1000));
        sent += 1000;
    }
    assert!(job.servers[0].output(client).len() < 20_000);
    assert!(job.call(1, "cmd=get_appnum").contains("appnum=1"));
    let replies = std::iter::repeat_with(|| job.receive(0).lines().count()).take_while(|&count| count > 0);
    assert_eq!(replies.sum::<usize>(), sent);
    assert!(job.servers[0].wants_input(client));
}

#[test]
fn floods_meet_a_limit() {
    let put = format!("cmd=put kvsname=K key=k value={}\n", "v".repeat(1000));
    for (start, repeated, problem) in [
        ("", put.as_str(), "stored more than PMI allows (32 MB a rank"),
        ("cmd=put ", "xxxxxxxxxxxxxxxx", "sent a PMI line of over 64 KB: \"cmd=put xxx"),
        ("mcmd=spawn\n", "arg1=xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx\n", "sent a spawn request of over 4 MB"),
    ] {
        let mut job = Job::new(&[0], Server::connect);
        job.send(0, start.as_bytes());
        while job.log.is_empty() {
            job.send(0, repeated.as_bytes());
            job.receive(0);
        }
        assert!(job.log[0].starts_with(problem), "{}", job.log[0]);
        assert!(!job.servers[0].wants_input(job.clients[0].1));
    }
}

#[test]
fn puts_that_barriers_of_a_group_send_again_count_against_the_limit() {
    let mut job = Job::new(&[0, 1], Server::connect);
    for key in 0..400 {
        job.call(0, &format!("cmd=put kvsname=K key={key} value={}", "v".repeat(60_000)));
    }
    let (server, client) = (&mut job.servers[0], job.clients[0].1);
    let fault = (0..50).find_map(|tag| {
        server.handle_bytes(client, format!("cmd=barrier_in group=0:{tag}\n").as_bytes());
        server.poll_event().filter(|event| !matches!(event, Event::Fence { .. }))
    });
    assert!(
        matches!(fault, Some(Event::Fault { fault, .. }) if fault.to_string().starts_with("stored more than PMI allows"))
    );
}

#[test]
fn a_second_process_may_follow_the_first_but_not_join_it() {
    let mut job = Job::new(&[0], Server::connect);
    let client = job.clients[0].1;
    for (pid, line) in [(10, "init"), (10, "init"), (10, "finalize"), (11, "init"), (12, "init")] {
        job.servers[0].set_sender(client, pid);
        job.call(0, &format!("cmd={line} pmi_version=1"));
    }
    assert_eq!(job.log.len(), 5);
    assert_eq!(job.log[4], "started a second MPI program, which took over its PMI socket");
}

#[test]
fn tells_who_waits_and_whom_a_release_woke() {
    let mut job = Job::new(&[0, 0], Server::connect);
    let server = &mut job.servers[0];
    server.handle_bytes(ClientId(1), b"cmd=barrier_in\n");
    assert_eq!(server.waiting().map(|(process, _)| process).collect::<Vec<_>>(), [process(1)]);
    assert_eq!(server.poll_event(), None);
    server.handle_bytes(ClientId(0), b"cmd=barrier_in\n");
    let Some(Event::Fence { fence, .. }) = server.poll_event() else { panic!("no fence") };
    server.handle_release(&fence, &Release::Whole(Vec::new()));
    assert_eq!(server.waiting().count(), 0);
    assert_eq!([server.poll_event(), server.poll_event()], [1, 0].map(|id| Some(Event::Output(ClientId(id)))));
}

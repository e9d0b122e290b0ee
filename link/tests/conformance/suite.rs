//! What every transport must do, and the peer that it is tried against.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};

use rankrun_link::Connector;
use rankrun_link::transport::{self, Endpoint, Event, PEER_FLAG, Target, Transport};
use rankrun_protocol::transport::Host;

const TIMEOUT: Duration = Duration::from_secs(60);
/// Larger than any window or buffer on the way.
const BULK: usize = 5 << 20;

/// Checks the transport that `open` makes against `hosts`, of which there must be three or more.
pub fn check(open: impl FnOnce() -> Rc<dyn Transport> + Send + 'static, hosts: &[&str]) {
    let mut connector = Connector::new().unwrap();
    let target = |(index, name): (usize, &&str)| Target { id: 7 * index as u32 + 1, host: Host::named(*name) };
    let targets: Vec<Target> = hosts.iter().enumerate().map(target).collect();
    connector.connect_with(open, targets.clone());

    let mut arrived = BTreeMap::new();
    while arrived.len() < targets.len() {
        match next_event(&mut connector) {
            Event::Arrived { id, stream } => assert!(arrived.insert(id, stream).is_none(), "{id} arrived twice"),
            Event::Failed { id, error } => panic!("{id} failed: {error:?}"),
            Event::Text { .. } => {}
        }
    }
    assert!(arrived.keys().eq(targets.iter().map(|target| &target.id)));
    let mut peers: Vec<Peer> = arrived.into_values().map(Peer::new).collect();

    // Each stream leads to a process of its own, and carries any bytes both ways at once.
    let mut pids: Vec<String> = peers.iter_mut().map(|peer| peer.ask("pid")).collect();
    pids.sort();
    pids.dedup();
    assert_eq!(pids.len(), targets.len());
    peers[0].echo_bulk();

    // When the peer closes, its last bytes arrive and then the end of the stream.
    let mut leaver = peers.remove(0);
    writeln!(leaver.write, "leave").unwrap();
    let mut farewell = Vec::new();
    leaver.read.read_to_end(&mut farewell).unwrap();
    assert!(farewell == bulk(), "{} of {BULK} last bytes arrived", farewell.len());
    drop(leaver);

    // When we close, ours arrive too, even if we finish at once.
    let directory = tempfile::tempdir().unwrap();
    let kept = directory.path().join("kept");
    writeln!(peers[0].write, "keep {}", kept.display()).unwrap();
    peers[0].write.write_all(&bulk()).unwrap();
    drop(peers);
    let began = Instant::now();
    for event in connector.finish(TIMEOUT) {
        assert!(matches!(event, Event::Text { .. }), "after all had arrived: {event:?}");
    }
    assert!(began.elapsed() < TIMEOUT, "the transport did not end with its streams");
    wait_until("the last bytes are kept", || kept.exists());
    assert!(std::fs::read(&kept).unwrap() == bulk());
    for pid in pids {
        wait_until("the peer has gone", || !Path::new(&format!("/proc/{pid}/exe")).exists());
    }
}

pub fn next_event(connector: &mut Connector) -> Event {
    loop {
        if let Some(event) = connector.try_next() {
            return event;
        }
        let mut waiting = libc::pollfd { fd: connector.as_raw_fd(), events: libc::POLLIN, revents: 0 };
        // SAFETY: `waiting` is one valid entry.
        let ready = unsafe { libc::poll(&mut waiting, 1, TIMEOUT.as_millis() as i32) };
        assert_ne!(ready, 0, "no event came");
    }
}

pub fn wait_until(what: &str, condition: impl Fn() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !condition() {
        assert!(Instant::now() < deadline, "waited in vain until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

fn bulk() -> Vec<u8> {
    let mut bytes = vec![0; BULK];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
}

pub struct Peer {
    read: BufReader<File>,
    write: File,
}

impl Peer {
    pub fn new(endpoint: Endpoint) -> Self {
        Self { read: BufReader::new(endpoint.read.into()), write: endpoint.write.into() }
    }

    pub fn ask(&mut self, request: &str) -> String {
        writeln!(self.write, "{request}").unwrap();
        self.line().expect("the peer closed its stream")
    }

    fn line(&mut self) -> Option<String> {
        (&mut self.read).lines().next()?.ok()
    }

    fn echo_bulk(&mut self) {
        let (sent, mut echoed) = (bulk(), vec![0; BULK]);
        writeln!(self.write, "echo").unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| self.write.write_all(&sent).unwrap());
            self.read.read_exact(&mut echoed).unwrap();
        });
        assert!(sent == echoed, "the bytes changed on their way");
    }

    /// The far side: answers requests until the stream ends.
    fn serve(mut self) -> std::io::Result<()> {
        while let Some(request) = self.line() {
            match request.split_once(' ').unwrap_or((&request, "")) {
                ("pid", _) => writeln!(self.write, "{}", std::process::id())?,
                ("binary", _) => writeln!(self.write, "{}", std::env::current_exe()?.display())?,
                ("print", text) => {
                    writeln!(std::io::stdout(), "{text}")?;
                    writeln!(self.write, "printed")?;
                }
                ("echo", _) => drop(std::io::copy(&mut (&mut self.read).take(BULK as u64), &mut self.write)?),
                ("keep", path) => {
                    let part = format!("{path}.part");
                    std::io::copy(&mut self.read, &mut File::create(&part)?)?;
                    std::fs::rename(part, path)?;
                }
                ("leave", _) => return self.write.write_all(&bulk()),
                _ => panic!("unknown request {request}"),
            }
        }
        Ok(())
    }
}

/// Transports start the running binary, which here is the test. This makes it a peer before the
/// harness can reject its arguments.
#[used]
#[unsafe(link_section = ".init_array")]
static BECOME_PEER: extern "C" fn() = become_peer;

extern "C" fn become_peer() {
    let args: Vec<OsString> = std::env::args_os().collect();
    if args.get(1).is_some_and(|flag| flag == PEER_FLAG) {
        let served = transport::arrive(&args[2..]).is_ok_and(|endpoint| Peer::new(endpoint).serve().is_ok());
        transport::depart();
        std::process::exit(if served { 0 } else { 1 });
    }
}

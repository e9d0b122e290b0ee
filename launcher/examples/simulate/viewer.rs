//! A user who runs `rankrun top` on the job, and what each node's samples would tell that user.

use std::time::Duration;

use rankrun_launcher::job::{Job, Recipient, Subscription};
use rankrun_pmi::{NodeId, NodeSet, Process, Rank};
use rankrun_protocol::query::Query;
use rankrun_protocol::stack::{Frame, Source};
use rankrun_protocol::top::{Overview, Row, Scale, Share, Site, State, View};
use rankrun_protocol::{ClientId, Instant};

/// The rank that the others wait for.
pub const SLOW: Rank = Rank(7);
const SCREEN_ROWS: u16 = 50;
const MAP_CELLS: u32 = 1500;
/// Each node's ranks spend their time in some of the program's functions, so that no two nodes' lists agree.
const FUNCTIONS: u32 = 5000;
const FUNCTIONS_ON_A_NODE: u32 = 60;

/// Asks once a second, as for a screen of 50 lines whose map has a cell for some whole hosts.
pub fn begin(job: &mut Job, now: Instant) {
    let scale = Scale { hosts: (job.layout.nodes.len() as u32).div_ceil(MAP_CELLS), ranks: u32::MAX };
    let subscription = Subscription {
        query: Query::Top(View { rows: SCREEN_ROWS, scale: Some(scale), ..View::default() }),
        nodes: NodeSet::everything(),
        timeout: Duration::from_millis(1500),
        interval: Duration::from_secs(1),
    };
    job.subscribe(now, Recipient::Client(ClientId(0)), subscription);
}

pub fn overview(view: &View, node: NodeId, ranks: impl Iterator<Item = Process>) -> Overview {
    let mut random = fastrand::Rng::with_seed(node.0.into());
    let mut site = || {
        let source = Some(Source { file: "/home/user/solver/src/mesh.c".into(), line: 204 });
        let function = Some(format!("function_{}", random.u32(..FUNCTIONS)));
        Site { in_mpi: false, call: None, frame: Some(Frame { function, source, ..Frame::default() }) }
    };
    let sites = (1..=FUNCTIONS_ON_A_NODE).map(|weight| (site(), weight.into())).collect();
    let row = |(place, process): (u32, Process)| Row {
        state: State::Running,
        samples: 400,
        in_mpi: Some(Share::percent(if process.rank == SLOW { 2 } else { 78 + (process.rank.0 % 7) as u8 })),
        now: Some(site()),
        work: Some(site()),
        resident_bytes: 1 << 30,
        ..Row::new(process, node, place)
    };
    Overview::of_node(view, (0..).zip(ranks).map(row).collect(), sites)
}

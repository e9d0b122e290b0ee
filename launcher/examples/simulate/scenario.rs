//! What goes into a simulation, and what comes out.

use std::time::Duration;

use nix::sys::signal::Signal;
use rankrun_launcher::job::event::{Event, Outcome};
use rankrun_pmi::{NodeId, NodeSet, Rank};
use rankrun_protocol::Instant;
use rankrun_protocol::check::Mistake;
use rankrun_protocol::report::Exit;
use rankrun_protocol::top::Overview;

use crate::costs::Costs;
use crate::program::Program;

#[derive(Clone, Debug, Default)]
pub struct Scenario {
    pub seed: u64,
    /// rankrun's own command line, without the program.
    pub options: String,
    pub program: Program,
    pub costs: Costs,
    /// Nodes that refuse every login, and those that only refuse a proxy's.
    pub down: NodeSet,
    pub refuse_proxies: NodeSet,
    pub lack_program: NodeSet,
    /// Someone runs `rankrun top` from the moment that the ranks start.
    pub is_watched: bool,
    pub faults: Vec<(Instant, Fault)>,
}

#[derive(Clone, Debug)]
#[cfg_attr(not(test), expect(dead_code, reason = "only the tests inject faults"))]
pub enum Fault {
    /// A proxy, or with `None` the launcher.
    Kill(Option<NodeId>),
    Cut(NodeId),
    Mend(NodeId),
    /// To the launcher.
    Signal(Signal),
    End(Rank, Exit),
    Abort(Rank, i32),
}

#[derive(Debug, Default, PartialEq)]
pub struct Record {
    pub fanout: u32,
    /// All that the job told its console.
    pub events: Vec<(Instant, Event)>,
    /// Whether each fault, in order of time, found its victim.
    pub struck: Vec<bool>,
    pub ranks_started: usize,
    /// When the last process ended.
    pub all_gone: Instant,
    pub launcher_links: usize,
    /// Received, then sent.
    pub launcher_traffic: [Traffic; 2],
    /// The part of what it received that answers its queries.
    pub answers: Traffic,
    /// What `rankrun top` was given.
    pub overviews: Vec<Overview>,
    pub launcher_memory: usize,
    /// The real processor time of its state machines, if [`Costs::real_cpu`] is set.
    pub launcher_cpu: Duration,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Traffic {
    pub messages: usize,
    pub bytes: usize,
}

impl Traffic {
    pub fn add(&mut self, bytes: usize) {
        self.messages += 1;
        self.bytes += bytes;
    }
}

impl Record {
    /// `None` if the launcher was killed.
    pub fn outcome(&self) -> Option<&Outcome> {
        if let Some((_, Event::Finished(outcome))) = self.events.last() { Some(outcome) } else { None }
    }

    /// When every node was ready, if that came about.
    pub fn started(&self) -> Option<Instant> {
        self.events.iter().find(|(_, event)| matches!(event, Event::Started(_))).map(|(time, _)| *time)
    }

    pub fn mistakes(&self) -> Vec<&Mistake> {
        self.events
            .iter()
            .filter_map(|(_, event)| if let Event::Found(it) = event { Some(&**it) } else { None })
            .collect()
    }

    pub fn launcher_messages(&self) -> usize {
        self.launcher_traffic.iter().map(|traffic| traffic.messages).sum()
    }
}

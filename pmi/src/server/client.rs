//! What the server keeps for one connection.

use crate::store::MissingBlock;
use crate::wire::{Decoder, Header, MAX_LINE};
use crate::{Process, Rank, WorldId};

/// With this much unread output, a client's requests wait.
const MAX_OUTPUT: usize = 16 << 10;

pub(super) struct Client {
    pub world: WorldId,
    /// Unknown on a port, until the client names it.
    pub rank: Option<Rank>,
    pub decoder: Decoder,
    /// Requests that are incomplete or have to wait. Usually empty.
    pub input: Vec<u8>,
    pub output: Vec<u8>,
    pub wait: Option<Wait>,
    /// It aborted, or broke the protocol.
    pub ended: bool,
    pub sender: Option<u32>,
    /// The process that has initialised and not yet finalized.
    pub owner: Option<u32>,
    /// The memory that its puts have taken.
    pub stored: usize,
}

/// Why a client's requests are not being served.
pub(super) enum Wait {
    Barrier,
    /// For the outcome of a spawn or a name request.
    Answer(Header<'static>),
    // During these three waits the request stays in the input, and is served again afterwards.
    Block(MissingBlock),
    TopologyFile,
    NodeAttribute,
}

impl Client {
    pub fn new(world: WorldId, rank: Option<Rank>) -> Self {
        Self {
            world,
            rank,
            decoder: Decoder::default(),
            input: Vec::new(),
            output: Vec::new(),
            wait: None,
            ended: false,
            sender: None,
            owner: None,
            stored: 0,
        }
    }

    pub fn process(&self) -> Option<Process> {
        self.rank.map(|rank| Process { world: self.world, rank })
    }

    pub fn is_congested(&self) -> bool {
        self.output.len() >= MAX_OUTPUT
    }

    pub fn wants_input(&self) -> bool {
        !self.ended && !self.is_congested() && (self.wait.is_none() || self.input.len() < MAX_LINE)
    }
}

//! What the user asked for, checked for syntax. Whether a node has such hardware shows only there.

mod policies;
mod syntax;

use rankrun_pmi::{Index, RangeSet};
use serde::{Deserialize, Serialize};

pub use self::policies::{Domain, DomainOrder, LogicalCpus, Mapping, Numbering, Pinning, Shape, WhenFull};
pub use self::syntax::{SyntaxError, ids};

/// Above any CPU or memory node number that Linux has.
pub const ID_LIMIT: u32 = 65_536;

/// The operating system's number for a CPU or a memory node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(pub u32);

pub type IdSet = RangeSet<Id>;

impl Index for Id {
    fn from_index(index: u32) -> Self {
        Id(index)
    }

    fn index(self) -> u32 {
        self.0
    }
}

/// The default asks for nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    /// `-bind-to`. Without it, ranks are bound to what they are mapped by.
    pub bind_to: Option<BindTo>,
    /// `-map-by`.
    pub map_by: Option<Objects>,
    /// `-membind`.
    pub membind: Membind,
    /// Each node tells the user where its ranks may run.
    pub report: bool,
    /// Each bound rank's stdout starts with Hydra's line of digits.
    pub report_as_hydra: bool,
    /// `-gpus-per-proc` or `-gpu-subdevs-per-proc`, unless it is `AUTO`.
    pub gpus: Option<Gpus>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum BindTo {
    None,
    RoundRobin,
    /// CPUs, each with the number of consecutive local ranks that get them.
    User(Vec<(IdSet, u32)>),
    Objects(Objects),
    Mapped(Mapping),
    /// The CPUs of each local rank. With more ranks than entries, they start again from the first.
    Listed(Vec<Vec<LogicalCpus>>),
    Pinned(Pinning),
}

/// Where a rank may run. Sockets and cores are counted from 0 among those that the job may use.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Location {
    pub is_bound: bool,
    pub cpus: IdSet,
    pub sockets: IdSet,
    pub cores: IdSet,
}

/// `count` consecutive objects of one kind.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Objects {
    pub kind: Kind,
    pub count: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Level(Level),
    /// All devices of a class, or the one with this name, such as `ib0`.
    Device(DeviceClass, Option<String>),
    /// A bus id, in the full form `0000:3b:00.0`.
    Pci(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Level {
    Machine,
    Socket,
    Die,
    Numa,
    Cache(u8),
    InstructionCache(u8),
    Core,
    Thread,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DeviceClass {
    Gpu,
    GpuTile,
    InfiniBand,
    Ethernet,
    OmniPath,
    Slingshot,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Membind {
    #[default]
    None,
    FirstTouch,
    NextTouch,
    /// Without a list, the memory nodes near the rank's CPUs.
    Bind(Option<IdSet>),
    Interleave(Option<IdSet>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Gpus {
    Devices(u32),
    Tiles(u32),
}

impl Request {
    /// Checks that the options fit together.
    pub fn check(&self) -> Result<(), SyntaxError> {
        let (Some(BindTo::Objects(bind)), Some(map)) = (&self.bind_to, &self.map_by) else { return Ok(()) };
        match (&bind.kind, &map.kind) {
            (Kind::Level(_), Kind::Level(_)) => Ok(()),
            (Kind::Device(bind, _), Kind::Device(map, _)) if bind == map => Ok(()),
            (bind, map) if bind == map => Ok(()),
            _ => Err(SyntaxError::MixedDevices),
        }
    }

    /// The request on a host that may have a binding of its own.
    pub fn on_host(&self, binding: Option<&BindTo>) -> Request {
        Request { bind_to: binding.or(self.bind_to.as_ref()).cloned(), ..self.clone() }
    }
}

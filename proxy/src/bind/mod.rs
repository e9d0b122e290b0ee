//! Which CPUs, memory nodes and GPUs each of a node's ranks gets.

mod request;

use rankrun_pmi::{Index, RangeSet};

pub use request::{BindTo, DeviceClass, Gpus, Kind, Level, Membind, Objects, Request, SyntaxError};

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

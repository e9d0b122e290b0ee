//! The debugger's engine: it drives one gdb for each rank, without I/O and without wording.
//!
//! A front end gives the [`Engine`] commands and what the launcher tells it. It sends the engine's requests to the
//! nodes, and shows the typed [`Report`]s that come back. The console in `debug_console` is such a front end.

mod breakpoint;
mod engine;
mod inferior;
mod mi;
mod query;
mod report;
mod round;
pub mod script;
mod spread;
mod stack;
mod transcript;
pub mod wire;

pub use breakpoint::{Breakpoint, Location, MessagePart, Placed};
pub use engine::{Engine, RankReports, Reports, State, Subject, Unattached};
pub use inferior::{Activity, Kind};
pub use query::{Answer, FrameId, Query, Shape, ThreadStack, ValuePath, Variable};
pub use report::{Ending, Report, Stop, StopReason, Unable};
pub use round::Round;
pub use script::ScriptAnswer;
pub use spread::{Extreme, Spread};
pub use stack::{MAX_FRAMES, Stack};

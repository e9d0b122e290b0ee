//! `rankrun dap`: a front end of the engine in `debugger` that speaks the Debug Adapter Protocol to an editor.
//!
//! Only `session` and `job` do I/O. `framing` and `request` read the editor's messages, `adapter` follows the
//! session from launch to disconnect, and `debuggee` holds what is known of the ranks of one job.

mod adapter;
mod breakpoints;
mod debuggee;
mod error;
mod framing;
mod job;
mod request;
mod session;
mod target;

pub use job::{LAUNCHER_FLAG, take_socket};
pub use session::serve;

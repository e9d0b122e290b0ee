//! The commands that talk to a running job, such as `rankrun stacks` and a debugger's console.

use serde::{Deserialize, Serialize};

/// One connection to the launcher's control socket. A number is never used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ClientId(pub u64);

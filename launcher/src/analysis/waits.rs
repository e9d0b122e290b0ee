//! Sorts ranks by whether they wait in MPI, which shows whether a job can go on without a rank that has left.

use rankrun_protocol::Ranks;
use rankrun_protocol::stack::{NoStack, Snapshot};

use super::behaviour::{self, Behaviour, Group};

/// Ranks that have ended are in none of the sets.
#[derive(Debug, Default)]
pub struct Waits {
    /// Those that stayed in one MPI call throughout.
    pub waiting: Ranks,
    /// Those that are in `MPI_Init`. Each is in one of the other sets too.
    pub in_init: Ranks,
    /// Those whose stacks we are not allowed to read.
    pub hidden: Ranks,
    /// All others. They are at work, as far as we know.
    pub working: Ranks,
}

impl Waits {
    /// `snapshots` are oldest first.
    pub fn of(snapshots: &[Snapshot]) -> Self {
        let mut waits = Self::default();
        for Group { ranks, behaviour } in behaviour::groups(snapshots) {
            if matches!(behaviour.stack().and_then(|stack| stack.call.as_deref()), Some("MPI_Init" | "MPI_Init_thread"))
            {
                waits.in_init.merge(&ranks);
            }
            match behaviour {
                Behaviour::Waiting(_) => waits.waiting.merge(&ranks),
                Behaviour::NoStack(NoStack::CannotTrace(_) | NoStack::Valgrind) => {
                    waits.hidden.merge(&ranks);
                }
                Behaviour::Ended => {}
                _ => waits.working.merge(&ranks),
            }
        }
        // The first sample tells who has got on since the previous series.
        if let Some(first) = snapshots.first() {
            waits.working.merge(&first.advanced);
        }
        waits
    }
}

//! Which rank's PMI request is served next, without I/O.
//!
//! Requests come in runs, each sent when the last is answered. Serving the latest first keeps a few
//! ranks running, with warm caches, where serving in order would cycle through all of them.

use std::collections::{BTreeSet, VecDeque};

use rankrun_pmi::ClientId;

/// One turn in this many goes to whoever has waited longest, so that ranks that poll starve nobody.
const FAIR_TURN: u32 = 64;

#[derive(Default)]
pub struct Scheduler {
    /// The latest is last.
    waiting: VecDeque<ClientId>,
    members: BTreeSet<ClientId>,
    taken: u32,
}

impl Scheduler {
    pub fn join(&mut self, client: ClientId) {
        if self.members.insert(client) {
            self.waiting.push_back(client);
        }
    }

    pub fn take(&mut self) -> Option<ClientId> {
        let is_fair = self.taken == FAIR_TURN - 1;
        let client = if is_fair { self.waiting.pop_front() } else { self.waiting.pop_back() }?;
        self.taken = (self.taken + 1) % FAIR_TURN;
        self.members.remove(&client);
        Some(client)
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_goes_first_and_joins_only_once() {
        let mut scheduler = Scheduler::default();
        for client in [3, 0, 3, 1] {
            scheduler.join(ClientId(client));
        }
        assert_eq!(std::iter::from_fn(|| scheduler.take()).collect::<Vec<_>>(), [1, 0, 3].map(ClientId));
    }

    #[test]
    fn a_rank_that_never_stops_asking_starves_nobody() {
        let (mut scheduler, poller) = (Scheduler::default(), ClientId(9));
        for client in 0..3 {
            scheduler.join(ClientId(client));
        }
        let served = (0..3 * FAIR_TURN).filter_map(|_| {
            scheduler.join(poller);
            scheduler.take().filter(|&client| client != poller)
        });
        assert_eq!(served.collect::<Vec<_>>(), [0, 1, 2].map(ClientId));
    }
}

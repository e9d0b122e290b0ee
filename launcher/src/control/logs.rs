//! Serves `rankrun logs`: recent output, and live output to those who follow.

use std::collections::BTreeMap;

use rankrun_protocol::ClientId;
use rankrun_protocol::report::Chunk;

use super::history::History;
use super::{Reply, Server};
use crate::job::choice::Choice;

/// A follower never slows the job: past this backlog it misses output, and is told how much.
const FOLLOWER_BACKLOG: usize = 4 << 20;

#[derive(Default)]
pub struct Logs {
    history: History,
    followers: BTreeMap<ClientId, Follower>,
}

struct Follower {
    ranks: Choice,
    skipped: usize,
}

impl Logs {
    pub fn handle_output(&mut self, chunk: &Chunk, server: &mut Server) {
        self.history.push(chunk);
        for (&client, follower) in &mut self.followers {
            match select(chunk, &follower.ranks) {
                Some(_) if !follower.catch_up(client, server) => follower.skipped += chunk.data.len(),
                Some(reply) => server.send(client, &reply),
                None => {}
            }
        }
    }

    pub fn handle_request(&mut self, client: ClientId, ranks: Choice, follow: bool, server: &mut Server) {
        for reply in self.history.recent().iter().filter_map(|chunk| select(chunk, &ranks)) {
            server.send(client, &reply);
        }
        if follow {
            self.follow(client, ranks);
        } else {
            server.close(client);
        }
    }

    pub fn follow(&mut self, client: ClientId, ranks: Choice) {
        self.followers.insert(client, Follower { ranks, skipped: 0 });
    }

    /// Tells a follower that has caught up how much it missed, even if no more output comes.
    pub fn handle_ready(&mut self, server: &mut Server) {
        for (&client, follower) in &mut self.followers {
            follower.catch_up(client, server);
        }
    }

    pub fn handle_gone(&mut self, client: ClientId) {
        self.followers.remove(&client);
    }
}

impl Follower {
    /// Whether there is room for more.
    fn catch_up(&mut self, client: ClientId, server: &mut Server) -> bool {
        // Once behind, it waits for an empty queue, so that there are few long gaps and not many short ones.
        let room = server.backlog(client) <= if self.skipped > 0 { 0 } else { FOLLOWER_BACKLOG };
        if room && self.skipped > 0 {
            server.send(client, &Reply::Skipped { bytes: std::mem::take(&mut self.skipped) });
        }
        room
    }
}

fn select(chunk: &Chunk, wanted: &Choice) -> Option<Reply> {
    let ranks = wanted.among(chunk.world, &chunk.ranks);
    (!ranks.is_empty()).then(|| Reply::Output(Chunk { ranks, data: chunk.data.clone(), ..*chunk }))
}

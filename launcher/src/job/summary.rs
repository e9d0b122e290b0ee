//! Fetches the nodes' profiles as the job ends, under `--summary` and `--report`.

use std::time::Duration;

use rankrun_pmi::{NodeSet, WorldId};
use rankrun_protocol::Instant;
use rankrun_protocol::query::Query;

use super::Job;
use super::event::Event;
use super::queries::Asker;
use crate::analysis::summary::Summary;

impl Job {
    /// Call before the nodes are told to end. Each then answers before its last message, so no deadline is needed.
    pub(super) fn ask_for_profile(&mut self) {
        if std::mem::take(&mut self.wants_profile) {
            self.ask_for(Instant::ZERO, Asker::Summary, Query::Profile, NodeSet::everything(), Duration::MAX);
        }
    }

    /// Call when no further message can come.
    pub(super) fn emit_summary(&mut self, now: Instant) {
        self.settle_for(now, &Asker::Summary);
        let Some((profile, mut lost)) = self.profile.take() else { return };
        lost.merge(&self.gone);
        let size = self.layout.world(WorldId(0)).map_or(0, |world| world.size());
        self.emit(Event::Summary(Box::new(Summary::of(profile, size, lost, self.memory.usage.peaks.clone()))));
    }
}

//! What `rankrun top` asks of the nodes, and their answer.
//!
//! The question describes a screen, and the answer holds no more than that screen can show. Every part of an
//! [`Overview`] is cut back to its limit whenever two are merged, so its size does not grow with the ranks behind it.

mod row;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use rankrun_pmi::{NodeId, Process};
use serde::{Deserialize, Serialize};

pub use self::row::{Column, Cpu, Cpus, Row, Share, Site, Sort, SortKey, State};
use crate::Ranks;
use crate::stack::Stack;

/// Figures cover this much of the past, or the time since watching began. A host with many ranks may need longer.
pub const WINDOW: Duration = Duration::from_secs(30);
/// Nodes stop sampling this long after the last question. So a viewer that is killed or stalls needs no goodbye.
pub const LEASE: Duration = Duration::from_secs(3);
pub const MOST_CELLS: usize = 4096;
pub const MOST_ROWS: u16 = 200;
/// Far more sites are kept than are shown, so that one which is lukewarm on every host still adds up.
const MOST_SITES: usize = 48;
/// A rank that spends this share of its time ready to run, but without a CPU, is pointed out.
const STARVED: Share = Share::percent(25);

/// What the viewer's screen has room for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct View {
    pub sort: Sort,
    pub anchor: Anchor,
    /// The table's height. The answer has up to this many rows before the anchor, and twice as many from it on.
    pub rows: u16,
    /// `None` if there is no map.
    pub scale: Option<Scale>,
    pub chosen: Option<Process>,
}

/// The part of the sorted table that is wanted. It is no row number, since a node cannot know those.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Anchor {
    #[default]
    Start,
    At(SortKey),
    End,
}

/// How much one cell of the map stands for: so many neighbouring ranks, on each of so many neighbouring hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scale {
    pub hosts: u32,
    pub ranks: u32,
}

/// A cell's group of hosts, and its place among that group's cells.
pub type Cell = (u32, u32);

impl Scale {
    pub fn cell_of(self, row: &Row) -> Cell {
        (row.node.0 / self.hosts.max(1), row.place / self.ranks.max(1))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Overview {
    /// What this answers.
    pub view: View,
    pub ranks: u64,
    pub most_on_a_host: u32,
    /// The longest time that any node's figures cover.
    pub window: Duration,
    /// How many ranks spend each whole percentage of their time in MPI. Those without samples are left out.
    pub histogram: BTreeMap<u8, u64>,
    /// The fewest samples of any rank in the histogram.
    pub fewest_samples: Option<u32>,
    /// The least time in MPI of any rank in each cell. A mean would hide the one rank that the others wait for.
    pub map: BTreeMap<Cell, Option<Share>>,
    /// Consecutive rows of the sorted table.
    pub rows: Vec<Row>,
    /// How many rows of the table come before those.
    pub skipped: u64,
    /// Each with the sum over all ranks of their [`Share`] there, the hottest first.
    pub sites: Vec<(Site, u64)>,
    pub notable: BTreeMap<Notable, Extremes>,
    /// The worst case, and the number of hosts that have one.
    pub crowding: Option<(Crowding, u32)>,
    /// The host whose memory will run out first if its ranks go on growing, and when.
    pub memory_runs_out: Option<(Duration, NodeId)>,
    pub chosen: Option<Detail>,
}

/// A reason to mention a rank wherever it is in the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Notable {
    LeastInMpi,
    MostInMpi,
    Growing,
    Starved,
    Stopped,
    Hidden,
}

/// The ranks that are notable in one way.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Extremes {
    pub count: u64,
    /// The few most extreme, in order.
    pub rows: Vec<Row>,
}

/// Busy threads on one host that are confined to fewer CPUs than they need.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Crowding {
    pub node: NodeId,
    pub ranks: Ranks,
    pub threads: u32,
    pub cpus: Cpus,
    /// The host's other CPUs that have next to nothing to do.
    pub idle: Cpus,
}

/// All that is known of the rank that the user chose.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Detail {
    pub row: Row,
    /// From its latest sample.
    pub stack: Option<Stack>,
    /// The hottest first.
    pub sites: Vec<(Site, Share)>,
    pub output: Vec<u8>,
}

impl Notable {
    const ALL: [Self; 6] =
        [Self::LeastInMpi, Self::MostInMpi, Self::Growing, Self::Starved, Self::Stopped, Self::Hidden];

    /// How extreme a rank is in this way, if it is at all.
    fn degree(self, row: &Row) -> Option<u64> {
        match self {
            Self::LeastInMpi => row.in_mpi.map(|share| Share::ALL.0.saturating_sub(share.0).into()),
            Self::MostInMpi => row.in_mpi.map(|share| share.0.into()),
            Self::Growing => row.growth,
            Self::Starved => (row.queued >= STARVED).then_some(row.queued.0.into()),
            Self::Stopped => (row.state == State::Stopped).then_some(0),
            Self::Hidden => matches!(row.state, State::Hidden(_)).then_some(0),
        }
    }

    fn most_rows(self) -> usize {
        if matches!(self, Self::LeastInMpi | Self::MostInMpi) { 8 } else { 3 }
    }
}

impl Crowding {
    /// Crowding beside idle CPUs comes first, since a better binding would end it.
    pub fn severity(&self) -> impl Ord + use<> {
        (!self.idle.is_empty(), self.threads as usize * 100 / self.cpus.len().max(1), Reverse(self.node))
    }
}

impl Overview {
    pub fn empty(view: &View) -> Self {
        Self { view: view.clone(), ..Self::default() }
    }

    /// One node's answer, from a row for each of its ranks and their summed shares at each site.
    pub fn of_node(view: &View, rows: Vec<Row>, sites: Vec<(Site, u64)>) -> Self {
        let mut overview = Self { ranks: rows.len() as u64, most_on_a_host: rows.len() as u32, ..Self::empty(view) };
        for row in &rows {
            if let Some(share) = row.in_mpi {
                *overview.histogram.entry(share.as_percent()).or_default() += 1;
                overview.fewest_samples = least(overview.fewest_samples, Some(row.samples));
            }
            if let Some(scale) = view.scale {
                overview.add_to_cell(scale.cell_of(row), row.in_mpi);
            }
        }
        for notable in Notable::ALL {
            let mut found: Vec<_> = rows.iter().filter(|row| notable.degree(row).is_some()).collect();
            found.sort_by_key(|row| (Reverse(notable.degree(row)), row.process));
            if !found.is_empty() {
                let rows = found.iter().take(notable.most_rows()).map(|&row| row.clone()).collect();
                overview.notable.insert(notable, Extremes { count: found.len() as u64, rows });
            }
        }
        overview.add_rows(rows);
        overview.add_sites(sites);
        overview
    }

    /// Adds other nodes' answer to the same view.
    pub fn merge(&mut self, other: Self) {
        self.ranks = self.ranks.saturating_add(other.ranks);
        self.most_on_a_host = self.most_on_a_host.max(other.most_on_a_host);
        self.window = self.window.max(other.window);
        self.fewest_samples = least(self.fewest_samples, other.fewest_samples);
        self.memory_runs_out = least(self.memory_runs_out, other.memory_runs_out);
        self.chosen = self.chosen.take().or(other.chosen);
        for (percent, count) in other.histogram {
            let ours = self.histogram.entry(percent).or_default();
            *ours = ours.saturating_add(count);
        }
        for (cell, share) in other.map {
            self.add_to_cell(cell, share);
        }
        self.skipped = self.skipped.saturating_add(other.skipped);
        self.add_rows(other.rows);
        self.add_sites(other.sites);
        for (notable, theirs) in other.notable {
            let ours = self.notable.entry(notable).or_default();
            ours.count = ours.count.saturating_add(theirs.count);
            ours.rows.extend(theirs.rows);
            ours.rows.sort_by_key(|row| (Reverse(notable.degree(row)), row.process));
            ours.rows.truncate(notable.most_rows());
        }
        self.crowding = match (self.crowding.take(), other.crowding) {
            (Some((ours, hosts)), Some((theirs, more))) => {
                Some((std::cmp::max_by_key(ours, theirs, Crowding::severity), hosts.saturating_add(more)))
            }
            (ours, theirs) => ours.or(theirs),
        };
    }

    /// `index` counts from the start of the whole table.
    pub fn row_at(&self, index: u64) -> Option<&Row> {
        self.rows.get(index.checked_sub(self.skipped)? as usize)
    }

    /// How many ranks have samples.
    pub fn sampled(&self) -> u64 {
        self.histogram.values().sum()
    }

    /// The mean share of the ranks' time that a sum from [`Self::sites`] stands for.
    pub fn share_of(&self, sum: u64) -> Share {
        Share::of(sum, self.sampled() * u64::from(Share::ALL.0))
    }

    pub fn extremes(&self, notable: Notable) -> &[Row] {
        self.notable.get(&notable).map_or(&[], |extremes| &extremes.rows)
    }

    /// Cuts the paths of source files down to what tells them apart. Call it once every node's answer is in.
    pub fn shorten_paths(&mut self) {
        let mut rows: Vec<_> = self.rows.iter_mut().collect();
        rows.extend(self.notable.values_mut().flat_map(|extremes| &mut extremes.rows));
        let mut sites: Vec<_> = self.sites.iter_mut().map(|(site, _)| site).collect();
        let mut frames = Vec::new();
        if let Some(detail) = &mut self.chosen {
            rows.push(&mut detail.row);
            sites.extend(detail.sites.iter_mut().map(|(site, _)| site));
            frames.extend(detail.stack.iter_mut().flat_map(|stack| &mut stack.frames));
        }
        sites.extend(rows.into_iter().flat_map(|row| row.now.iter_mut().chain(&mut row.work)));
        frames.extend(sites.into_iter().filter_map(|site| site.frame.as_mut()));
        crate::stack::shorten_paths(frames);
    }

    fn add_to_cell(&mut self, cell: Cell, share: Option<Share>) {
        if self.map.len() < MOST_CELLS || self.map.contains_key(&cell) {
            let ours = self.map.entry(cell).or_default();
            *ours = least(*ours, share);
        }
    }

    fn add_rows(&mut self, rows: Vec<Row>) {
        let View { sort, ref anchor, rows: height, .. } = self.view;
        let height = usize::from(height.min(MOST_ROWS));
        self.rows.extend(rows);
        self.rows.sort_by_cached_key(|row| sort.key(row));
        let before = match anchor {
            Anchor::Start => 0,
            Anchor::At(key) => self.rows.partition_point(|row| sort.key(row) < *key),
            Anchor::End => self.rows.len(),
        };
        self.rows.truncate(before + 2 * height);
        let too_early = before.saturating_sub(height);
        self.rows.drain(..too_early);
        self.skipped = self.skipped.saturating_add(too_early as u64);
    }

    fn add_sites(&mut self, sites: Vec<(Site, u64)>) {
        self.sites.extend(sites);
        self.sites = Site::hottest(std::mem::take(&mut self.sites));
        self.sites.truncate(MOST_SITES);
    }
}

/// Unlike `min`, this prefers any value to none.
fn least<T: Ord>(one: Option<T>, other: Option<T>) -> Option<T> {
    one.into_iter().chain(other).min()
}

//! The meanings that the map's colours can have.

use std::collections::BTreeMap;

use rankrun_pmi::RankSet;

use crate::render::html::stacks::{MOST_GROUPS, notable_groups};
use crate::render::json::record::{Agent, Status};
use crate::render::json::{self, JobRecord};
use crate::render::{account, words};

/// The names of colours in the style sheet: those for amounts, from little to much, and those for kinds.
const SCALE: [&str; 6] = ["s0", "s1", "s2", "s3", "s4", "s5"];
const KINDS: [&str; MOST_GROUPS] = ["c0", "c1", "c2", "c3", "c4", "c5", "c6", "c7"];
const LONGEST_MEANING: usize = 60;
const MOST_ENDINGS: usize = 12;

pub struct Layer {
    pub name: &'static str,
    pub legend: Vec<(&'static str, String)>,
    /// A cell of several ranks takes the first shade that any of them has.
    pub shades: Vec<Shade>,
}

pub struct Shade {
    pub ranks: RankSet,
    pub colour: &'static str,
    pub meaning: String,
}

/// The layer that is most likely to explain the job comes first.
pub fn all(record: &JobRecord) -> Vec<Layer> {
    let mut layers = vec![places(record), memory(record)];
    let has_failed = record.finish().is_none_or(|finish| finish.status != 0);
    layers.insert(if has_failed { 1 } else { layers.len() }, Some(endings(record)));
    layers.into_iter().flatten().filter(|layer| !layer.shades.is_empty()).collect()
}

/// A layer whose legend lists its shades.
fn of_kinds(name: &'static str, shades: Vec<Shade>) -> Layer {
    let legend = shades.iter().map(|shade| (shade.colour, shade.meaning.clone())).collect();
    Layer { name, legend, shades }
}

fn places(record: &JobRecord) -> Option<Layer> {
    let (_, stacks) = record.diagnosis()?;
    let mut shades = Vec::new();
    for (group, colour) in notable_groups(stacks).into_iter().zip(KINDS).filter(|(group, _)| group.world == 0) {
        let site = group.frames.iter().rfind(|frame| frame.line.is_some()).map(json::frame_from);
        let site = site.map(|frame| format!(" at {}", words::place(&frame))).unwrap_or_default();
        let meaning = words::clipped((account::doing(group) + &site).as_bytes(), LONGEST_MEANING);
        shades.push(Shade { ranks: group.ranks.parse().ok()?, colour, meaning });
    }
    Some(of_kinds("Where they were", shades))
}

fn endings(record: &JobRecord) -> Layer {
    let mut alike = BTreeMap::<(u8, &str, String), RankSet>::new();
    // A rank that aborts is stopped by rankrun like the others.
    if let Some(failure) = record.failure().filter(|failure| failure.who.world == 0) {
        let ranks = RankSet::one(rankrun_pmi::Rank(failure.who.rank));
        alike.insert((0, "bad", format!("{}, which ended the job", account::how(failure))), ranks);
    }
    let culprit = alike.values().next().cloned().unwrap_or_default();
    for ending in record.endings().into_iter().filter(|ending| ending.world == 0) {
        let kind = match (ending.by, &ending.status) {
            (Agent::Rankrun, _) => (2, "idle", "stopped by rankrun".to_owned()),
            (_, Status::Code { code: 0 }) => (3, "good", "finished".to_owned()),
            (_, status) => (1, if culprit.is_empty() { "bad" } else { "unknown" }, account::ending(status)),
        };
        alike.entry(kind).or_default().merge(&ending.ranks.parse::<RankSet>().unwrap_or_default().difference(&culprit));
    }
    alike.retain(|_, ranks| !ranks.is_empty());
    let shades = alike.into_iter().map(|((_, colour, meaning), ranks)| Shade { ranks, colour, meaning }).collect();
    let mut layer = of_kinds("How they ended", shades);
    layer.legend.truncate(MOST_ENDINGS);
    let known: usize = layer.shades.iter().map(|shade| shade.ranks.len()).sum();
    if known < record.size().unwrap_or(0) as usize {
        layer.legend.push(("", "lost, or no end recorded".to_owned()));
    }
    layer
}

fn memory(record: &JobRecord) -> Option<Layer> {
    let peaks = record.memory()?.peaks();
    let (largest, _) = peaks.iter().next_back()?;
    let step = largest.div_ceil(SCALE.len() as u64);
    let mut shades = Vec::new();
    for (bytes, ranks) in peaks.iter().rev() {
        let Some((_, ranks)) = ranks.worlds().find(|(world, _)| world.0 == 0) else { continue };
        let colour = SCALE[((bytes - 1) / step) as usize];
        shades.push(Shade { ranks: ranks.clone(), colour, meaning: format!("peak memory {}", words::size(bytes)) });
    }
    let legend = (1..)
        .zip(SCALE)
        .map(|(steps, colour)| (colour, format!("up to {}", words::size(step.saturating_mul(steps).min(largest)))));
    Some(Layer { name: "Peak memory", legend: legend.collect(), shades })
}

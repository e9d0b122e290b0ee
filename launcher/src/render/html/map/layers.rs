//! The meanings that the map's colours can have.

use std::collections::BTreeMap;

use rankrun_pmi::RankSet;

use crate::render::html::scale::Scale;
use crate::render::html::stacks::{MOST_GROUPS, notable_groups};
use crate::render::html::time::percent;
use crate::render::json::record::{Agent, Status};
use crate::render::json::{self, JobRecord};
use crate::render::{account, words};

/// The names of colours in the style sheet.
const KINDS: [&str; MOST_GROUPS] = ["c0", "c1", "c2", "c3", "c4", "c5", "c6", "c7"];
const HOLDS_UP: &str = "holds the others up";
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
    let mut layers = vec![first_finding(record), places(record), time_in_mpi(record), memory(record)];
    let has_failed = record.finish().is_none_or(|finish| finish.status != 0);
    layers.insert(if has_failed { 2 } else { layers.len() }, Some(endings(record)));
    layers.into_iter().flatten().filter(|layer| !layer.shades.is_empty()).collect()
}

/// A layer whose legend lists its shades.
fn of_kinds(name: &'static str, shades: Vec<Shade>) -> Layer {
    let legend = shades.iter().map(|shade| (shade.colour, shade.meaning.clone())).collect();
    Layer { name, legend, shades }
}

fn first_finding(record: &JobRecord) -> Option<Layer> {
    let finding = *record.findings().first()?;
    let mut shades = Vec::new();
    for (call, colour) in finding.calls.iter().zip(KINDS) {
        let site = format!("{} at {}", call.call, words::place(&json::frame_from(&call.caller)));
        let meaning = words::clipped(site.as_bytes(), LONGEST_MEANING);
        shades.push(Shade { ranks: json::first_world_from(&call.ranks), colour, meaning });
    }
    Some(of_kinds("The first finding", shades))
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
    let scale = Scale { largest };
    let mut shades = Vec::new();
    for (bytes, ranks) in peaks.iter().rev() {
        let Some((_, ranks)) = ranks.worlds().find(|(world, _)| world.0 == 0) else { continue };
        let colour = scale.colour(bytes);
        shades.push(Shade { ranks: ranks.clone(), colour, meaning: format!("peak memory {}", words::size(bytes)) });
    }
    Some(Layer { name: "Peak memory", legend: scale.meanings(words::size), shades })
}

fn time_in_mpi(record: &JobRecord) -> Option<Layer> {
    let summary = record.summary()?;
    let scale = Scale { largest: 100 };
    let mut legend = scale.meanings(|percent| format!("{percent}%"));
    let mut times = Vec::from_iter(&summary.by_rank);
    // The rank that waits least is the one that stands out.
    times.sort_by(|one, other| one.mpi_share.total_cmp(&other.mpi_share));
    let late = summary.holdup.as_ref().map(|holdup| json::first_world_from(&holdup.ranks)).unwrap_or_default();
    let (mut late_shades, mut shades) = (Vec::new(), Vec::new());
    for time in times {
        let ranks: RankSet = time.ranks.parse().ok()?;
        let mean = if ranks.len() > 1 { format!(", as the mean of {} ranks", ranks.len()) } else { String::new() };
        let meaning = format!("{} in MPI{mean}", percent(time.mpi_share));
        if ranks.intersects(&late) {
            let meaning = format!("{HOLDS_UP}; {meaning}");
            late_shades.push(Shade { ranks: ranks.intersection(&late), colour: "c0", meaning });
        }
        shades.push(Shade { ranks, colour: scale.colour((100.0 * time.mpi_share).round() as u64), meaning });
    }
    if !late_shades.is_empty() {
        legend.insert(0, ("c0", HOLDS_UP.to_owned()));
    }
    if shades.iter().map(|shade| shade.ranks.len()).sum::<usize>() < record.size()? as usize {
        legend.push(("", "not timed".to_owned()));
    }
    late_shades.append(&mut shades);
    Some(Layer { name: "Time in MPI", legend, shades: late_shades })
}

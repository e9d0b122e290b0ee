//! The map of the first world's ranks, by host. Radio buttons and CSS switch what its colours mean.

mod layers;

use std::fmt::Write;

use maud::{Markup, PreEscaped, html};
use rankrun_pmi::{RankSet, WorldId};

use self::layers::Layer;
use super::scale;
use crate::render::json::JobRecord;
use crate::render::words;

/// In a larger job, neighbouring ranks share a cell.
const MOST_CELLS: usize = 2560;
/// More hosts than this are not drawn apart.
const MOST_HOSTS: usize = 160;
/// Up to this many cells have room for their ranks' numbers.
const MOST_NUMBERED: usize = 256;
const LONGEST_HOST: usize = 32;

pub fn section(record: &JobRecord) -> Markup {
    let layers = layers::all(record);
    let hosts: Vec<(String, RankSet)> = record
        .placement()
        .iter()
        .filter_map(|placed| Some((words::clipped(placed.host.as_bytes(), LONGEST_HOST), placed.ranks.parse().ok()?)))
        .collect();
    let count: usize = hosts.iter().map(|(_, ranks)| ranks.len()).sum();
    if layers.is_empty() || count < 2 {
        return html! {};
    }
    let per_cell = count.div_ceil(MOST_CELLS);
    let is_numbered = count <= MOST_NUMBERED;
    let cells = |ranks: &RankSet, names_hosts: bool| {
        html! {
            div.cells {
                @for ranks in cut(ranks, per_cell) {
                    @let host = hosts.iter().filter(|_| names_hosts).find(|(_, own)| ranks.is_subset(own));
                    (cell(&ranks, host.map(|(name, _)| name.as_str()), &layers, is_numbered))
                }
            }
        }
    };
    html! {
        section #map {
            h2 { "Ranks" }
            style { (PreEscaped(switching_rules(&layers))) }
            @for (index, layer) in layers.iter().enumerate() {
                input type="radio" name="layer" id={ "layer" (index) } checked[index == 0];
                label for={ "layer" (index) } { (layer.name) }
            }
            @for (index, layer) in layers.iter().enumerate() {
                ul class={ "legend legend" (index) } { (scale::legend(&layer.legend)) }
            }
            div.hosts.numbered[is_numbered].dense[count > 4 * MOST_NUMBERED] {
                @if hosts.len() <= MOST_HOSTS {
                    @for (name, ranks) in &hosts {
                        div.host { span { (name) } (cells(ranks, false)) }
                    }
                } @else {
                    (cells(&RankSet::from_range(0..record.size().unwrap_or(0).min(count as u32)), true))
                }
            }
            p.faint {
                @if per_cell > 1 { "A cell holds up to " (per_cell) " ranks, and shows the one that stands out. " }
                "Point at a cell for its details."
            }
        }
    }
}

fn cell(ranks: &RankSet, host: Option<&str>, layers: &[Layer], is_numbered: bool) -> Markup {
    let mut classes = Vec::new();
    let mut title = words::ranks(WorldId(0), ranks);
    if let Some(host) = host {
        let _ = write!(title, " on {host}");
    }
    for (index, layer) in layers.iter().enumerate() {
        if let Some(shade) = layer.shades.iter().find(|shade| shade.ranks.intersects(ranks)) {
            classes.push(format!("l{index}{}", shade.colour));
            let _ = write!(title, "\n{}", shade.meaning);
        }
    }
    html! { i class=(classes.join(" ")) title=(title) { @if is_numbered { (ranks) } } }
}

/// Cuts a set into pieces of `size` ranks, in order. The work does not grow with the number of ranks.
fn cut(ranks: &RankSet, size: usize) -> Vec<RankSet> {
    let mut pieces: Vec<RankSet> = Vec::new();
    let mut room = 0;
    for mut range in ranks.ranges() {
        while !range.is_empty() {
            if room == 0 {
                pieces.push(RankSet::new());
                room = size;
            }
            let taken = room.min(range.len());
            let last = pieces.len() - 1;
            pieces[last].insert_range(range.start..range.start + taken as u32);
            range.start += taken as u32;
            room -= taken;
        }
    }
    pieces
}

/// These rules hold nothing from the record: a colour is one of the names in the style sheet.
fn switching_rules(layers: &[Layer]) -> String {
    let mut rules = String::new();
    for (index, layer) in layers.iter().enumerate() {
        let chosen = format!("#layer{index}:checked~");
        let _ = write!(rules, "{chosen}.legend{index}{{display:flex}}");
        let mut colours = Vec::from_iter(layer.shades.iter().map(|shade| shade.colour));
        colours.sort_unstable();
        colours.dedup();
        for colour in colours {
            let _ = write!(
                rules,
                "{chosen}* .l{index}{colour}{{background:var(--{colour});color:var(--on-{colour},#fff)}}"
            );
        }
    }
    rules
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_are_full_across_gaps() {
        let pieces = cut(&"0-3,8,10-13".parse().unwrap(), 3);
        assert_eq!(Vec::from_iter(pieces.iter().map(RankSet::to_string)), ["0-2", "3,8,10", "11-13"]);
    }
}

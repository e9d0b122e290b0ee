//! Who sent how much to whom: a matrix of senders and receivers, and the largest flows as a table.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use maud::{Markup, html};
use rankrun_pmi::{RankSet, WorldId};
use rankrun_protocol::profile::{Flow, Groups};

use super::scale::{self, Scale};
use crate::render::json::JobRecord;
use crate::render::words;

/// The matrix's side, and the room for labels to its left and above it.
const SIDE: u32 = 384;
const LEFT: u32 = 64;
const TOP: u32 = 40;
const LARGEST_CELL: u32 = 48;
const MOST_LABELS: u32 = 8;
const FLOWS_LISTED: usize = 10;

/// By the groups of sender and receiver.
type Flows = BTreeMap<(u32, u32), Flow>;

pub fn section(record: &JobRecord) -> Markup {
    let (Some(summary), Some(size)) = (record.summary(), record.size()) else { return html! {} };
    let groups = Groups::peers(size);
    let group_of = |ranks: &str| {
        let first = ranks.parse::<RankSet>().ok()?.iter().next()?.0;
        (first < size).then_some(first / groups.width)
    };
    let (mut flows, mut total) = (Flows::new(), Flow::default());
    for sent in &summary.traffic {
        if let Some(pair) = group_of(&sent.from).zip(group_of(&sent.to)) {
            let flow = Flow { messages: sent.messages, bytes: sent.bytes };
            flows.entry(pair).or_default().add(flow);
            total.add(flow);
        }
    }
    let Some(largest) = flows.values().map(|flow| flow.bytes).max() else { return html! {} };
    let scale = Scale { largest };
    html! {
        section #traffic {
            h2 { "Who sent how much to whom" }
            p.lead { "The ranks sent " (in_words(total)) ". Collective calls and one-sided transfers are not counted." }
            ul.legend.shown { (scale::legend(&scale.meanings(words::bytes))) }
            div.beside {
                (matrix(&flows, groups, size, &scale))
                (largest_flows(&flows, groups))
            }
            @if groups.width > 1 { p.faint { "A row or a column holds " (groups.width) " neighbouring ranks." } }
        }
    }
}

fn matrix(flows: &Flows, groups: Groups, size: u32, scale: &Scale) -> Markup {
    let count = size.div_ceil(groups.width);
    let cell = (SIDE / count).min(LARGEST_CELL);
    let side = cell * count;
    let named = |group| words::ranks(WorldId(0), &groups.ranks_of(group));
    html! {
        svg.matrix viewBox={ "0 0 " (LEFT + SIDE) " " (TOP + side) } role="img" aria-label="Bytes by sender and receiver" {
            text x=(LEFT + side / 2) y="12" text-anchor="middle" { "to rank" }
            text transform={ "translate(12 " (TOP + side / 2) ") rotate(-90)" } text-anchor="middle" { "from rank" }
            @for group in (0..count).step_by(count.div_ceil(MOST_LABELS) as usize) {
                @let (middle, rank) = (group * cell + cell / 2, group * groups.width);
                text x=(LEFT + middle) y=(TOP - 7) text-anchor="middle" { (rank) }
                text x=(LEFT - 7) y=(TOP + middle + 4) text-anchor="end" { (rank) }
            }
            rect.ground x=(LEFT) y=(TOP) width=(side) height=(side) {}
            @for (&(from, to), flow) in flows {
                rect class=(scale.colour(flow.bytes)) x=(LEFT + to * cell) y=(TOP + from * cell) width=(cell) height=(cell) {
                    title { (named(from)) " to " (named(to)) ": " (in_words(*flow)) }
                }
            }
        }
    }
}

fn largest_flows(flows: &Flows, groups: Groups) -> Markup {
    let mut flows = Vec::from_iter(flows);
    flows.sort_by_key(|(_, flow)| Reverse((flow.bytes, flow.messages)));
    html! {
        table {
            @if flows.len() > FLOWS_LISTED {
                caption { "The largest " (FLOWS_LISTED) " of " (words::count(flows.len() as u64)) }
            }
            tr { th { "From" } th { "To" } th.number { "Sent" } th.number { "Messages" } }
            @for (pair, flow) in flows.into_iter().take(FLOWS_LISTED) {
                tr {
                    td { (groups.ranks_of(pair.0)) }
                    td { (groups.ranks_of(pair.1)) }
                    td.number { (words::bytes(flow.bytes)) }
                    td.number { (words::count(flow.messages)) }
                }
            }
        }
    }
}

/// `78 kB in 10 messages`.
fn in_words(Flow { messages, bytes }: Flow) -> String {
    format!("{} in {} message{}", words::bytes(bytes), words::count(messages), if messages == 1 { "" } else { "s" })
}

//! Where the ranks' time went: who held the others up, and the table of call sites.

use maud::{Markup, html};

use super::{sentence, stacks};
use crate::render::json::record::SiteTime;
use crate::render::json::{JobRecord, span};
use crate::render::{memory, words};

/// The other sites are folded away.
const SITES_SHOWN: usize = 10;
const MOST_SITES: usize = 128;
const MOST_SENTENCES: usize = 12;

/// What `--summary` says, less its table and its line on memory, for which the page has sections.
pub fn verdict(record: &JobRecord) -> Markup {
    let Some(summary) = record.summary() else { return html! {} };
    let on_memory = record.memory().and_then(|memory| memory::peak_sentence(&memory.peaks()));
    let is_row = |line: &str| line.split(' ').next().is_some_and(|word| word.ends_with('%'));
    let lines = summary.text.lines().map(str::trim).filter(|line| !is_row(line) && Some(*line) != on_memory.as_deref());
    html! {
        div.verdict {
            @for text in lines.take(MOST_SENTENCES) {
                p { (sentence(text)) @if !text.ends_with(['.', ':']) { "." } }
            }
        }
    }
}

/// `lead` stands above the table.
pub fn section(record: &JobRecord, lead: Option<Markup>) -> Markup {
    let Some(summary) = record.summary().filter(|summary| !summary.sites.is_empty()) else { return html! {} };
    let sites = &summary.sites[..summary.sites.len().min(MOST_SITES)];
    let (shown, folded) = sites.split_at(sites.len().min(SITES_SHOWN));
    html! {
        section #time {
            h2 { "Time by call site" }
            @if let Some(lead) = lead { div.lead { (lead) } }
            (table(shown))
            @if !folded.is_empty() {
                details {
                    summary { (folded.len()) " more" }
                    (table(folded))
                }
            }
        }
    }
}

fn table(sites: &[SiteTime]) -> Markup {
    html! {
        div.scrolls {
            table.sites {
                tr {
                    th { "Call" }
                    th { "From" }
                    th colspan="2" { "Share of all ranks' time" }
                    @for name in ["Mean rank", "Longest rank", "Ranks", "Calls"] { th.number { (name) } }
                }
                @for site in sites {
                    tr {
                        td.code { (stacks::name(&site.call)) }
                        td.code { (stacks::caller(&site.caller)) }
                        td.number { (percent(site.share)) }
                        td.bar { span style={ "width:" (format!("{:.1}", 100.0 * site.share.clamp(0.0, 1.0))) "%" } {} }
                        td.number { (time(site.seconds / f64::from(site.ranks.max(1)))) }
                        td.number { (time(site.longest_seconds)) }
                        td.number { (words::count(site.ranks.into())) }
                        td.number { (words::count(site.calls)) }
                    }
                }
            }
        }
    }
}

/// `61%`, `4.2%` or `<0.1%`.
pub fn percent(share: f64) -> String {
    match 100.0 * share.clamp(0.0, 1.0) {
        percent @ 9.95.. => format!("{percent:.0}%"),
        percent @ 0.05.. => format!("{percent:.1}%"),
        _ => "<0.1%".to_owned(),
    }
}

fn time(seconds: f64) -> String {
    if seconds < 0.001 { "<1 ms".to_owned() } else { words::duration(span(seconds)) }
}

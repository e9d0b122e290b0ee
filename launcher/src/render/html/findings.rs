//! The findings of `--check`, each with the calls that show it, and the calls that it saw pending.

use maud::{Markup, html};

use super::stacks::{self, MOST_GROUPS};
use super::{line, sentence};
use crate::render::json::record::{Finding, FindingKind, MpiCall, Severity};
use crate::render::json::{self, JobRecord};
use crate::render::{account, words};

const MOST_FINDINGS: usize = 20;
const MOST_CALLS: usize = 12;

pub fn section(record: &JobRecord) -> Markup {
    let findings = record.findings();
    html! {
        @if !findings.is_empty() {
            section #findings {
                h2 { "What --check found" }
                @for (index, finding) in findings.iter().enumerate().take(MOST_FINDINGS) {
                    (article(finding, index == 0))
                }
                @if findings.len() > MOST_FINDINGS {
                    p.faint { "There are " (findings.len() - MOST_FINDINGS) " more, which `rankrun report` shows." }
                }
            }
        }
    }
}

/// What the ranks had begun when their stacks were taken.
pub fn pending(record: &JobRecord) -> Markup {
    let calls = record.pending();
    html! {
        @if !calls.is_empty() {
            section #pending {
                h2 { (account::PENDING) }
                (table(calls, Some("waiting"), 0))
            }
        }
    }
}

/// The calls of the finding that `is_on_map` have their colours from there.
fn article(finding: &Finding, is_on_map: bool) -> Markup {
    let (class, label) = if finding.severity == Severity::Error { ("bad", "Error") } else { ("unknown", "Warning") };
    let waits = match finding.kind {
        FindingKind::Deadlock => Some("waiting"),
        FindingKind::HiddenDeadlock => Some("would wait"),
        _ => None,
    };
    html! {
        article.finding.(class) {
            h3 { span.badge { (label) } " " (sentence(&finding.headline)) }
            (table(&finding.calls, waits, if is_on_map { MOST_GROUPS } else { 0 }))
            @if !finding.near_misses.is_empty() {
                p.faint { "These messages were sent, and no receive matches them:" }
                (table(&finding.near_misses, None, 0))
            }
            @if finding.partial { p.faint { "There were too many cases to list them all." } }
            p.advice { (line(&finding.advice)) }
        }
    }
}

/// `waits` is the verb for ranks that wait for their peers. The first `coloured` rows get a swatch.
fn table(calls: &[MpiCall], waits: Option<&str>, coloured: usize) -> Markup {
    html! {
        div.scrolls {
            table.calls {
                @for (index, call) in calls.iter().enumerate().take(MOST_CALLS) {
                    tr {
                        td {
                            @if index < coloured { span class={ "swatch c" (index) } {} }
                            (words::subject(&json::ranks_from_typed(&call.ranks)))
                            @if let (Some(waits), Some(peers), Some(_)) = (waits, &call.peers, &call.awaited_in) {
                                div.faint { (waits) " for " (words::named(&json::ranks_from_typed(peers))) }
                            }
                        }
                        td { span.code { (stacks::name(&call.call)) } div.faint { (stacks::name(&call.arguments)) } }
                        td.code {
                            (stacks::caller(&call.caller))
                            @if let Some(wait) = call.awaited_in.as_ref().filter(|wait| wait.call != call.call) {
                                div.faint { "in " (stacks::name(&wait.call)) ", " (stacks::caller(&wait.caller)) }
                            }
                        }
                    }
                }
                @if calls.len() > MOST_CALLS {
                    tr.faint { td colspan="3" { "and " (calls.len() - MOST_CALLS) " more" } }
                }
            }
        }
    }
}

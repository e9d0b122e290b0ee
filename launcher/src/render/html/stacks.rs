//! The sections on where a rank failed, and on where all ranks were in a job that seemed stuck.

use std::cmp::Reverse;

use maud::{Markup, html};
use rankrun_protocol::Ranks;

use super::line;
use crate::render::json::record::{Frame, Group, Stacks, State};
use crate::render::json::{self, JobRecord};
use crate::render::{account, words};

pub const MOST_GROUPS: usize = 8;
const MOST_FRAMES: usize = 40;
const MOST_OUTPUT_LINES: usize = 20;
const LONGEST_NAME: usize = 200;

pub fn of_failure(record: &JobRecord) -> Markup {
    let Some(failure) = record.failure() else { return html! {} };
    let output = Vec::from_iter(failure.last_output.trim_end().lines());
    let output = &output[output.len().saturating_sub(MOST_OUTPUT_LINES)..];
    let who = words::named(&failure.who.ranks());
    html! {
        @if let Some(frames) = failure.stack.as_ref().filter(|frames| !frames.is_empty()) {
            section #stack {
                h2 { "Where " (who) " failed" }
                (stack(None, frames))
            }
        }
        @if !output.is_empty() {
            section #output {
                h2 { "The last output of " (who) }
                pre { @for text in output { (line(text)) "\n" } }
            }
        }
    }
}

pub fn of_diagnosis(record: &JobRecord) -> Markup {
    let Some((occasion, stacks)) = record.diagnosis() else { return html! {} };
    let shown = notable_groups(stacks);
    html! {
        section #stacks {
            h2 { (account::occasion_of_stacks(occasion)) }
            p.lead { (words::clipped(stacks.verdict.text.as_bytes(), 4000)) }
            @for (index, group) in shown.iter().enumerate() {
                article.group {
                    h3 {
                        span class={ "swatch c" (index) } {}
                        (words::subject(&ranks_of(group)))
                        span.faint {
                            " " (line(&account::doing(group)))
                            ", on " (line(&account::host_list(group.hosts.iter().map(String::as_str))))
                        }
                    }
                    @if let Some(note) = &group.note { p.faint { (line(note)) } }
                    @if group.state != State::Ended { (stack(group.call.as_deref(), &group.frames)) }
                }
            }
            @if stacks.groups.len() > shown.len() {
                p.faint { "The other ranks were in " (stacks.groups.len() - shown.len()) " more places." }
            }
        }
    }
}

/// The smallest and the largest groups, since the reader looks for the few ranks that are elsewhere. The smallest
/// come first.
pub fn notable_groups(stacks: &Stacks) -> Vec<&Group> {
    let mut groups = Vec::from_iter(&stacks.groups);
    groups.sort_by_key(|group| (group.count, Reverse(group.state != State::Waiting)));
    if groups.len() > MOST_GROUPS {
        groups.drain(MOST_GROUPS / 2..groups.len() - MOST_GROUPS / 2);
    }
    groups
}

fn ranks_of(group: &Group) -> Ranks {
    json::ranks_from(group.world, &group.ranks)
}

/// The function that made a call, and its source line.
pub fn caller(frame: &Frame) -> Markup {
    let place = place(frame);
    html! {
        @if let Some(function) = &frame.function { (name(function)) " " } @else if place.is_empty() { "other places" }
        span.place { (place) }
    }
}

pub fn name(text: &str) -> String {
    words::clipped(text.as_bytes(), LONGEST_NAME)
}

fn place(frame: &Frame) -> String {
    name(&words::place(&json::frame_from(frame)))
}

/// `frames` are outermost first, and are shown the other way, below the library function that they called.
pub fn stack(call: Option<&str>, frames: &[Frame]) -> Markup {
    let innermost_line = frames.iter().rposition(|frame| frame.line.is_some());
    html! {
        table.stack {
            @if let Some(call) = call { tr.faint { td colspan="2" { (name(call)) } } }
            @for (index, frame) in frames.iter().enumerate().rev().take(MOST_FRAMES) {
                tr.own[Some(index) == innermost_line].faint[frame.line.is_none()] {
                    td { (name(frame.function.as_deref().unwrap_or("?"))) }
                    td { (place(frame)) }
                }
                @if frame.omitted_callers > 0 {
                    tr.faint { td colspan="2" { (frame.omitted_callers) " more calls" } }
                }
            }
            @if frames.len() > MOST_FRAMES {
                tr.faint { td colspan="2" { (frames.len() - MOST_FRAMES) " more calls" } }
            }
        }
    }
}

//! A job as one HTML page, which loads nothing and has no script.
//!
//! Every section bounds its own size, so the page stays small however large the job. Text from the record reaches the
//! page only through `maud`, which escapes it.

mod findings;
mod map;
mod memory;
mod scale;
mod stacks;
#[cfg(test)]
mod tests;
mod time;
mod traffic;

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::json::{Finish, JobRecord};
use super::{account, failure, words};

const STYLE: &str = include_str!("style.css");
/// Even a mistake in our escaping could then neither run nor load anything.
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; img-src data:";
const LONGEST_LINE: usize = 600;
const MOST_LINES: usize = 60;

pub fn page(record: &JobRecord) -> String {
    let program = record.launch().and_then(|launch| launch.command.split(' ').next()).unwrap_or("The job");
    // Who held the job up is the news of a job that went well, but must not distract from the cause of a failure.
    let (verdict, went_well) = (time::verdict(record), record.finish().is_some_and(|finish| finish.status == 0));
    let (verdict_on_top, verdict_below) = if went_well { (Some(verdict), None) } else { (None, Some(verdict)) };
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                meta name="viewport" content="width=device-width, initial-scale=1";
                // Without an icon of its own, a browser asks the server for one.
                link rel="icon" href="data:,";
                title { (line(program)) ": " (line(&account::outcome(record))) }
                style { (PreEscaped(STYLE)) }
            }
            body {
                main {
                    (outcome(record, verdict_on_top))
                    (findings::section(record))
                    (stacks::of_failure(record))
                    (stacks::of_diagnosis(record))
                    (findings::pending(record))
                    (map::section(record))
                    (time::section(record, verdict_below))
                    (traffic::section(record))
                    (memory::section(record))
                    (incidents(record))
                }
                footer { "Written by rankrun" }
            }
        }
    };
    page.into_string() + "\n"
}

fn outcome(record: &JobRecord, verdict: Option<Markup>) -> Markup {
    let (class, label) = match record.finish() {
        Some(Finish { status: 0, cause: None, .. }) => ("good", "Succeeded"),
        Some(Finish { status: 0, .. }) => ("unknown", "Ended early"),
        Some(_) => ("bad", "Failed"),
        None => ("unknown", "No end recorded"),
    };
    let report = account::report(record);
    // The deeply indented lines are the stack and the last output, which have a section of their own.
    let is_shown_below =
        |line: &str| record.failure().is_some() && (line.starts_with("    ") || line.starts_with("  its last output:"));
    let mut lines = report.lines().filter(|line| *line != failure::BANNER && !is_shown_below(line));
    let error = record.decisive_error().map(|finding| finding.headline.as_str());
    let cause = error.or_else(|| record.finish().and_then(|_| lines.next()));
    html! {
        header.(class) {
            p.status {
                span.badge { (label) }
                @if cause.is_some() { " " (account::headline(record)) }
            }
            h1 { (cause.map_or_else(|| account::headline(record), sentence)) }
            div.report {
                @for text in lines.take(MOST_LINES) {
                    p.detail[text.starts_with(' ')] { (sentence(text)) }
                }
            }
            @if let Some(verdict) = verdict { (verdict) }
            dl.facts {
                @for (name, value) in account::facts(record) {
                    div.wide[name == "Command" || name == "Directory"] { dt { (name) } dd { (value) } }
                }
            }
        }
    }
}

fn incidents(record: &JobRecord) -> Markup {
    let incidents = account::incidents(record);
    html! {
        @if !incidents.is_empty() {
            section #incidents {
                h2 { "While the job ran" }
                table {
                    @for (time, what) in incidents {
                        tr { td.number.faint { (words::duration(time)) } td.rest { (line(&what)) } }
                    }
                }
            }
        }
    }
}

/// Text from a record, on one line of bounded length.
fn line(text: &str) -> String {
    words::clipped(text.as_bytes(), LONGEST_LINE)
}

/// A line of the console's, which starts in lower case, as the start of a paragraph. A host's name is left alone.
fn sentence(text: &str) -> String {
    let mut text = line(text.trim());
    let starts = [
        "rank ",
        "ranks ",
        "the ",
        "its ",
        "cannot ",
        "lost ",
        "every ",
        "other ",
        "no ",
        "there ",
        "a ",
        "deadlock",
        "messages ",
    ];
    if starts.iter().any(|start| text.starts_with(start)) {
        text[..1].make_ascii_uppercase();
    }
    text
}

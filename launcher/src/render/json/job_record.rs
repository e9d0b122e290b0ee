//! What is known of one job: its events without the output, in a bounded space.
//!
//! A stored record is these events as JSON Lines, so it has the version of `--events`, and one reader serves both.

use std::collections::HashMap;
use std::mem::{Discriminant, discriminant};
use std::time::Duration;

use jiff::Timestamp;

use super::record::{
    Cause, Ending, Event, Failure, Finding, FindingKind, Launch, Line, Memory, MpiCall, Occasion, Placed, Severity,
    Stacks, Summary,
};

/// Of one kind of event the first so many are kept, and the last.
const MOST_OF_A_KIND: usize = 50;
const MOST_FINDINGS: usize = 500;
const MOST_ENDINGS: usize = 10_000;

#[derive(Default)]
pub struct JobRecord {
    lines: Vec<Line>,
    counts: HashMap<Discriminant<Event>, usize>,
    /// The time of the last event, whether it was kept or not.
    elapsed: Duration,
}

/// The last event of a job.
#[derive(Clone, Copy)]
pub struct Finish<'a> {
    pub status: u8,
    pub cause: Option<&'a Cause>,
    pub report: Option<&'a str>,
}

impl JobRecord {
    pub fn add(&mut self, line: Line) {
        let most = match line.event {
            Event::Output { .. } | Event::HostText { .. } | Event::Log { .. } | Event::Unknown => 0,
            Event::Ended(_) => MOST_ENDINGS,
            Event::Finding(_) => MOST_FINDINGS,
            Event::Launched(_) => {
                // A file may hold several jobs, of which the last counts.
                *self = Self::default();
                1
            }
            _ => MOST_OF_A_KIND,
        };
        self.elapsed = self.elapsed.max(span(line.time));
        let kind = discriminant(&line.event);
        let count = self.counts.entry(kind).or_default();
        *count += 1;
        if most == 0 {
            return;
        }
        if *count > most
            && let Some(latest) = self.lines.iter().rposition(|kept| discriminant(&kept.event) == kind)
        {
            self.lines.remove(latest);
        }
        self.lines.push(line);
    }

    /// The record as it is stored. If it would pass `most` bytes, its longest details are left out.
    pub fn to_text(&self, most: usize) -> Vec<u8> {
        let is_essential = |line: &Line| matches!(line.event, Event::Launched(_) | Event::Finished { .. });
        let mut texts: Vec<_> = self.lines.iter().map(|line| (super::text_of(line), is_essential(line))).collect();
        while texts.iter().map(|(text, _)| text.len()).sum::<usize>() > most {
            let details = texts.iter().enumerate().filter(|(_, (_, is_essential))| !is_essential);
            let Some((longest, _)) = details.max_by_key(|(_, (text, _))| text.len()) else { break };
            texts.remove(longest);
        }
        texts.into_iter().flat_map(|(text, _)| text).collect()
    }

    pub fn lines(&self) -> &[Line] {
        &self.lines
    }

    pub fn elapsed(&self) -> Duration {
        self.elapsed
    }

    /// `None` in the logs of the first release.
    pub fn launch(&self) -> Option<&Launch> {
        self.last(|event| if let Event::Launched(launch) = event { Some(launch) } else { None })
    }

    pub fn launched_at(&self) -> Option<Timestamp> {
        self.launch()?.at.parse().ok()
    }

    /// The size of the first world.
    pub fn size(&self) -> Option<u32> {
        let started =
            self.last(|event| if let Event::Started { world: 0, size, .. } = event { Some(*size) } else { None });
        started.or(self.launch().map(|launch| launch.size))
    }

    /// The hosts of the first world. Empty if it never started.
    pub fn placement(&self) -> &[Placed] {
        self.last(
            |event| if let Event::Started { world: 0, placement, .. } = event { Some(&placement[..]) } else { None },
        )
        .unwrap_or_default()
    }

    /// `None` if the job still runs, or its launcher was killed.
    pub fn finish(&self) -> Option<Finish<'_>> {
        self.last(|event| match event {
            Event::Finished { status, cause, report, .. } => {
                Some(Finish { status: *status, cause: cause.as_ref(), report: report.as_deref() })
            }
            _ => None,
        })
    }

    /// The rank that ended the job.
    pub fn failure(&self) -> Option<&Failure> {
        match self.finish()?.cause? {
            Cause::Rank { failure } | Cause::Deserted { failure, .. } => Some(failure),
            _ => None,
        }
    }

    pub fn endings(&self) -> Vec<&Ending> {
        match self.last(|event| if let Event::Finished { ended, .. } = event { Some(ended) } else { None }) {
            Some(ended) => ended.iter().collect(),
            None => self.all(|event| if let Event::Ended(ending) = event { Some(ending) } else { None }).collect(),
        }
    }

    /// The last look that was taken at the ranks' stacks.
    pub fn diagnosis(&self) -> Option<(Occasion, &Stacks)> {
        self.last(
            |event| if let Event::Diagnosis { occasion, stacks } = event { Some((*occasion, stacks)) } else { None },
        )
    }

    /// The calls that had not completed at that look. Only `--check` knows them.
    pub fn pending(&self) -> &[MpiCall] {
        self.diagnosis().and_then(|(_, stacks)| stacks.pending.as_deref()).unwrap_or_default()
    }

    /// What `--check` found, with the errors first.
    pub fn findings(&self) -> Vec<&Finding> {
        let found = self.all(|event| if let Event::Finding(finding) = event { Some(&**finding) } else { None });
        let mut findings = Vec::from_iter(found);
        findings.sort_by_key(|finding| finding.severity != Severity::Error);
        findings
    }

    /// The error of `--check` for which the job failed, unless something else ended it.
    pub fn decisive_error(&self) -> Option<&Finding> {
        let mut errors = self.findings().into_iter().filter(|finding| finding.severity == Severity::Error);
        match self.finish()?.cause {
            None => errors.next(),
            Some(Cause::Deadlock) => errors.rfind(|finding| finding.kind == FindingKind::Deadlock),
            Some(_) => None,
        }
    }

    pub fn memory(&self) -> Option<&Memory> {
        self.last(|event| if let Event::Memory(memory) = event { Some(memory) } else { None })
    }

    /// `None` unless the job had `--summary` or `--report`.
    pub fn summary(&self) -> Option<&Summary> {
        self.last(|event| if let Event::Summary(summary) = event { Some(&**summary) } else { None })
    }

    fn all<'a, T>(&'a self, pick: impl Fn(&'a Event) -> Option<T>) -> impl DoubleEndedIterator<Item = T> {
        self.lines.iter().filter_map(move |line| pick(&line.event))
    }

    fn last<'a, T>(&'a self, pick: impl Fn(&'a Event) -> Option<T>) -> Option<T> {
        self.all(pick).next_back()
    }
}

/// Seconds as a file gives them, which may be any number.
pub fn span(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::super::record::VERSION;
    use super::*;
    use crate::render::samples;

    fn note(text: String) -> Line {
        Line { version: VERSION, time: 2.0, event: Event::Note { host: None, text } }
    }

    #[test]
    fn a_flood_of_events_leaves_its_first_and_its_last() {
        let mut record = JobRecord::default();
        for number in 1..=1000 {
            record.add(note(number.to_string()));
        }
        assert_eq!(record.lines().len(), MOST_OF_A_KIND);
        assert_eq!(
            [&record.lines()[0], &record.lines()[MOST_OF_A_KIND - 1]],
            [&note("1".into()), &note("1000".into())]
        );
    }

    #[test]
    fn a_record_that_is_too_large_loses_details_but_not_its_outcome() {
        let mut record = samples::job_record(samples::events());
        let whole = record.to_text(usize::MAX);
        record.add(note("x".repeat(1 << 20)));
        assert_eq!(record.to_text(1 << 20), whole);
        let least = String::from_utf8(record.to_text(0)).unwrap();
        assert!(least.contains(r#""event":"launched""#) && least.contains(r#""event":"finished""#));
        assert!(!least.contains(r#""event":"started""#));
    }
}

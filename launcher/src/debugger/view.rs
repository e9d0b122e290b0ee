//! What the console shows: folded answers, merged stacks, refusals, and the list of ranks.

use std::collections::BTreeMap;
use std::fmt;

use rankrun_pmi::Process;
use rankrun_protocol::Ranks;
use rankrun_protocol::report::Chunk;

use super::fold::{self, Answer};
use super::inferior::{Activity, Inferior};
use super::wire::Roster;
use super::{stack, wording};
use crate::control::choice;
use crate::render::words;

type Inferiors = BTreeMap<Process, Inferior>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    Ranks,
    /// One proxy, which stands in the roster as a job's only rank.
    Proxy,
}

impl Subject {
    pub fn label(self, group: &Ranks) -> String {
        match self {
            Subject::Ranks => choice::spell(group),
            Subject::Proxy => "proxy".into(),
        }
    }

    pub fn name(self, group: &Ranks) -> String {
        match self {
            Subject::Ranks => wording::ranks(group),
            Subject::Proxy => "the proxy".into(),
        }
    }
}

/// What is known of a rank that has no gdb.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Aside {
    /// `--gdb` holds it at its start.
    Held,
    Crashed(i32),
    /// A gdb saw it end. The launcher hears of that later, and under a wrapper much later.
    Ended(String),
}

impl fmt::Display for Aside {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Aside::Held => f.write_str("held at its start, not attached"),
            Aside::Crashed(signal) => write!(f, "received {}, and is held there", words::signal(*signal)),
            Aside::Ended(how) => write!(f, "gone: {how}"),
        }
    }
}

/// Takes what the ranks have said, and `news` of ranks that have no gdb to say it.
pub fn answers(subject: Subject, inferiors: &mut Inferiors, news: Vec<(Process, String)>) -> String {
    let mut said: Vec<_> = inferiors.iter_mut().map(|(&process, it)| (process, std::mem::take(&mut it.said))).collect();
    said.retain(|(_, text)| !text.is_empty());
    said.extend(news);
    let answers = said.iter().map(|(process, text)| {
        let regions = inferiors.get(process).map_or(&[][..], |inferior| &inferior.regions);
        Answer { process: *process, text, regions }
    });
    fold::table(&fold::fold(answers).into_iter().map(|(group, text)| (subject.label(&group), text)).collect::<Vec<_>>())
}

pub fn stacks(subject: Subject, inferiors: &mut Inferiors) -> String {
    let stacks = inferiors.iter_mut().filter_map(|(&process, inferior)| Some((process, inferior.stack.take()?)));
    let tree = stack::tree(stacks);
    if subject == Subject::Proxy { tree.replacen("[0]  ", "", 1) } else { tree }
}

pub fn refusals(subject: Subject, roster: &Roster, inferiors: &Inferiors) -> Vec<String> {
    let mut refused = BTreeMap::<_, Ranks>::new();
    for (&process, inferior) in inferiors.iter().filter(|(_, inferior)| inferior.activity() == Activity::Closed) {
        inferior.refusal.iter().for_each(|refusal| refused.entry(refusal).or_default().insert(process));
    }
    refused
        .iter()
        .map(|(refusal, group)| wording::refusal(refusal, &subject.name(group), &roster.hosts_of(group)))
        .collect()
}

pub fn list(subject: Subject, roster: &Roster, inferiors: &Inferiors, asides: &BTreeMap<Process, Aside>) -> String {
    let mut states = BTreeMap::<String, Ranks>::new();
    for ending in &roster.ended {
        states.entry(format!("gone: {}", ending.how)).or_default().merge(&ending.ranks);
    }
    let mut rest = roster.everyone().without(&roster.gone());
    let unattached = asides.iter().filter(|(process, _)| !inferiors.contains_key(process));
    let known: Vec<_> = (inferiors.iter().map(|(&process, inferior)| (process, state(inferior))))
        .chain(unattached.map(|(&process, aside)| (process, aside.to_string())))
        .filter(|(process, _)| rest.contains(*process))
        .collect();
    rest = rest.without(&known.iter().map(|(process, _)| *process).collect());
    known.into_iter().for_each(|(process, state)| states.entry(state).or_default().insert(process));
    states.insert("running, not attached".into(), rest);

    let mut rows: Vec<_> = states.into_iter().filter(|(_, group)| !group.is_empty()).collect();
    rows.sort_by_key(|(_, group)| group.iter().next());
    let width = rows.iter().map(|(_, group)| roster.hosts_of(group).len()).max().unwrap_or(0);
    let row = |(state, group): &(String, Ranks)| {
        (subject.label(group), format!("{:width$}  {state}", roster.hosts_of(group)))
    };
    fold::table(&rows.iter().map(row).collect::<Vec<_>>())
}

/// The lines of a rank in focus, each labelled.
pub fn output(chunk: &Chunk, focus: &Ranks) -> Option<String> {
    let ranks = Ranks::of(chunk.world, chunk.ranks.clone());
    let label = ranks.iter().any(|process| focus.contains(process)).then(|| choice::spell(&ranks))?;
    Some(String::from_utf8_lossy(&chunk.data).lines().map(|line| format!("[{label}] {line}\n")).collect())
}

fn state(inferior: &Inferior) -> String {
    match inferior.activity() {
        Activity::Starting => "not yet at its first stop".into(),
        Activity::Busy => "gdb is busy".into(),
        Activity::Running => "running".into(),
        Activity::Stopped => format!("stopped {}", inferior.place),
        Activity::Closed => "not attached".into(),
    }
}

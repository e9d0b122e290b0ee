//! A diagnosis that nobody asked for, with the reason why it was made.

use std::collections::BTreeMap;
use std::time::Duration;

use rankrun_pmi::Process;
use rankrun_protocol::Ranks;
use rankrun_protocol::report::{Chunk, Stream};

use super::Diagnosis;
use super::behaviour::{Behaviour, ranks_where};
use super::last_lines::last_lines;
use super::verdict::Verdict;

/// At most this many different texts from stderr are kept.
const MOST_TEXTS: usize = 3;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    pub trigger: Trigger,
    pub diagnosis: Diagnosis,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Trigger {
    Timeout,
    /// The user sent a signal after the job had printed nothing for this long.
    Signal {
        silence: Duration,
    },
    /// `--hang-after` has run out.
    Hang,
    /// Some ranks finished long ago. Their last lines on stderr often say why they left early.
    Finalize {
        stderr: Vec<(Ranks, Vec<String>)>,
    },
}

impl Finding {
    /// `output` is the last output of the ranks that have finished.
    pub(super) fn in_finalize(diagnosis: Diagnosis, output: &[Chunk]) -> Self {
        let mut quoted = ranks_where(&diagnosis.groups, Behaviour::has_finished);
        // The verdict quotes these ranks' exceptions already.
        if let Verdict::Exception { raised } = &diagnosis.verdict {
            quoted = quoted.without(&Ranks::union(raised.iter().map(|(ranks, _)| ranks)));
        }
        let mut written = BTreeMap::<Process, Vec<u8>>::new();
        for chunk in output.iter().filter(|chunk| chunk.stream == Stream::Stderr) {
            let writers = chunk.ranks.iter().map(|rank| Process { world: chunk.world, rank });
            for process in writers.filter(|&process| quoted.contains(process)) {
                written.entry(process).or_default().extend_from_slice(&chunk.data);
            }
        }
        let mut alike = BTreeMap::<_, Ranks>::new();
        for (process, text) in written {
            alike.entry(last_lines(&text)).or_default().insert(process);
        }
        let mut stderr: Vec<_> =
            alike.into_iter().filter(|(lines, _)| !lines.is_empty()).map(|(lines, ranks)| (ranks, lines)).collect();
        stderr.sort();
        stderr.truncate(MOST_TEXTS);
        Self { trigger: Trigger::Finalize { stderr }, diagnosis }
    }
}

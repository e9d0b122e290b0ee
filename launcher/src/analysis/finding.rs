//! A diagnosis that nobody asked for, with the reason why it was made.

use std::collections::BTreeMap;
use std::time::Duration;

use rankrun_pmi::Process;
use rankrun_protocol::Ranks;
use rankrun_protocol::message::LONG_WAIT;
use rankrun_protocol::report::{Chunk, Stream};

use super::Diagnosis;
use super::words::{by_number, named};
use crate::job::layout::Layout;
use crate::render::report::last_lines;
use crate::render::words::duration;

/// Of different texts on stderr, so many are shown.
const MOST_TEXTS: usize = 3;
const PYTHON_TRACEBACK: &[u8] = b"Traceback (most recent call last):";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    pub occasion: Occasion,
    pub diagnosis: Diagnosis,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Occasion {
    Timeout,
    Signal {
        silence: Duration,
    },
    Hang,
    /// With the last lines on stderr of the ranks in `MPI_Finalize`, which often say why they left early.
    Finalize {
        stderr: Vec<(Ranks, Vec<String>)>,
        python_failed: bool,
    },
}

impl Finding {
    pub(super) fn in_finalize(diagnosis: Diagnosis, output: &[Chunk]) -> Self {
        let finished = Ranks::union([&diagnosis.in_finalize(), &diagnosis.ended()]);
        let mut written = BTreeMap::<Process, Vec<u8>>::new();
        for chunk in output.iter().filter(|chunk| chunk.stream == Stream::Stderr) {
            let writers = chunk.ranks.iter().map(|rank| Process { world: chunk.world, rank });
            for process in writers.filter(|&process| finished.contains(process)) {
                written.entry(process).or_default().extend_from_slice(&chunk.data);
            }
        }
        let python_failed = written.values().any(|text| memchr::memmem::find(text, PYTHON_TRACEBACK).is_some());
        let mut alike = BTreeMap::<_, Ranks>::new();
        written.iter().for_each(|(&process, text)| alike.entry(last_lines(text)).or_default().insert(process));
        let mut stderr: Vec<_> =
            alike.into_iter().filter(|(lines, _)| !lines.is_empty()).map(|(lines, ranks)| (ranks, lines)).collect();
        stderr.sort();
        stderr.truncate(MOST_TEXTS);
        Self { occasion: Occasion::Finalize { stderr, python_failed }, diagnosis }
    }

    /// Without a last newline.
    pub fn text(&self, layout: &Layout) -> String {
        let heading = match &self.occasion {
            Occasion::Timeout => "time is up; this is where the ranks are".to_owned(),
            Occasion::Signal { silence } => {
                format!("nothing was printed for {}; this is where the ranks are", duration(*silence))
            }
            Occasion::Hang => "the job seems to hang; this is where the ranks are".to_owned(),
            Occasion::Finalize { .. } if self.diagnosis.in_finalize().is_empty() => {
                format!(
                    "{} ended {} or more ago, and the job still waits",
                    named(&self.diagnosis.ended()),
                    duration(LONG_WAIT)
                )
            }
            Occasion::Finalize { .. } => {
                let finished = self.diagnosis.in_finalize();
                let (who, verb) = (named(&finished), by_number(&finished, "has", "have"));
                format!("{who} {verb} waited in MPI_Finalize for {} or more", duration(LONG_WAIT))
            }
        };
        let mut lines = vec![heading, self.diagnosis.text(layout).trim_end().to_owned()];
        if let Occasion::Finalize { stderr, python_failed } = &self.occasion {
            for (ranks, text) in stderr {
                lines.push(format!("The last that {} wrote to stderr:", named(ranks)));
                lines.extend(text.iter().map(|line| format!("    {line}")));
            }
            if *python_failed {
                lines.push(
                    "An exception ends only its own rank. Run `python -m mpi4py SCRIPT`, and it ends the whole job."
                        .to_owned(),
                );
            }
            lines.push("The job is left running.".to_owned());
        }
        lines.join("\n")
    }
}

//! A diagnosis as data, for `rankrun stacks --json` and `--events`.

use rankrun_protocol::stack::{Activity, Backtrace, Frame};
use serde_json::{Value, json};

use super::Diagnosis;
use super::conduct::{Conduct, Group};
use super::finding::{Finding, Occasion};
use super::verdict::why_hidden;
use crate::job::layout::Layout;

const VERSION: u32 = 1;

impl Diagnosis {
    pub fn to_json(&self, layout: &Layout) -> Value {
        let kind = self.verdict.kind;
        let groups = self.groups.iter().flat_map(|Group { ranks, conduct }| {
            ranks.worlds().map(move |(world, ranks)| {
                json!({
                    "world": world,
                    "ranks": ranks.to_string(),
                    "count": ranks.len(),
                    "hosts": layout.nodes_of(world, ranks).iter().map(|node| layout.host(node)).collect::<Vec<_>>(),
                    "state": state(conduct),
                    "call": conduct.stack().and_then(|stack| stack.call.as_ref()),
                    "frames": conduct.stack().iter().flat_map(|stack| &stack.frames).map(frame).collect::<Vec<_>>(),
                    "note": if let Conduct::Hidden(hidden) = conduct { Some(why_hidden(hidden)) } else { None },
                })
            })
        });
        json!({
            "version": VERSION,
            "verdict": { "kind": kind, "looks_stuck": kind.looks_stuck(), "text": self.verdict.sentences.join(" ") },
            "groups": groups.collect::<Vec<_>>(),
        })
    }
}

impl Finding {
    pub fn to_json(&self, layout: &Layout) -> Value {
        let occasion = match self.occasion {
            Occasion::Timeout => "timeout",
            Occasion::Signal { .. } => "signal",
            Occasion::Hang => "hang",
            Occasion::Finalize { .. } => "finalize",
        };
        json!({ "occasion": occasion, "stacks": self.diagnosis.to_json(layout) })
    }
}

/// The frames of a crash, outermost first as in a diagnosis.
pub fn crash(backtrace: &Backtrace) -> Option<Value> {
    let Backtrace::Taken(crash) = backtrace else { return None };
    Some(crash.frames.iter().rev().map(frame).collect())
}

fn state(conduct: &Conduct) -> &'static str {
    match conduct {
        Conduct::Waiting(_) => "waiting",
        Conduct::Outside { stack, .. } => match stack.activity {
            Activity::Mpi | Activity::Running => "running",
            Activity::Sleeping => "sleeping",
            Activity::Disk => "disk",
            Activity::Stopped => "stopped",
        },
        Conduct::Moving(_) => "moving",
        Conduct::Hidden(_) => "hidden",
        Conduct::Ended => "ended",
    }
}

fn frame(frame: &Frame) -> Value {
    json!({
        "function": frame.function,
        "file": frame.source.as_ref().map(|source| &source.file),
        "line": frame.source.as_ref().map(|source| source.line),
        "module": frame.module,
        "address": frame.address.map(|address| format!("{address:#x}")),
        "omitted_callers": frame.omitted,
    })
}

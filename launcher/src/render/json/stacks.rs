//! Turns a diagnosis into its JSON record.

use rankrun_protocol::check::{Involved, Tag};
use rankrun_protocol::stack::{Activity, Frame};

use super::record::{self, Occasion, State, VERSION, VerdictKind};
use crate::analysis::Diagnosis;
use crate::analysis::behaviour::{Behaviour, Group};
use crate::analysis::finding::Trigger;
use crate::analysis::verdict::Verdict;
use crate::job::layout::Layout;
use crate::render::check;
use crate::render::stacks::{sentences, why_no_stack};
use crate::render::words::as_typed;

pub fn stacks(diagnosis: &Diagnosis, layout: &Layout) -> record::Stacks {
    let mut groups = Vec::new();
    for Group { ranks, behaviour } in &diagnosis.groups {
        for (world, ranks) in ranks.worlds() {
            groups.push(record::Group {
                world: world.0,
                ranks: ranks.to_string(),
                count: ranks.len(),
                hosts: layout.nodes_of(world, ranks).iter().map(|node| layout.host(node).to_owned()).collect(),
                state: state(behaviour),
                call: behaviour.stack().and_then(|stack| stack.call.clone()),
                frames: behaviour.stack().iter().flat_map(|stack| stack.frames.iter().rev()).map(frame).collect(),
                note: if let Behaviour::NoStack(reason) = behaviour { Some(why_no_stack(reason)) } else { None },
            });
        }
    }
    let verdict = record::Verdict {
        kind: kind(&diagnosis.verdict),
        looks_stuck: diagnosis.looks_stuck(),
        text: sentences(diagnosis, layout).join(" "),
    };
    let pending = diagnosis.pending.as_ref().map(|calls| calls.iter().map(call).collect());
    record::Stacks { version: VERSION, verdict, groups, pending }
}

pub fn occasion(trigger: &Trigger) -> Occasion {
    match trigger {
        Trigger::Timeout => Occasion::Timeout,
        Trigger::Signal { .. } => Occasion::Signal,
        Trigger::Hang => Occasion::Hang,
        Trigger::Finalize { .. } => Occasion::Finalize,
    }
}

pub fn frame(frame: &Frame) -> record::Frame {
    record::Frame {
        function: frame.function.clone(),
        file: frame.source.as_ref().map(|source| source.file.clone()),
        line: frame.source.as_ref().map(|source| source.line),
        module: frame.module.clone(),
        address: frame.address.map(|address| format!("{address:#x}")),
        omitted_callers: frame.omitted,
    }
}

pub fn call(call: &Involved) -> record::MpiCall {
    let arguments = &call.arguments;
    record::MpiCall {
        ranks: as_typed(&call.ranks),
        call: call.site.call.clone(),
        caller: frame(&call.site.frame),
        arguments: check::arguments(call),
        communicator: arguments.communicator.as_ref().map(check::communicator),
        peers: (!call.peers.is_empty()).then(|| as_typed(&call.peers)),
        tag: if let Some(Tag::Is(tag)) = arguments.tag { Some(tag) } else { None },
        count: call.count,
        awaited_in: arguments
            .awaited_in
            .as_ref()
            .map(|site| record::Wait { call: site.call.clone(), caller: frame(&site.frame) }),
    }
}

fn kind(verdict: &Verdict) -> VerdictKind {
    match verdict {
        Verdict::Progress { .. } => VerdictKind::Progress,
        Verdict::Exception { .. } => VerdictKind::Exception,
        Verdict::Network(_) => VerdictKind::Network,
        Verdict::NobodyWaits => VerdictKind::NobodyWaits,
        Verdict::OutsideMpi { .. } => VerdictKind::OutsideMpi,
        Verdict::IndependentCall { .. } => VerdictKind::IndependentCall,
        Verdict::MissedCollective { .. } => VerdictKind::MissedCollective,
        Verdict::DifferentCollectives { .. } | Verdict::DifferentPaths { .. } => VerdictKind::DifferentCollectives,
        Verdict::SameCollective { .. } => VerdictKind::SameCollective,
        Verdict::AllReceiving => VerdictKind::AllReceiving,
        Verdict::AllSending => VerdictKind::AllSending,
        Verdict::PartnerFinished { .. } => VerdictKind::PartnerFinished,
        Verdict::AllWaiting { .. } => VerdictKind::AllWaiting,
        Verdict::Finalizing => VerdictKind::Finalizing,
        Verdict::Unknown { .. } => VerdictKind::Unknown,
    }
}

fn state(behaviour: &Behaviour) -> State {
    match behaviour {
        Behaviour::Waiting(_) => State::Waiting,
        Behaviour::Outside { stack, .. } => match stack.activity {
            Activity::Mpi | Activity::Running => State::Running,
            Activity::Sleeping => State::Sleeping,
            Activity::Disk => State::Disk,
            Activity::Stopped => State::Stopped,
        },
        Behaviour::Moving(_) => State::Moving,
        Behaviour::NoStack(_) => State::Hidden,
        Behaviour::Ended => State::Ended,
    }
}

//! Turns a finding of `--check` into its JSON record.

use rankrun_protocol::check::{Mistake, MistakeKind};

use super::record::{Finding, FindingKind, Severity};
use super::stacks::call;
use crate::render::check;
use crate::render::words::as_typed;

pub fn finding(mistake: &Mistake) -> Finding {
    Finding {
        severity: if mistake.is_error() { Severity::Error } else { Severity::Warning },
        kind: kind(mistake.kind),
        object: if let MistakeKind::Leak(object) = mistake.kind { Some(check::noun(object).into()) } else { None },
        ranks: as_typed(&mistake.ranks()),
        headline: check::headline(mistake),
        calls: mistake.calls.iter().map(call).collect(),
        near_misses: mistake.near_misses.iter().map(call).collect(),
        partial: mistake.is_partial,
        advice: check::advice(mistake),
        text: check::text(mistake),
    }
}

fn kind(kind: MistakeKind) -> FindingKind {
    match kind {
        MistakeKind::SkippedCollective => FindingKind::SkippedCollective,
        MistakeKind::DifferentCollectives => FindingKind::DifferentCollectives,
        MistakeKind::DifferentRoots => FindingKind::DifferentRoots,
        MistakeKind::DifferentOperators => FindingKind::DifferentOperations,
        MistakeKind::DifferentSignatures => FindingKind::DifferentSignatures,
        MistakeKind::PartlyInPlace => FindingKind::PartlyInPlace,
        MistakeKind::EarlierCollective => FindingKind::EarlierCollective,
        MistakeKind::DifferentGroups => FindingKind::DifferentGroups,
        MistakeKind::GroupNotSubset => FindingKind::GroupNotSubset,
        MistakeKind::Deadlock => FindingKind::Deadlock,
        MistakeKind::HiddenDeadlock => FindingKind::HiddenDeadlock,
        MistakeKind::Unreceived => FindingKind::Unreceived,
        MistakeKind::WrongType => FindingKind::WrongType,
        MistakeKind::SendBufferChanged => FindingKind::SendBufferChanged,
        MistakeKind::BuffersOverlap => FindingKind::BuffersOverlap,
        MistakeKind::EpochLeftOpen => FindingKind::EpochLeftOpen,
        MistakeKind::OutsideEpoch => FindingKind::OutsideEpoch,
        MistakeKind::MissingFinalize => FindingKind::MissingFinalize,
        MistakeKind::LibraryError => FindingKind::LibraryError,
        MistakeKind::ErrorReturned => FindingKind::ErrorReturned,
        MistakeKind::Leak(_) => FindingKind::Leak,
    }
}

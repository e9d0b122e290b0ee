//! The mistakes that one rank's records show by themselves.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use rankrun_inrank::calls::{Call, Family, SiteId};
use rankrun_inrank::check::{Communicator, Incident, Operation, gaps};
use rankrun_protocol::check::{Gap, Involved, Mistake, MistakeKind, Object, Reply, SiteKey};

use super::reading::Reading;

/// A site that has made this many of the living communicators may be why the library has no more.
const HOARD: u64 = 100;

pub fn add(reply: &mut Reply, rank: &Reading<'_>, is_last: bool) {
    let has = |gap| rank.checks.gaps.load(Relaxed) & gap != 0;
    for (applies, gap) in [
        (!rank.is_trusted(), Gap::LostCount),
        (has(gaps::MESSAGES), Gap::Messages),
        (has(gaps::COMMUNICATORS), Gap::Communicators),
        (has(gaps::UNNAMED), Gap::Unnamed),
    ] {
        if applies {
            reply.gaps.entry(gap).or_default().insert(rank.process);
        }
    }
    // An epoch may have been opened by a call that was not seen.
    let incidents = rank.checks.incidents.iter().filter(|_| rank.is_trusted());
    reply.mistakes.extend(incidents.filter_map(|incident| mistake(rank, &incident)));
    if !is_last {
        return;
    }
    if rank.finalized_at().is_some() && rank.is_trusted() {
        reply.mistakes.extend(leaks(rank));
    }
    // A program that uses only sessions has no `MPI_Finalize` to call.
    let has_world = rank.checks.communicators.iter().any(|it| it.flags & Communicator::WORLD != 0);
    let is_outside = rank.callers().iter().all(|caller| caller.site.load(Relaxed) == 0);
    if let Some(first) = rank.callers().first()
        && (has_world && is_outside && rank.is_trusted() && rank.finalized_at().is_none())
    {
        reply.left.entry(rank.key(first.last_site.load(Relaxed))).or_default().insert(rank.process);
    }
    for site in rank.callers().iter().filter_map(|caller| caller.site.load(Relaxed).checked_sub(1)) {
        reply.inside.entry(rank.key(site)).or_default().insert(rank.process);
        if matches!(object_made_at(rank, site), Some(Object::Communicator | Object::Window | Object::File)) {
            let uses_one_up =
                |kind| matches!(kind, MistakeKind::Leak(Object::Communicator | Object::Window | Object::File));
            reply
                .hoards
                .extend(leaks(rank).filter(|leak| uses_one_up(leak.kind) && leak.calls[0].count >= Some(HOARD)));
        }
    }
}

fn mistake(rank: &Reading<'_>, incident: &Incident) -> Option<Mistake<SiteKey>> {
    let kind = match incident.kind {
        Incident::SEND_BUFFER_CHANGED => MistakeKind::SendBufferChanged,
        Incident::BUFFERS_OVERLAP => MistakeKind::BuffersOverlap,
        Incident::OUTSIDE_EPOCH => MistakeKind::OutsideEpoch,
        Incident::EPOCH_LEFT_OPEN => MistakeKind::EpochLeftOpen,
        Incident::GROUP_NOT_SUBSET => MistakeKind::GroupNotSubset,
        Incident::ERROR_RETURNED => MistakeKind::ErrorReturned,
        _ => return None,
    };
    let other = incident.other.checked_sub(1).filter(|&other| other != incident.site);
    let mut calls =
        Vec::from_iter([incident.site].into_iter().chain(other).map(|it| Involved::of(rank.process, rank.key(it))));
    let text = incident.text.as_flattened().split(|&byte| byte == 0 || byte == b'\n').next().unwrap_or_default();
    calls[0].arguments.error = (!text.is_empty()).then(|| String::from_utf8_lossy(text).trim().to_owned());
    Some(Mistake::new(kind, calls))
}

fn leaks(rank: &Reading<'_>) -> impl Iterator<Item = Mistake<SiteKey>> {
    let mut counts = BTreeMap::new();
    for SiteId(site) in rank.program.records().sites.ids() {
        let count = rank.checks.unfreed[site as usize].load(Relaxed);
        counts
            .extend(object_made_at(rank, site).filter(|_| count > 0).map(|object| ((object, site), u64::from(count))));
    }
    for operation in
        rank.checks.operations.iter().filter(|it| it.kind != 0 && it.variable != 0 && !it.has(Operation::NESTED))
    {
        *counts.entry((Object::Request, operation.site)).or_default() += 1;
    }
    counts.into_iter().map(|((object, site), count)| {
        Mistake::new(
            MistakeKind::Leak(object),
            vec![Involved { count: Some(count), ..Involved::of(rank.process, rank.key(site)) }],
        )
    })
}

fn object_made_at(rank: &Reading<'_>, site: u32) -> Option<Object> {
    let (call, _) = rank.program.records().sites.get(SiteId(site))?;
    Some(match call.family() {
        Family::Communicator | Family::Dynamic => Object::Communicator,
        Family::Group => Object::Group,
        Family::Datatype => Object::Datatype,
        Family::Operation => Object::Operator,
        Family::Window => Object::Window,
        _ if call == Call::File_open => Object::File,
        _ => return None,
    })
}

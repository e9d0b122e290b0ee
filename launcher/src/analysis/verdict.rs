//! Judges from the ranks' behaviour and the hosts' evidence whether a job is stuck, and on what.
//!
//! Stacks show neither a call's arguments nor whether it is merely slow. So no verdict says whom a rank waits for,
//! and a job only ever "looks" stuck.

use std::collections::BTreeSet;

use rankrun_protocol::Ranks;
use rankrun_protocol::evidence::{Evidence, Exception};
use serde::{Deserialize, Serialize};

use super::behaviour::{Behaviour, Group, ranks_where};
use super::family::Family;
use super::network::{self, NetworkFault};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Verdict {
    Progress {
        moving: Ranks,
    },
    /// Ranks have finished after a Python exception, and others wait or poll.
    Exception {
        raised: Vec<(Ranks, Exception)>,
    },
    /// Ranks that wait in MPI have connections that do not work.
    Network(NetworkFault),
    NobodyWaits,
    /// Some ranks wait in MPI, and these are outside it.
    OutsideMpi {
        outside: Ranks,
        /// The ranks that have finished, if those outside may only be polling for them.
        polled_for: Option<Ranks>,
    },
    /// These ranks stay in calls that need no other rank.
    IndependentCall {
        ranks: Ranks,
        family: Family,
    },
    MissedCollective {
        call: String,
        absent: Ranks,
        /// What the absent ranks wait in, apart from `MPI_Finalize`.
        instead: BTreeSet<Family>,
    },
    DifferentCollectives {
        families: BTreeSet<Family>,
    },
    /// All ranks are in the same collective, but called it from different places.
    DifferentPaths {
        call: String,
    },
    SameCollective {
        call: String,
    },
    AllReceiving,
    AllSending,
    /// Some ranks have finished, and the others wait in calls of these families.
    PartnerFinished {
        families: BTreeSet<Family>,
    },
    AllWaiting {
        families: BTreeSet<Family>,
    },
    Finalizing,
    /// Some stacks could not be read, or there is no rank left.
    Unknown {
        some_wait: bool,
    },
}

impl Verdict {
    pub fn new(groups: &[Group], evidence: &Evidence) -> Self {
        let moving = ranks_where(groups, |behaviour| matches!(behaviour, Behaviour::Moving(_)));
        if !moving.is_empty() {
            return Self::Progress { moving };
        }
        if let Some(verdict) = exception(groups, evidence) {
            return verdict;
        }
        let waiting = ranks_where(groups, |behaviour| behaviour.waits_in().is_some());
        if let Some(fault) = network::fault_among(&waiting, evidence) {
            return Self::Network(fault);
        }
        let families: BTreeSet<_> = groups.iter().filter_map(|group| group.behaviour.waits_in()).collect();
        let outside = ranks_where(groups, |behaviour| matches!(behaviour, Behaviour::Outside { .. }));
        if !outside.is_empty() {
            let finished = ranks_where(groups, Behaviour::has_finished);
            let all_may_poll = outside == ranks_where(groups, Behaviour::may_be_polling);
            if families.is_empty() {
                return Self::NobodyWaits;
            }
            return Self::OutsideMpi {
                outside,
                polled_for: (all_may_poll && !finished.is_empty()).then_some(finished),
            };
        }
        if let Some(&family) = families.iter().find(|family| family.is_independent()) {
            let ranks = ranks_where(groups, |behaviour| behaviour.waits_in() == Some(family));
            return Self::IndependentCall { ranks, family };
        }
        if families.is_empty() || groups.iter().any(|group| matches!(group.behaviour, Behaviour::NoStack(_))) {
            return Self::Unknown { some_wait: !families.is_empty() };
        }
        all_wait(groups, families)
    }

    /// Whether no rank seems able to go on. This is for people to read, and is no reason to end a job.
    pub fn looks_stuck(&self) -> bool {
        !matches!(
            self,
            Self::Progress { .. }
                | Self::NobodyWaits
                | Self::OutsideMpi { .. }
                | Self::IndependentCall { .. }
                | Self::Finalizing
                | Self::Unknown { .. }
        )
    }

    /// Whether `--check` might tell why the job is stuck.
    pub fn may_be_misuse(&self) -> bool {
        self.looks_stuck() && !matches!(self, Self::Exception { .. } | Self::Network(_))
    }

    /// Whether a correct program could be stuck in this way, if messages did not get through.
    pub fn may_be_network(&self) -> bool {
        match self {
            Self::SameCollective { call } => !matches!(Family::of(call), Family::File | Family::Spawn),
            Self::AllWaiting { .. } => true,
            _ => false,
        }
    }
}

/// A rank that is still at work may have printed a traceback and handled it, so only those that have finished count.
fn exception(groups: &[Group], evidence: &Evidence) -> Option<Verdict> {
    let at_work = ranks_where(groups, |behaviour| !behaviour.has_finished());
    let mut raised = Vec::new();
    for (exception, ranks) in &evidence.exceptions {
        let finished = ranks.without(&at_work);
        if !finished.is_empty() {
            raised.push((finished, exception.clone()));
        }
    }
    raised.sort();
    let waits = |behaviour: &Behaviour| behaviour.waits_in().is_some() && !behaviour.has_finished();
    let others_wait = groups.iter().any(|group| waits(&group.behaviour) || group.behaviour.may_be_polling());
    (others_wait && !raised.is_empty()).then_some(Verdict::Exception { raised })
}

/// Judges a job in which every rank has ended, or waits in a call of one of `families`.
fn all_wait(groups: &[Group], mut families: BTreeSet<Family>) -> Verdict {
    // A rank that is in another call has been through `MPI_Init`, so it has not missed that collective.
    if families.contains(&Family::Init) && families.len() > 1 {
        return Verdict::AllWaiting { families };
    }
    let in_collective = |behaviour: &Behaviour| behaviour.waits_in().is_some_and(Family::is_collective);
    let collectives = groups.iter().filter(|group| in_collective(&group.behaviour));
    let calls: Vec<_> = collectives.filter_map(|group| group.behaviour.stack()?.call.clone()).collect();
    let any_finished = groups.iter().any(|group| group.behaviour.has_finished());
    families.remove(&Family::Finalize);
    if let Some(call) = calls.first().cloned() {
        let absent = ranks_where(groups, |behaviour| !in_collective(behaviour));
        let (collective, instead) = families.into_iter().partition(|family| family.is_collective());
        return if calls.iter().any(|other| *other != call) {
            Verdict::DifferentCollectives { families: collective }
        } else if !absent.is_empty() {
            Verdict::MissedCollective { call, absent, instead }
        } else if calls.len() > 1 {
            Verdict::DifferentPaths { call }
        } else {
            Verdict::SameCollective { call }
        };
    }
    match Vec::from_iter(&families)[..] {
        [] => Verdict::Finalizing,
        _ if any_finished => Verdict::PartnerFinished { families },
        [Family::Receive] => Verdict::AllReceiving,
        [Family::Send] => Verdict::AllSending,
        _ => Verdict::AllWaiting { families },
    }
}

//! What `--check` asks of the nodes, their replies, and the [`Mistake`]s that come of them.
//!
//! No reply grows with the number of calls. Ranks that do the same are listed once, what agrees cancels on the way up,
//! and every list has a limit.
//!
//! A *member* is a rank's number in a communicator. In an intercommunicator, the numbers of the second group follow
//! those of the first. Windows and files count as communicators, since they have collectives of their own.

mod balance;
mod collectives;
mod messages;
mod mistake;
mod recorded;
mod waits;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rankrun_pmi::RankSet;
use serde::{Deserialize, Serialize};

pub use self::balance::{Balance, Entry, Scope};
pub use self::collectives::{Collective, History, Membership, Page, Progress, Round, Standing, Tally};
pub use self::messages::{Channel, End, Lane, Traffic, tag_class};
pub use self::mistake::{
    Arguments, Data, Direction, Involved, Mistake, MistakeKind, Mistakes, Object, Origin, PassedGroup, Root, Tag, fold,
};
pub use self::recorded::Recorded;
pub use self::waits::{Action, Awaited, Members, Operation, Peer, Seat, Step, StepKind, Trace};
use crate::Ranks;
use crate::calls::{MpiSite, Unobserved};

/// How many different things a reply lists with their ranks.
const MOST_GROUPS: usize = 4096;
/// How many steps a reply holds, over all its traces.
const MOST_STEPS: usize = 16 << 10;

/// Every member works out the same name for a communicator, without a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CommunicatorId(pub u64);

/// A hash of a call and its place in the program. Source lines are read only for calls that are to be shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SiteKey(pub u64);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Question {
    /// Which ranks have not moved since the previous survey?
    Survey,
    /// A node answers once its ranks have ended, and then stays until it is dismissed.
    Stay,
    Dismiss,
    /// What have ranks found by themselves? At the end that includes leaks, and the calls that ranks died in.
    Incidents {
        is_last: bool,
    },
    /// On which communicators do the members' collectives differ? Running members are compared at their marks.
    Communicators {
        scope: Scope,
        at_marks: bool,
    },
    Histories(BTreeMap<CommunicatorId, Page>),
    Members(BTreeSet<CommunicatorId>),
    /// What have these ranks begun and not completed? `None` is every rank.
    Operations(Option<Ranks>),
    /// On which channels do sends and receives differ?
    Channels {
        scope: Scope,
        filter: Filter,
    },
    Traces,
    /// The source lines of those of `keys` that the ranks `of` have. After `limit`, addresses stand in for them.
    Sites {
        keys: BTreeSet<SiteKey>,
        of: Ranks,
        limit: Duration,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Filter {
    /// Every channel, with its datatypes, now that the ranks have ended.
    AtEnd,
    /// Every channel of these ranks.
    Of(Ranks),
    /// The channels that ranks wait on. Sends that have not completed are left out of the counts.
    Among(BTreeMap<CommunicatorId, Awaiting>),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Awaiting {
    /// Both ends are among these members.
    pub members: RankSet,
    /// By [`tag_class`]. `None` stands for them all.
    pub tags: BTreeSet<Option<u16>>,
}

/// Only the part that was asked for is filled in.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Reply {
    pub survey: Survey,
    pub mistakes: Mistakes<SiteKey>,
    pub gaps: BTreeMap<Gap, Ranks>,
    /// The calls that ranks were in when they ended.
    pub inside: BTreeMap<SiteKey, Ranks>,
    /// For those ranks: how many communicators each site has made that were never freed, if they are many.
    pub hoards: Mistakes<SiteKey>,
    /// The last calls of the ranks that ended outside MPI, and had not finalized it.
    pub left: BTreeMap<SiteKey, Ranks>,
    pub communicators: Balance<CommunicatorId, Standing>,
    pub histories: BTreeMap<CommunicatorId, History>,
    pub members: BTreeMap<CommunicatorId, Members>,
    pub operations: BTreeMap<Operation, Ranks>,
    /// The ranks whose operations are not all listed.
    pub unlisted: Ranks,
    pub channels: Balance<Channel, Traffic>,
    /// Ranks whose steps are the same, relative to themselves, share a trace.
    pub traces: BTreeMap<Trace, Ranks>,
    pub sites: BTreeMap<SiteKey, MpiSite>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Survey {
    /// Ranks that have waited in one call since the previous survey, and have no thread that could act.
    pub waiting: Ranks,
    /// Ranks that have finalized, and so will never communicate again.
    pub finalized: Ranks,
    /// A hash of how far all those have come.
    pub progress: u64,
}

/// Why some of a rank's calls are not checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Gap {
    Unobserved(Unobserved),
    /// A call was never seen to end, or was not seen at all.
    LostCount,
    /// It has used more peers, tags or requests than its tables hold.
    Messages,
    /// It has made more communicators than its table holds.
    Communicators,
    /// It has a communicator that has no name, such as one from `MPI_Comm_connect`.
    Unnamed,
    /// Its program has ended, and its node has had no room to keep its records.
    Forgotten,
    /// The launcher adds these two. Its node did not answer, or there were too many differences to look into.
    Unanswered,
    Unexamined,
}

impl Reply {
    /// Adds the reply of other nodes.
    pub fn merge(&mut self, other: Self) {
        self.survey.waiting.merge(&other.survey.waiting);
        self.survey.finalized.merge(&other.survey.finalized);
        self.survey.progress = self.survey.progress.wrapping_add(other.survey.progress);
        self.mistakes.extend(other.mistakes);
        self.hoards.extend(other.hoards);
        merge_groups(&mut self.gaps, other.gaps);
        merge_groups(&mut self.inside, other.inside);
        merge_groups(&mut self.left, other.left);
        self.communicators.merge(other.communicators, &mut self.mistakes);
        self.channels.merge(other.channels, &mut self.mistakes);
        for (id, history) in other.histories {
            self.histories.entry(id).or_default().merge(history);
        }
        for (id, members) in other.members {
            self.members.entry(id).or_default().merge(members);
        }
        merge_groups(&mut self.operations, other.operations);
        self.unlisted.merge(&other.unlisted);
        merge_groups(&mut self.traces, other.traces);
        self.sites.extend(other.sites);
        self.trim();
    }

    /// Makes the reply small enough to send.
    fn trim(&mut self) {
        self.communicators.trim();
        self.channels.trim();
        keep_lowest(&mut self.inside, MOST_GROUPS);
        keep_lowest(&mut self.left, MOST_GROUPS);
        self.unlisted.merge(&keep_lowest(&mut self.operations, MOST_GROUPS));
        let mut room = 4 * MOST_GROUPS;
        for members in self.members.values_mut() {
            keep_lowest(&mut members.seats, room);
            room -= members.seats.len();
        }
        let mut steps: usize = self.traces.keys().map(|trace| trace.steps.len()).sum();
        if steps > MOST_STEPS {
            // The traces of the lowest ranks are kept, since neighbours are the most likely to wait for each other.
            let mut traces = Vec::from_iter(std::mem::take(&mut self.traces));
            traces.sort_by_key(|(_, ranks)| ranks.iter().next());
            while steps > MOST_STEPS
                && let Some((trace, _)) = traces.pop()
            {
                steps -= trace.steps.len();
            }
            self.traces = traces.into_iter().collect();
        }
    }
}

fn merge_groups<K: Ord>(ours: &mut BTreeMap<K, Ranks>, theirs: impl IntoIterator<Item = (K, Ranks)>) {
    for (key, ranks) in theirs {
        ours.entry(key).or_default().merge(&ranks);
    }
}

/// Every vertex so keeps the same keys. Returns the ranks of the others.
fn keep_lowest<K: Ord>(groups: &mut BTreeMap<K, Ranks>, limit: usize) -> Ranks {
    let mut dropped = Ranks::default();
    while groups.len() > limit
        && let Some((_, ranks)) = groups.pop_last()
    {
        dropped.merge(&ranks);
    }
    dropped
}

/// The same on every node, since they all run one build.
pub fn hash(value: impl std::hash::Hash) -> u64 {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

//! What `--check` finds. Until source lines have been read, the sites `S` are [`SiteKey`](super::SiteKey)s.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use rankrun_pmi::Process;
use serde::{Deserialize, Serialize};

use crate::Ranks;
use crate::calls::MpiSite;

/// How many calls one mistake lists once it has absorbed others, and how many mistakes are kept.
const MOST_CALLS: usize = 12;
const MOST_MISTAKES: usize = 200;

/// One mistake in the program's use of MPI, however many ranks have made it and however often.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mistake<S = MpiSite> {
    pub kind: MistakeKind,
    /// The calls that show it. The first is the best place to begin looking.
    pub calls: Vec<Involved<S>>,
    /// For a deadlock: messages that a waiting rank has been sent, and that its receives do not match.
    pub near_misses: Vec<Involved<S>>,
    /// Whether there were too many cases to list, so that more ranks may have made it.
    pub is_partial: bool,
    /// The whole paths of the source files, which an editor needs. The sites have only their ends.
    pub paths: BTreeSet<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum MistakeKind {
    /// The calls without a communicator are where the absent members gave it up.
    SkippedCollective,
    DifferentCollectives,
    DifferentRoots,
    DifferentOperators,
    DifferentSignatures,
    PartlyInPlace,
    /// Collectives differ at a point that is no longer on record. The calls are the earliest that are.
    EarlierCollective,
    DifferentGroups,
    GroupNotSubset,
    Deadlock,
    /// The job would have deadlocked, had the library not buffered a message or let a collective return early.
    HiddenDeadlock,
    Unreceived,
    WrongType,
    /// In these three, the second call is the one that completes the send, has the other buffer, or frees the window.
    SendBufferChanged,
    BuffersOverlap,
    EpochLeftOpen,
    OutsideEpoch,
    /// The calls are the last that the ranks made.
    MissingFinalize,
    /// The library ended the job in the first call. The others made communicators that were never freed.
    LibraryError,
    ErrorReturned,
    Leak(Object),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Object {
    Request,
    Communicator,
    Group,
    Datatype,
    Window,
    File,
    Operator,
}

/// A call that some ranks have made, with those of its arguments that matter.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Involved<S = MpiSite> {
    pub ranks: Ranks,
    pub site: S,
    pub arguments: Arguments<S>,
    /// The ranks at the other end, or those that a collective waits for. Empty if they are not known.
    pub peers: Ranks,
    /// How many objects or messages there are, on the rank with the most.
    pub count: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Arguments<S = MpiSite> {
    pub communicator: Option<Origin<S>>,
    pub direction: Option<Direction>,
    pub tag: Option<Tag>,
    pub root: Option<Root>,
    /// Such as `MPI_SUM`, or empty for one of the program's own.
    pub operator: Option<Cow<'static, str>>,
    /// `None` where ranks need not agree on `MPI_IN_PLACE`.
    pub is_in_place: Option<bool>,
    pub sent: Option<Data>,
    pub received: Option<Data>,
    pub group: Option<PassedGroup>,
    /// The library's words for an error.
    pub error: Option<String>,
    /// Where the ranks wait for it to complete: in the call itself, or in one such as `MPI_Wait`.
    pub awaited_in: Option<S>,
}

/// Which communicator, window or file it is, in terms that a user knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Origin<S = MpiSite> {
    World,
    /// `MPI_COMM_SELF`.
    Own,
    Parent,
    Made(S),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Direction {
    To,
    From,
    FromAny,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Tag {
    Any,
    Is(i32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Root {
    pub rank: i32,
    /// Of an intercommunicator.
    pub is_in_second_group: bool,
}

/// What a call sends or receives: its count and datatype.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Data {
    /// `None` for a derived datatype.
    pub name: Option<Cow<'static, str>>,
    pub count: Option<u64>,
    /// Whether the count is the sum over an array of counts.
    pub is_total: bool,
    pub bytes: Option<u64>,
    /// A hash of the sequence of basic types, whatever its length. `None` for types that match any, like `MPI_PACKED`.
    pub pattern: Option<u64>,
}

/// The argument of `MPI_Comm_create`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PassedGroup {
    /// Of its members, in their order.
    pub hash: u64,
    pub size: u32,
    pub includes_caller: bool,
}

/// Mistakes of one kind at the same sites are one mistake. Errors come before warnings.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mistakes<S: Ord = MpiSite>(BTreeMap<(MistakeKind, BTreeSet<S>), Mistake<S>>);

impl<S: Ord + Clone> Mistakes<S> {
    pub fn add(&mut self, mistake: Mistake<S>) {
        let identity = (mistake.kind, mistake.sites());
        match self.0.get_mut(&identity) {
            Some(known) => known.absorb(mistake),
            None => drop(self.0.insert(identity, mistake)),
        }
        if self.0.len() > MOST_MISTAKES {
            self.0.pop_last();
        }
    }

    pub fn extend(&mut self, mistakes: impl IntoIterator<Item = Mistake<S>>) {
        mistakes.into_iter().for_each(|mistake| self.add(mistake));
    }

    pub fn iter(&self) -> impl Iterator<Item = &Mistake<S>> {
        self.0.values()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn mark_as_partial(&mut self) {
        self.0.values_mut().for_each(|mistake| mistake.is_partial = true);
    }
}

impl<S: Ord> Default for Mistakes<S> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<S: Ord> IntoIterator for Mistakes<S> {
    type Item = Mistake<S>;
    type IntoIter = std::collections::btree_map::IntoValues<(MistakeKind, BTreeSet<S>), Mistake<S>>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_values()
    }
}

impl<S: Ord + Clone> Mistake<S> {
    pub fn new(kind: MistakeKind, calls: Vec<Involved<S>>) -> Self {
        Self { kind, calls, near_misses: Vec::new(), is_partial: false, paths: BTreeSet::new() }
    }

    /// The others are warnings, which leave the exit status alone.
    pub fn is_error(&self) -> bool {
        !matches!(self.kind, MistakeKind::Leak(_) | MistakeKind::ErrorReturned)
    }

    pub fn ranks(&self) -> Ranks {
        Ranks::union(self.calls.iter().map(|call| &call.ranks))
    }

    pub fn sites(&self) -> BTreeSet<S> {
        self.calls.iter().map(|call| call.site.clone()).collect()
    }

    pub fn map_sites<T>(self, change: &mut impl FnMut(S) -> T) -> Mistake<T> {
        let mut map = |calls: Vec<Involved<S>>| calls.into_iter().map(|call| call.map_sites(change)).collect();
        Mistake {
            kind: self.kind,
            calls: map(self.calls),
            near_misses: map(self.near_misses),
            is_partial: self.is_partial,
            paths: self.paths,
        }
    }

    /// Adds another case of the same mistake. For each rank, the arguments of its first case stand for all.
    fn absorb(&mut self, other: Self) {
        self.is_partial |= other.is_partial;
        let known = self.calls.len();
        for call in other.calls {
            let is_alike =
                |ours: &&Involved<S>| ours.site == call.site && ours.arguments.direction == call.arguments.direction;
            let listed = Ranks::union(self.calls[..known].iter().filter(is_alike).map(|ours| &ours.ranks));
            let is_new = !call.ranks.without(&listed).is_empty();
            let is_same = |ours: &Involved<S>| ours.site == call.site && ours.arguments == call.arguments;
            match self.calls.iter().position(is_same) {
                Some(place) if is_new || call.arguments.direction.is_some() => self.calls[place].absorb(&call),
                Some(place) => self.calls[place].count = self.calls[place].count.max(call.count),
                None if is_new && self.calls.len() < MOST_CALLS => self.calls.push(call),
                None => self.is_partial |= is_new,
            }
        }
    }
}

impl<S> Involved<S> {
    pub fn new(ranks: Ranks, site: S) -> Self {
        Self { ranks, site, arguments: Arguments::default(), peers: Ranks::default(), count: None }
    }

    pub fn of(process: Process, site: S) -> Self {
        Self::new(Ranks::from_iter([process]), site)
    }

    pub fn map_sites<T>(self, change: &mut impl FnMut(S) -> T) -> Involved<T> {
        let Arguments {
            communicator,
            direction,
            tag,
            root,
            operator,
            is_in_place,
            sent,
            received,
            group,
            error,
            awaited_in,
        } = self.arguments;
        let communicator = communicator.map(|origin| match origin {
            Origin::World => Origin::World,
            Origin::Own => Origin::Own,
            Origin::Parent => Origin::Parent,
            Origin::Made(site) => Origin::Made(change(site)),
        });
        let awaited_in = awaited_in.map(&mut *change);
        let arguments = Arguments {
            communicator,
            direction,
            tag,
            root,
            operator,
            is_in_place,
            sent,
            received,
            group,
            error,
            awaited_in,
        };
        Involved { ranks: self.ranks, site: change(self.site), arguments, peers: self.peers, count: self.count }
    }

    fn absorb(&mut self, other: &Self) {
        self.ranks.merge(&other.ranks);
        self.peers.merge(&other.peers);
        self.count = self.count.max(other.count);
    }
}

impl<S> Default for Arguments<S> {
    fn default() -> Self {
        Self {
            communicator: None,
            direction: None,
            tag: None,
            root: None,
            operator: None,
            is_in_place: None,
            sent: None,
            received: None,
            group: None,
            error: None,
            awaited_in: None,
        }
    }
}

impl Data {
    pub fn has_other_types_than(&self, other: &Self) -> bool {
        self.pattern.zip(other.pattern).is_some_and(|(ours, theirs)| ours != theirs)
    }

    /// Whether the type signatures certainly differ.
    pub fn conflicts_with(&self, other: &Self) -> bool {
        self.has_other_types_than(other) || self.bytes.zip(other.bytes).is_some_and(|(ours, theirs)| ours != theirs)
    }
}

/// Joins the calls that differ only in their ranks and peers, in the order in which they first appear.
pub fn fold<S: Ord + Clone>(calls: impl IntoIterator<Item = Involved<S>>) -> Vec<Involved<S>> {
    let (mut places, mut folded) = (BTreeMap::new(), Vec::<Involved<S>>::new());
    for call in calls {
        let place = *places.entry((call.site.clone(), call.arguments.clone())).or_insert(folded.len());
        match folded.get_mut(place) {
            Some(known) => known.absorb(&call),
            None => folded.push(call),
        }
    }
    folded
}

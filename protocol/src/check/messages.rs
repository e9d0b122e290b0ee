//! The sends and the receives of a channel, side by side.

use rankrun_pmi::Process;
use serde::{Deserialize, Serialize};

use super::{Arguments, CommunicatorId, Data, Direction, Entry, Involved, Mistake, MistakeKind, Mistakes, Origin};
use super::{SiteKey, Tag, hash};

/// The messages from one member to another with one class of tags. MPI delivers those with one tag in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Channel {
    pub communicator: CommunicatorId,
    pub from: u32,
    pub to: u32,
    pub class: u16,
}

/// Tags that leave the same remainder share a channel, so a program that numbers its messages fills no table.
pub const fn tag_class(tag: i32) -> u16 {
    (tag % 1021) as u16
}

/// An end is missing if its rank has not used the channel, or has not been heard.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Traffic {
    pub sent: Option<End>,
    pub received: Option<End>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct End {
    pub process: Process,
    pub origin: Origin<SiteKey>,
    /// Sends that have begun, or receives that have completed.
    pub count: u64,
    /// Over the same messages.
    pub tag_sum: u64,
    /// `None` if they have several.
    pub tag: Option<i32>,
    /// Receives that have begun and not completed.
    pub pending: u64,
    /// Whether its messages have the numbers that they have at the other end, if that is ordered too.
    pub is_ordered: bool,
    /// Whether the rank has finalized, and left no wildcard that could take a message.
    pub is_final: bool,
    pub last_site: SiteKey,
    pub lanes: Vec<Lane>,
}

/// The messages of one site and datatype, without the empty ones.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lane {
    pub site: SiteKey,
    /// Of the first.
    pub data: Data,
    pub count: u64,
    /// The lowest and highest number among them.
    pub first: u64,
    pub last: u64,
}

impl Traffic {
    /// How many messages have been sent and not received.
    pub fn surplus(&self) -> i64 {
        self.difference(|end| end.count) as i64
    }

    /// The send of a message that is certain not to have been received.
    pub fn unreceived(&self) -> Option<Involved<SiteKey>> {
        let sent = self.sent.as_ref()?;
        let pending = self.received.as_ref().map_or(0, |end| end.pending);
        let count = u64::try_from(self.surplus()).ok()?.checked_sub(pending).filter(|&count| count > 0)?;
        // With one message between them, the sums differ by its tag.
        let tag = sent.tag.or((self.surplus() == 1).then(|| self.difference(|end| end.tag_sum) as i32));
        let lane = sent.lanes.iter().find(|lane| lane.last == sent.count);
        let mut call = sent.call(lane, Direction::To, self.received.as_ref());
        (call.arguments.tag, call.count) = (tag.map(Tag::Is), Some(count));
        Some(call)
    }

    fn difference(&self, field: impl Fn(&End) -> u64) -> u64 {
        self.sent.as_ref().map_or(0, &field).wrapping_sub(self.received.as_ref().map_or(0, &field))
    }
}

impl Entry<Channel> for Traffic {
    fn merge(&mut self, other: Self) {
        self.sent = self.sent.take().or(other.sent);
        self.received = self.received.take().or(other.received);
    }

    fn weight(&self, channel: &Channel) -> u64 {
        let of_lane = |lane: &Lane| lane.data.pattern.unwrap_or(0).wrapping_mul(lane.count);
        let of_end = |end: &End| {
            let messages = end.count.wrapping_mul(hash(channel.class)).wrapping_add(end.tag_sum);
            end.lanes.iter().map(of_lane).fold(messages, u64::wrapping_add)
        };
        self.difference(of_end).wrapping_mul(hash((channel, 1)) | 1)
    }

    fn settle(&self, _: &Channel, mistakes: &mut Mistakes<SiteKey>) -> bool {
        let (Some(sent), Some(received)) = (&self.sent, &self.received) else { return false };
        for (send, receive) in wrong_types(sent, received) {
            let calls = [
                sent.call(Some(send), Direction::To, Some(received)),
                received.call(Some(receive), Direction::From, Some(sent)),
            ];
            mistakes.add(Mistake::new(MistakeKind::WrongType, calls.into()));
        }
        if received.is_final {
            mistakes.extend(self.unreceived().map(|send| Mistake::new(MistakeKind::Unreceived, vec![send])));
        }
        received.is_final || (self.surplus() == 0 && sent.tag_sum == received.tag_sum)
    }
}

impl End {
    fn call(&self, lane: Option<&Lane>, direction: Direction, other: Option<&Self>) -> Involved<SiteKey> {
        let data = lane.map(|lane| lane.data.clone()).filter(|data| data.bytes.is_some());
        let (sent, received) = if direction == Direction::To { (data, None) } else { (None, data) };
        let (communicator, tag) = (Some(self.origin), self.tag.map(Tag::Is));
        Involved {
            arguments: Arguments {
                communicator,
                direction: Some(direction),
                tag,
                sent,
                received,
                ..Arguments::default()
            },
            peers: other.map(|end| end.process).into_iter().collect(),
            ..Involved::of(self.process, lane.map_or(self.last_site, |lane| lane.site))
        }
    }

    /// How many of its messages could be those of `lane` at the other end.
    fn room_for(&self, lane: &Lane) -> u64 {
        self.lanes.iter().filter(|ours| !ours.conflicts_with(lane)).map(|ours| ours.count).fold(0, u64::saturating_add)
    }

    /// How many of its messages have the very types of `lane`.
    fn count_like(&self, lane: &Lane) -> u64 {
        let alike = self.lanes.iter().filter(|ours| ours.data.pattern == lane.data.pattern);
        alike.map(|ours| ours.count).fold(0, u64::saturating_add)
    }

    /// A lane that has the message of this number, if all that might have it conflict with `lane`.
    fn rival_at(&self, number: u64, lane: &Lane) -> Option<&Lane> {
        let spanning = || self.lanes.iter().filter(|ours| (ours.first..=ours.last).contains(&number));
        let likeliest = spanning().max_by_key(|ours| (ours.first == number || ours.last == number, ours.count));
        likeliest.filter(|_| spanning().all(|ours| ours.conflicts_with(lane)))
    }
}

impl Lane {
    fn conflicts_with(&self, other: &Self) -> bool {
        self.data.has_other_types_than(&other.data)
    }
}

/// Pairs of a send and a receive that have passed a message between different types.
fn wrong_types<'a>(sent: &'a End, received: &'a End) -> Vec<(&'a Lane, &'a Lane)> {
    let mut pairs = Vec::new();
    // While a receive is pending, a later one may have completed, so the count would not say which have.
    if sent.is_ordered && received.is_ordered && received.pending == 0 {
        let ends = |lane: &Lane| [lane.first, lane.last].into_iter().filter(|&it| it <= sent.count.min(received.count));
        for lane in &sent.lanes {
            pairs.extend(ends(lane).find_map(|number| Some((lane, received.rival_at(number, lane)?))));
        }
        for lane in &received.lanes {
            pairs.extend(ends(lane).find_map(|number| Some((sent.rival_at(number, lane)?, lane))));
        }
    }
    if pairs.is_empty() && received.count <= sent.count {
        // Whatever their order, more messages cannot have been received as a type than were sent as one that fits it.
        let surplus =
            |ours: &End, theirs: &End, lane: &Lane| ours.count_like(lane).saturating_sub(theirs.room_for(lane));
        let receives =
            received.lanes.iter().filter(|lane| lane.data.pattern.is_some() && surplus(received, sent, lane) > 0);
        let send_for = |receive: &Lane| {
            let rivals = sent.lanes.iter().filter(|send| send.conflicts_with(receive));
            rivals.max_by_key(|send| (surplus(sent, received, send), std::cmp::Reverse(send.count)))
        };
        pairs.extend(receives.min_by_key(|lane| lane.count).and_then(|receive| Some((send_for(receive)?, receive))));
    }
    pairs
}

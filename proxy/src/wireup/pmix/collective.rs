//! PMIx's fences, connects and groups, each as one [`Fence`] of the job.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use bytes::Bytes;
use rankrun_pmi::{Fence, Rank, RankSet, WorldId};

use super::describe::{infos, world_of};
use super::foreign::{DataFn, Done, InfoFn, Infos, Name, Reply, Value};

const ENDPOINTS: &str = "pmix.grp.endpt";

/// A collective whose local members have all entered.
pub enum Collective {
    Fence(Reply<DataFn>),
    /// Its data are the outlines of the worlds that meet.
    Connect(Reply<Done>),
    Disconnect(Reply<Done>),
    NewGroup(Reply<InfoFn>, Vec<Name>),
    EndOfGroup(Reply<InfoFn>),
}

/// `None` if a member belongs to another job.
pub fn fence(family: &str, members: &[Name], kind: &str) -> Option<Fence> {
    let mut worlds = BTreeMap::<WorldId, RankSet>::new();
    for name in members {
        // A wildcard becomes every possible rank, because a node without ranks of that world may not know its size.
        let ranks = name.rank.map_or_else(RankSet::everything, |rank| RankSet::one(Rank(rank)));
        worlds.entry(world_of(family, &name.namespace)?).or_default().merge(&ranks);
    }
    Some(Fence { members: worlds.into_iter().collect(), tag: format!("{} {kind}", Fence::PMIX) })
}

/// What this node adds to a new group.
pub fn endpoints(directives: Infos) -> Vec<u8> {
    let data = directives.into_iter().find_map(|(key, value)| match value {
        Value::Bytes(bytes) if key == ENDPOINTS => Some(bytes),
        _ => None,
    });
    data.unwrap_or_default()
}

impl Collective {
    pub fn complete(self, fence: &Fence, parts: &[Bytes]) {
        match self {
            Self::Fence(reply) => reply.send(Some(parts.concat())),
            Self::Connect(reply) | Self::Disconnect(reply) => reply.send(true),
            Self::NewGroup(reply, members) => {
                let mut results = infos([
                    ("pmix.grp.ctxid", Value::Size(context_id(fence, parts))),
                    ("pmix.grp.mbrs", Value::Processes(members)),
                ]);
                let data = parts.concat();
                if !data.is_empty() {
                    results.push((ENDPOINTS.into(), Value::Allocated(data)));
                }
                reply.send(results);
            }
            Self::EndOfGroup(reply) => reply.send(Vec::new()),
        }
    }

    pub fn refuse(self) {
        match self {
            Self::Fence(reply) => reply.send(None),
            Self::Connect(reply) | Self::Disconnect(reply) => reply.send(false),
            Self::NewGroup(reply, _) | Self::EndOfGroup(reply) => reply.send(Vec::new()),
        }
    }
}

/// The result is the same on every node, since all run the same build and get the same data.
fn context_id(fence: &Fence, parts: &[Bytes]) -> usize {
    let mut hasher = DefaultHasher::new();
    (fence, parts).hash(&mut hasher);
    hasher.finish() as usize
}

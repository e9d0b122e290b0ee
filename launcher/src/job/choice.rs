//! Ranks as they are typed at the debugger's console and after `--ranks`.
//! A spawned world's are `WORLD:RANKS`, as in `0-3 1:0-1`.

use std::str::FromStr;

use rankrun_pmi::{ParseSetError, RankSet, WorldId};
use rankrun_protocol::Ranks;
use serde::{Deserialize, Serialize};

use super::layout::Layout;

/// What the user named, before the job's worlds and their sizes are known.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Choice {
    All,
    /// Here `all` stands as the widest possible range, since the world's size is not known yet.
    Named(Ranks),
}

/// What a [`Choice`] names and the job lacks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UnknownRanks {
    pub missing: Missing,
    /// The ranks that the job does have.
    pub known: Ranks,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Missing {
    World(WorldId),
    Ranks(Ranks),
}

impl Choice {
    pub fn resolve(&self, layout: &Layout) -> Result<Ranks, UnknownRanks> {
        let Self::Named(named) = self else { return Ok(layout.all_ranks()) };
        let refuse = |missing| UnknownRanks { missing, known: layout.all_ranks() };
        let mut chosen = Ranks::default();
        for (id, ranks) in named.worlds() {
            let world = layout.world(id).ok_or_else(|| refuse(Missing::World(id)))?;
            chosen.merge(&Ranks::of(id, if *ranks == RankSet::everything() { world.ranks() } else { ranks.clone() }));
        }
        let unknown = chosen.without(&layout.all_ranks());
        if unknown.is_empty() { Ok(chosen) } else { Err(refuse(Missing::Ranks(unknown))) }
    }

    /// Those of `ranks` in `world` that are chosen.
    pub fn among(&self, world: WorldId, ranks: &RankSet) -> RankSet {
        let Self::Named(named) = self else { return ranks.clone() };
        named.worlds().find(|(id, _)| *id == world).map(|(_, named)| named.intersection(ranks)).unwrap_or_default()
    }
}

impl FromStr for Choice {
    type Err = ParseSetError;

    fn from_str(text: &str) -> Result<Self, ParseSetError> {
        if text.trim() == "all" {
            return Ok(Self::All);
        }
        let mut named = Ranks::default();
        for part in text.trim().split(' ').map(|part| part.trim_end_matches(',')) {
            let with_world = part.split_once(':').and_then(|(world, ranks)| Some((world.parse().ok()?, ranks)));
            let (world, ranks) = with_world.unwrap_or((0, part));
            named.merge(&Ranks::of(WorldId(world), ranks.parse()?));
        }
        Ok(Self::Named(named))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_of_several_worlds_are_read_in_any_order() {
        let Ok(Choice::Named(ranks)) = "2:1 3, 0-2 1:0,4".parse() else { panic!() };
        assert_eq!(ranks.to_string(), "0-3 and 0,4 of spawned world 1 and 1 of spawned world 2");
        for bad in ["", "x:1", "1:", "3-1"] {
            assert!(bad.parse::<Choice>().is_err(), "{bad}");
        }
    }
}

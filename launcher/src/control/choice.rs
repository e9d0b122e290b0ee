//! Ranks as they are typed at the debugger's console and after `--ranks`.
//! A spawned world's are `WORLD:RANKS`, as in `0-3 1:0-1`.

use std::str::FromStr;

use rankrun_pmi::{ParseSetError, RankSet, WorldId};
use rankrun_protocol::Ranks;
use serde::{Deserialize, Serialize};

/// What the user named, before the job's worlds and their sizes are known.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Choice {
    All,
    /// A world's `all` is every rank that there could be.
    Named(Ranks),
}

impl Choice {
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

/// The short form for prompts and labels, which can be typed back.
pub fn spell(ranks: &Ranks) -> String {
    let parts = ranks.worlds().map(|(world, ranks)| match world {
        WorldId(0) => ranks.to_string(),
        _ => format!("{world}:{ranks}"),
    });
    parts.collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_the_prompt_shows_can_be_typed_back() {
        let Ok(Choice::Named(ranks)) = "2:1 3, 0-2 1:0,4".parse() else { panic!() };
        assert_eq!(spell(&ranks), "0-3 1:0,4 2:1");
        assert_eq!(spell(&ranks).parse(), Ok(Choice::Named(ranks)));
        for bad in ["", "x:1", "1:", "3-1"] {
            assert!(bad.parse::<Choice>().is_err(), "{bad}");
        }
    }
}

//! The report of a job none of whose ranks could be loaded.

use std::collections::BTreeMap;

use rankrun_pmi::{RankSet, WorldId};
use rankrun_protocol::report::{Chunk, Exit, Stream};

use super::advice::LIBRARY_REMEDY;
use super::words;
use crate::analysis::failure::missing_library;
use crate::job::event::Outcome;
use crate::job::layout::Layout;

/// The dynamic loader's exit code.
const LOADER_FAILED: Exit = Exit::Code(127);

/// When no rank can be loaded, none waits for another, and the job ends with nothing but exit
/// codes. The loader's message on stderr is then the only sign of the reason.
#[derive(Default)]
pub struct MissingLibrary {
    name: Option<String>,
    ranks: BTreeMap<WorldId, RankSet>,
}

impl MissingLibrary {
    pub fn watch(&mut self, chunk: &Chunk) {
        if chunk.stream == Stream::Stderr
            && let Some(name) = missing_library(&chunk.data).map(|name| words::quoted(&name))
            && *self.name.get_or_insert_with(|| name.clone()) == name
        {
            self.ranks.entry(chunk.world).or_default().merge(&chunk.ranks);
        }
    }

    pub fn report(&self, outcome: &Outcome, layout: &Layout) -> Option<String> {
        let name = self.name.as_ref()?;
        let (&world, complained) = self.ranks.first_key_value()?;
        let failed = outcome.ended.iter().filter(|ended| ended.world == world && ended.fate.exit == LOADER_FAILED);
        let ranks = failed.flat_map(|ended| ended.ranks.iter()).collect::<RankSet>().intersection(complained);
        let (who, hosts) = (words::ranks(world, &ranks), words::hosts(&layout.nodes_of(world, &ranks), layout));
        let problem = format!("{who} could not start: the shared library {name} is missing on {hosts}");
        (!ranks.is_empty()).then(|| words::with_remedy(&problem, LIBRARY_REMEDY))
    }
}

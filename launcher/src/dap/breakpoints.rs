//! The breakpoints that the editor wants, which outlast a restart, and those that one rank's gdb has.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::error::Result;
use super::request::Editor;
use crate::debugger::{Answer, Breakpoint, Placed, Query};
use crate::render::debugger::editor as wording;

/// How many breakpoints go to a gdb in one query.
const BATCH: usize = 16;

#[derive(Default)]
pub struct Breakpoints {
    by_id: BTreeMap<u32, Wanted>,
    last_id: u32,
    /// Counts the changes, so that a rank which has them all is found without a comparison.
    version: u64,
}

struct Wanted {
    file: Option<String>,
    breakpoint: Result<Breakpoint>,
    /// What the editor was last told about it.
    told: Option<Value>,
}

/// By the editor's id, what one gdb has made of each breakpoint.
#[derive(Default)]
pub struct Installed {
    by_id: BTreeMap<u32, std::result::Result<Placed, String>>,
    version: u64,
}

impl Breakpoints {
    /// Returns their ids. One that is unchanged keeps its id, and so its count of hits.
    pub fn replace(&mut self, file: &Option<String>, breakpoints: &[Result<Breakpoint>]) -> Vec<u32> {
        let mut old: Vec<_> = self.by_id.extract_if(.., |_, wanted| wanted.file == *file).collect();
        let mut ids = Vec::new();
        for breakpoint in breakpoints {
            let id = match old.iter().position(|(_, wanted)| wanted.breakpoint == *breakpoint) {
                Some(position) => old.swap_remove(position).0,
                None => {
                    self.last_id += 1;
                    self.last_id
                }
            };
            self.by_id.insert(id, Wanted { file: file.clone(), breakpoint: breakpoint.clone(), told: None });
            ids.push(id);
        }
        self.version += 1;
        ids
    }

    /// The protocol's account of these breakpoints. From now on, their [`changes`](Self::changes) are told too.
    pub fn tell(&mut self, ids: &[u32], ranks: &[&Installed], editor: Editor) -> Vec<Value> {
        let mut accounts = Vec::new();
        for id in ids {
            if let Some(wanted) = self.by_id.get_mut(id) {
                accounts.push(wanted.told.insert(wanted.account(*id, ranks, editor)).clone());
            }
        }
        accounts
    }

    pub fn changes(&mut self, ranks: &[&Installed], editor: Editor) -> Vec<Value> {
        let has_changed = |id, wanted: &Wanted| {
            let is_known = ranks.iter().any(|rank| rank.by_id.contains_key(&id));
            is_known && wanted.told.as_ref().is_some_and(|told| *told != wanted.account(id, ranks, editor))
        };
        let ids: Vec<_> = self.by_id.iter().filter(|(id, it)| has_changed(**id, it)).map(|(id, _)| *id).collect();
        self.tell(&ids, ranks, editor)
    }
}

impl Wanted {
    /// A breakpoint counts as verified if any rank has it, since the ranks may run different programs.
    fn account(&self, id: u32, ranks: &[&Installed], editor: Editor) -> Value {
        let outcomes = || ranks.iter().filter_map(|rank| rank.by_id.get(&id));
        if let Some(placed) = outcomes().flatten().find(|placed| !placed.is_pending) {
            let mut account = json!({"id": id, "verified": true});
            if let Some(line) = placed.line {
                account["line"] = line.saturating_sub(editor.line_shift).into();
            }
            return account;
        }
        let (reason, message) = match (&self.breakpoint, outcomes().find_map(|outcome| outcome.as_ref().err())) {
            (Err(error), _) => ("failed", error.to_string()),
            (_, Some(error)) => ("failed", error.clone()),
            _ => ("pending", wording::pending_breakpoint(self.file.as_deref(), outcomes().next().is_some()).into()),
        };
        json!({"id": id, "verified": false, "reason": reason, "message": message})
    }
}

impl Installed {
    pub fn is_current(&self, wanted: &Breakpoints) -> bool {
        self.version == wanted.version
    }

    /// The next query that brings the gdb closer to what is wanted, if any is needed.
    pub fn next_query(&mut self, wanted: &Breakpoints) -> Option<Query> {
        if self.is_current(wanted) {
            return None;
        }
        let unwanted = self.by_id.extract_if(.., |id, _| !wanted.by_id.contains_key(id));
        let remove: Vec<_> = unwanted.filter_map(|(_, outcome)| Some(outcome.ok()?.number)).collect();
        let missing = wanted.by_id.iter().filter(|(id, _)| !self.by_id.contains_key(id));
        let add: Vec<_> = missing.filter_map(|(&id, it)| Some((id, it.breakpoint.clone().ok()?))).take(BATCH).collect();
        if remove.is_empty() && add.is_empty() {
            self.version = wanted.version;
            return None;
        }
        Some(Query::Breakpoints { remove, add })
    }

    pub fn note_answer(&mut self, added: &[(u32, Breakpoint)], answer: Answer) {
        let ids = added.iter().map(|(id, _)| *id);
        match answer {
            Answer::Placed(outcomes) => self.by_id.extend(ids.zip(outcomes)),
            Answer::Failed(why) => self.by_id.extend(ids.map(|id| (id, Err(why.clone())))),
            _ => {}
        }
    }

    pub fn note_placed(&mut self, placed: &Placed) {
        if let Some(known) = self.by_id.values_mut().flatten().find(|known| known.number == placed.number) {
            known.clone_from(placed);
        }
    }
}

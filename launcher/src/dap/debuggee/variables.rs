//! The editor's scopes, variables and watches, for one rank and for all.

use std::collections::BTreeMap;

use rankrun_protocol::Ranks;
use serde_json::{Value, json};

use super::frames::Place;
use super::values::Item;
use super::{Attempt, BRIEFLY, Debuggee, Event};
use crate::dap::error::{Error, Result, gather};
use crate::dap::request::Page;
use crate::debugger::{Activity, Answer, Query, Shape, ValuePath};
use crate::render::debugger::editor as wording;

/// How many members an editor gets that does not ask for a page, and the most that it may ask for.
const PAGE: usize = 100;
const MAX_PAGE: usize = 1000;

/// One variable or member, in each rank that has it.
type Row = Vec<(Place, Item)>;

/// What a `variablesReference` stands for.
pub(super) struct Listing {
    contents: Contents,
    /// Where each row that the editor was given can be set, by its name.
    targets: BTreeMap<String, Vec<(Place, ValuePath)>>,
    /// The count of moves at that time. After any rank has moved, the targets in other ranks may be wrong.
    moves: u64,
}

#[derive(Clone)]
struct Contents {
    origin: Place,
    is_all_ranks: bool,
    subject: Subject,
}

#[derive(Clone)]
enum Subject {
    Locals,
    /// The members of this, after the given number.
    Members(Item, usize),
    /// One row for each set of ranks that agree on a value.
    RankSets(Row),
}

impl Debuggee {
    pub(super) fn scopes(&mut self, frame: i64) -> Result<Value> {
        if self.handles.is_earlier_call(frame) {
            return Ok(json!({"scopes": []}));
        }
        let origin = self.handles.frame(frame)?;
        let [own, all] = [false, true]
            .map(|is_all_ranks| self.reference(Contents { origin, is_all_ranks, subject: Subject::Locals }));
        Ok(json!({"scopes": [
            {"name": wording::LOCALS, "presentationHint": "locals", "variablesReference": own, "expensive": false},
            {"name": wording::ALL_RANKS, "variablesReference": all, "expensive": false},
        ]}))
    }

    pub(super) fn variables(&mut self, reference: i64, page: Page, attempt: &Attempt) -> Result<Value> {
        let contents = self.handles.listing(reference)?.contents.clone();
        let is_array = matches!(&contents.subject, Subject::Members(item, 0) if item.length().is_some());
        if page.indexed.is_some_and(|indexed| indexed != is_array) {
            return Ok(json!({"variables": []}));
        }
        let count = if page.count == 0 { PAGE } else { page.count.min(MAX_PAGE) };
        let mut rest = None;
        let rows = match &contents.subject {
            Subject::Locals => self.rows(&contents, attempt, |place| self.items(place, self.local_names(place)?))?,
            Subject::Members(parent, skipped) => {
                // One more than is wanted tells whether there are more.
                let start = skipped + page.start;
                let mut rows = self.rows(&contents, attempt, |place| self.members(place, parent, start, count + 1))?;
                if rows.len() > count && page.count != count {
                    rest = Some(Contents { subject: Subject::Members(parent.clone(), start + count), ..contents });
                }
                // The entries of a map with structured keys take two rows each, which a cut would part.
                if parent.shape != Shape::Map || rows.len() == count + 1 {
                    rows.truncate(count);
                }
                rows
            }
            Subject::RankSets(row) => self.rank_sets(row),
        };

        let (mut variables, mut targets) = (Vec::new(), BTreeMap::new());
        let is_folded = contents.is_all_ranks && !matches!(contents.subject, Subject::RankSets(_));
        for row in rows {
            let paths = row.iter().filter_map(|(place, item)| Some((*place, item.path.clone()?)));
            targets.insert(row[0].1.name.clone(), paths.collect());
            variables.push(self.variable(contents.origin, row, is_folded));
        }
        if let Some(rest) = rest {
            variables.push(json!({"name": wording::MORE, "value": "", "variablesReference": self.reference(rest)}));
        }
        let moves = self.handles.moves;
        let listing = self.handles.listing(reference)?;
        if listing.moves != moves {
            (listing.targets, listing.moves) = (BTreeMap::new(), moves);
        }
        listing.targets.extend(targets);
        Ok(json!({"variables": variables}))
    }

    pub(super) fn evaluate(&mut self, expression: &str, frame: Option<i64>) -> Result<Value> {
        let place = self.place(frame)?;
        let item = self.items(place, vec![expression.into()])?.pop().ok_or(Error::Stale)?;
        if item.path.is_none() {
            return Err(Error::Other(item.value));
        }
        let mut body = self.variable(place, vec![(place, item)], false);
        body["result"] = body["value"].clone();
        Ok(body)
    }

    /// In the scope of all ranks, it sets the variable in each of them.
    pub(super) fn set_variable(&mut self, reference: i64, name: &str, value: &str) -> Result<Value> {
        let moves = self.handles.moves;
        let listing = self.handles.listing(reference)?;
        let is_folded = listing.contents.is_all_ranks && !matches!(listing.contents.subject, Subject::RankSets(_));
        if listing.contents.is_all_ranks && listing.moves != moves && !listing.targets.is_empty() {
            return Err(Error::Stale);
        }
        let targets = listing.targets.get(name).filter(|targets| !targets.is_empty()).cloned();
        self.assign(&targets.ok_or_else(|| Error::NotAssignable(name.into()))?, value, is_folded)
    }

    pub(super) fn set_expression(&mut self, expression: &str, frame: Option<i64>, value: &str) -> Result<Value> {
        self.assign(&[(self.place(frame)?, ValuePath::of(expression))], value, false)
    }

    /// Has the editor read its variables again.
    pub(super) fn invalidate_variables(&mut self) {
        if self.editor.can_invalidate {
            self.events.push(Event::new("invalidated", json!({"areas": ["variables"]})));
        }
    }

    fn assign(&mut self, targets: &[(Place, ValuePath)], value: &str, is_folded: bool) -> Result<Value> {
        // gdb would take a script's name for that of a variable in the interpreter.
        if let Some((place, path)) = targets.first()
            && self.script_scope(*place)?.is_some()
        {
            return Err(Error::NotAssignable(path.root.clone()));
        }
        let outcomes = gather(targets.iter().map(|(place, path)| {
            let query = Query::Assign { frame: place.frame, path: path.clone(), value: value.into() };
            match self.answer(place.process, query) {
                Ok(Answer::Texts(texts)) => Ok((place.process, texts[0].clone())),
                Err(waiting @ Error::NotYet(_)) => Err(waiting),
                Err(error) => Ok((place.process, Err(error.to_string()))),
                Ok(_) => Err(Error::Stale),
            }
        }))?;
        self.forget_answers();
        self.invalidate_variables();
        let has_failed = outcomes.iter().any(|(_, outcome)| outcome.is_err());
        let mut texts: Vec<_> =
            outcomes.iter().map(|(process, Ok(text) | Err(text))| (*process, text.as_str())).collect();
        texts.sort_unstable();
        let text = match &texts[..] {
            [(_, text), ..] if !is_folded && !has_failed || texts.len() == 1 && has_failed => text.to_string(),
            _ => wording::folded(&texts, &self.engine),
        };
        if has_failed { Err(Error::Other(text)) } else { Ok(json!({"value": text})) }
    }

    /// Reads items in the listing's own rank, or in every stopped rank that is in the same function, and lines them up
    /// by name. A rank whose gdb is at work on something else is left out after a while.
    fn rows(
        &self,
        contents: &Contents,
        attempt: &Attempt,
        read: impl Fn(Place) -> Result<Vec<Item>>,
    ) -> Result<Vec<Row>> {
        let origin = contents.origin;
        let is_silent = |activity: Activity| attempt.waited > 4 * BRIEFLY && activity.is_working();
        let others = self.ranks_where(|rank, it| contents.is_all_ranks && rank.is_shown && !is_silent(it));
        let of_others = others.iter().filter(|&process| process != origin.process).map(|process| {
            let place = self.counterpart(origin, process)?;
            Ok((place, read(place)?))
        });
        let own = match read(origin) {
            Err(error) if !matches!(error, Error::NotYet(_)) => return Err(error),
            own => own.map(|items| (origin, items)),
        };
        let (mut rows, mut positions) = (Vec::<Row>::new(), BTreeMap::new());
        for (place, items) in gather([own].into_iter().chain(of_others))? {
            let mut seen = BTreeMap::<String, usize>::new();
            for item in items {
                // A structure may have several anonymous members.
                let repeat = seen.entry(item.name.clone()).and_modify(|count| *count += 1).or_default();
                let position = *positions.entry((item.name.clone(), *repeat)).or_insert(rows.len());
                if position == rows.len() {
                    rows.push(Row::new());
                }
                rows[position].push((place, item));
            }
        }
        Ok(rows)
    }

    fn rank_sets(&self, row: &Row) -> Vec<Row> {
        let by_rank: BTreeMap<_, _> = row.iter().map(|entry| (entry.0.process, entry)).collect();
        let row_of = |(ranks, value): (Ranks, String)| {
            let name = wording::rank_label(&ranks);
            let entries = ranks.iter().map(|process| by_rank[&process]);
            entries.map(|(place, item)| (*place, item.renamed(&name, &value))).collect()
        };
        wording::rank_sets(&values_of(row), &self.engine).into_iter().map(row_of).collect()
    }

    /// The protocol's fields for a row.
    fn variable(&mut self, origin: Place, row: Row, is_folded: bool) -> Value {
        let item = row.iter().map(|(_, item)| item).max_by_key(|item| (item.path.is_some(), item.length())).cloned();
        let Some(item) = item else { return Value::Null };
        let mut fields = json!({"name": item.name, "value": wording::value(&item.value), "variablesReference": 0});
        if let Some(type_name) = &item.type_name {
            fields["type"] = type_name.as_str().into();
        }
        // With this name an editor would set the value in one rank only.
        if let Some(expression) = item.expression().filter(|_| !is_folded) {
            fields["evaluateName"] = expression.into();
        }
        if let Some(length) = item.length() {
            fields["indexedVariables"] = length.min(i32::MAX as usize).into();
        }
        if is_folded {
            fields["value"] = wording::folded(&values_of(&row), &self.engine).into();
        }
        let subject = if item.shape != Shape::Scalar {
            Subject::Members(item, 0)
        } else if is_folded && wording::rank_sets(&values_of(&row), &self.engine).len() > 1 {
            Subject::RankSets(row)
        } else {
            return fields;
        };
        fields["variablesReference"] = self.reference(Contents { origin, is_all_ranks: is_folded, subject }).into();
        fields
    }

    fn reference(&mut self, contents: Contents) -> i64 {
        let (process, moves) = (contents.origin.process, self.handles.moves);
        self.handles.add_listing(process, Listing { contents, targets: BTreeMap::new(), moves })
    }
}

/// In the order of the ranks.
fn values_of(row: &Row) -> Vec<(rankrun_pmi::Process, &str)> {
    let mut values: Vec<_> = row.iter().map(|(place, item)| (place.process, item.value.as_str())).collect();
    values.sort_unstable();
    values
}

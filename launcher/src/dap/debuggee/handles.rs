//! The numbers by which the editor refers to frames and to lists of variables.

use std::collections::BTreeMap;

use rankrun_pmi::Process;

use super::frames::Place;
use super::variables::Listing;
use crate::dap::error::{Error, Result};

enum Handle {
    Frame(Place),
    /// A call that a finding names, and that has returned.
    EarlierCall,
    Variables(Box<Listing>),
}

/// Each number holds until its rank moves, and none is used twice.
#[derive(Default)]
pub(super) struct Handles {
    by_rank: BTreeMap<Process, Vec<i64>>,
    handles: BTreeMap<i64, Handle>,
    last: i64,
    /// Counts the times that any rank has moved.
    pub moves: u64,
}

impl Handles {
    pub fn add_frame(&mut self, place: Place) -> i64 {
        self.add(place.process, Handle::Frame(place))
    }

    pub fn add_listing(&mut self, process: Process, listing: Listing) -> i64 {
        self.add(process, Handle::Variables(Box::new(listing)))
    }

    pub fn forget(&mut self, process: Process) {
        self.moves += 1;
        for id in self.by_rank.remove(&process).unwrap_or_default() {
            self.handles.remove(&id);
        }
    }

    pub fn frame(&self, id: i64) -> Result<Place> {
        match self.handles.get(&id) {
            Some(Handle::Frame(place)) => Ok(*place),
            _ => Err(Error::Stale),
        }
    }

    /// It holds for good, since its rank has moved on already.
    pub fn add_earlier_call(&mut self) -> i64 {
        self.last += 1;
        self.handles.insert(self.last, Handle::EarlierCall);
        self.last
    }

    pub fn is_earlier_call(&self, id: i64) -> bool {
        matches!(self.handles.get(&id), Some(Handle::EarlierCall))
    }

    pub fn listing(&mut self, id: i64) -> Result<&mut Listing> {
        match self.handles.get_mut(&id) {
            Some(Handle::Variables(listing)) => Ok(listing),
            _ => Err(Error::Stale),
        }
    }

    fn add(&mut self, process: Process, handle: Handle) -> i64 {
        self.last += 1;
        self.by_rank.entry(process).or_default().push(self.last);
        self.handles.insert(self.last, handle);
        self.last
    }
}

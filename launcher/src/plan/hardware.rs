//! The hardware of other hosts, for the placements that depend on it.

use std::cell::Cell;
use std::collections::HashMap;

use rankrun_protocol::binding::Shape;

use super::access::Access;
use super::hosts::Hosts;
use super::machine;
use super::slots::Entry;
use crate::options::table::Key;
use crate::options::{Error, Request};

/// Logs in to the hosts and returns their shapes, in order.
pub type Survey = fn(&Hosts) -> Result<Vec<Shape>, Error>;

pub struct Hardware<'a> {
    request: &'a Request,
    access: &'a Access,
    survey: Option<Survey>,
    /// Another host was taken to be like this machine.
    pub was_assumed: Cell<bool>,
}

impl<'a> Hardware<'a> {
    /// Without a survey, and in a dry run, no host is reached.
    pub fn new(request: &'a Request, access: &'a Access, survey: Option<Survey>) -> Result<Self, Error> {
        let is_described = ["HWLOC_SYNTHETIC", "HWLOC_XMLFILE"].iter().any(|name| request.environment.has(name));
        let stays_here = is_described || request.options.flag(Key::DryRun)?;
        Ok(Self { request, access, survey: survey.filter(|_| !stays_here), was_assumed: Cell::new(false) })
    }

    /// The shape of each of these hosts, by name.
    pub fn shapes(&self, entries: &[&Entry]) -> Result<HashMap<String, Shape>, Error> {
        let is_here = |entry: &Entry| self.access.machine.is_called(&entry.host.name) || self.access.is_forked(entry);
        let (mut here, remote): (Vec<&Entry>, Vec<_>) = entries.iter().partition(|entry| is_here(entry));
        let names = |entries: Vec<&Entry>| entries.iter().map(|entry| entry.host.name.clone()).collect::<Vec<_>>();
        let mut shapes = HashMap::new();
        match self.survey {
            _ if remote.is_empty() => {}
            Some(survey) => {
                let found = survey(&Hosts::new(self.request, self.access, remote.iter().copied(), false)?)?;
                shapes.extend(names(remote).into_iter().zip(found));
            }
            None => {
                self.was_assumed.set(true);
                here.extend(remote);
            }
        }
        if !here.is_empty() {
            let own = machine::shape(self.request)?;
            shapes.extend(names(here).into_iter().map(|name| (name, own.clone())));
        }
        Ok(shapes)
    }
}

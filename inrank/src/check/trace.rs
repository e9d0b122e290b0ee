//! A sample of the rank's operations in their order, in which the launcher looks for deadlocks that buffering hid.

use super::checker::Checker;
use super::records::{Operation, Step};
use crate::calls::MAX_SITES;

/// This many operations of each site are traced, each with the next few from any site.
const FROM_EACH_SITE: u8 = 6;
const FOLLOWING: u8 = 4;

pub struct Tracer {
    visits: [u8; MAX_SITES],
    still_to_follow: u8,
    /// What the rank does next may depend on timing, and so may be something else if sends had to wait.
    has_chosen: bool,
    pub open_wildcards: u32,
}

impl Checker {
    /// Decides whether to trace the operation. Returns whether it is one of the first from its site.
    #[inline(always)]
    pub fn sample(&mut self, operation: &mut Operation) -> bool {
        let tracer = &mut self.own.tracer;
        let visits = &mut tracer.visits[operation.site as usize % MAX_SITES];
        let is_new = *visits < FROM_EACH_SITE;
        if is_new {
            *visits += 1;
            tracer.still_to_follow = FOLLOWING + 1;
        }
        if tracer.still_to_follow > 0 {
            tracer.still_to_follow -= 1;
            operation.flags |= Operation::TRACED;
        }
        is_new
    }

    #[inline(always)]
    pub fn trace_beginning(&mut self, operation: &Operation) {
        if operation.has(Operation::TRACED) {
            self.add_step(operation, false);
        }
    }

    /// The rank could not have gone on without this operation.
    #[inline(always)]
    pub fn trace_end(&mut self, operation: &Operation) {
        let is_certain = !operation.has(Operation::AMBIGUOUS | Operation::BUFFERED | Operation::CANCELLED);
        if operation.has(Operation::TRACED) && is_certain && !self.own.tracer.has_chosen && !self.is_nested {
            self.add_step(operation, true);
        }
    }

    /// The rank has used a wildcard, or has learnt which of several things happened first.
    #[inline(always)]
    pub fn note_choice(&mut self) {
        self.own.tracer.has_chosen = true;
    }

    /// Every rank has met here, so what any of them chose earlier is settled.
    #[inline(always)]
    pub fn note_meeting(&mut self) {
        self.own.tracer.has_chosen = self.own.tracer.open_wildcards > 0;
    }

    #[cold]
    fn add_step(&mut self, &Operation { communicator, number, site, channel, kind, .. }: &Operation, is_end: bool) {
        self.checks.steps.push(Step { communicator, number, site, channel, kind, is_end: is_end.into() });
    }
}

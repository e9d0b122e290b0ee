//! The text that comes from a peer outside its link.
//!
//! It is held back during the login. If that fails the text becomes part of the one error message,
//! and if it is tried again the user need not hear of the first try.

use std::cell::{Cell, RefCell};

use memchr::memmem::find;

use crate::transport::interface::{Event, Reporter, Stream};

const HELD_LIMIT: usize = 64 * 1024;

pub struct Transcript {
    id: u32,
    reporter: Reporter,
    held: RefCell<Vec<u8>>,
    arrived: Cell<bool>,
}

impl Transcript {
    pub fn new(id: u32, reporter: &Reporter) -> Self {
        Self { id, reporter: reporter.clone(), held: RefCell::default(), arrived: Cell::new(false) }
    }

    pub async fn add(&self, bytes: &[u8]) {
        self.held.borrow_mut().extend_from_slice(bytes);
        if self.arrived.get() || self.held.borrow().len() > HELD_LIMIT {
            self.pass_on().await;
        }
    }

    /// Removes what was held back.
    pub fn take(&self) -> String {
        String::from_utf8_lossy(&self.held.take()).into_owned()
    }

    /// Whether what was held back has `words` in it.
    pub fn mentions(&self, words: &str) -> bool {
        find(&self.held.borrow(), words.as_bytes()).is_some()
    }

    /// Drops the lines held back that have `words` in them.
    pub fn omit(&self, words: &str) {
        let held = self.held.take();
        let kept = held.split_inclusive(|&byte| byte == b'\n').filter(|line| find(line, words.as_bytes()).is_none());
        self.held.replace(kept.flatten().copied().collect());
    }

    /// Passes on what was held back, and later text as it comes.
    pub async fn release(&self) {
        self.arrived.set(true);
        self.pass_on().await;
    }

    /// Reports the peer, after the text that it has sent so far.
    pub async fn arrive(&self, stream: Stream) {
        self.release().await;
        self.reporter.report(Event::Arrived { id: self.id, stream }).await;
    }

    async fn pass_on(&self) {
        if self.held.borrow().is_empty() {
            return;
        }
        // The text stays here until there is room for it, so a caller that is cancelled loses none.
        if let Ok(room) = self.reporter.events.reserve().await {
            room.send(Event::Text { id: self.id, bytes: self.held.take() });
        }
    }
}

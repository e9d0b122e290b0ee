//! What became of a job: its memory, its record, and the page about it.

mod history;
mod memory;
mod page;

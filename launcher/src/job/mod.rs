//! The job's life cycle, as a state machine without I/O.

pub mod event;
pub mod layout;

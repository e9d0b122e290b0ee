//! The records that jobs leave behind: collecting a running job's events, storing them, and reading them again.

pub mod folder;
pub mod reading;
mod recorder;
pub mod writer;

pub use self::recorder::Recorder;

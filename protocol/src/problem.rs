//! Something that went wrong, and what the user can do about it.

use serde::{Deserialize, Serialize};

/// The text leaves out the host and the rank, so that equal problems from many of them are reported once.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{problem}")]
pub struct Problem {
    pub problem: String,
    /// Whole sentences, or empty if there is nothing to suggest.
    pub remedy: String,
}

impl Problem {
    pub fn new(problem: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { problem: problem.into(), remedy: remedy.into() }
    }
}

//! What `--check` and `--summary` have in common: where a rank called MPI, and why a rank's calls went unseen.

use serde::{Deserialize, Serialize};

use crate::stack::Frame;

/// One MPI function, called from one place in the program.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct MpiSite {
    /// Such as `MPI_Send`.
    pub call: String,
    /// The caller. For Python it is the script's frame.
    pub frame: Frame,
}

impl MpiSite {
    /// Stands for the calls of a rank that has too many sites to tell them all apart.
    pub fn unknown() -> Self {
        Self { call: "MPI".to_owned(), frame: Frame::default() }
    }
}

/// Why a rank that has begun `MPI_Init` does not have the library that sees its calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Unobserved {
    /// MPI is linked statically, or the program runs under valgrind.
    NoSharedMpi,
    NoGlibc,
    /// The system forbids `ptrace`, or another program traces the rank.
    CannotTrace,
    /// It blocks or ignores SIGSEGV, with which our calls in it end.
    BlocksSignal,
    ShadowStack,
    /// It was never seen to wait for its first reply.
    NotWaiting,
    /// It could not create, open or map the library's file.
    CannotLoad,
    /// The library is loaded, but may not change the MPI library's symbols.
    CannotHook,
    Ended,
}

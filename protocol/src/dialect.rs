//! The launchers that rankrun stands in for.

use serde::{Deserialize, Serialize};

/// Whose command line, variables, files and defaults a job follows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Dialect {
    #[default]
    Hydra,
    OpenMpi4,
    OpenMpi5,
    Intel,
}

impl Dialect {
    pub fn is_open_mpi(self) -> bool {
        matches!(self, Self::OpenMpi4 | Self::OpenMpi5)
    }

    /// The exit status of a job whose first failure is a rank that a signal killed.
    pub fn status_after_signal(self, number: u8, core_dumped: bool) -> u8 {
        match self {
            Self::Hydra if !core_dumped => number,
            Self::Hydra | Self::OpenMpi4 | Self::OpenMpi5 => number | 128,
            Self::Intel => 255,
        }
    }

    /// The exit status of a job that ran out of time.
    pub fn status_after_timeout(self) -> u8 {
        match self {
            Self::Hydra | Self::Intel => 255,
            Self::OpenMpi4 => 110,
            Self::OpenMpi5 => 241,
        }
    }
}

//! How the option table classes its options.

/// What it means to give an option twice in one place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Repeat {
    Never,
    /// Harmless if the value is the same.
    Same,
    LastWins,
    /// Each one counts.
    Adds,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Group {
    Ranks,
    Hosts,
    Launch,
    Environment,
    Output,
    Binding,
    Library,
    Diagnosis,
    General,
    OpenMpi,
    Intel,
}

impl Group {
    pub fn title(self) -> &'static str {
        match self {
            Self::Ranks => "Ranks and placement",
            Self::Hosts => "Hosts",
            Self::Launch => "Reaching hosts",
            Self::Environment => "Environment",
            Self::Output => "Input and output",
            Self::Binding => "Binding",
            Self::Library => "The MPI library",
            Self::Diagnosis => "Failures and debugging",
            Self::General => "General",
            Self::OpenMpi => "Open MPI's options",
            Self::Intel => "Intel MPI's options",
        }
    }
}

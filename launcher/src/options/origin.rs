//! Where an option was written.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

/// It is displayed as the start of a message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    CommandLine,
    File {
        path: Arc<Path>,
        line: usize,
    },
    Variable(&'static str),
    /// All that the user wrote before the value, such as `--mca plm `.
    Parameter(String),
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::CommandLine => Ok(()),
            Self::File { path, line } => write!(f, "{}:{line}: ", path.display()),
            Self::Variable(name) => write!(f, "{name}="),
            Self::Parameter(written) => f.write_str(written),
        }
    }
}

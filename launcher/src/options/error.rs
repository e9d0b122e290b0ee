//! Why a command line gives no job.

use std::io;
use std::path::PathBuf;

use super::Origin;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{origin}unknown option {word}; {advice}")]
    UnknownOption { origin: Origin, word: String, advice: String },
    #[error("{origin}{word} is not supported; {advice}")]
    Unsupported { origin: Origin, word: String, advice: &'static str },
    /// `given` is the option with its values, or the variable, as the user wrote it.
    #[error("{given}: {problem}")]
    BadOption { given: String, problem: String },
    #[error("{second} conflicts with {first}; give only one")]
    Conflict { first: String, second: String },
    #[error("{0} is given twice")]
    Repeated(String),
    #[error("no program to run; try rankrun -n 2 ./program, or --help")]
    NoProgram,
    #[error("segment {0} has no program; a : goes between two programs")]
    EmptySegment(usize),
    #[error("cannot read the {what} {}: {source}", path.display())]
    Unreadable { what: &'static str, path: PathBuf, source: io::Error },
    #[error("{}:{line}: {problem}", path.display())]
    BadLine { path: PathBuf, line: usize, problem: String },
    #[error("cannot count the cores of {host}: {}\n  {}", .problem.problem, .problem.remedy)]
    Unreachable { host: String, problem: rankrun_protocol::Problem },
    /// The parts are well formed, but no job can be made of them here.
    #[error("{0}")]
    Impossible(String),
}

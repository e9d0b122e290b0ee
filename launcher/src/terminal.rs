//! What a command that runs no job writes to the user, and how it ends.

use std::error::Error;
use std::io::{self, Write};

/// The exit status, or an error to print.
pub type Outcome = Result<u8, Box<dyn Error>>;

/// Writes what the user asked to see. A reader that has seen enough, such as `head`, is no error.
pub fn print(text: impl AsRef<[u8]>) -> Outcome {
    match io::stdout().write_all(text.as_ref()).and_then(|()| io::stdout().flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(format!("cannot write to stdout: {error}").into())
        }
        _ => Ok(0),
    }
}

pub fn note(text: impl std::fmt::Display) {
    // If stderr is gone there is no one left to tell.
    let _ = io::stderr().write_all(format!("rankrun: {text}\n").as_bytes());
}

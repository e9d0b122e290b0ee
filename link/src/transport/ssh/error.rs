//! Why built-in SSH did not log in.

use rankrun_protocol::Problem;

#[derive(Clone, Debug)]
pub enum LoginError {
    /// The system's `ssh` may get further. The text is for the log.
    NeedsSystemSsh(String),
    /// The server hung up at once, as it does when too many logins are under way.
    Busy,
    /// The system's `ssh` would fail in the same way.
    Fatal(Problem),
}

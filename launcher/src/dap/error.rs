//! Why a request has no answer, for now or for good.

use rankrun_pmi::Process;

use crate::debugger::Query;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    /// The request is tried again later, and meanwhile these queries go to the ranks.
    #[error("gdb does not answer; Pause interrupts what it is doing")]
    NotYet(Vec<(Process, Query)>),
    #[error("this is no request of the Debug Adapter Protocol: {0}")]
    Malformed(String),
    #[error("rankrun has no request {0:?}")]
    UnknownRequest(String),
    #[error("\"{0}\" is missing")]
    Missing(&'static str),
    #[error("\"{field}\" is wrong: {why}")]
    Wrong { field: &'static str, why: String },
    #[error("there is no job to debug; launch one, or attach to one")]
    NoJob,
    #[error("this session has a job already")]
    HasJob,
    #[error("the job is still starting")]
    Starting,
    #[error("there is no thread {0}")]
    NoThread(i64),
    #[error("{0} is running; pause it first")]
    Running(String),
    #[error("no rank is stopped; pause the job first")]
    NoneStopped,
    #[error("the rank has moved on since this was shown")]
    Stale,
    #[error("{0} cannot be set")]
    NotAssignable(String),
    #[error("this array has no name that gdb could index, and is too long to be read whole")]
    TooLong,
    #[error("this thread has not crashed")]
    NoException,
    #[error("the source is not on the editor's machine")]
    NoSource,
    #[error("give one command at a time")]
    SeveralCommands,
    #[error("too many requests are waiting already")]
    TooMany,
    /// The protocol fixes this word.
    #[error("cancelled")]
    Cancelled,
    /// gdb's own message, or the launcher's.
    #[error("{0}")]
    Other(String),
}

pub type Result<T> = std::result::Result<T, Error>;

/// For a request that waits for something other than a query.
pub const WAIT: Error = Error::NotYet(Vec::new());

/// The results of those that have not failed, once none is missing. All their queries are then asked at once.
pub fn gather<T>(results: impl IntoIterator<Item = Result<T>>) -> Result<Vec<T>> {
    let (mut values, mut needed) = (Vec::new(), None::<Vec<_>>);
    for result in results {
        match result {
            Ok(value) => values.push(value),
            Err(Error::NotYet(queries)) => needed.get_or_insert_default().extend(queries),
            Err(_) => {}
        }
    }
    needed.map_or(Ok(values), |queries| Err(Error::NotYet(queries)))
}

//! The places beyond `PATH` in which other launchers look for a program.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use rankrun_link::find_program;
use rankrun_protocol::spec::Segment;

use crate::options::Request;
use crate::options::table::Key;

/// What to call the program of the segment with this index. The hosts are taken to share this machine's files.
pub fn locate(name: &OsStr, request: &Request, index: usize, segment: &Segment) -> OsString {
    let directory = Path::new(segment.directory.as_deref().unwrap_or_default());
    let search = |folders: &OsStr| find_program(name, Some(folders), directory).ok();
    if let Some(found) = request.options.in_segment(index, Key::ProgramPath).and_then(|given| search(given.value())) {
        return found.into();
    }
    // Open MPI tries the working directory last.
    if request.dialect().is_open_mpi()
        && search(segment.variable("PATH").unwrap_or_default()).is_none()
        && let Some(found) = search(".".as_ref())
    {
        return found.into();
    }
    name.into()
}

//! Reads the messages that MPI libraries and Python print when they fail, from the end of a rank's output.

use memchr::memmem;

use crate::evidence::{ConnectionFault, Exception};

/// A traceback that more lines than this follow was handled, and the program went on.
const MOST_LINES_AFTER_EXCEPTION: usize = 5;
const LONGEST_SUMMARY: usize = 300;

/// What Open MPI prints when its greeting shows that a connection led to the wrong process.
const WRONG_PEER: [&str; 2] =
    ["received unexpected process identifier", "Open MPI accepted a TCP connection from what appears to be a"];
/// What Open MPI and UCX print in front of the address to which they could not connect.
const BEFORE_ADDRESS: [&str; 2] = ["connect() to ", "dest_addr="];
/// What MPICH prints over UCX, and over its own TCP module.
const NO_CONNECTION: [&str; 2] = ["Destination is unreachable", "Communication error with rank"];

/// The lines of `output`, without colours and without the white space at their ends.
pub fn lines(output: &[u8]) -> Vec<String> {
    let plain = without_colours(output);
    String::from_utf8_lossy(&plain).split(['\r', '\n']).map(|line| line.trim_end().to_owned()).collect()
}

/// Programs colour their errors when they write to a terminal.
fn without_colours(mut text: &[u8]) -> Vec<u8> {
    let mut plain = Vec::new();
    while let Some(start) = memmem::find(text, b"\x1b[") {
        let parameters = text[start + 2..].iter().take_while(|byte| matches!(byte, b'0'..=b';')).count();
        let end = start + 2 + parameters;
        let is_colour = matches!(text.get(end), Some(b'm' | b'K'));
        plain.extend_from_slice(&text[..if is_colour { start } else { end }]);
        text = &text[end + usize::from(is_colour)..];
    }
    [&plain, text].concat()
}

/// The Python exception with which `stderr` ends.
pub fn exception(stderr: &[u8]) -> Option<Exception> {
    let mut lines = lines(stderr);
    lines.retain(|line| !line.is_empty());
    let (last_frame, (file, line)) = lines.iter().enumerate().rev().find_map(|(at, line)| Some((at, frame(line)?)))?;
    let mut rest = lines[last_frame..].iter().skip_while(|line| line.starts_with(' '));
    let summary = rest.next()?;
    // A stack that `traceback.print_stack` or `faulthandler` printed is followed by no name of an exception.
    let name = summary.split(':').next()?;
    let is_name = !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "_.<>".contains(c));
    if !is_name || rest.count() > MOST_LINES_AFTER_EXCEPTION {
        return None;
    }
    Some(Exception { summary: summary.chars().take(LONGEST_SUMMARY).collect(), file, line })
}

/// Reads `  File "/src/cg.py", line 3, in solve`.
fn frame(line: &str) -> Option<(String, u32)> {
    let (path, rest) = line.strip_prefix("  File \"")?.rsplit_once("\", line ")?;
    Some((path.rsplit('/').next()?.to_owned(), rest.split(',').next()?.parse().ok()?))
}

/// Whether Open MPI says in `output` that it has met a fatal error, within a call or elsewhere.
pub fn tells_of_open_mpi_error(output: &[u8]) -> bool {
    memmem::find(output, b"*** An error occurred in ").is_some()
}

/// The fault of the network that an MPI library complains of in `output`.
pub fn connection_fault(output: &[u8]) -> Option<ConnectionFault> {
    let text = String::from_utf8_lossy(output);
    if WRONG_PEER.iter().any(|words| text.contains(words)) {
        return Some(ConnectionFault::WrongPeer);
    }
    for line in text.lines().filter(|line| line.contains(" failed")) {
        if let Some((_, rest)) = BEFORE_ADDRESS.iter().find_map(|words| line.split_once(words))
            && let Some(Ok(peer)) = rest.split([' ', ')']).next().map(str::parse)
        {
            return Some(ConnectionFault::Failed(Some(peer)));
        }
    }
    NO_CONNECTION.iter().any(|words| text.contains(words)).then_some(ConnectionFault::Failed(None))
}

#[cfg(test)]
mod tests {
    use super::*;

    const TRACEBACK: &str = "Traceback (most recent call last):\n  File \"/a/pool.py\", line 30, in <module>\n    \
        work()\n  File \x1b[35m\"/a/pool.py\"\x1b[0m, line 19, in work\n    1 / task\n    ~~^~~~~~\n\
        ZeroDivisionError: division by zero\n";

    #[test]
    fn an_exception_counts_only_at_the_end_of_stderr() {
        let found = exception(TRACEBACK.as_bytes()).unwrap();
        assert_eq!(found.summary, "ZeroDivisionError: division by zero");
        assert_eq!((found.file.as_str(), found.line), ("pool.py", 19));
        assert_eq!(exception(format!("{TRACEBACK}{}", "retrying\n".repeat(6)).as_bytes()), None);
        assert_eq!(exception(b"  File \"a.py\", line 3, in f\n    print_stack()\nstep 4 is done\n"), None);
    }

    #[test]
    fn each_library_has_its_complaint_about_the_network() {
        let refused = Some(ConnectionFault::Failed("10.77.0.3:1024".parse().ok()));
        for (output, fault) in [
            ("  Message:    connect() to 10.77.0.3:1024 failed\n", refused),
            ("sock.c:325  UCX  ERROR connect(fd=21, dest_addr=10.77.0.3:1024) failed: Connection refused", refused),
            ("connpoll(1794): Communication error with rank 1: Try again", Some(ConnectionFault::Failed(None))),
            ("received unexpected process identifier [[1,1],0]", Some(ConnectionFault::WrongPeer)),
            ("connect() to the database failed", None),
        ] {
            assert_eq!(connection_fault(output.as_bytes()), fault, "{output}");
        }
    }
}

//! Skipping a test that cannot run on this machine. The tests of the `link` crate use this file too.

use std::env;
use std::fs::File;
use std::io::Write;

/// Records that this test cannot run here, and why. Under CI, where everything is installed, that is a failure.
/// Call it on the test's own thread, whose name is the test's.
#[track_caller]
pub fn skip(reason: &str) {
    assert!(env::var_os("CI").is_none_or(|value| value.is_empty()), "{reason}");
    let thread = std::thread::current();
    let test = thread.name().expect("only a test's own thread can skip it");
    let written = match env::var_os("RANKRUN_TEST_SKIPS") {
        Some(path) => File::options().append(true).open(path).and_then(|mut list| {
            // One write, so that the lines of tests that run side by side do not mix.
            list.write_all(format!("{test}\t{reason}\n").as_bytes())
        }),
        // The test runner would swallow `eprintln!` of a test that passes.
        None => std::io::stderr().write_all(format!("skipped {test}: {reason}\n").as_bytes()),
    };
    written.expect("record the skip");
}

//! Runs a fuzz target, which is a test with `fuzz` in its name that calls [`run`].
//!
//! An ordinary build tries the target on seeded variations of its samples. The script `tests/fuzz/run` makes an
//! instrumented build, in which libFuzzer drives the same target, guided by coverage.

#[cfg(fuzzing)]
mod libfuzzer;
#[cfg(not(fuzzing))]
mod seeded;

use std::fmt::Debug;
use std::os::unix::fs::FileExt;
use std::path::Path;

/// What a target is fed.
pub struct Input<'a> {
    pub bytes: &'a [u8],
    /// A file with the same bytes.
    pub path: &'a Path,
}

impl Input<'_> {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(self.bytes).into_owned()
    }

    /// The bytes in pieces, as a stream might deliver them.
    pub fn pieces(&self) -> impl Iterator<Item = &[u8]> {
        let length = self.bytes.len();
        self.bytes.chunks(1 + length % 13 + length / 64)
    }
}

/// Feeds `target` the samples, then inputs that are derived from them. The test fails if `target` panics, or if it
/// returns the same result for every input, which shows that the inputs do not reach the parser.
pub fn run<T: Debug>(samples: impl IntoIterator<Item = impl AsRef<[u8]>>, target: impl Fn(Input) -> T) {
    let samples: Vec<_> = samples.into_iter().map(|sample| sample.as_ref().to_vec()).collect();
    let file = tempfile::NamedTempFile::with_prefix("rankrun-fuzz.").expect("make a file");
    let attempt = |bytes: &[u8]| {
        file.as_file().write_all_at(bytes, 0).expect("write the input");
        file.as_file().set_len(bytes.len() as u64).expect("cut the input");
        target(Input { bytes, path: file.path() })
    };
    #[cfg(fuzzing)]
    libfuzzer::run(&samples, &|bytes| drop(attempt(bytes)));
    #[cfg(not(fuzzing))]
    seeded::run(&samples, attempt);
}

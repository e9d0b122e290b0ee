//! A seeded mutation fuzzer that runs as an ordinary test, on stable Rust. docs/limits.md says how to run it longer.
//!
//! It has no view of the code's branches. Instead, an input is bred from when the target's result has a new shape,
//! such as an error that was not seen before.

mod memory;
mod mutate;

use std::collections::HashSet;
use std::fmt::{self, Debug, Write as _};
use std::io::Write as _;
use std::os::unix::fs::FileExt;
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use self::mutate::Breeder;

/// The short pass ends at the first of these.
const SHORT_ROUNDS: u64 = 5000;
const SHORT_TIME: Duration = Duration::from_secs(2);
/// One input that takes this long is a hang. It is generous, since the machine may be busy.
const HANG: Duration = Duration::from_secs(120);
/// An input that allocated more is not bred from, or the run would spend its time on a few large jobs.
const COSTLY: usize = 4 << 20;

/// What a target is fed.
pub struct Input<'a> {
    pub bytes: &'a [u8],
    /// A file with the same bytes. It is left behind when the target fails, even by aborting.
    pub path: &'a Path,
}

impl Input<'_> {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(self.bytes).into_owned()
    }

    /// The bytes as a stream might deliver them.
    pub fn pieces(&self) -> impl Iterator<Item = &[u8]> {
        let length = self.bytes.len();
        self.bytes.chunks(1 + length % 13 + length / 64)
    }
}

/// Feeds `target` the samples, then mutations of them. It must not panic, hang or hold more than 1 GB.
pub fn run<T: Debug>(samples: impl IntoIterator<Item = impl AsRef<[u8]>>, target: impl Fn(Input) -> T) {
    let seconds = setting("RANKRUN_FUZZ_SECONDS");
    let seed = setting("RANKRUN_FUZZ_SEED").unwrap_or_else(|| if seconds.is_some() { fastrand::u64(..) } else { 1 });
    let mut samples: Vec<_> = samples.into_iter().map(|sample| sample.as_ref().to_vec()).collect();
    if let Some(path) = std::env::var_os("RANKRUN_FUZZ_INPUT") {
        samples.insert(0, std::fs::read(path).expect("read RANKRUN_FUZZ_INPUT"));
    }
    let name = std::thread::current().name().unwrap_or_default().replace("::", ".");
    let mut file = tempfile::NamedTempFile::with_prefix(format!("rankrun-{name}.")).expect("make a file");
    let rounds = watch(file.path());
    let mut shapes = HashSet::new();
    // Returns whether the input is worth breeding from.
    let mut attempt = |bytes: &[u8]| {
        file.as_file().write_all_at(bytes, 0).and(file.as_file().set_len(bytes.len() as u64)).expect("save the input");
        rounds.fetch_add(1, Ordering::Relaxed);
        let call = AssertUnwindSafe(|| Shape::of(&target(Input { bytes, path: file.path() })));
        let (Ok(shape), allocated) = memory::limited(|| panic::catch_unwind(call)) else {
            file.disable_cleanup(true);
            let start = bytes[..bytes.len().min(2000)].escape_ascii();
            panic!("seed {seed}: failed on the input in {}: \"{start}\"", file.path().display());
        };
        shapes.insert(shape) && allocated < COSTLY
    };

    samples.iter().for_each(|sample| _ = attempt(sample));
    let mut breeder = Breeder::new(samples, seed);
    let (most, time) = seconds.map_or((SHORT_ROUNDS, SHORT_TIME), |seconds| (u64::MAX, Duration::from_secs(seconds)));
    let started = Instant::now();
    for _ in (0..most).take_while(|_| started.elapsed() < time) {
        let input = breeder.breed();
        if attempt(&input) {
            breeder.keep(input);
        }
    }
    assert!(shapes.len() > 1, "every input gave the same result, so the parser was hardly reached");
    if seconds.is_some() {
        let (rounds, shapes) = (rounds.load(Ordering::Relaxed), shapes.len());
        say(format_args!("{name}: {rounds} inputs, {shapes} shapes of result, seed {seed}"));
    }
}

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("{name} must be a whole number")))
}

/// Aborts the process if the count stands still, for as long as the caller holds it.
fn watch(input: &Path) -> Arc<AtomicU64> {
    let rounds = Arc::new(AtomicU64::new(0));
    let (watched, input) = (Arc::downgrade(&rounds), input.to_owned());
    std::thread::spawn(move || {
        let mut last = None;
        while let now @ Some(_) = watched.upgrade().map(|rounds| rounds.load(Ordering::Relaxed)) {
            if std::mem::replace(&mut last, now) == now {
                say(format_args!("the input in {} hangs its target", input.display()));
                std::process::abort();
            }
            std::thread::sleep(HANG);
        }
    });
    rounds
}

/// Past the test harness, which would hold back what `eprintln!` writes.
fn say(text: fmt::Arguments) {
    let _ = std::io::stderr().write_all(format!("{text}\n").as_bytes());
}

/// The start of a result's debug text, without the numbers and quotations that repeat the input.
#[derive(Default)]
struct Shape {
    text: String,
    quoting: bool,
    escaped: bool,
    read: usize,
}

impl Shape {
    fn of(result: &impl Debug) -> String {
        let mut shape = Self::default();
        let _ = write!(shape, "{result:?}");
        shape.text
    }
}

impl fmt::Write for Shape {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for character in text.chars() {
            self.quoting ^= character == '"' && !self.escaped;
            self.escaped = character == '\\' && !self.escaped;
            self.text.extend((!self.quoting && !character.is_ascii_digit()).then_some(character));
        }
        self.read += text.len();
        if self.text.len() < 400 && self.read < 4000 { Ok(()) } else { Err(fmt::Error) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_planted_overflow_is_found_and_its_input_is_kept() {
        let count = |input: Input| {
            let text = input.text();
            let (first, last) = text.strip_prefix("n[")?.strip_suffix(']')?.split_once('-')?;
            Some(last.parse::<u32>().ok()?.strict_add(1).saturating_sub(first.parse().ok()?))
        };
        let message = *panic::catch_unwind(|| run(["n[1-4]"], count)).unwrap_err().downcast::<String>().unwrap();
        let (path, _) = message.split_once(" in ").unwrap().1.split_once(": ").unwrap();
        assert!(std::fs::read_to_string(path).unwrap().ends_with("4294967295]"), "{message}");
        std::fs::remove_file(path).unwrap();
    }

    #[test]
    fn a_target_cannot_eat_the_machine() {
        let reserve = |bytes| memory::limited(|| Vec::<u8>::new().try_reserve(bytes).is_ok());
        assert_eq!(reserve(1000), (true, 1000));
        assert!(!reserve(2 << 30).0);
    }
}

//! The quick pass of an ordinary test run, which tries the same inputs every time.

use std::fmt::Debug;
use std::panic::{self, AssertUnwindSafe};

use fastrand::Rng;

const VARIATIONS: usize = 500;

/// Separators, text that is not ASCII, and the limits of number types.
const AWKWARD: [&[u8]; 10] =
    [b"", b"\0", b"\n", b" ", b"\"", b"\xff", "é".as_bytes(), b"-1", b"4294967295", b"18446744073709551616"];

pub fn run<T: Debug>(samples: &[Vec<u8>], target: impl Fn(&[u8]) -> T) {
    let mut random = Rng::with_seed(1);
    let variations = (0..VARIATIONS).map(|round| vary(&samples[round % samples.len()], &mut random));
    let (mut first_result, mut results_differ) = (None, false);
    for input in samples.iter().cloned().chain(variations) {
        let Ok(result) = panic::catch_unwind(AssertUnwindSafe(|| target(&input))) else {
            panic!("the target failed on b\"{}\"", input.escape_ascii());
        };
        if !results_differ {
            let result = format!("{result:?}");
            results_differ = *first_result.get_or_insert_with(|| result.clone()) != result;
        }
    }
    assert!(results_differ, "every input gave the same result, so the parser was hardly reached");
}

/// Cuts the sample short, or replaces a few of its bytes.
fn vary(sample: &[u8], random: &mut Rng) -> Vec<u8> {
    let (before, rest) = sample.split_at(random.usize(..=sample.len()));
    let after = &rest[random.usize(..=rest.len().min(3))..];
    match random.u8(..5) {
        0 => before.to_vec(),
        1 => [before, &[random.u8(..)], after].concat(),
        _ => [before, AWKWARD[random.usize(..AWKWARD.len())], after].concat(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[should_panic(expected = r#"failed on b"4294967295""#)]
    fn an_overflow_fails_the_test_and_its_input_is_shown() {
        run(&[b"7".to_vec()], |bytes| Some(str::from_utf8(bytes).ok()?.parse::<u32>().ok()?.strict_add(1)));
    }

    #[test]
    #[should_panic(expected = "same result")]
    fn a_target_that_ignores_its_input_fails() {
        run(&[b"7".to_vec()], |_| 0);
    }
}

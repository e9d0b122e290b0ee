//! Makes new inputs from old ones.

use std::ops::Range;

use fastrand::Rng;

const LONGEST: usize = 200_000;
const MOST_KEPT: usize = 2000;

/// The edges of number types, and what is nearly a number.
const NUMBERS: &str = "0 1 2 00 -1 +1 255 256 65535 65536 2000000000 2147483648 4294967294 4294967295 4294967296 \
                       9999999999 18446744073709551615 18446744073709551616 0.5 1e308 1e-320 nan inf ffffffffffffffff";

/// What trips readers of text, then large numbers as binary formats write them.
#[rustfmt::skip]
const ODDITIES: &[&[u8]] = &[
    b"\0", b"\n", b"\r\n", b"\t", b" ", b"\"", b"'", b"\\", b"%", b"#", b"\xff", "é".as_bytes(), "İ".as_bytes(),
    "\u{a0}".as_bytes(), "\u{feff}".as_bytes(), "😀".as_bytes(),
    b"\xff\xff\xff\xff", b"\xff\xff\xff\x7f", b"\xff\xff\xff\xff\x0f", b"\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01",
];

pub struct Breeder {
    random: Rng,
    /// The samples come first, and are never replaced.
    kept: Vec<Vec<u8>>,
    samples: usize,
}

impl Breeder {
    pub fn new(samples: Vec<Vec<u8>>, seed: u64) -> Self {
        Self { random: Rng::with_seed(seed), samples: samples.len(), kept: samples }
    }

    pub fn keep(&mut self, input: Vec<u8>) {
        if self.kept.len() >= self.samples + MOST_KEPT {
            self.kept.swap_remove(self.random.usize(self.samples..self.kept.len()));
        }
        self.kept.push(input);
    }

    pub fn breed(&mut self) -> Vec<u8> {
        let mut input = self.parent();
        for _ in 0..1 << self.random.u32(..3) {
            let (place, replacement) = self.change(&input);
            input.splice(place, replacement);
            input.truncate(LONGEST);
        }
        input
    }

    /// Half are samples, since most of what is kept is broken early on and hides what follows.
    fn parent(&mut self) -> Vec<u8> {
        let among = if self.random.bool() { self.samples } else { self.kept.len() };
        self.kept[self.random.usize(..among)].clone()
    }

    fn change(&mut self, input: &[u8]) -> (Range<usize>, Vec<u8>) {
        let at = self.random.usize(..=input.len());
        let (before, one) = (at..at, at..input.len().min(at + 1));
        match self.random.u32(..20) {
            0 => (at..input.len(), Vec::new()),
            1..3 => (one, vec![self.random.u8(..)]),
            3..5 => (one.clone(), input[one].iter().map(|byte| byte ^ 1 << self.random.u32(..8)).collect()),
            5..7 => (self.part(input), Vec::new()),
            7..10 => {
                let oddity = self.random.choice(ODDITIES).unwrap_or(&ODDITIES[0]).to_vec();
                let over = at..input.len().min(at + oddity.len());
                (self.random.choice([before, one, over]).unwrap_or_default(), oddity)
            }
            10..13 => {
                let digit = input[at..].iter().position(u8::is_ascii_digit).map_or(at, |found| at + found);
                let numbers: Vec<_> = NUMBERS.split_whitespace().collect();
                (stretch(input, digit, u8::is_ascii_digit), self.random.choice(numbers).unwrap_or_default().into())
            }
            13 => {
                let part = self.part(input);
                let times = if self.random.u32(..30) == 0 { 10_000 } else { self.random.usize(2..6) };
                (part.clone(), input[part.clone()].repeat(times.min(LONGEST / part.len().max(1))))
            }
            kind => {
                let other = self.parent();
                (if kind < 17 { self.part(input) } else { before }, other[self.part(&other)].to_vec())
            }
        }
    }

    /// A few bytes, a name, a word or a line.
    fn part(&mut self, input: &[u8]) -> Range<usize> {
        let at = self.random.usize(..=input.len());
        let with_end = |part: Range<usize>| part.start..input.len().min(part.end + 1);
        match self.random.u32(..5) {
            0 => at..input.len().min(at + 1),
            1 => at..input.len().min(at + self.random.usize(2..24)),
            2 => stretch(input, at, u8::is_ascii_alphanumeric),
            3 => with_end(stretch(input, at, |byte| !b" \n,;".contains(byte))),
            _ => with_end(stretch(input, at, |&byte| byte != b'\n')),
        }
    }
}

/// The bytes around `at` that `belong`.
fn stretch(input: &[u8], at: usize, belong: impl Fn(&u8) -> bool) -> Range<usize> {
    let before = input[..at].iter().rev().take_while(|byte| belong(byte)).count();
    at - before..at + input[at..].iter().take_while(|byte| belong(byte)).count()
}

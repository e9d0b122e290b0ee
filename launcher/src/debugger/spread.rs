//! Sums up a number that differs on many ranks.

use std::cmp::Ordering;

use rankrun_pmi::Process;
use rankrun_protocol::Ranks;

/// So few different values are read at a glance.
const FEW: usize = 4;

#[derive(Clone, Debug, PartialEq)]
pub struct Spread {
    /// Those whose value is a number, or NaN.
    pub ranks: Ranks,
    /// How many different values they have. All NaNs count as one.
    pub distinct: usize,
    pub least: Extreme,
    pub greatest: Extreme,
    pub nan: Ranks,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Extreme {
    /// As the first of these ranks has printed it.
    pub text: String,
    pub ranks: Ranks,
}

/// Large integers that are equal as floating-point numbers are told apart by their exact value.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
struct Number(f64, i128);

impl Spread {
    /// Takes values as gdb or Python prints them, and ignores those that are no numbers. `None` if few differ.
    pub fn of<'a>(values: impl IntoIterator<Item = (Process, &'a str)>) -> Option<Self> {
        let (mut numbers, mut ranks, mut nan) = (Vec::new(), Ranks::default(), Ranks::default());
        for (process, text) in values {
            let Some(number) = Number::parse(text) else { continue };
            ranks.insert(process);
            if number.0.is_nan() {
                nan.insert(process);
            } else {
                numbers.push((number, process, text));
            }
        }
        numbers.sort_by(|one, other| one.0.partial_cmp(&other.0).unwrap_or(Ordering::Equal));
        let equals: Vec<_> = numbers.chunk_by(|one, next| one.0 == next.0).collect();
        let distinct = equals.len() + usize::from(!nan.is_empty());
        let extreme = |equal: &[(Number, Process, &str)]| Extreme {
            text: equal[0].2.into(),
            ranks: equal.iter().map(|&(_, process, _)| process).collect(),
        };
        let (least, greatest) = (extreme(equals.first()?), extreme(equals.last()?));
        (distinct > FEW).then_some(Self { ranks, distinct, least, greatest, nan })
    }
}

impl Number {
    fn parse(text: &str) -> Option<Self> {
        // gdb prints a NaN with its payload, as in `-nan(0x8000000000000)`.
        let is_nan = text.trim_start_matches('-').starts_with("nan(0x");
        let float = if is_nan { f64::NAN } else { text.parse().ok()? };
        Some(Self(float, text.parse().unwrap_or(float as i128)))
    }
}

#[cfg(test)]
mod tests {
    use rankrun_pmi::{Rank, WorldId};

    use super::*;

    fn spread(values: &str) -> Option<String> {
        let values =
            values.split(' ').zip(0..).map(|(text, rank)| (Process { world: WorldId(0), rank: Rank(rank) }, text));
        let Spread { ranks, distinct, least, greatest, nan } = Spread::of(values)?;
        Some(format!(
            "{ranks}: {distinct}, {}@{} {}@{}, nan@{nan}",
            least.text, least.ranks, greatest.text, greatest.ranks
        ))
    }

    #[test]
    fn numbers_compare_by_value_and_a_nan_is_no_extreme() {
        let values = "9 10 -nan(0x8000000000000) -1e-05 <optimized> 10.0 nan 0 -0 2.5";
        assert_eq!(spread(values).unwrap(), "0-3,5-9: 6, -1e-05@3 10@1,5, nan@2,6");
        assert_eq!(spread("inf -inf 1 2 3").unwrap(), "0-4: 5, -inf@1 inf@0, nan@");
    }

    #[test]
    fn integers_keep_all_their_bits() {
        let summary = spread("1 2 3 18446744073709551615 18446744073709551614").unwrap();
        assert_eq!(summary, "0-4: 5, 1@0 18446744073709551615@3, nan@");
    }

    #[test]
    fn a_few_values_and_other_answers_have_no_summary() {
        for values in ["1 2 3 4 4 4", "0x1 0x2 0x3 0x4 0x5", "nan nan nan nan nan", ""] {
            assert_eq!(spread(values), None, "{values}");
        }
    }
}

//! Host ranges such as `n[08-10,12]`, in Slurm's syntax and in both directions.

use std::collections::HashMap;

use rankrun_pmi::{NodeId, NodeSet};

/// The most names that one list may hold.
pub const MAX_HOSTS: usize = 1 << 20;
/// The longest name that DNS allows.
const MAX_NAME: usize = 255;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum RangeError {
    #[error("a [ has no ] after it")]
    Unclosed,
    #[error("{0:?} is not a range of numbers; write one like n[01-16,20]")]
    NotARange(String),
    #[error("that is more than the limit of {MAX_HOSTS} hosts")]
    TooMany,
    #[error("a host name is longer than {MAX_NAME} bytes")]
    TooLong,
}

/// The names as a short list for a report: `n1`, `n2`, `n3` and `gpu` give `n[1-3],gpu`.
/// Repeats are dropped, and names that fold together stand where the first of them stood.
pub fn fold(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let names: Vec<_> = names.into_iter().collect();
    let mut families: Vec<(Family, Vec<NodeId>)> = Vec::new();
    let mut places = HashMap::new();
    for name in &names {
        let (mut family, number) = Family::of(name.as_ref());
        // `n10` has no leading zero, yet it continues `n09`.
        if !family.padded && places.contains_key(&Family { padded: true, ..family }) {
            family.padded = true;
        } else if !family.padded && family.digits > 0 {
            family.digits = 1;
        }
        let place = *places.entry(family).or_insert(families.len());
        if place == families.len() {
            families.push((family, Vec::new()));
        }
        families[place].1.push(NodeId(number));
    }
    let folded = families.into_iter().map(|(family, numbers)| family.write(&numbers.into_iter().collect()));
    folded.collect::<Vec<_>>().join(",")
}

/// Names that differ only in their last number.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Family<'a> {
    before: &'a str,
    after: &'a str,
    /// 0 for a name without a number.
    digits: usize,
    padded: bool,
}

impl<'a> Family<'a> {
    fn of(name: &'a str) -> (Self, u32) {
        let numbered = name.trim_end_matches(|c: char| !c.is_ascii_digit());
        let before = numbered.trim_end_matches(|c: char| c.is_ascii_digit());
        let (digits, after) = (&numbered[before.len()..], &name[numbered.len()..]);
        match digits.parse() {
            // Brackets in an IPv6 address would read as its quoting.
            Ok(number) if number < u32::MAX && !name.contains(':') => {
                let padded = digits.len() > 1 && digits.starts_with('0');
                (Self { before, after, digits: digits.len(), padded }, number)
            }
            _ => (Self { before: name, after: "", digits: 0, padded: false }, 0),
        }
    }

    fn write(self, numbers: &NodeSet) -> String {
        let Self { before, after, digits, .. } = self;
        let ranges = numbers.ranges().map(|range| match range.len() {
            1 => format!("{:0digits$}", range.start),
            _ => format!("{:0digits$}-{:0digits$}", range.start, range.end - 1),
        });
        let ranges = ranges.collect::<Vec<_>>().join(",");
        match numbers.len() {
            _ if digits == 0 => before.to_owned(),
            1 => format!("{before}{ranges}{after}"),
            _ => format!("{before}[{ranges}]{after}"),
        }
    }
}

/// The items of a list, cut at the commas that are outside brackets. Empty ones are dropped.
pub fn split(list: &str) -> impl Iterator<Item = &str> {
    let mut inside = false;
    let items = list.split(move |c| {
        inside = (inside || c == '[') && c != ']';
        c == ',' && !inside
    });
    items.map(str::trim).filter(|item| !item.is_empty())
}

/// The names that one item stands for, in order and with repeats, which matter for placement.
pub fn expand(mut pattern: &str) -> Result<Vec<String>, RangeError> {
    let mut names = vec![String::new()];
    while let Some((before, rest)) = pattern.split_once('[') {
        let (ranges, after) = rest.split_once(']').ok_or(RangeError::Unclosed)?;
        let numbers = numbers(ranges, MAX_HOSTS / names.len())?;
        if names[0].len() + before.len() > MAX_NAME {
            return Err(RangeError::TooLong);
        }
        names = names.iter().flat_map(|name| numbers.iter().map(move |n| format!("{name}{before}{n}"))).collect();
        pattern = after;
    }
    if names.iter().any(|name| name.len() + pattern.len() > MAX_NAME) {
        return Err(RangeError::TooLong);
    }
    Ok(names.into_iter().map(|name| name + pattern).collect())
}

/// What stands between brackets, each number padded like the start of its range.
fn numbers(ranges: &str, room: usize) -> Result<Vec<String>, RangeError> {
    let mut numbers = Vec::new();
    for range in ranges.split(',').map(str::trim) {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let number = |text: &str| text.parse::<u64>().ok().filter(|_| text.len() <= 20 && !text.starts_with('+'));
        let bounds = number(first).zip(number(last)).filter(|(low, high)| low <= high);
        let (low, high) = bounds.ok_or_else(|| RangeError::NotARange(range.to_owned()))?;
        if high - low >= (room - numbers.len()) as u64 {
            return Err(RangeError::TooMany);
        }
        let width = first.len();
        numbers.extend((low..=high).map(|number| format!("{number:0width$}")));
    }
    Ok(numbers)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn names(list: &str) -> Vec<String> {
        split(list).flat_map(|item| expand(item).unwrap()).collect()
    }

    #[test]
    fn ranges_keep_padding_order_and_repeats() {
        assert_eq!(names("n[08-10,12],m1,,n08").join(" "), "n08 n09 n10 n12 m1 n08");
        assert_eq!(names("r[1-2]n[9-10].ib").join(" "), "r1n9.ib r1n10.ib r2n9.ib r2n10.ib");
    }

    #[test]
    fn bad_and_huge_ranges_are_refused() {
        assert_eq!(expand("n[1-2"), Err(RangeError::Unclosed));
        assert_eq!(expand("n[3-1]"), Err(RangeError::NotARange("3-1".into())));
        assert_eq!(expand("n[1-9999999999]"), Err(RangeError::TooMany));
        assert_eq!(expand("r[1-2000]n[1-2000]"), Err(RangeError::TooMany));
        assert_eq!(expand(&"n[1]".repeat(200)), Err(RangeError::TooLong));
    }

    #[test]
    fn names_fold_by_their_last_number() {
        assert_eq!(fold(["n3", "gpu", "n1", "n2", "n10", "n2"]), "n[1-3,10],gpu");
        assert_eq!(fold(["n08", "n09", "n10", "a1.ib", "a2.ib", "b7", "::1", "::2"]), "n[08-10],a[1-2].ib,b7,::1,::2");
    }

    #[test]
    fn folding_loses_no_name() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..300 {
            let mut name =
                || format!("{}{:02$}", ["n", "r1n"][random.usize(..2)], random.u32(..120), random.usize(..4));
            let given: Vec<_> = (0..20).map(|_| name()).collect();
            assert_eq!(BTreeSet::from_iter(names(&fold(&given))), BTreeSet::from_iter(given));
        }
    }
}

//! Keys and values, sorted, in one buffer that is searched in place.
//!
//! So a node needs no index of its own, however large the job. The layout is the number of
//! entries, the end of each key and each value, then the keys and values. Numbers are 32-bit
//! little-endian. Tables come from peers, so a damaged one reads as one with entries missing.

use bytes::{BufMut, Bytes};

pub(crate) type Entry<'a> = (&'a [u8], &'a [u8]);

const NUMBER: usize = size_of::<u32>();

#[derive(Clone, Copy)]
pub(crate) struct Table<'a> {
    ends: &'a [[u8; NUMBER]],
    text: &'a [u8],
}

impl<'a> Table<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        let parts = bytes.split_first_chunk().and_then(|(count, rest)| {
            rest.split_at_checked((u32::from_le_bytes(*count) as usize).checked_mul(2 * NUMBER)?)
        });
        let (ends, text) = parts.unwrap_or_default();
        Self { ends: ends.as_chunks().0, text }
    }

    pub fn get(self, key: &[u8]) -> Option<&'a [u8]> {
        let (found, value) = self.entry(self.floor(key)?);
        (found == key).then_some(value)
    }

    /// The index of the last entry whose key is not after `key`.
    pub fn floor(self, key: &[u8]) -> Option<usize> {
        let (mut low, mut high) = (0, self.ends.len() / 2);
        while low < high {
            let middle = low.midpoint(high);
            if self.string(2 * middle) <= key {
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        low.checked_sub(1)
    }

    pub fn entries(self) -> impl Iterator<Item = Entry<'a>> {
        (0..self.ends.len() / 2).map(move |index| self.entry(index))
    }

    fn entry(self, index: usize) -> Entry<'a> {
        (self.string(2 * index), self.string(2 * index + 1))
    }

    fn string(self, index: usize) -> &'a [u8] {
        let end = |index: usize| u32::from_le_bytes(self.ends[index]) as usize;
        self.text.get(index.checked_sub(1).map_or(0, end)..end(index)).unwrap_or_default()
    }
}

/// The bytes that `entry` takes in a table.
pub(crate) fn size_of_entry(entry: &Entry<'_>) -> usize {
    2 * NUMBER + entry.0.len() + entry.1.len()
}

/// Encodes entries whose keys are sorted and distinct. No entries make no bytes.
pub(crate) fn encode(entries: &[Entry<'_>]) -> Bytes {
    if entries.is_empty() {
        return Bytes::new();
    }
    let strings = || entries.iter().flat_map(|&(key, value)| [key, value]);
    let mut bytes = Vec::with_capacity(NUMBER + entries.iter().map(size_of_entry).sum::<usize>());
    bytes.put_u32_le(entries.len() as u32);
    let mut end = 0;
    for string in strings() {
        end += string.len();
        bytes.put_u32_le(end as u32);
    }
    for string in strings() {
        bytes.put_slice(string);
    }
    bytes.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_what_was_encoded() {
        let bytes = encode(&[(b"", b"0"), (b"b", b""), (b"d", b"x=y")]);
        let table = Table::new(&bytes);
        let found = ["", "a", "b", "d", "e"].map(|key| table.get(key.as_bytes()));
        assert_eq!(found, [Some(&b"0"[..]), None, Some(b""), Some(b"x=y"), None]);
    }

    #[test]
    fn a_table_cut_short_yields_no_wrong_value() {
        let bytes = encode(&[(b"a", b"1"), (b"b", b"22")]);
        for length in 0..bytes.len() {
            assert_eq!(Table::new(&bytes[..length]).get(b"b").unwrap_or_default(), b"");
        }
    }
}

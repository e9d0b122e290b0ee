//! What is known of a few datatypes beyond their patterns, and is too rarely needed to travel with each operation.

const MOST: usize = 256;

pub struct Shapes {
    /// A mixed pattern, and the basic pattern and size in bytes of what it begins with.
    beginnings: List<(u64, u64, u64)>,
    /// The size of a vector's blocks and the distance from each to the next, in bytes.
    layouts: List<(u64, u64)>,
}

struct List<T> {
    length: usize,
    items: [T; MOST],
}

impl Shapes {
    pub fn add_beginning(&mut self, mixed: u64, basic: u64, bytes: u64) {
        self.beginnings.add((mixed, basic, bytes));
    }

    /// The pattern of the first `bytes` of a mixed one, if they are all of one basic type.
    #[cold]
    pub fn beginning(&self, mixed: u64, bytes: u64) -> Option<u64> {
        self.beginnings.iter().find(|known| known.0 == mixed && bytes <= known.2).map(|known| known.1)
    }

    /// Returns the value for [`Amount::layout`](super::Amount::layout).
    pub fn add_layout(&mut self, block: u64, stride: u64) -> u16 {
        self.layouts.add((block, stride)).map_or(0, |index| index as u16 + 1)
    }

    pub fn layout(&self, layout: u16) -> Option<(u64, u64)> {
        self.layouts.items.get(usize::from(layout).checked_sub(1)?).copied()
    }
}

impl<T: Copy + PartialEq> List<T> {
    fn iter(&self) -> impl Iterator<Item = &T> {
        self.items.iter().take(self.length)
    }

    /// `None` if the list is full.
    fn add(&mut self, item: T) -> Option<usize> {
        let index = self.iter().position(|known| *known == item).unwrap_or(self.length);
        *self.items.get_mut(index)? = item;
        self.length = self.length.max(index + 1);
        Some(index)
    }
}

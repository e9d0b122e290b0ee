//! Hashing, and the rank's private ways to find and reuse the entries of its tables. All begin as zeros.

const BUCKETS: usize = 4096;

/// Spreads each bit of `value` over the whole result.
#[inline(always)]
pub fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ value >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93);
    let value = (value ^ value >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93);
    value ^ value >> 32
}

/// A hash of the values in their order.
#[inline(always)]
pub fn hash<const N: usize>(values: [u64; N]) -> u64 {
    values.into_iter().fold(0, |hash, value| mix(hash ^ value))
}

/// From keys to the numbers below `N`. A key may have several, and each number has one key at most.
pub struct Index<const N: usize> {
    /// Here and in `next`, numbers are stored one higher, so that zero ends a chain.
    heads: [u32; BUCKETS],
    entries: [Entry; N],
}

#[derive(Clone, Copy)]
struct Entry {
    key: u64,
    next: u32,
}

impl<const N: usize> Index<N> {
    /// The latest comes first.
    #[inline(always)]
    pub fn all(&self, key: u64) -> impl Iterator<Item = u32> {
        self.along(self.heads[bucket(key)], key)
    }

    #[inline(always)]
    pub fn find(&self, key: u64) -> Option<u32> {
        self.all(key).next()
    }

    /// The number that had the key of `number` before it.
    #[inline(always)]
    pub fn earlier(&self, number: u32) -> Option<u32> {
        let Entry { key, next } = self.entries[number as usize % N];
        self.along(next, key).next()
    }

    #[inline(always)]
    pub fn insert(&mut self, key: u64, number: u32) {
        let next = core::mem::replace(&mut self.heads[bucket(key)], number + 1);
        self.entries[number as usize % N] = Entry { key, next };
    }

    /// Returns whether the number was there.
    #[inline(always)]
    pub fn remove(&mut self, number: u32) -> bool {
        let Entry { key, next } = self.entries[number as usize % N];
        let mut link = &mut self.heads[bucket(key)];
        while *link != 0 && *link != number + 1 {
            let before = *link as usize - 1;
            link = &mut self.entries[before % N].next;
        }
        let was_there = *link != 0;
        if was_there {
            *link = next;
        }
        was_there
    }

    #[inline(always)]
    fn along(&self, mut link: u32, key: u64) -> impl Iterator<Item = u32> {
        core::iter::from_fn(move || {
            loop {
                let number = link.checked_sub(1)?;
                let entry = &self.entries[number as usize % N];
                link = entry.next;
                if entry.key == key {
                    return Some(number);
                }
            }
        })
    }
}

#[inline(always)]
fn bucket(key: u64) -> usize {
    (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - BUCKETS.ilog2())) as usize
}

/// Gives out the numbers below `N`. The last one to come back goes out first, since its entry is still in the cache.
pub struct Pool<const N: usize> {
    used: u32,
    free_count: u32,
    free: [u32; N],
}

impl<const N: usize> Pool<N> {
    #[inline(always)]
    pub fn take(&mut self) -> Option<u32> {
        if self.free_count > 0 {
            self.free_count -= 1;
            return Some(self.free[self.free_count as usize % N]);
        }
        let number = Some(self.used).filter(|&used| (used as usize) < N)?;
        self.used += 1;
        Some(number)
    }

    #[inline(always)]
    pub fn give_back(&mut self, number: u32) {
        self.free[self.free_count as usize % N] = number;
        self.free_count += 1;
    }
}

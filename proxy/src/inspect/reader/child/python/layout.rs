//! Where CPython keeps the fields that we read.
//!
//! Up to 3.12 the offsets come from each version's headers. Since 3.13 the interpreter has a table of them,
//! `_Py_DebugOffsets`. That table has no names, and every version so far has put new entries in its middle. But it
//! is made of groups, one for each structure, which begin with the structure's size and have kept their first
//! entries. So each group is found by what its entries must satisfy, and no version number is needed.

use super::lines::Lines;

const COOKIE: u64 = u64::from_le_bytes(*b"xdebugpy");
/// More entries than the table has.
pub const TABLE_LENGTH: usize = 384;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    /// The size of what every object begins with. Its last word is the object's type.
    pub header: u64,
    /// From `_PyRuntime` to the first interpreter, and on to its newest thread.
    pub to_threads: [u64; 2],
    pub next_thread: u64,
    /// One of these fields of a thread is its id in the kernel. Before 3.11 none is.
    pub thread_id: Vec<u64>,
    /// From a thread to its innermost frame.
    pub to_frame: Vec<u64>,
    /// In a frame: its caller, its code, and its position there.
    pub frame: [u64; 3],
    /// In a frame: its global variables, and the first of its own.
    pub variables: [u64; 2],
    /// In a code object: its file, its name, its first line, and its table of lines.
    pub code: [u64; 4],
    /// In a code object: the tuples that name a frame's own variables, one after another.
    pub names: Vec<u64>,
    /// In a code object of a free-threaded build: the copies of its instructions that other threads run.
    pub copies: Option<u64>,
    pub lines: Lines,
    /// In a string: its flags, and where its characters begin if they are ASCII and if not.
    pub text: [u64; 3],
    /// Since 3.11, a dictionary's keys have a shorter header.
    pub has_compact_keys: bool,
    /// Since 3.12, an integer's sign is in the low bits of its length.
    pub has_tagged_integers: bool,
}

impl Layout {
    #[rustfmt::skip]
    pub fn before_table(minor: u8) -> Option<Self> {
        let (to_threads, to_frame, frame, variables, code, lines): (_, &[u64], _, _, _, _) = match minor {
            9  => ([32, 8],  &[24],    [24, 32, 104], [48, 360], [104, 112, 40, 120], Lines::Steps),
            10 => ([32, 8],  &[24],    [24, 32, 96],  [48, 352], [104, 112, 40, 120], Lines::Lengths),
            11 => ([40, 16], &[56, 8], [48, 32, 56],  [8, 72],   [112, 120, 72, 136], Lines::Locations(184)),
            12 => ([40, 72], &[56, 0], [8, 0, 56],    [24, 72],  [112, 120, 68, 136], Lines::Locations(192)),
            _ => return None,
        };
        Some(Self {
            header: 16, to_threads, next_thread: 8, to_frame: to_frame.into(), frame, variables, code, lines,
            thread_id: match minor { 11 => vec![160], 12 => vec![144], _ => Vec::new() },
            names: if minor < 11 { vec![72, 88, 80] } else { vec![96] },
            copies: None,
            text: if minor < 12 { [32, 48, 72] } else { [32, 40, 56] },
            has_compact_keys: minor >= 11,
            has_tagged_integers: minor >= 12,
        })
    }

    /// `table` is what `_PyRuntime` begins with.
    pub fn from_table(table: &[u64]) -> Option<Self> {
        let &[COOKIE, _version, free_threaded, _, _, interpreters, _, _, _, threads, ref rest @ ..] = table else {
            return None;
        };
        let ([thread_size, _, next_thread, _, current_frame], after_thread) =
            group(rest, |[size, previous, next, interpreter, frame]| {
                are_pointers(&[previous, next, interpreter, frame], size) && next == previous + 8
            })?;
        // A frame ends in an array, which counts as one word.
        let ([_, caller, executable, position, locals], after_frame) =
            group(after_thread, |[size, caller, executable, position, locals]| {
                are_pointers(&[caller, executable, position, locals], size) && locals + 8 == size
            })?;
        let ([_, file, name, _, line_table, first_line, _, names, _, instructions], after_code) =
            group(after_frame, |[size, file, name, qualified, line_table, _, _, names, kinds, instructions]| {
                are_pointers(&[file, name, qualified, line_table, names, kinds, instructions], size)
                    && instructions + 8 == size
            })?;
        // The group of objects has only their size and the place of their type, which is too little to find it by.
        let is_header = |size: u64| after_code.windows(2).any(|pair| pair == [size, size.wrapping_sub(8)]);
        // A string has its length, its hash and its flags, and then its characters or three more words.
        let ([_, flags, header, ascii], _) = group(after_code, |[size, flags, length, ascii]| {
            are_pointers(&[length, flags, ascii], size)
                && (flags, ascii, size) == (length + 16, length + 24, length + 48)
                && length > 0
                && is_header(length)
        })?;
        let rest_of_thread = &after_thread[..after_thread.len() - after_frame.len() - 5];
        Some(Self {
            header,
            to_threads: [interpreters, threads],
            next_thread,
            thread_id: rest_of_thread.iter().copied().filter(|&offset| offset < thread_size).collect(),
            to_frame: vec![current_frame],
            frame: [caller, executable, position],
            // The table lacks the global variables. They are shown only if a dictionary is there.
            variables: [24, locals],
            code: [file, name, first_line, line_table],
            names: vec![names],
            copies: after_code.first().copied().filter(|&copies| free_threaded == 1 && copies > header),
            lines: Lines::Locations(instructions),
            text: [flags, ascii, ascii + 16],
            has_compact_keys: true,
            has_tagged_integers: true,
        })
    }
}

/// The first `N` entries in a row that fit, and the entries after them.
fn group<const N: usize>(entries: &[u64], fits: impl Fn([u64; N]) -> bool) -> Option<([u64; N], &[u64])> {
    (0..entries.len()).find_map(|start| {
        let (group, rest) = entries[start..].split_first_chunk()?;
        fits(*group).then_some((*group, rest))
    })
}

/// Whether these can be the offsets of different pointers in a structure of this size.
fn are_pointers(offsets: &[u64], size: u64) -> bool {
    let is_pointer =
        |(index, offset): (usize, &u64)| offset % 8 == 0 && *offset < size && !offsets[..index].contains(offset);
    size < 1 << 16 && offsets.iter().enumerate().all(is_pointer)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The groups of CPython 3.15.1 for x86-64, as far as that of strings.
    const GROUPS: &[&[u64]] = &[
        &[COOKIE, 0x030f01f0, 0],
        &[346568, 912, 936],
        &[226240, 7272, 7264, 7336, 7352, 7400, 7592, 7576, 7584, 16, 7736, 0, 7752, 7744, 7944, 0],
        &[888, 0, 8, 16, 72, 80, 88, 96, 176, 184, 256, 32, 36, 40, 136, 288, 0],
        &[88, 8, 0, 56, 80, 74, 64, 0],
        &[216, 112, 120, 128, 136, 68, 52, 96, 104, 208, 0],
        &[16, 8],
        &[424, 24, 88, 168, 32, 288],
        &[944, 888],
        &[40, 32, 16],
        &[40, 24, 16],
        &[200, 24, 40, 32],
        &[48, 32, 40],
        &[24, 16],
        &[32, 16, 24],
        &[40, 16, 32],
        &[64, 32, 16, 40, 56],
    ];

    #[test]
    fn a_later_version_may_add_entries_to_any_group() {
        let today = Layout::from_table(&GROUPS.concat()).unwrap();
        assert_eq!((today.frame, today.code, today.text), ([8, 0, 56], [112, 120, 68, 136], [32, 40, 56]));
        assert!(today.thread_id.contains(&184));
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..500 {
            let mut groups: Vec<_> = GROUPS.iter().map(|group| group.to_vec()).collect();
            let grown = &mut groups[random.usize(2..GROUPS.len())];
            let unlisted: Vec<_> = (0..grown[0].min(4096)).step_by(8).filter(|it| !grown.contains(it)).collect();
            grown.extend(random.choice(unlisted));
            let later = Layout::from_table(&groups.concat()).unwrap_or_else(|| panic!("{groups:?}"));
            assert_eq!(Layout { thread_id: today.thread_id.clone(), ..later }, today, "{groups:?}");
        }
    }

    #[test]
    fn fuzz_table() {
        let sample: Vec<u8> = GROUPS.concat().into_iter().flat_map(u64::to_le_bytes).collect();
        rankrun_fuzz::run([sample], |input| {
            Layout::from_table(&input.bytes.as_chunks().0.iter().map(|&it| u64::from_le_bytes(it)).collect::<Vec<_>>())
        });
    }
}

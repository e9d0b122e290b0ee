//! From the position of an instruction to its line, by the table that each code object has.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lines {
    /// 3.9: a position counts bytes; the table has the steps from one line's start to the next.
    Steps,
    /// 3.10: a position counts instructions; the table has the length of each line.
    Lengths,
    /// Since 3.11: a position points at an instruction, which begin this far into the code object.
    Locations(u64),
}

impl Lines {
    /// How many lines after its function's first the instruction at byte `offset` is.
    pub fn after_first(self, table: &[u8], offset: i64) -> Option<i64> {
        let (mut end, mut line) = (0, 0);
        if let Self::Locations(_) = self {
            // An entry's first byte alone has the top bit set.
            for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
                line += match (entry[0] >> 3) & 15 {
                    kind @ 10..=12 => i64::from(kind - 10),
                    13 | 14 => signed_varint(&entry[1..]),
                    _ => 0,
                };
                end += 2 * (i64::from(entry[0] & 7) + 1);
                if offset < end {
                    return Some(line);
                }
            }
            return None;
        }
        for &[bytes, lines] in table.as_chunks().0 {
            end += i64::from(bytes);
            let step = i64::from(lines as i8);
            match self {
                Self::Steps if offset < end => break,
                Self::Lengths if step == -128 => {}
                _ => line += step,
            }
            if offset < end {
                break;
            }
        }
        Some(line)
    }
}

/// Six bits a byte, least first, while the seventh is set; the lowest bit of all is the sign.
fn signed_varint(bytes: &[u8]) -> i64 {
    let length = bytes.iter().position(|byte| byte & 64 == 0).map_or(0, |last| last + 1).min(6);
    let value = bytes[..length].iter().rfold(0, |value, byte| (value << 6) | i64::from(byte & 63));
    if value & 1 == 1 { -(value >> 1) } else { value >> 1 }
}

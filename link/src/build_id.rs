//! The identity of the running binary. Peers compare it, so an edited binary never meets a stale one.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use data_encoding::HEXLOWER;
use ring::digest::{SHA256, digest};

const NT_GNU_BUILD_ID: usize = 3;

/// The GNU build id in hexadecimal, read from memory. A binary that was linked without one is hashed.
pub fn build_id() -> &'static str {
    static ID: OnceLock<String> = OnceLock::new();
    ID.get_or_init(|| {
        let mut id: Option<String> = None;
        // SAFETY: `visit` treats its last argument as this `Option<String>`, which outlives the call.
        unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut id).cast()) };
        id.unwrap_or_else(|| {
            let binary = std::fs::read("/proc/self/exe").unwrap_or_default();
            HEXLOWER.encode(&digest(&SHA256, &binary).as_ref()[..20])
        })
    })
}

/// Looks at the first object only, which is the program.
unsafe extern "C" fn visit(info: *mut libc::dl_phdr_info, _: usize, id: *mut c_void) -> c_int {
    // SAFETY: the loader passes a valid description, and `build_id` a valid place for the result.
    let (info, id) = unsafe { (&*info, &mut *id.cast::<Option<String>>()) };
    // SAFETY: the loader's description holds the address and the number of the program headers.
    let headers = unsafe { std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) };
    *id = headers.iter().filter(|header| header.p_type == libc::PT_NOTE).find_map(|header| {
        let start = info.dlpi_addr.wrapping_add(header.p_vaddr) as *const u8;
        // SAFETY: note segments lie within a read-only mapping that lasts as long as the program.
        let notes = unsafe { std::slice::from_raw_parts(start, header.p_memsz as usize) };
        find_note(notes, (header.p_align as usize).max(4)).map(|id| HEXLOWER.encode(id))
    });
    1
}

fn find_note(mut notes: &[u8], align: usize) -> Option<&[u8]> {
    loop {
        let word = |index: usize| Some(u32::from_ne_bytes(*notes.get(index * 4..)?.first_chunk()?) as usize);
        let (name_end, length, kind) = (12 + word(0)?, word(1)?, word(2)?);
        let start = name_end.next_multiple_of(align);
        if kind == NT_GNU_BUILD_ID && notes.get(12..name_end)? == b"GNU\0" {
            return notes.get(start..start + length);
        }
        notes = notes.get((start + length).next_multiple_of(align)..)?;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn note(kind: u32, body: &[u8]) -> Vec<u8> {
        [&4u32.to_ne_bytes()[..], &(body.len() as u32).to_ne_bytes(), &kind.to_ne_bytes(), b"GNU\0", body].concat()
    }

    #[test]
    fn finds_the_id_among_other_notes() {
        let notes = [note(1, b"abi-"), note(3, b"identity")].concat();
        assert_eq!(find_note(&notes, 4), Some(&b"identity"[..]));
        assert_eq!(find_note(&notes[..notes.len() - 1], 4), None);
    }

    #[test]
    fn the_id_is_the_one_in_the_file() {
        let id = HEXLOWER.decode(build_id().as_bytes()).unwrap();
        let binary = std::fs::read("/proc/self/exe").unwrap();
        assert!(memchr::memmem::find(&binary, &note(3, &id)).is_some());
    }
}

//! The file in a rank's memory that holds the library, and after it the memory that rank and proxy share.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::num::NonZeroUsize;
use std::ops::Deref;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU8, Ordering};

use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use nix::sys::resource::{Resource, getrlimit};
use rankrun_inrank::calls::{RECORDS_OFFSET, Records};
use rankrun_inrank::{IMAGE, OBSERVING_IMAGE, Shared, VariableList};
use rankrun_protocol::Pid;

use super::Request;
use crate::sys::proc::{self, Status};

/// Our mapping of one rank's [`Shared`].
pub struct SharedMemory {
    shared: Mapped,
    /// Only for a rank whose calls are observed.
    pub records: Option<SharedRecords>,
}

/// Our mapping of one rank's [`Records`].
pub struct SharedRecords(Mapped);

struct Mapped {
    address: NonNull<c_void>,
    size: usize,
}

impl SharedMemory {
    pub fn set_yields(&self, yields: bool) {
        // SAFETY: the mapping holds a `Shared`, and the file is sealed against shrinking. The field is atomic.
        let flag = unsafe { self.shared.address.byte_add(offset_of!(Shared, yields)).cast::<AtomicU8>().as_ref() };
        flag.store(yields.into(), Ordering::Relaxed);
    }
}

impl Deref for SharedRecords {
    type Target = Records;

    fn deref(&self) -> &Records {
        // SAFETY: the mapping holds `Records`, which are all atomic integers, and the file is sealed against shrinking.
        unsafe { self.0.address.cast().as_ref() }
    }
}

impl Mapped {
    fn new(file: &File, offset: u64, size: usize) -> io::Result<Self> {
        let length = NonZeroUsize::new(size).ok_or(io::ErrorKind::InvalidInput)?;
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: this makes a new mapping, and touches no other.
        let address = unsafe { mmap(None, length, access, MapFlags::MAP_SHARED, file, offset as i64) }?;
        Ok(Self { address, size })
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no reference into it outlives it.
        let _ = unsafe { munmap(self.address, self.size) };
    }
}

/// Where [`Shared`] lies in the file. This is a multiple of every page size.
pub fn shared_offset(request: &Request) -> u64 {
    image(request).len().next_multiple_of(1 << 16) as u64
}

fn image(request: &Request) -> &'static [u8] {
    if request.observes { OBSERVING_IMAGE } else { IMAGE }
}

/// Fills the empty file that process `pid` has as `fd`. Also returns the path by which that process can open it.
pub fn fill(pid: Pid, fd: i32, request: &Request) -> io::Result<(SharedMemory, String)> {
    let start = shared_offset(request);
    let size = start
        + if request.observes { RECORDS_OFFSET + size_of::<Records>() as u64 } else { size_of::<Shared>() as u64 };
    // Writing past this limit would end the proxy with a signal.
    if getrlimit(Resource::RLIMIT_FSIZE)?.0 < size {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    let file = File::options().read(true).write(true).open(proc::path(pid, &format!("fd/{fd}")))?;
    // Only a file in memory takes a seal, so this also proves that we have not opened one of the program's.
    fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK))?;
    file.set_len(size)?;
    file.write_all_at(image(request), 0)?;
    file.write_all_at(&[request.may_yield.into()], start + offset_of!(Shared, may_yield) as u64)?;
    let crash_socket = request.crash_socket.unwrap_or_default();
    file.write_all_at(&crash_socket, start + offset_of!(Shared, crash_socket) as u64)?;
    let lists =
        [(offset_of!(Shared, withdrawn), &request.withdrawn), (offset_of!(Shared, supplied), &request.supplied)];
    for (offset, variables) in lists {
        let list: String = variables.iter().map(|(name, value)| format!("{name}\0{value}\0")).collect();
        if list.len() < size_of::<VariableList>() {
            file.write_all_at(list.as_bytes(), start + offset as u64)?;
        }
    }
    let path = path_for(pid, fd, &file).ok_or_else(|| io::Error::other("the rank cannot see itself in /proc"))?;
    let shared = Mapped::new(&file, start, size_of::<Shared>())?;
    let records = request.observes.then(|| Mapped::new(&file, start + RECORDS_OFFSET, size_of::<Records>()));
    Ok((SharedMemory { shared, records: records.transpose()?.map(SharedRecords) }, path))
}

/// The path names the process by the id that it has in its own `/proc`. `/proc/self` would be simpler, but a debugger
/// reads the path from the link map, and would then open a descriptor of its own.
fn path_for(pid: Pid, fd: i32, file: &File) -> Option<String> {
    let identity = |metadata: std::fs::Metadata| (metadata.dev(), metadata.ino());
    let wanted = file.metadata().map(identity).ok()?;
    let (status, outermost) = (Status::of(pid)?, pid.to_string());
    let ids = status.field("NSpid").unwrap_or(&outermost).split_whitespace();
    let mut paths = ids.map(|id| format!("/proc/{id}/fd/{fd}"));
    paths.find(|path| proc::path(pid, &format!("root{path}")).metadata().map(identity).ok() == Some(wanted))
}

#[cfg(test)]
mod tests {
    use object::read::elf::ElfFile64;
    use object::{Endianness, Object, ObjectSymbol};

    use super::*;

    /// The library's symbols are global for a JVM's sake, so any other name could take a real function's place.
    #[test]
    fn the_library_exports_only_its_entry_point_and_what_a_jvm_looks_for() {
        for image in [IMAGE, OBSERVING_IMAGE] {
            // The parser needs the alignment of an allocation.
            let image = image.to_vec();
            let elf = ElfFile64::<Endianness>::parse(&*image).unwrap();
            let names = elf.dynamic_symbols().filter(|it| it.is_definition()).map(|it| it.name().unwrap());
            assert_eq!(Vec::from_iter(names.filter(|name| !name.starts_with("JVM_"))), [rankrun_inrank::ENTRY]);
        }
    }
}

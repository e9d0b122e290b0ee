//! Finding the rank's MPI library.

use core::ffi::{c_char, c_int};
use core::mem::transmute;

use crate::contains;
use crate::library::Library;
use crate::object::Object;

type GetVersion = unsafe extern "C" fn(text: *mut c_char, length: *mut c_int) -> c_int;

/// `MPI_MAX_LIBRARY_VERSION_STRING` is this or less in every ABI.
const VERSION_SIZE: usize = 8192;

pub struct Mpi {
    pub library: Library,
    get_version: GetVersion,
}

impl Mpi {
    /// Bindings for Fortran and C++ have such a name too, and lead to the library itself.
    pub fn find() -> Option<Self> {
        let address = Library::named(b"/libmpi").find_map(|library| library.symbol(c"PMPI_Get_library_version"))?;
        // SAFETY: the standard gives the function this signature.
        let get_version = unsafe { transmute::<usize, GetVersion>(address) };
        Some(Self { library: Library::of(Object::containing(address)?)?, get_version })
    }

    /// Whether this is of the MPICH family, with `word` in the name of its device, as in `ch4:ucx ofi`.
    pub fn has_device(&self, word: &[u8]) -> bool {
        self.describes_itself(|line| contains(line, b"Device:") && contains(line, word))
    }

    pub fn is_intel(&self) -> bool {
        self.describes_itself(|line| line.starts_with(b"Intel(R) MPI"))
    }

    fn describes_itself(&self, is_wanted_line: impl FnMut(&[u8]) -> bool) -> bool {
        let (mut version, mut length) = ([0u8; VERSION_SIZE], 0);
        // SAFETY: the standard allows this call at any time, and the buffer has the size that it demands.
        unsafe { (self.get_version)(version.as_mut_ptr().cast(), &mut length) };
        version.split(|&byte| byte == b'\n').any(is_wanted_line)
    }
}

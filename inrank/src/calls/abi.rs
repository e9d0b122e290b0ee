//! What differs between MPI's three binary interfaces. Arguments are passed on as machine words, so only an observer
//! that reads one needs this.

use core::ffi::{CStr, c_int};
use core::mem::transmute;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use super::stubs;
use super::table::MAX_ARITY;
use crate::library::Library;

/// A communicator, datatype, request or the like. The library may give a freed object's handle to the next one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Handle(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AbiKind {
    /// Also MVAPICH and Intel MPI.
    Mpich,
    OpenMpi,
    Standard,
}

/// Sizes and offsets are in bytes. The other fields are the constants of the same names.
pub struct Abi {
    pub kind: AbiKind,
    pub handle_size: usize,
    pub status_size: usize,
    pub status_source: usize,
    pub status_tag: usize,
    pub any_source: i32,
    pub any_tag: i32,
    pub proc_null: i32,
    pub root: i32,
    pub undefined: i32,
    pub in_place: usize,
    /// Also `MPI_STATUSES_IGNORE`.
    pub status_ignore: usize,
    pub comm_world: Handle,
    pub comm_self: Handle,
    pub comm_null: Handle,
    pub request_null: Handle,
    pub group_null: Handle,
    pub group_empty: Handle,
    pub datatype_null: Handle,
    library: Library,
}

/// A function of the MPI library that an observer calls. It is looked up at its first use.
pub struct Function {
    name: &'static CStr,
    address: AtomicUsize,
}

impl Function {
    const UNKNOWN: usize = 0;
    const ABSENT: usize = 1;

    pub const fn new(name: &'static CStr) -> Self {
        Self { name, address: AtomicUsize::new(Self::UNKNOWN) }
    }
}

impl Abi {
    pub(super) fn of(library: Library) -> Self {
        let kind = AbiKind::of(&library);
        let handle = |mpich, open_mpi, standard| kind.predefined(&library, mpich, open_mpi, standard);
        Self {
            kind,
            handle_size: kind.pick(4, 8, 8),
            status_size: kind.pick(20, 24, 32),
            status_source: kind.pick(8, 0, 0),
            status_tag: kind.pick(12, 4, 4),
            any_source: kind.pick(-2, -1, -1),
            any_tag: kind.pick(-1, -1, -2),
            proc_null: kind.pick(-1, -2, -3),
            root: kind.pick(-3, -4, -4),
            undefined: -32766,
            in_place: kind.pick(usize::MAX, 1, 1),
            status_ignore: kind.pick(1, 0, 0),
            comm_world: handle(0x4400_0000, c"ompi_mpi_comm_world", 0x101),
            comm_self: handle(0x4400_0001, c"ompi_mpi_comm_self", 0x102),
            comm_null: handle(0x0400_0000, c"ompi_mpi_comm_null", 0x100),
            request_null: handle(0x2c00_0000, c"ompi_request_null", 0x180),
            group_null: handle(0x0800_0000, c"ompi_mpi_group_null", 0x108),
            group_empty: handle(0x4800_0000, c"ompi_mpi_group_empty", 0x109),
            datatype_null: handle(0x0c00_0000, c"ompi_mpi_datatype_null", 0x200),
            library,
        }
    }

    /// The handle that has these values in the three interfaces, or zero if the library lacks it. This is slow.
    pub fn predefined(&self, mpich: u32, open_mpi: &CStr, standard: usize) -> Handle {
        self.kind.predefined(&self.library, mpich, open_mpi, standard)
    }

    /// The upper half of a register that holds a small handle is garbage.
    #[inline]
    pub fn handle(&self, word: usize) -> Handle {
        Handle(if self.handle_size == 4 { word as u32 as usize } else { word })
    }

    /// Calls the library, unseen by observers and by other tools. `None` if it lacks the function.
    ///
    /// # Safety
    ///
    /// The arguments must suit the function, and `MPI_Init` must have returned.
    #[inline]
    pub unsafe fn call<const N: usize>(&self, function: &Function, arguments: [usize; N]) -> Option<i32> {
        let mut address = function.address.load(Relaxed);
        if address == Function::UNKNOWN {
            address = self.library.symbol(function.name).map_or(Function::ABSENT, stubs::behind);
            function.address.store(address, Relaxed);
        }
        let mut all = [0; MAX_ARITY];
        all[..N].copy_from_slice(&arguments);
        // SAFETY: the caller vouches for the arguments.
        (address != Function::ABSENT).then(|| unsafe { stubs::call(address, &all) })
    }
}

impl AbiKind {
    fn of(library: &Library) -> Self {
        type GetVersion = unsafe extern "C" fn(major: *mut c_int, minor: *mut c_int) -> c_int;
        let (mut major, mut minor) = (0, 0);
        // Libraries with their own interface have this function too, and answer -1.
        if let Some(address) = library.symbol(c"PMPI_Abi_get_version") {
            // SAFETY: the standard gives the function this signature, and allows it at any time.
            unsafe { transmute::<usize, GetVersion>(address)(&mut major, &mut minor) };
        }
        match (major, library.symbol(c"ompi_mpi_comm_world")) {
            (1.., _) => Self::Standard,
            (_, Some(_)) => Self::OpenMpi,
            (_, None) => Self::Mpich,
        }
    }

    pub fn pick<T>(self, mpich: T, open_mpi: T, standard: T) -> T {
        match self {
            Self::Mpich => mpich,
            Self::OpenMpi => open_mpi,
            Self::Standard => standard,
        }
    }

    fn predefined(self, library: &Library, mpich: u32, open_mpi: &CStr, standard: usize) -> Handle {
        Handle(match self {
            Self::Mpich => mpich as usize,
            // A program that names one of these objects holds the only live copy of it.
            Self::OpenMpi => library.binding(open_mpi).unwrap_or(0),
            Self::Standard => standard,
        })
    }
}

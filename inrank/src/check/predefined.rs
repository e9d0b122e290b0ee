//! MPI's own datatypes and reduction operators, with their handles in each binary interface.
//!
//! A collective is recorded before the library has accepted its arguments. Asking the library about a handle at that
//! point would turn the program's mistake into an error in a call that it never made.

use core::ffi::CStr;

use self::Class::*;
use crate::calls::{Abi, Handle};

pub struct Predefined {
    pub name: &'static str,
    mpich: u32,
    open_mpi: &'static CStr,
    standard: usize,
    /// The basic types that a datatype consists of, each with its size in bytes.
    pub(super) parts: &'static [(Class, u8)],
}

/// Types of one class and size match, such as `MPI_LONG` and `MPI_INT64_T`, since mixing those does no harm.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Class {
    Untyped,
    Character,
    Signed,
    Unsigned,
    Real,
    Logical,
}

impl Predefined {
    /// Zero if the library lacks it.
    pub(super) fn handle(&self, abi: &Abi) -> Handle {
        abi.predefined(self.mpich, self.open_mpi, self.standard)
    }
}

const fn row(
    name: &'static str,
    mpich: u32,
    open_mpi: &'static CStr,
    standard: usize,
    parts: &'static [(Class, u8)],
) -> Predefined {
    Predefined { name, mpich, open_mpi, standard, parts }
}

pub static DATATYPES: [Predefined; 60] = [
    row("MPI_BYTE", 0x4c00_010d, c"ompi_mpi_byte", 0x247, &[(Untyped, 1)]),
    row("MPI_PACKED", 0x4c00_010f, c"ompi_mpi_packed", 0x207, &[(Untyped, 1)]),
    row("MPI_CHAR", 0x4c00_0101, c"ompi_mpi_char", 0x243, &[(Character, 1)]),
    row("MPI_SIGNED_CHAR", 0x4c00_0118, c"ompi_mpi_signed_char", 0x244, &[(Character, 1)]),
    row("MPI_UNSIGNED_CHAR", 0x4c00_0102, c"ompi_mpi_unsigned_char", 0x245, &[(Character, 1)]),
    row("MPI_INT8_T", 0x4c00_0137, c"ompi_mpi_int8_t", 0x240, &[(Character, 1)]),
    row("MPI_UINT8_T", 0x4c00_013b, c"ompi_mpi_uint8_t", 0x241, &[(Character, 1)]),
    row("MPI_CHARACTER", 0x4c00_011a, c"ompi_mpi_character", 0x21e, &[(Character, 1)]),
    row("MPI_INTEGER1", 0x4c00_012d, c"ompi_mpi_integer1", 0x2c1, &[(Character, 1)]),
    row("MPI_WCHAR", 0x4c00_040e, c"ompi_mpi_wchar", 0x23c, &[(Character, 4)]),
    row("MPI_SHORT", 0x4c00_0203, c"ompi_mpi_short", 0x208, &[(Signed, 2)]),
    row("MPI_INT16_T", 0x4c00_0238, c"ompi_mpi_int16_t", 0x248, &[(Signed, 2)]),
    row("MPI_INTEGER2", 0x4c00_022f, c"ompi_mpi_integer2", 0x2c9, &[(Signed, 2)]),
    row("MPI_INT", 0x4c00_0405, c"ompi_mpi_int", 0x209, &[(Signed, 4)]),
    row("MPI_INT32_T", 0x4c00_0439, c"ompi_mpi_int32_t", 0x250, &[(Signed, 4)]),
    row("MPI_INTEGER", 0x4c00_041b, c"ompi_mpi_integer", 0x219, &[(Signed, 4)]),
    row("MPI_INTEGER4", 0x4c00_0430, c"ompi_mpi_integer4", 0x2d1, &[(Signed, 4)]),
    row("MPI_LONG", 0x4c00_0807, c"ompi_mpi_long", 0x20a, &[(Signed, 8)]),
    row("MPI_LONG_LONG", 0x4c00_0809, c"ompi_mpi_long_long_int", 0x20b, &[(Signed, 8)]),
    row("MPI_INT64_T", 0x4c00_083a, c"ompi_mpi_int64_t", 0x258, &[(Signed, 8)]),
    row("MPI_INTEGER8", 0x4c00_0831, c"ompi_mpi_integer8", 0x2d9, &[(Signed, 8)]),
    row("MPI_AINT", 0x4c00_0843, c"ompi_mpi_aint", 0x201, &[(Signed, 8)]),
    row("MPI_OFFSET", 0x4c00_0844, c"ompi_mpi_offset", 0x203, &[(Signed, 8)]),
    row("MPI_COUNT", 0x4c00_0845, c"ompi_mpi_count", 0x202, &[(Signed, 8)]),
    row("MPI_UNSIGNED_SHORT", 0x4c00_0204, c"ompi_mpi_unsigned_short", 0x20c, &[(Unsigned, 2)]),
    row("MPI_UINT16_T", 0x4c00_023c, c"ompi_mpi_uint16_t", 0x249, &[(Unsigned, 2)]),
    row("MPI_UNSIGNED", 0x4c00_0406, c"ompi_mpi_unsigned", 0x20d, &[(Unsigned, 4)]),
    row("MPI_UINT32_T", 0x4c00_043d, c"ompi_mpi_uint32_t", 0x251, &[(Unsigned, 4)]),
    row("MPI_UNSIGNED_LONG", 0x4c00_0808, c"ompi_mpi_unsigned_long", 0x20e, &[(Unsigned, 8)]),
    row("MPI_UNSIGNED_LONG_LONG", 0x4c00_0819, c"ompi_mpi_unsigned_long_long", 0x20f, &[(Unsigned, 8)]),
    row("MPI_UINT64_T", 0x4c00_083e, c"ompi_mpi_uint64_t", 0x259, &[(Unsigned, 8)]),
    row("MPI_FLOAT", 0x4c00_040a, c"ompi_mpi_float", 0x210, &[(Real, 4)]),
    row("MPI_REAL", 0x4c00_041c, c"ompi_mpi_real", 0x21a, &[(Real, 4)]),
    row("MPI_REAL4", 0x4c00_0427, c"ompi_mpi_real4", 0x2d2, &[(Real, 4)]),
    row("MPI_DOUBLE", 0x4c00_080b, c"ompi_mpi_double", 0x214, &[(Real, 8)]),
    row("MPI_DOUBLE_PRECISION", 0x4c00_081f, c"ompi_mpi_dblprec", 0x21c, &[(Real, 8)]),
    row("MPI_REAL8", 0x4c00_0829, c"ompi_mpi_real8", 0x2da, &[(Real, 8)]),
    row("MPI_LONG_DOUBLE", 0x4c00_100c, c"ompi_mpi_long_double", 0x220, &[(Real, 16)]),
    row("MPI_REAL16", 0x4c00_102b, c"ompi_mpi_real16", 0x2e2, &[(Real, 16)]),
    row("MPI_C_BOOL", 0x4c00_013f, c"ompi_mpi_c_bool", 0x238, &[(Logical, 1)]),
    row("MPI_CXX_BOOL", 0x4c00_0133, c"ompi_mpi_cxx_bool", 0x239, &[(Logical, 1)]),
    row("MPI_LOGICAL", 0x4c00_041d, c"ompi_mpi_logical", 0x218, &[(Logical, 4)]),
    row("MPI_2INT", 0x4c00_0816, c"ompi_mpi_2int", 0x22b, &[(Signed, 4), (Signed, 4)]),
    row("MPI_2INTEGER", 0x4c00_0820, c"ompi_mpi_2integer", 0x232, &[(Signed, 4), (Signed, 4)]),
    row("MPI_2REAL", 0x4c00_0821, c"ompi_mpi_2real", 0x230, &[(Real, 4), (Real, 4)]),
    row("MPI_2DOUBLE_PRECISION", 0x4c00_1023, c"ompi_mpi_2dblprec", 0x231, &[(Real, 8), (Real, 8)]),
    row("MPI_COMPLEX", 0x4c00_081e, c"ompi_mpi_cplex", 0x21b, &[(Real, 4), (Real, 4)]),
    row("MPI_COMPLEX8", 0x4c00_0828, c"ompi_mpi_complex8", 0x2db, &[(Real, 4), (Real, 4)]),
    row("MPI_C_FLOAT_COMPLEX", 0x4c00_0840, c"ompi_mpi_c_float_complex", 0x212, &[(Real, 4), (Real, 4)]),
    row("MPI_CXX_FLOAT_COMPLEX", 0x4c00_0834, c"ompi_mpi_cxx_cplex", 0x213, &[(Real, 4), (Real, 4)]),
    row("MPI_DOUBLE_COMPLEX", 0x4c00_1022, c"ompi_mpi_dblcplex", 0x21d, &[(Real, 8), (Real, 8)]),
    row("MPI_COMPLEX16", 0x4c00_102a, c"ompi_mpi_complex16", 0x2e3, &[(Real, 8), (Real, 8)]),
    row("MPI_C_DOUBLE_COMPLEX", 0x4c00_1041, c"ompi_mpi_c_double_complex", 0x216, &[(Real, 8), (Real, 8)]),
    row("MPI_CXX_DOUBLE_COMPLEX", 0x4c00_1035, c"ompi_mpi_cxx_dblcplex", 0x217, &[(Real, 8), (Real, 8)]),
    row("MPI_C_LONG_DOUBLE_COMPLEX", 0x4c00_2042, c"ompi_mpi_c_long_double_complex", 0x224, &[(Real, 16), (Real, 16)]),
    row("MPI_FLOAT_INT", 0x8c00_0000, c"ompi_mpi_float_int", 0x228, &[(Real, 4), (Signed, 4)]),
    row("MPI_DOUBLE_INT", 0x8c00_0001, c"ompi_mpi_double_int", 0x229, &[(Real, 8), (Signed, 4)]),
    row("MPI_LONG_INT", 0x8c00_0002, c"ompi_mpi_long_int", 0x22a, &[(Signed, 8), (Signed, 4)]),
    row("MPI_SHORT_INT", 0x8c00_0003, c"ompi_mpi_short_int", 0x22c, &[(Signed, 2), (Signed, 4)]),
    row("MPI_LONG_DOUBLE_INT", 0x8c00_0004, c"ompi_mpi_longdbl_int", 0x22d, &[(Real, 16), (Signed, 4)]),
];

pub static OPERATORS: [Predefined; 12] = [
    row("MPI_MAX", 0x5800_0001, c"ompi_mpi_op_max", 0x23, &[]),
    row("MPI_MIN", 0x5800_0002, c"ompi_mpi_op_min", 0x22, &[]),
    row("MPI_SUM", 0x5800_0003, c"ompi_mpi_op_sum", 0x21, &[]),
    row("MPI_PROD", 0x5800_0004, c"ompi_mpi_op_prod", 0x24, &[]),
    row("MPI_LAND", 0x5800_0005, c"ompi_mpi_op_land", 0x30, &[]),
    row("MPI_BAND", 0x5800_0006, c"ompi_mpi_op_band", 0x28, &[]),
    row("MPI_LOR", 0x5800_0007, c"ompi_mpi_op_lor", 0x31, &[]),
    row("MPI_BOR", 0x5800_0008, c"ompi_mpi_op_bor", 0x29, &[]),
    row("MPI_LXOR", 0x5800_0009, c"ompi_mpi_op_lxor", 0x32, &[]),
    row("MPI_BXOR", 0x5800_000a, c"ompi_mpi_op_bxor", 0x2a, &[]),
    row("MPI_MINLOC", 0x5800_000b, c"ompi_mpi_op_minloc", 0x38, &[]),
    row("MPI_MAXLOC", 0x5800_000c, c"ompi_mpi_op_maxloc", 0x39, &[]),
];

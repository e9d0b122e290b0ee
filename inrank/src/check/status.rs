//! Reading an `MPI_Status`.

use crate::calls::{Abi, AbiKind, Function};

static GET_COUNT: Function = Function::new(c"PMPI_Get_count");
static TEST_CANCELLED: Function = Function::new(c"PMPI_Test_cancelled");

/// `MPI_BYTE` in the standard interface.
const BYTE: usize = 0x247;

/// The address of a status that the library has just filled.
#[derive(Clone, Copy)]
pub struct Status(usize);

impl Status {
    /// `None` if the argument was `MPI_STATUS_IGNORE`.
    ///
    /// # Safety
    ///
    /// Otherwise `statuses` must lead to an array with a status at `index`, for as long as the result is used.
    #[inline(always)]
    pub unsafe fn at(abi: &Abi, statuses: usize, index: usize) -> Option<Self> {
        (statuses != abi.status_ignore && statuses != 0).then(|| Self(statuses + index * abi.status_size))
    }

    /// The source and the tag.
    #[inline(always)]
    pub fn envelope(self, abi: &Abi) -> (i32, i32) {
        (self.field(abi.status_source), self.field(abi.status_tag))
    }

    #[inline(always)]
    pub fn bytes(self, abi: &Abi) -> Option<u64> {
        match abi.kind {
            // The lowest bit of the upper half says whether the request was cancelled.
            AbiKind::Mpich => Some(u64::from(self.field::<u32>(4) >> 1) << 32 | u64::from(self.field::<u32>(0))),
            AbiKind::OpenMpi => Some(self.field(16)),
            AbiKind::Standard => {
                let mut count = -1i32;
                // SAFETY: the function reads the status, and writes one integer.
                unsafe { abi.call(&GET_COUNT, [self.0, BYTE, &raw mut count as usize]) };
                count.try_into().ok()
            }
        }
    }

    pub fn is_cancelled(self, abi: &Abi) -> Option<bool> {
        let mut flag = 0i32;
        // SAFETY: the function reads the status, and writes one integer.
        (unsafe { abi.call(&TEST_CANCELLED, [self.0, &raw mut flag as usize]) } == Some(0)).then_some(flag != 0)
    }

    #[inline(always)]
    fn field<T>(self, offset: usize) -> T {
        // SAFETY: the status has an integer of that size there.
        unsafe { ((self.0 + offset) as *const T).read_unaligned() }
    }
}

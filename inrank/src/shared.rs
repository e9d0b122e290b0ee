//! The memory that a rank shares with its proxy. Both are of one build, so the layout needs no version.

use core::ffi::CStr;
use core::sync::atomic::AtomicU8;

/// Every bit pattern is valid, so a rank that scribbles on this cannot harm the proxy.
#[repr(C)]
pub struct Shared {
    /// Not zero while the rank is to yield when it waits. The proxy changes it as ranks come and go.
    pub yields: AtomicU8,
    /// Zero if the rank will never be asked to yield, and so needs no hooks for that.
    pub may_yield: u8,
    /// Where to call the proxy before a crash or an abort. All zeros if the rank is not to.
    pub crash_socket: SocketName,
    /// The variables that the rank was started with only for its MPI library's sake.
    pub withdrawn: VariableList,
    /// The variables that Open MPI and libfabric are to find, although they are not in the environment.
    pub supplied: VariableList,
}

/// The abstract name that the kernel has chosen for a Unix socket, which is always five hexadecimal digits.
pub type SocketName = [u8; 5];

/// Names and values in turn, each ended by a NUL, and then an empty name.
#[repr(transparent)]
pub struct VariableList([u8; 1024]);

impl VariableList {
    pub(crate) fn iter(&self) -> impl Iterator<Item = (&CStr, &CStr)> {
        let mut strings = self.0.split_inclusive(|&byte| byte == 0).map(CStr::from_bytes_with_nul);
        core::iter::from_fn(move || {
            let (name, value) = (strings.next()?.ok()?, strings.next()?.ok()?);
            (!name.is_empty()).then_some((name, value))
        })
    }
}

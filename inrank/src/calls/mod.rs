//! Seeing the program's MPI calls, for `--check` and `--summary`.
//!
//! [`install`] puts a hook in place of each function of the [`table`] that the MPI library defines. The hook shows the
//! call to the observers, which write what they learn into [`Records`].

mod abi;
mod hook;
mod install;
mod names;
mod python;
mod records;
mod sites;
mod stubs;
mod table;
mod threads;

pub use self::abi::{Abi, AbiKind, Function, Handle};
pub use self::hook::Invocation;
pub(crate) use self::install::install;
pub use self::records::{RECORDS_OFFSET, Records};
pub use self::sites::{MAX_SITES, Place, SiteId, Sites, Text};
pub use self::table::{Call, Family, Form};
pub use self::threads::MAX_THREADS;

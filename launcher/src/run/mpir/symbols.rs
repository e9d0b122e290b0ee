//! The variables and the function that a parallel debugger looks for.
//!
//! A debugger finds these symbols by name, so `build.rs` puts them in the dynamic symbol table, which `strip` keeps.
//! Each atomic has the layout of the C type that the debugger expects.
#![allow(unsafe_code, reason = "no_mangle counts as unsafe; the MPIR_ prefix is reserved for these symbols")]

use std::ffi::{CString, c_char, c_int};
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::{AtomicI32, AtomicPtr, Ordering};

use rankrun_pmi::WorldId;
use rankrun_protocol::Pid;

use crate::job::layout::Layout;

/// `MPIR_PROCDESC`.
#[repr(C)]
struct Descriptor {
    host_name: *const c_char,
    executable_name: *const c_char,
    pid: c_int,
}

/// The `MPIR_debug_state` that says the table is complete.
const SPAWNED: c_int = 1;

macro_rules! symbols {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(
            #[used]
            #[unsafe(no_mangle)]
            static $name: $type = <$type>::new($value);
        )*
    };
}

symbols! {
    MPIR_proctable: AtomicPtr<Descriptor> = std::ptr::null_mut();
    MPIR_proctable_size: AtomicI32 = 0;
    MPIR_debug_state: AtomicI32 = 0;
    MPIR_debug_abort_string: AtomicPtr<c_char> = std::ptr::null_mut();
    MPIR_being_debugged: AtomicI32 = 0;
    MPIR_i_am_starter: AtomicI32 = 0;
    MPIR_partial_attach_ok: AtomicI32 = 0;
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn MPIR_Breakpoint() {
    // The compiler would drop the call of an empty function, or merge the function with another, so it needs a body.
    std::hint::black_box(MPIR_debug_state.load(Ordering::SeqCst));
}

pub fn being_debugged() -> bool {
    MPIR_being_debugged.load(Ordering::SeqCst) != 0
}

/// Publishes the first world, given its ranks' process ids in rank order. The table is never freed, since a debugger
/// may read it at any later time.
pub fn publish(layout: &Layout, pids: impl IntoIterator<Item = Pid>) {
    let Some(world) = layout.world(WorldId(0)) else { return };
    let leak = |bytes: &[u8]| CString::new(bytes).unwrap_or_default().into_raw().cast_const();
    let hosts: Vec<_> = layout.nodes.iter().map(|node| leak(node.host.name.as_bytes())).collect();
    let programs = world
        .segments
        .iter()
        .flat_map(|segment| std::iter::repeat_n(leak(segment.program.as_bytes()), segment.count as usize));
    let hosts =
        world.placement.runs().flat_map(|(node, ranks)| std::iter::repeat_n(hosts[node.0 as usize], ranks.len()));
    let table = hosts.zip(programs).zip(pids).map(|((host_name, executable_name), pid)| Descriptor {
        host_name,
        executable_name,
        pid: pid.as_raw(),
    });
    let table = table.collect::<Vec<_>>().leak();
    MPIR_proctable.store(table.as_mut_ptr(), Ordering::SeqCst);
    MPIR_proctable_size.store(table.len() as c_int, Ordering::SeqCst);
    MPIR_debug_state.store(SPAWNED, Ordering::SeqCst);
    MPIR_Breakpoint();
}

//! `PMI_hwloc_xmlfile`: one scan of the hardware for all of a node's ranks, in place of one each.
//!
//! The scan runs in a child, so that hwloc can neither stall, swell nor crash the proxy. It writes to a file in memory,
//! which the ranks open through the proxy's `/proc/PID/fd`: no other user can, and it ends with the proxy.
#![allow(unsafe_code)]

use std::ffi::{OsString, c_char, c_int, c_ulong, c_void};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::process::{Command, Stdio};

use libloading::Library;
use nix::unistd::{Pid, alarm};

use crate::sys::proc::{self, Mapping};

/// The first argument of the child, which `main` hands to [`scan`].
pub const SCAN_FLAG: &str = "--rankrun-scan-hardware";

/// hwloc 2, whose files every MPICH that asks for one can read.
const HWLOC: &str = "libhwloc.so.15";
/// After this the ranks are left to scan for themselves.
const SCAN_SECONDS: u32 = 20;

pub struct TopologyFile {
    file: File,
    scanner: Option<Pid>,
}

impl TopologyFile {
    /// Starts a scan with the library and the variables of `rank`, a process that is inside `MPI_Init`.
    pub fn start(rank: Pid) -> Option<TopologyFile> {
        let mappings = Mapping::all(rank).ok()?;
        let mut variables = proc::environment(rank);
        variables.retain(|name, _| name.as_bytes().starts_with(b"HWLOC_") || name == "LD_LIBRARY_PATH");
        // The ranks have their topology already, and a file of ours would overrule it.
        if variables.iter().any(|(name, _)| *name == "HWLOC_XMLFILE" || *name == "HWLOC_SYNTHETIC") {
            return None;
        }

        let file = crate::sys::memory_file::create(c"topology.xml").ok()?;
        // An MPI library with hwloc built in has loaded none, and then we use the system's.
        let loaded = mappings.iter().find(|mapping| mapping.is_code_of(HWLOC)).map(|mapping| &mapping.path);
        let mut command = Command::new(crate::sys::proc::OWN_BINARY);
        command.arg(SCAN_FLAG).args(loaded).arg(HWLOC).env_clear().envs(variables);
        let child = command.stdin(Stdio::null()).stdout(file.try_clone().ok()?).stderr(Stdio::null()).spawn().ok()?;
        Some(TopologyFile { file, scanner: Some(Pid::from_raw(child.id() as i32)) })
    }

    /// Returns whether `child` was the scan.
    pub fn handle_child_exit(&mut self, child: Pid) -> bool {
        self.scanner.take_if(|scanner| *scanner == child).is_some()
    }

    pub fn path(&self) -> String {
        proc::path(Pid::this(), &format!("fd/{}", self.file.as_raw_fd())).display().to_string()
    }
}

/// This is all that the child does. It writes the topology to stdout with the first of `libraries` that loads.
pub fn scan(libraries: &[OsString]) -> u8 {
    alarm::set(SCAN_SECONDS);
    // SAFETY: loading runs the initialisers of a library that the job's own ranks load, or of the system's hwloc.
    let library = libraries.iter().find_map(|path| unsafe { Library::new(path.as_os_str()) }.ok());
    u8::from(library.and_then(|library| export(&library)).is_none())
}

fn export(hwloc: &Library) -> Option<()> {
    type Topology = *mut c_void;
    /// MPICH looks for network cards and GPUs in the file.
    const KEEP_ALL: c_int = 0;
    let succeeded = |status: c_int| (status == 0).then_some(());
    // SAFETY: these are the signatures in hwloc 2's header, which the library's name stands for. The calls come in the
    // order that it requires, and stop at the first failure.
    unsafe {
        let init = hwloc.get::<unsafe extern "C" fn(*mut Topology) -> c_int>(c"hwloc_topology_init").ok()?;
        let filter = c"hwloc_topology_set_io_types_filter";
        let filter = hwloc.get::<unsafe extern "C" fn(Topology, c_int) -> c_int>(filter).ok()?;
        let load = hwloc.get::<unsafe extern "C" fn(Topology) -> c_int>(c"hwloc_topology_load").ok()?;
        let write = c"hwloc_topology_export_xml";
        let write = hwloc.get::<unsafe extern "C" fn(Topology, *const c_char, c_ulong) -> c_int>(write).ok()?;

        let mut topology = std::ptr::null_mut();
        succeeded(init(&mut topology))?;
        succeeded(filter(topology, KEEP_ALL))?;
        succeeded(load(topology))?;
        succeeded(write(topology, c"/proc/self/fd/1".as_ptr(), 0))
    }
}

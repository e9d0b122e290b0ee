//! Gathers the facts about this host that decide whether a job can run on it.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read};
use std::net::ToSocketAddrs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit};
use nix::unistd::Pid;
use rankrun_link::reason;
use rankrun_protocol::doctor::{Facts, Hash, Limits, Program, Request};
use ring::digest::{Context, SHA256};

use crate::evidence;
use crate::sys::proc::network;

/// Enters the request's directory, so the process should have no other work.
pub fn examine(request: &Request) -> Facts {
    let hostname = nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned();
    let resolve =
        |name: &str| Vec::from_iter((name, 0).to_socket_addrs().into_iter().flatten().map(|found| found.ip()));
    let entered = request.directory.as_ref().map_or(Ok(()), std::env::set_current_dir);
    let own_path = std::env::var_os("PATH");
    let lacks =
        |tool: &&str| [&request.path, &own_path].iter().all(|path| find(tool.as_ref(), path.as_deref()).is_err());
    let binary = std::env::current_exe().unwrap_or_default();
    Facts {
        installed_binary: (!rankrun_link::transport::is_copy(&binary)).then(|| binary.display().to_string()),
        directory_error: entered.err().as_ref().map(reason),
        program: request.program.as_ref().map(|name| examine_program(name, request).map_err(|error| reason(&error))),
        addresses: if request.names.is_empty() { Vec::new() } else { resolve(&hostname) },
        hostname,
        unresolved: request.names.iter().filter(|name| resolve(name).is_empty()).cloned().collect(),
        network: network::describe(),
        limits: limits(),
        shape: crate::bind::shape(&[]).unwrap_or_default(),
        ptrace_error: try_tracing().err().map(|errno| errno.desc().into()),
        missing_debuggers: ["gdb", "gdbserver"].into_iter().filter(lacks).map(String::from).collect(),
    }
}

fn examine_program(name: &OsStr, request: &Request) -> io::Result<Program> {
    let path = find(name, request.path.as_deref())?;
    let mut program = Program { hash: hash(&path).ok(), ..Program::default() };
    let mut ldd = Command::new("ldd");
    ldd.arg(Path::new(".").join(path))
        .env("LC_ALL", "C")
        .envs(request.library_path.iter().map(|path| ("LD_LIBRARY_PATH", path)));
    if let Ok(output) = ldd.stdin(Stdio::null()).output() {
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        let hashed = |(name, path): (&str, Option<&str>)| (name.into(), path.and_then(|path| hash(path.as_ref()).ok()));
        program.libraries = Some(text.lines().filter_map(library).map(hashed).collect());
        program.complaint = text.lines().find(|line| line.contains("not found (required by")).map(String::from);
    }
    Ok(program)
}

/// Reads a line of `ldd`: `NAME => PATH (ADDRESS)` or `NAME => not found`.
fn library(line: &str) -> Option<(&str, Option<&str>)> {
    let (name, place) = line.trim().split_once(" => ")?;
    let path = place.rsplit_once(" (0x").map(|(path, _)| path);
    // Older loaders list the vDSO in this form, with no path.
    (path != Some("")).then_some((name, path))
}

fn find(name: &OsStr, path: Option<&OsStr>) -> io::Result<PathBuf> {
    Ok(rankrun_link::find_program(name, path, Path::new("."))?)
}

fn hash(path: &Path) -> io::Result<Hash> {
    let (mut file, mut context, mut chunk) = (File::open(path)?, Context::new(&SHA256), vec![0; 1 << 16]);
    while let length @ 1.. = file.read(&mut chunk)? {
        context.update(&chunk[..length]);
    }
    context.finish().as_ref().try_into().map_err(io::Error::other)
}

fn limits() -> Limits {
    let limit = |resource| getrlimit(resource).unwrap_or((u64::MAX, u64::MAX));
    let has_rdma = fs::read_dir("/sys/class/infiniband").is_ok_and(|mut devices| devices.next().is_some());
    Limits {
        cpus: std::thread::available_parallelism().map_or(1, |cpus| cpus.get() as u64),
        open_files: limit(Resource::RLIMIT_NOFILE).1,
        soft_processes: limit(Resource::RLIMIT_NPROC).0,
        stack: limit(Resource::RLIMIT_STACK).1,
        soft_locked_memory: has_rdma.then(|| limit(Resource::RLIMIT_MEMLOCK).0),
        free_shared_memory: evidence::shared_memory().map_or(0, |space| space.free),
    }
}

/// Tries to trace a child of our own, since Yama, seccomp and security modules may each forbid it.
fn try_tracing() -> Result<(), Errno> {
    let spawned = Command::new("/bin/sh").args(["-c", "read line"]).stdin(Stdio::piped()).spawn();
    let mut child = spawned.map_err(|error| Errno::from_raw(error.raw_os_error().unwrap_or(0)))?;
    let result = nix::sys::ptrace::seize(Pid::from_raw(child.id().cast_signed()), nix::sys::ptrace::Options::empty());
    let _ = child.kill();
    let _ = child.wait();
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    const LDD: &str = "\tlinux-vdso.so.1 (0x7ffd)\n\tlinux-vdso.so.1 =>  (0x7ffd)\n\
                       \tlibmpi.so.12 => /opt/my mpi/libmpi.so.12 (0x7f10)\n\tlibx.so => not found\n\
                       \t/lib64/ld-linux-x86-64.so.2 (0x7f20)\n";

    #[test]
    fn only_libraries_that_are_files_are_listed() {
        let found: Vec<_> = LDD.lines().filter_map(library).collect();
        assert_eq!(found, [("libmpi.so.12", Some("/opt/my mpi/libmpi.so.12")), ("libx.so", None)]);
    }

    #[test]
    fn fuzz_ldd() {
        rankrun_fuzz::run([LDD], |input| format!("{:?}", Vec::from_iter(input.text().lines().filter_map(library))));
    }
}

//! The calls that are particular to Linux, kept together so that another system can follow.

pub mod cpu_time;
pub mod elf;
pub mod etc_hosts;
pub mod fork;
pub mod inherited;
pub mod memory_file;
pub mod pass_file;
pub mod perf_breakpoint;
pub mod pidfd;
pub mod proc;
pub mod ptrace;
mod raw;
pub mod reap;
pub mod robust_list;
pub mod scratch;
pub mod session;
pub mod signals;
pub mod spawn;
pub mod tcp_owner;
pub mod tuning;
pub mod window;

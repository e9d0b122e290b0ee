//! End-to-end tests: the built binary against real MPI libraries, SSH servers and debuggers.

pub mod support;

mod batch;
mod binding;
mod callback;
mod cases;
mod check;
mod clients;
mod console;
mod daemons;
mod debugger;
mod departures;
mod deploy;
mod diagnosis;
mod dialects;
mod doctor;
mod drop_in;
mod dynamic;
mod endings;
mod field_reports;
mod grid_engine;
mod harness;
mod hosts;
mod limits;
mod losses;
mod lossless;
mod penalties;
mod pmix;
mod proxies;
mod records;
mod second_user;
mod signals;
mod slurm;
mod ssh;
mod stage;
mod stored;
mod streams;
mod summary;
#[cfg(any(systems, clippy))]
mod systems;
mod top;
mod tree;
mod tuning;

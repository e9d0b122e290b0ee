//! End-to-end tests: the built binary against real MPI libraries, SSH servers and debuggers.

pub mod support;

mod callback;
mod daemons;
mod binding;
mod deploy;
mod harness;
mod second_user;
mod slurm;

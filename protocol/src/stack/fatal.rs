//! Tells from the stack of a thread that is ending its process whether an error has brought it there.

use serde::{Deserialize, Serialize};

use super::{Frame, mpi_entry};

/// What is about to end a rank, and is worth a debugger's look.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fatal {
    Signal(i32),
    /// The program has called `MPI_Abort`.
    Abort,
    /// Another MPI call has failed, and its error handler ends the job.
    MpiError,
    /// A failed check or I/O statement, or `error stop`.
    FortranError,
    /// A C++ exception that nothing catches.
    Exception,
}

impl Fatal {
    /// `frames` are innermost first. `None` if the program has chosen to exit, whatever its status.
    pub fn of_ending(frames: &[Frame]) -> Option<Self> {
        let calls = |is: fn(&str) -> bool| frames.iter().any(|frame| frame.function.as_deref().is_some_and(is));
        if calls(throws) {
            return Some(Self::Exception);
        }
        if let Some(entry) = mpi_entry(frames) {
            return Some(if entry.call == "MPI_Abort" { Self::Abort } else { Self::MpiError });
        }
        let in_fortran_runtime = frames.iter().any(|frame| frame.module.starts_with("libgfortran"))
            || calls(|name| name.starts_with("_gfortran"));
        let is_chosen = calls(|name| name.starts_with("_gfortran_stop") || name.starts_with("_gfortran_exit"));
        (in_fortran_runtime && !is_chosen).then_some(Self::FortranError)
    }

    /// An uncaught exception ends in SIGABRT, which says less than the exception does.
    pub fn of_signal(signal: i32, frames: &[Frame]) -> Self {
        match Self::of_ending(frames) {
            Some(Self::Exception) if signal == nix::libc::SIGABRT => Self::Exception,
            _ => Self::Signal(signal),
        }
    }
}

fn throws(function: &str) -> bool {
    ["__cxa_throw", "__cxa_rethrow", "std::rethrow_exception"].iter().any(|name| function.starts_with(name))
}

#[cfg(test)]
mod tests {
    use super::super::calls::tests::frames;
    use super::*;

    #[test]
    fn an_error_is_told_from_an_exit_that_the_program_chose() {
        for (stack, expected) in [
            ("exit@libc.so.6 usage main", None),
            ("exit@libc.so.6 _gfortran_stop_numeric@libgfortran.so.5 MAIN__", None),
            ("exit@libc.so.6 _gfortran_st_open@libgfortran.so.5 MAIN__", Some(Fatal::FortranError)),
            ("exit@libc.so.6 _gfortran_runtime_error_at MAIN__", Some(Fatal::FortranError)),
            ("write@libc.so.6 pmpi_abort_@libmpichfort.so MAIN__", Some(Fatal::Abort)),
            ("exit@libc.so.6 PMPI_Abort@libmpi.so PMPI_Send@libmpi.so main", Some(Fatal::MpiError)),
            ("abort@libc.so.6 __cxa_throw@libstdc++.so.6 main", Some(Fatal::Exception)),
        ] {
            assert_eq!(Fatal::of_ending(&frames(stack)), expected, "{stack}");
        }
    }
}

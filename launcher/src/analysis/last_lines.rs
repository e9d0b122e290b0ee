//! Chooses the lines at the end of a rank's output that say why it failed.

use rankrun_protocol::printed;

const MOST_LINES: usize = 5;

/// MPI libraries, runtimes and frameworks print lines with these words around any failure.
const BOILERPLATE: &[&str] = &[
    // UCX
    "==== backtrace (tid:",
    "] Caught signal ",
    // MPICH
    "application called MPI_Abort(",
    // Open MPI
    "*** Process received signal ***",
    "] Signal: ",
    "] Signal code: ",
    "*** End of error message ***",
    "*** reported by process",
    "*** MPI_ERRORS_ARE_FATAL",
    "***    and ",
    "*** This is disallowed by the MPI standard",
    "*** Your MPI job will now abort",
    "] Local abort ",
    "MPI_ABORT was invoked on rank ",
    "  Proc: [[",
    "  Errorcode: ",
    "with errorcode ",
    "NOTE: invoking MPI_ABORT causes",
    "You may or may not see output from other processes",
    "exactly when Open MPI kills them",
    // gfortran
    "Program received signal ",
    "Backtrace for this error:",
    "Error termination. Backtrace:",
    "Could not print backtrace:",
    // OpenFOAM
    "FOAM parallel run ",
    "FOAM exiting",
    "FOAM aborting",
    // PETSc
    "petsc.org/",
    "www.mcs.anl.gov/petsc",
    "PETSC ERROR: Try option -start_in_debugger",
    "PETSC ERROR: configure using --with-debugging",
    "PETSC ERROR: to get more information on the crash",
    "PETSC ERROR: Run with -malloc_debug",
    "PETSC ERROR: Petsc Release Version",
    "PETSC ERROR: PETSc Release Version",
    "PETSC ERROR: Configure options",
    "PETSc Option Table entries",
    "End of Error Message",
];

/// A line with these words begins an account of an error whose cause comes first, with details after it.
const OPENINGS: &[&str] = &["--> FOAM FATAL ", "--- Error Message ---", "PETSC ERROR: Caught signal number"];

/// Leaves out colours, empty lines, rules, banners and the stack dumps of libraries.
pub fn last_lines(output: &[u8]) -> Vec<String> {
    let lines = printed::lines(output);
    // The last lines of a sanitizer's report are only a legend, so its summary line is quoted instead.
    let summary = lines.iter().rfind(|line| line.starts_with("SUMMARY: ") && line.contains("Sanitizer: "));
    if let Some(summary) = summary.filter(|_| lines.iter().any(|line| line.ends_with("==ABORTING"))) {
        return vec![summary.clone()];
    }
    let is_place_of_frame = |at: usize| at > 0 && lines[at].starts_with("\tat ") && is_frame(&lines[at - 1]);
    let mut kept: Vec<_> = (0..lines.len()).filter(|&at| !is_noise(&lines[at]) && !is_place_of_frame(at)).collect();
    match lines.iter().rposition(|line| OPENINGS.iter().any(|words| line.contains(words))) {
        Some(opening) => kept.retain(|&at| at >= opening),
        None => kept = kept.split_off(kept.len().saturating_sub(MOST_LINES)),
    }
    let mut chosen: Vec<_> = kept.into_iter().take(MOST_LINES).map(|at| lines[at].clone()).collect();
    // MPICH names the error first, and then lists the functions that passed it on, with the origin last.
    if let Some(first) = lines.iter().rfind(|line| line.ends_with(", error stack:"))
        && chosen.len() == MOST_LINES
        && !chosen.contains(first)
    {
        chosen[0].clone_from(first);
    }
    chosen
}

fn is_noise(line: &str) -> bool {
    let text = without_label(line);
    let is_rule = text.chars().all(|character| "-= ".contains(character)) || text.contains("--- Error Message ---");
    is_rule || is_frame(text) || BOILERPLATE.iter().any(|words| line.contains(words))
}

/// OpenFOAM and PETSc begin each line with their rank, as in `[3]`.
fn without_label(line: &str) -> &str {
    let rest = line.strip_prefix('[').map(|rest| rest.trim_start_matches(|c: char| c.is_ascii_digit()));
    let rest = rest.and_then(|rest| rest.strip_prefix(']')).unwrap_or(line);
    rest.strip_prefix("PETSC ERROR:").unwrap_or(rest)
}

/// Recognises `./cg(+0x122a) [0x55d2b86c822a]` from glibc, and `#4  0x557f0a95240d in heat` with or without `#`.
fn is_frame(line: &str) -> bool {
    let from_glibc = line.ends_with(']') && (line.contains(") [0x") || line.contains(")[0x"));
    let mut words = line.split_whitespace();
    let is_number = |word: &str| word.chars().all(|c| c.is_ascii_digit() || c == '#');
    let is_numbered = words.next().is_some_and(is_number) && words.next().is_some_and(|word| word.starts_with("0x"));
    from_glibc || (is_numbered && (line.contains(" in ") || line.contains("()")))
}

#[cfg(test)]
mod tests {
    use super::*;

    const OPEN_MPI_ABORT: &str = "-----\nMPI_ABORT was invoked on rank 1 in communicator MPI_COMM_WORLD\n\
        with errorcode 1.\n\nNOTE: invoking MPI_ABORT causes Open MPI to kill all MPI processes.\n-----\n";

    #[test]
    fn a_librarys_dump_does_not_push_out_the_programs_words() {
        let ucx = "[n1:7:0:7] Caught signal 11 (Segmentation fault)\n==== backtrace (tid:  7) ====\n \
                   0  /lib/libucs.so.0(+0x2908c) [0x7f0796a8508c]\n 1 0x0000000000401136 main()  cg.c:5\n=========\n";
        let open_mpi = "[n1:7] *** Process received signal ***\n[n1:7] Signal: Aborted (6)\n\
                        [n1:7] [ 4] ./cg(+0x1563)[0x55792b0c2563]\n[n1:7] *** End of error message ***\n";
        let gfortran = "\nProgram received signal SIGSEGV: Segmentation fault\n\nBacktrace for this error:\n\
                        #0  0x557f0a95240d in heat\n\tat /src/halo.f90:27\n";
        for dump in [ucx, open_mpi, gfortran, OPEN_MPI_ABORT] {
            assert_eq!(last_lines(format!("3 0x1f\n\tat step 4\n{dump}").as_bytes()), ["3 0x1f", "\tat step 4"]);
        }
    }

    /// The lines have the form in which OpenFOAM 1912 and PETSc 3.18 print them.
    #[test]
    fn a_frameworks_account_of_an_error_is_quoted_from_its_start() {
        let foam = "Create mesh\n[1] \n[1] --> FOAM FATAL ERROR: \n[1] Cannot find file \"points\"\n[1] \n\
                    [1]     in file fileOperation.C at line 870.\n[1] \nFOAM parallel run exiting\n[1] \n";
        assert_eq!(
            last_lines(format!("{foam}{OPEN_MPI_ABORT}").as_bytes()),
            [
                "[1] --> FOAM FATAL ERROR:",
                "[1] Cannot find file \"points\"",
                "[1]     in file fileOperation.C at line 870."
            ]
        );
        let petsc = [
            "------ Error Message ------",
            "Arguments are incompatible",
            "See https://petsc.org/release/faq/ for trouble shooting.",
            "Configure options --prefix=/usr",
            "#1 VecAXPY() at rvector.c:591",
            "#2 a() at cg.c:7",
            "#3 b() at cg.c:8",
            "#4 c() at cg.c:9",
            "#5 main() at cg.c:10",
            "------End of Error Message ------",
        ];
        let petsc = petsc.map(|line| format!("[1]PETSC ERROR: {line}\n")).concat();
        assert_eq!(
            last_lines(format!("{petsc}{OPEN_MPI_ABORT}").as_bytes())[..2],
            ["[1]PETSC ERROR: Arguments are incompatible", "[1]PETSC ERROR: #1 VecAXPY() at rvector.c:591"]
        );
    }

    #[test]
    fn a_long_error_stack_keeps_its_first_line_and_its_origin() {
        let first = "Fatal error in PMPI_Init: Other MPI error, error stack:";
        let lines = last_lines(format!("{first}\n{}bind(9): no port\n", "init(1)...:\n".repeat(8)).as_bytes());
        assert_eq!([&lines[0], &lines[4]], [first, "bind(9): no port"]);
    }

    #[test]
    fn colours_are_dropped_and_other_codes_are_kept() {
        assert_eq!(
            last_lines(b"\x1b[1;31merror:\x1b[m\x1b[K bad\n\x1b[0m\n\x1b[2J\x1b["),
            ["error: bad", "\x1b[2J\x1b["]
        );
    }

    #[test]
    fn a_sanitizers_report_is_quoted_by_its_summary() {
        let summary = "SUMMARY: AddressSanitizer: heap-buffer-overflow cg.c:3 in main";
        assert_eq!(last_lines(format!("{summary}\n  ASan internal: fe\n==7==ABORTING\n").as_bytes()), [summary]);
    }
}

//! The last lines of a rank's output that are worth quoting.

use memchr::memmem;

use crate::render::words;

const LAST_LINES: usize = 5;
const LONGEST_LINE: usize = 200;

/// What UCX, Open MPI and gfortran say around any failure. It would push out what the program said.
const BOILERPLATE: [&str; 16] = [
    "==== backtrace (tid:",
    "] Caught signal ",
    "*** Process received signal ***",
    "] Signal: ",
    "] Signal code: ",
    "*** End of error message ***",
    "*** reported by process",
    "*** MPI_ERRORS_ARE_FATAL",
    "***    and ",
    "NOTE: invoking MPI_ABORT causes",
    "You may or may not see output from other processes",
    "exactly when Open MPI kills them",
    "Program received signal ",
    "Backtrace for this error:",
    "Error termination. Backtrace:",
    "Could not print backtrace:",
];

/// Fit to print, and without colours, empty lines, rules and the stack dumps of libraries.
pub fn last_lines(output: &[u8]) -> Vec<String> {
    let output = without_colours(output);
    let lines: Vec<_> = output.split(|byte| b"\r\n".contains(byte)).map(<[u8]>::trim_ascii_end).collect();
    // A sanitizer's report is long, and ends in a legend.
    let summary = lines.iter().rfind(|line| line.starts_with(b"SUMMARY: ") && contains(line, "Sanitizer: "));
    if let Some(summary) = summary.filter(|_| lines.iter().any(|line| line.ends_with(b"==ABORTING"))) {
        return vec![clipped(summary)];
    }
    let is_place_of_frame = |at: usize| at > 0 && lines[at].starts_with(b"\tat ") && is_frame(lines[at - 1]);
    let kept = (0..lines.len()).rev().filter(|&at| !is_noise(lines[at]) && !is_place_of_frame(at));
    let mut last: Vec<_> = kept.take(LAST_LINES).map(|at| clipped(lines[at])).collect();
    last.reverse();
    last
}

pub fn clipped(line: &[u8]) -> String {
    words::clipped(line, LONGEST_LINE)
}

/// Programs colour their errors when they have a terminal, and the codes would be quoted as text.
fn without_colours(mut text: &[u8]) -> Vec<u8> {
    let mut plain = Vec::new();
    while let Some(start) = memmem::find(text, b"\x1b[") {
        let parameters = text[start + 2..].iter().take_while(|byte| matches!(byte, b'0'..=b';')).count();
        let end = start + 2 + parameters;
        let is_colour = matches!(text.get(end), Some(b'm' | b'K'));
        plain.extend_from_slice(&text[..if is_colour { start } else { end }]);
        text = &text[end + usize::from(is_colour)..];
    }
    [&plain, text].concat()
}

fn is_noise(line: &[u8]) -> bool {
    line.iter().all(|byte| b"-=".contains(byte))
        || is_frame(line)
        || BOILERPLATE.iter().any(|text| contains(line, text))
}

/// `./cg(+0x122a) [0x55d2b86c822a]` from glibc, `#4  0x557f0a95240d in heat`, or the same without `#`.
fn is_frame(line: &[u8]) -> bool {
    let from_glibc = line.ends_with(b"]") && (contains(line, ") [0x") || contains(line, ")[0x"));
    let mut words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    let is_number = |word: &[u8]| word.iter().all(|byte| byte.is_ascii_digit() || *byte == b'#');
    let is_numbered = words.next().is_some_and(is_number) && words.next().is_some_and(|word| word.starts_with(b"0x"));
    from_glibc || (is_numbered && (contains(line, " in ") || contains(line, "()")))
}

fn contains(line: &[u8], text: &str) -> bool {
    memmem::find(line, text.as_bytes()).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_librarys_dump_does_not_push_out_the_programs_words() {
        let ucx = "[n1:7:0:7] Caught signal 11 (Segmentation fault)\n==== backtrace (tid:  7) ====\n \
                   0  /lib/libucs.so.0(+0x2908c) [0x7f0796a8508c]\n 1 0x0000000000401136 main()  cg.c:5\n=========\n";
        let open_mpi = "[n1:7] *** Process received signal ***\n[n1:7] Signal: Aborted (6)\n\
                        [n1:7] [ 4] ./cg(+0x1563)[0x55792b0c2563]\n[n1:7] *** End of error message ***\n";
        let gfortran = "\nProgram received signal SIGSEGV: Segmentation fault\n\nBacktrace for this error:\n\
                        #0  0x557f0a95240d in heat\n\tat /src/halo.f90:27\n";
        for dump in [ucx, open_mpi, gfortran] {
            assert_eq!(last_lines(format!("3 0x1f\n\tat step 4\n{dump}").as_bytes()), ["3 0x1f", " at step 4"]);
        }
    }

    #[test]
    fn colours_are_dropped_and_other_codes_are_quoted() {
        assert_eq!(
            last_lines(b"\x1b[1;31merror:\x1b[m\x1b[K bad\n\x1b[0m\n\x1b[2J\x1b["),
            ["error: bad", r"\u{1b}[2J\u{1b}["]
        );
    }

    #[test]
    fn a_sanitizers_report_is_quoted_by_its_summary() {
        let summary = "SUMMARY: AddressSanitizer: heap-buffer-overflow cg.c:3 in main";
        assert_eq!(last_lines(format!("{summary}\n  ASan internal: fe\n==7==ABORTING\n").as_bytes()), [summary]);
    }
}

//! Picks from the text that gdb prints the parts that are worth showing.
//!
//! gdb's wording changes with its version, so a part is known by the names and numbers in it, and never by its words.

use rankrun_protocol::Pid;
use rankrun_protocol::stack::Source;

/// Returns whole lines, without the empty ones.
pub fn tidy(text: &str) -> String {
    text.lines().filter(|line| !line.trim().is_empty()).flat_map(|line| [line, "\n"]).collect()
}

/// Whether this piece of text, which came while process `pid` ran, is gdb's remark on a thread or on the process.
/// Those would keep the equal answers of two ranks from folding.
pub fn is_remark(text: &str, pid: Pid) -> bool {
    text.contains("libthread_db")
        || text.starts_with('[') && (text.contains("LWP ") || text.contains(&format!(" {pid}")))
}

/// What came before gdb's own account of this signal.
pub fn before_signal<'a>(text: &'a str, name: &str) -> &'a str {
    text.rfind(name).map_or(text, |at| before_last_line(&text[..at + name.len()]))
}

pub fn before_last_line(text: &str) -> &str {
    &text[..text.trim_end_matches('\n').rfind('\n').map_or(0, |end| end + 1)]
}

/// The numbered line of source that ends gdb's description of a frame. A file that gdb cannot read has its name there.
pub fn source_line<'a>(text: &'a str, source: Option<&Source>) -> &'a str {
    let (Some(last), Some(Source { file, line })) = (text.lines().last(), source) else { return "" };
    let is_missing = |rest: &str| rest.ends_with(file) || rest.contains(&format!("{file}: "));
    if last.strip_prefix(&format!("{line}\t")).is_some_and(|rest| !is_missing(rest)) { last } else { "" }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_are_found_in_any_language() {
        assert_eq!(before_signal("x = 1\n\nProgramm erhielt SIGSTOP, angehalten.\nin f\n", "SIGSTOP"), "x = 1\n\n");
        let pid = Pid::from_raw(77);
        assert!(is_remark("[Wechseln zu Thread 0x7f (LWP 78)]\n", pid) && is_remark("[Prozess 77 endete]\n", pid));
        assert!(!is_remark("[step 3] x = 1\n", pid));
        let source = Source { file: "a.c".into(), line: 4 };
        assert_eq!(source_line("#1 f\n4\tin = 1;\n", Some(&source)), "4\tin = 1;");
        for missing in ["4\tin src/a.c", "4\tsrc/a.c: Datei nicht gefunden.", "Warnung: 4\tsrc/a.c: fehlt"] {
            assert_eq!(source_line(missing, Some(&source)), "");
        }
    }
}

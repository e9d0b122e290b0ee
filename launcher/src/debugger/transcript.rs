//! Picks from the text that gdb prints the parts that are worth showing.

/// Returns whole lines. It drops those that say nothing, and those that name a thread, since they would keep
/// the equal answers of two ranks from folding.
pub fn tidy(text: &str) -> String {
    let is_noise = |line: &str| {
        line == "Continuing."
            || ["[Switching to Thread", "[Switching to LWP", "[Thread debugging using", "Using host libthread_db"]
                .iter()
                .any(|start| line.starts_with(start))
    };
    let lines = text.lines().filter(|line| !line.trim().is_empty() && !is_noise(line));
    lines.flat_map(|line| [line, "\n"]).collect()
}

/// What came before gdb's own account of an interrupt or an exit.
pub fn before_stop(text: &str) -> &str {
    let accounts = [" received signal SIGSTOP", "[Inferior 1 (process", "Program terminated with signal"];
    let at = accounts.iter().filter_map(|account| text.rfind(account)).min().unwrap_or(text.len());
    &text[..text[..at].rfind('\n').unwrap_or(0)]
}

/// The numbered line of source that ends gdb's description of a frame, if the file could be read.
pub fn source_line(text: &str) -> &str {
    let last = text.lines().last().unwrap_or_default();
    match last.split_once('\t') {
        Some((number, source)) if number.parse::<u32>().is_ok() && !source.starts_with("in ") => last,
        _ => "",
    }
}

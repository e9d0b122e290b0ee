//! `/etc/hosts`, which is read in place of a lookup, since a slow resolver would stall the start.

use std::collections::HashSet;
use std::net::IpAddr;

/// The names, in lower case, that the file gives to the wanted addresses.
pub fn names_of(is_wanted: impl Fn(IpAddr) -> bool) -> HashSet<String> {
    names_in(&String::from_utf8_lossy(&std::fs::read("/etc/hosts").unwrap_or_default()), is_wanted)
}

fn names_in(table: &str, is_wanted: impl Fn(IpAddr) -> bool) -> HashSet<String> {
    let lines = table.lines().map(|line| line.split('#').next().unwrap_or_default().split_whitespace());
    let wanted = lines.filter_map(|mut words| is_wanted(words.next()?.parse().ok()?).then_some(words));
    wanted.flatten().map(str::to_ascii_lowercase).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const TABLE: &str = "127.0.1.1\tH1.site h1 # h2\n10.0.0.3 h3\n#127.0.0.1 h4\n\nrubbish\n::1 h5\r\n";

    #[test]
    fn only_live_lines_with_a_wanted_address_count() {
        assert_eq!(names_in(TABLE, |address| address.is_loopback()), ["h1.site", "h1", "h5"].map(String::from).into());
    }

    #[test]
    fn fuzz_table() {
        rankrun_fuzz::run([TABLE], |input| names_in(&input.text(), |address| address.is_loopback()));
    }
}

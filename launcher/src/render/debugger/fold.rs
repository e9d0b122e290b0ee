//! Folds answers that are equal but for what differs between any two processes: ids and load addresses.

use std::collections::HashMap;

use rankrun_pmi::Process;
use rankrun_protocol::Ranks;
use rankrun_protocol::debug::Region;

/// Labels are padded to one width, unless that would push the answers further right than this.
const MAX_PADDING: usize = 20;

pub struct Answer<'a> {
    pub process: Process,
    pub text: &'a str,
    pub regions: &'a [Region],
}

/// Each distinct answer with those who gave it, in the order of their first ranks. An id or an address
/// that is not the same for all of them is shown as dots.
pub fn fold<'a>(answers: impl IntoIterator<Item = Answer<'a>>) -> Vec<(Ranks, String)> {
    let mut folds: Vec<(Ranks, Vec<&str>)> = Vec::new();
    let mut by_text = HashMap::new();
    let mut by_meaning = HashMap::new();
    for Answer { process, text, regions } in answers {
        let (words, meaning): (Vec<_>, Vec<_>) = words(text, regions).into_iter().unzip();
        // Answers with equal text always fold, since a plain number may happen to be a valid address in only one of the
        // processes.
        let index = *by_text.entry(words.concat()).or_insert_with(|| *by_meaning.entry(meaning).or_insert(folds.len()));
        if index == folds.len() {
            folds.push((Ranks::default(), words.clone()));
        }
        let (group, shown) = &mut folds[index];
        group.insert(process);
        for (shown, word) in
            shown.iter_mut().zip(words).filter(|(shown, word)| *shown != word && !word.starts_with(' '))
        {
            *shown = if word.starts_with("0x") { "0x..." } else { "..." };
        }
    }
    folds.into_iter().map(|(group, words)| (group, words.concat())).collect()
}

/// A label stands before each answer's first line, and its other lines are indented to match.
pub fn table(rows: &[(String, String)]) -> String {
    let width = rows.iter().map(|(label, _)| label.len() + 2).filter(|&width| width <= MAX_PADDING).max().unwrap_or(2);
    let mut table = String::new();
    for (label, text) in rows {
        let mut margin = format!("[{label}]");
        for line in text.lines() {
            table += format!("{:width$} {line}", std::mem::take(&mut margin)).trim_end();
            table.push('\n');
        }
    }
    table
}

#[derive(PartialEq, Eq, Hash)]
enum Meaning<'a> {
    Literal(&'a str),
    /// An id, the address of a string that is shown as well, or padding that depends on these.
    Incidental,
    /// From the start of a file, the heap or the stack.
    Offset(u64),
    /// Anonymous memory is placed at random, but by whole pages.
    WithinPage(u64),
}

/// Cuts `text` into numbers and what lies between them, without the numbers of the value history.
fn words<'a>(text: &'a str, regions: &[Region]) -> Vec<(&'a str, Meaning<'a>)> {
    let mut words = Vec::new();
    let (mut at, lists_threads) = (0, text.lines().skip(1).any(|line| line.contains("LWP ")));
    while at < text.len() {
        let (before, rest) = text.split_at(at);
        if let Some(value) = after_history_number(rest).filter(|_| !is_in_value(before)) {
            at = text.len() - value.len();
            continue;
        }
        if let (true, gap @ 1..) = (lists_threads, rest.len() - rest.trim_start_matches(' ').len()) {
            words.push((&rest[..gap], Meaning::Incidental));
            at += gap;
            continue;
        }
        let is_word = |character: char| character.is_ascii_alphanumeric();
        let first = rest.chars().next().map_or(1, char::len_utf8);
        let word = &rest[..rest.find(|character| !is_word(character)).unwrap_or(rest.len()).max(first)];
        words.push((word, meaning(word, before, &rest[word.len()..], regions)));
        at += word.len();
    }
    words
}

/// Whether the last line of `before` has come to a value, which may be a string that holds anything.
fn is_in_value(before: &str) -> bool {
    before.bytes().rev().take_while(|&byte| byte != b'\n').any(|byte| b"=\"\t".contains(&byte))
}

pub fn after_history_number(text: &str) -> Option<&str> {
    let number = text.strip_prefix('$')?;
    let rest = number.trim_start_matches(|character: char| character.is_ascii_digit());
    rest.strip_prefix(" = ").filter(|_| rest.len() < number.len())
}

fn meaning<'a>(word: &'a str, before: &str, after: &str, regions: &[Region]) -> Meaning<'a> {
    if ["process ", "LWP "].iter().any(|name| before.ends_with(name)) && word.parse::<u32>().is_ok() {
        return Meaning::Incidental;
    }
    let address = word.strip_prefix("0x").and_then(|digits| u64::from_str_radix(digits, 16).ok());
    match address.and_then(|address| Some((address, Region::containing(address, regions)?.base))) {
        Some(_) if before.ends_with("Thread ") || after.starts_with(" \"") => Meaning::Incidental,
        Some((address, Some(base))) => Meaning::Offset(address.wrapping_sub(base)),
        Some((address, None)) => Meaning::WithinPage(address % 4096),
        None => Meaning::Literal(word),
    }
}

#[cfg(test)]
mod tests {
    use rankrun_pmi::{Rank, WorldId};

    use super::*;

    /// Rank N's program is loaded at 0x5N0000.
    fn folded(texts: &[&str]) -> String {
        let program = |rank| 0x50_0000 + 0x1_0000 * rank as u64;
        let regions: Vec<_> = (0..texts.len())
            .map(program)
            .map(|start| [Region { start, end: start + 0x8000, base: Some(start), path: String::new() }])
            .collect();
        let answers = texts.iter().zip(&regions).zip(0..).map(|((text, regions), rank)| Answer {
            process: Process { world: WorldId(0), rank: Rank(rank) },
            text,
            regions,
        });
        table(&fold(answers).into_iter().map(|(group, text)| (group.to_string(), text)).collect::<Vec<_>>())
    }

    #[test]
    fn history_numbers_go() {
        insta::assert_snapshot!(folded(&["$1 = 41", "$2 = 40", "$17 = 41", "$1 = 41"]), @r"
        [0,2-3] 41
        [1]     40
        ");
        assert_eq!(folded(&["Value returned is $1 = \"$2 = é\""]), "[0] Value returned is \"$2 = é\"\n");
    }

    #[test]
    fn addresses_fold_only_at_the_same_offset() {
        let texts = ["f at 0x500010\n(LWP 7)", "f at 0x510010\n(LWP 8)", "f at 0x520018\n(LWP 9)"];
        insta::assert_snapshot!(folded(&texts), @r"
        [0-1] f at 0x...
              (LWP ...)
        [2]   f at 0x520018
              (LWP 9)
        ");
    }

    #[test]
    fn equal_strings_and_lists_of_threads_fold_wherever_they_are() {
        let strings = ["0x500010 \"a\"", "0x510444 \"a\"", "0x520010 \"b\""];
        assert_eq!(folded(&strings), "[0-1] 0x... \"a\"\n[2]   0x520010 \"b\"\n");
        let threads = [
            "Id  Target Id  Frame\n1 Thread 0x500010 (LWP 7) f",
            "Id  Target Id   Frame\n1 Thread 0x510020 (LWP 10) f",
        ];
        assert_eq!(folded(&threads), "[0-1] Id  Target Id  Frame\n      1 Thread 0x... (LWP ...) f\n");
    }

    #[test]
    fn data_that_looks_like_an_address_is_compared_as_it_is() {
        assert_eq!(folded(&["0x900010", "0x910010"]), "[0] 0x900010\n[1] 0x910010\n");
        assert_eq!(folded(&["0x500010", "0x500010"]), "[0-1] 0x500010\n");
    }
}

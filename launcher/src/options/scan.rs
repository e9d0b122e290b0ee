//! Hydra's grammar: `[options] program [args] [: [options] program [args]]...`.
//!
//! clap cannot read it: long options have one dash and no case, `-genv` takes one word or two, and a
//! program's own arguments run up to a `:`.

use std::ffi::{OsStr, OsString};
use std::iter::Peekable;
use std::os::unix::ffi::OsStrExt;

use super::Error;
use super::given::{Given, Layer, Origin};
use super::table::{Definition, Key, OPTIONS};

/// One segment. The command is empty when only options were given.
#[derive(Debug, Default)]
pub struct Part {
    pub options: Vec<Given>,
    pub command: Vec<OsString>,
}

pub enum Scanned {
    Parts(Vec<Part>),
    /// Help was asked for, on one option or on all.
    Help(Option<Key>),
    Version,
}

pub fn scan(words: impl IntoIterator<Item = OsString>, layer: Layer, origin: &Origin) -> Result<Scanned, Error> {
    let mut words = words.into_iter().peekable();
    let mut parts = Vec::new();
    let mut part = Part::default();
    while let Some(word) = words.next() {
        if word == ":" {
            parts.push(std::mem::take(&mut part));
        } else if word == "--" || !word.as_bytes().starts_with(b"-") {
            part.command.extend((word != "--").then_some(word));
            part.command.extend(std::iter::from_fn(|| words.next_if(|word| word != ":")));
        } else {
            let (option, attached) = identify(&word, words.peek(), origin)?;
            let asks_for_help = |next: &OsString| ["-h", "-help", "--help"].iter().any(|help| next == help);
            match option.key {
                Key::Help => return Ok(Scanned::Help(None)),
                key if attached.is_none() && words.peek().is_some_and(asks_for_help) => {
                    return Ok(Scanned::Help(Some(key)));
                }
                Key::Version => return Ok(Scanned::Version),
                key => {
                    let values = Vec::from_iter(attached.map(OsStr::to_owned));
                    let given = Given { key, values, segment: None, layer, origin: origin.clone() };
                    part.options.push(take_values(given, &mut words)?);
                }
            }
        }
    }
    parts.push(part);
    Ok(Scanned::Parts(parts))
}

/// The option that a word names, and what follows its `=`.
fn identify<'a>(
    word: &'a OsStr,
    next: Option<&OsString>,
    origin: &Origin,
) -> Result<(&'static Definition, Option<&'a OsStr>), Error> {
    // Open MPI's `-H a,b`. Without a list it is Hydra's `-h`.
    if word == "-H" && next.is_some_and(|next| !next.as_bytes().starts_with(b"-")) {
        return Ok((Key::Hosts.definition(), None));
    }
    let (name, attached) = split_at_equals(word);
    let name = name.to_string_lossy();
    match Definition::named(name.trim_start_matches('-')) {
        Some(option) => Ok((option, attached)),
        None => Err(Error::UnknownOption { origin: origin.clone(), advice: advice(&name), word: name.into_owned() }),
    }
}

fn take_values(mut given: Given, words: &mut Peekable<impl Iterator<Item = OsString>>) -> Result<Given, Error> {
    let wanted = given.key.definition().values;
    if wanted.is_empty() && !given.values.is_empty() {
        return Err(given.error("this option takes no value"));
    }
    while given.values.len() < wanted.len() {
        if let (Key::Genv | Key::Env, [pair]) = (given.key, &given.values[..])
            && let (name, Some(value)) = split_at_equals(pair)
        {
            given.values = vec![name.to_owned(), value.to_owned()];
        } else if let Some(word) = words.next() {
            given.values.push(word);
        } else {
            return Err(given.error(format!("{} must follow", wanted[given.values.len()..].join(" "))));
        }
    }
    Ok(given)
}

pub fn split_at_equals(word: &OsStr) -> (&OsStr, Option<&OsStr>) {
    let mut halves = word.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
    (halves.next().unwrap_or(word), halves.next())
}

/// What to try in place of an unknown option.
fn advice(word: &str) -> String {
    let typed = word.trim_start_matches('-').to_lowercase();
    let letters = typed.trim_end_matches(|c: char| c.is_ascii_digit());
    if let Some(option) = Definition::named(letters).filter(|option| !option.values.is_empty()) {
        return format!("did you mean {} {}?", option.names[0], &typed[letters.len()..]);
    }
    let likeness = |name: &str| strsim::jaro_winkler(&typed, name.trim_start_matches('-'));
    let names = OPTIONS.iter().flat_map(|option| option.names).filter(|_| typed.len() < 64);
    match names.map(|name| (likeness(name), name)).max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((likeness, name)) if likeness > 0.85 => format!("did you mean {name}?"),
        _ => "--help lists the options".to_owned(),
    }
}

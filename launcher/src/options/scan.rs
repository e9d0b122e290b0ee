//! The grammar of every dialect: `[options] program [args] [: [options] program [args]]...`.
//!
//! clap cannot read it: long options have one dash and no case, `-genv` takes one word or two, and a
//! program's own arguments run up to a `:`.

use std::ffi::{OsStr, OsString};
use std::iter::Peekable;
use std::os::unix::ffi::OsStrExt;

use super::given::{Given, Layer};
use super::origin::Origin;
use super::table::{Definition, Key, OPTIONS};
use super::{Error, refused};

/// One segment. The command is empty when only options were given.
#[derive(Debug, Default)]
pub struct SegmentWords {
    pub options: Vec<Given>,
    pub command: Vec<OsString>,
}

pub enum Scanned {
    Parts(Vec<SegmentWords>),
    /// Help was asked for, on one option or on all.
    Help(Option<Key>),
    /// The version was asked for, after these options.
    Version(Vec<Given>),
}

pub fn scan(words: impl IntoIterator<Item = OsString>, layer: Layer, origin: &Origin) -> Result<Scanned, Error> {
    let mut words = words.into_iter().peekable();
    let mut parts = Vec::new();
    let mut part = SegmentWords::default();
    while let Some(word) = words.next() {
        if word == ":" {
            parts.push(std::mem::take(&mut part));
        } else if word == "--" || !word.as_bytes().starts_with(b"-") {
            if word != "--" {
                part.command.push(word);
            }
            part.command.extend(std::iter::from_fn(|| words.next_if(|word| word != ":")));
        } else {
            let (key, spelling, attached) = identify(&word, words.peek(), origin)?;
            let asks_for_help = |next: &OsString| ["-h", "-help", "--help"].iter().any(|help| next == help);
            match key {
                Key::Help => return Ok(Scanned::Help(None)),
                key if attached.is_none() && words.peek().is_some_and(asks_for_help) => {
                    return Ok(Scanned::Help(Some(key)));
                }
                Key::Version => return Ok(Scanned::Version(part.options)),
                // Before a program, `-V` is Hydra's `-v`.
                Key::Verbose if spelling == "-V" && words.peek().is_none() => {
                    return Ok(Scanned::Version(part.options));
                }
                key => {
                    let values = Vec::from_iter(attached.map(OsStr::to_owned));
                    let given = Given { spelling, ..Given::new(key, values, layer, origin.clone()) };
                    part.options.push(take_values(given, &mut words)?);
                }
            }
        }
    }
    parts.push(part);
    Ok(Scanned::Parts(parts))
}

/// The option that a word names, its spelling, and what follows its `=`.
fn identify<'a>(
    word: &'a OsStr,
    next: Option<&OsString>,
    origin: &Origin,
) -> Result<(Key, &'static str, Option<&'a OsStr>), Error> {
    let (name, attached) = split_at_equals(word);
    let name = name.to_string_lossy();
    let next = attached.or(next.map(OsString::as_os_str)).map(OsStr::as_bytes);
    let unsupported = |advice| Error::Unsupported { origin: origin.clone(), word: name.to_string(), advice };
    // Hydra ignores case, but other launchers give these capitals meanings of their own.
    let (key, spelling) = match name.trim_start_matches('-') {
        "H" if next.is_some_and(|next| !next.starts_with(b"-")) => (Key::Hosts, "-H"),
        "N" => (Key::Count, "-N"),
        "V" => (Key::Verbose, "-V"),
        // Intel's `-s` takes ranks. Open MPI's takes nothing, and is `--preload-binary`.
        "s" if !next
            .is_some_and(|next| next == b"all" || next == b"none" || next.first().is_some_and(u8::is_ascii_digit)) =>
        {
            return Err(unsupported("-s RANKS chooses who reads stdin, and --stage FILE copies a file to every host"));
        }
        bare => match (Definition::named(bare), refused::option(bare)) {
            (Some((option, spelling)), _) => (option.key, spelling),
            (None, Some(advice)) => return Err(unsupported(advice)),
            (None, None) => {
                return Err(Error::UnknownOption { origin: origin.clone(), advice: advice(&name), word: name.into() });
            }
        },
    };
    Ok((key, spelling, attached))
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
    if let Some((option, _)) = Definition::named(letters).filter(|(option, _)| !option.values.is_empty()) {
        return format!("did you mean {} {}?", option.names[0], &typed[letters.len()..]);
    }
    let likeness = |name: &str| strsim::jaro_winkler(&typed, name.trim_start_matches('-'));
    let names = OPTIONS.iter().flat_map(|option| option.names).filter(|_| typed.len() < 64);
    match names.map(|name| (likeness(name), name)).max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((likeness, name)) if likeness > 0.85 => format!("did you mean {name}?"),
        _ => "--help lists the options".to_owned(),
    }
}

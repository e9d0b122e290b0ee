//! A list of hosts with their slots, as `-hosts` and host files write it.

use std::net::Ipv6Addr;
use std::path::Path;

use rankrun_protocol::binding::{BindTo, SyntaxError};
use rankrun_protocol::transport::Host;

use super::MAX_RANKS;
use super::hostlist::{self, MAX_HOSTS, RangeError};
use crate::options::given::count;
use crate::options::{Error, TextFile};

/// A range copies these to each of its hosts.
const MAX_USER: usize = 255;
const MAX_BINDING: usize = 2048;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub host: Host,
    pub slots: u32,
    pub binding: Option<String>,
}

/// In the user's order. A name may come back, but never twice in a row.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SlotList(pub Vec<Entry>);

#[derive(Debug, thiserror::Error)]
pub enum HostError {
    #[error(transparent)]
    Range(#[from] RangeError),
    #[error(transparent)]
    Binding(#[from] SyntaxError),
    #[error("{0:?} is not a host name")]
    Name(String),
    #[error("{0:?} is not a number of slots: {1}")]
    Slots(String, String),
    #[error("unexpected {0:?}; a line is NAME[:SLOTS] [slots=N] [user=NAME] [binding=SPEC]")]
    Word(String),
    #[error("a {0} is longer than the limit of {1} bytes")]
    TooLong(&'static str, usize),
    #[error("no host is named")]
    Empty,
}

impl SlotList {
    pub fn single(name: String) -> Self {
        Self(vec![Entry { host: Host::named(name), slots: 1, binding: None }])
    }

    /// Reads `a:2,b,n[1-4]`.
    pub fn parse(text: &str) -> Result<Self, HostError> {
        let mut list = Self::default();
        hostlist::split(text).try_for_each(|item| list.add(&Item::parse(item)?))?;
        if list.0.is_empty() { Err(HostError::Empty) } else { Ok(list) }
    }

    pub fn read(path: &Path) -> Result<Self, Error> {
        Self::read_lines(path, |list, words| {
            let mut item = Item::parse(words[0])?;
            words[1..].iter().try_for_each(|word| item.amend(word))?;
            list.add(&item)
        })
    }

    /// Reads a file of hosts in any layout. `add` gets the words of each line, of which there is at least one.
    pub fn read_lines(path: &Path, add: impl Fn(&mut Self, &[&str]) -> Result<(), HostError>) -> Result<Self, Error> {
        let file = TextFile::read("host file", path)?;
        let mut list = Self::default();
        for (line, words) in file.lines() {
            let text = String::from_utf8_lossy(&words.join(&b' ')).into_owned();
            let words: Vec<_> = text.split('#').next().unwrap_or_default().split_whitespace().collect();
            if !words.is_empty() {
                add(&mut list, &words).map_err(|error| file.error(line, error))?;
            }
        }
        if list.0.is_empty() {
            return Err(Error::Impossible(format!("the host file {} names no host", path.display())));
        }
        Ok(list)
    }

    /// Adds a name or range with a count of slots that a batch system gave.
    pub fn add_named(&mut self, pattern: &str, slots: &str) -> Result<(), HostError> {
        self.add(&Item { slots: parse_slots(slots)?, ..Item::parse(pattern)? })
    }

    fn add(&mut self, item: &Item) -> Result<(), HostError> {
        let names = hostlist::expand(item.pattern)?;
        if self.0.len() + names.len() > MAX_HOSTS {
            return Err(RangeError::TooMany.into());
        }
        for name in names {
            let host = Host { name: checked_name(name)?, user: item.user.map(str::to_owned), credential: None };
            match self.0.last_mut() {
                Some(last) if last.host.name == host.name => {
                    last.slots = last.slots.saturating_add(item.slots);
                    last.host.user = host.user.or(last.host.user.take());
                    last.binding = item.binding.map(str::to_owned).or(last.binding.take());
                }
                _ => self.0.push(Entry { host, slots: item.slots, binding: item.binding.map(str::to_owned) }),
            }
        }
        Ok(())
    }

    pub fn slots(&self) -> u64 {
        self.0.iter().map(|entry| u64::from(entry.slots)).sum()
    }
}

/// A list's item or a file's line, before its ranges are expanded.
struct Item<'a> {
    pattern: &'a str,
    slots: u32,
    user: Option<&'a str>,
    binding: Option<&'a str>,
}

impl<'a> Item<'a> {
    /// Reads `[USER@]NAME[:SLOTS]`. An IPv6 address needs brackets if slots follow.
    fn parse(text: &'a str) -> Result<Self, HostError> {
        let (user, text) = text.rsplit_once('@').map_or((None, text), |(user, rest)| (Some(user), rest));
        let bracketed = text.strip_prefix('[').and_then(|rest| rest.split_once(']'));
        let (pattern, rest) = match bracketed.filter(|(address, _)| is_ipv6(address)) {
            Some((address, rest)) => (address, rest.strip_prefix(':').unwrap_or(rest)),
            None if is_ipv6(text) => (text, ""),
            None => text.split_once(':').unwrap_or((text, "")),
        };
        // Hydra ignores a third field.
        let slots = rest.split(':').next().filter(|slots| !slots.is_empty()).map_or(Ok(1), parse_slots)?;
        Ok(Self { pattern, slots, user: user.map(checked_user).transpose()?, binding: None })
    }

    fn amend(&mut self, word: &'a str) -> Result<(), HostError> {
        match word.split_once('=') {
            Some(("user", user)) => self.user = Some(checked_user(user)?),
            Some(("binding", binding)) if binding.len() > MAX_BINDING => {
                return Err(HostError::TooLong("binding", MAX_BINDING));
            }
            Some(("binding", binding)) => self.binding = Some(binding.parse::<BindTo>().map(|_| binding)?),
            Some(("slots", slots)) => self.slots = parse_slots(slots)?,
            // Open MPI's cap on oversubscription, which is never refused here.
            Some(("max_slots" | "max-slots", slots)) => drop(parse_slots(slots)?),
            _ => return Err(HostError::Word(word.to_owned())),
        }
        Ok(())
    }
}

fn parse_slots(text: &str) -> Result<u32, HostError> {
    count(MAX_RANKS)(text).map_err(|problem| HostError::Slots(text.to_owned(), problem))
}

fn is_ipv6(text: &str) -> bool {
    text.split('%').next().is_some_and(|address| address.parse::<Ipv6Addr>().is_ok())
}

/// Names become arguments of `ssh` and parts of file names, so none may pass for an option or a path.
fn checked_name(name: String) -> Result<String, HostError> {
    let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-+:%".contains(&byte));
    if plain && !name.is_empty() && !name.starts_with(['-', '.']) { Ok(name) } else { Err(HostError::Name(name)) }
}

fn checked_user(user: &str) -> Result<&str, HostError> {
    if user.len() > MAX_USER {
        return Err(HostError::TooLong("user name", MAX_USER));
    }
    let plain = !user.is_empty() && !user.starts_with('-') && !user.contains(|c: char| c.is_control() || c == ' ');
    if plain { Ok(user) } else { Err(HostError::Name(format!("{user}@"))) }
}

//! A list of hosts with their slots, as `-hosts` and host files write it.

use std::collections::HashMap;
use std::net::Ipv6Addr;
use std::path::Path;
use std::sync::Arc;

use rankrun_protocol::binding::{BindTo, SyntaxError};
use rankrun_protocol::transport::Host;

use super::MAX_RANKS;
use super::hostlist::{self, MAX_HOSTS, RangeError};
use crate::options::given::count;
use crate::options::{Error, TextFile};

/// A range copies the user and the binding to each of its hosts, so their lengths are limited.
const MAX_USER: usize = 255;
const MAX_BINDING: usize = 2048;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub host: Host,
    pub slots: u32,
    pub source: SlotSource,
    /// How many items or lines in a row have named it.
    pub mentions: u32,
    pub max_slots: Option<u32>,
    pub binding: Option<Arc<BindTo>>,
}

/// Where an entry's number of slots comes from. It is 1 until a dialect decides otherwise, unless it was listed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SlotSource {
    Unlisted,
    Listed,
    /// Open MPI's `NAME:*`.
    Cpus,
}

/// The entries are in the user's order. A host may have several, but adjacent ones are merged.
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
    #[error("a port is not supported here; give the host a Port in ~/.ssh/config")]
    Port,
    #[error("no host is named")]
    Empty,
}

impl Entry {
    /// Replaces Open MPI's `+n2` by the host at that index in `hosts`.
    pub fn relative_to(&self, hosts: &[&Entry]) -> Result<Self, String> {
        let Some(rest) = self.host.name.strip_prefix('+') else { return Ok(self.clone()) };
        let index = rest.strip_prefix('n').and_then(|index| index.parse::<usize>().ok());
        let problem = || format!("{} is not +nINDEX for one of the {} allocated hosts", self.host.name, hosts.len());
        let found = index.and_then(|index| hosts.get(index)).ok_or_else(problem)?;
        Ok(Self { host: found.host.clone(), ..self.clone() })
    }

    pub fn list_slots(&mut self, slots: u32) {
        (self.slots, self.source) = (slots, SlotSource::Listed);
    }

    /// Adds a later mention of the same host.
    fn absorb(&mut self, later: Entry) {
        self.slots = self.slots.saturating_add(later.slots);
        self.source = self.source.max(later.source);
        self.mentions = self.mentions.saturating_add(later.mentions);
        self.max_slots = later.max_slots.max(self.max_slots);
        self.host.user = later.host.user.or(self.host.user.take());
        self.binding = later.binding.or(self.binding.take());
    }
}

impl SlotList {
    pub fn single(name: String) -> Self {
        Self(vec![Item::named("").entry(name)])
    }

    /// Each host once, where it first stands. As in Open MPI, a host without a count has a slot for each time that
    /// it is repeated, or else its `max_slots`.
    pub fn merged(&self) -> Vec<Entry> {
        let mut entries: Vec<Entry> = Vec::new();
        let mut places = HashMap::new();
        for entry in &self.0 {
            let place = *places.entry(&entry.host.name).or_insert(entries.len());
            match entries.get_mut(place) {
                Some(first) => first.absorb(entry.clone()),
                None => entries.push(entry.clone()),
            }
        }
        for entry in entries.iter_mut().filter(|entry| entry.source == SlotSource::Unlisted) {
            if let Some(slots) = Some(entry.mentions).filter(|&mentions| mentions > 1).or(entry.max_slots) {
                entry.list_slots(slots);
            }
        }
        entries
    }

    /// Reads `a:2,b,n[1-4]`.
    pub fn parse(text: &str) -> Result<Self, HostError> {
        let mut list = Self::default();
        for item in hostlist::split(text) {
            list.add(&Item::parse(item)?)?;
        }
        if list.0.is_empty() { Err(HostError::Empty) } else { Ok(list) }
    }

    pub fn read(path: &Path) -> Result<Self, Error> {
        Self::read_lines(path, |list, words| {
            let mut item = Item::parse(words[0])?;
            for word in &words[1..] {
                item.amend(word)?;
            }
            list.add(&item)
        })
    }

    /// Reads a file of hosts in any layout. `add` gets the words of each line, of which there is at least one.
    pub fn read_lines(path: &Path, add: impl Fn(&mut Self, &[&str]) -> Result<(), HostError>) -> Result<Self, Error> {
        let file = TextFile::read("host file", path)?;
        let mut list = Self::default();
        for (line, text) in file.text_lines() {
            add(&mut list, &tighten(&text).split(' ').collect::<Vec<_>>()).map_err(|error| file.error(line, error))?;
        }
        if list.0.is_empty() {
            return Err(Error::Impossible(format!("the host file {} names no host", path.display())));
        }
        Ok(list)
    }

    /// Adds a name or range with a count of slots that a batch system gave.
    pub fn add_named(&mut self, pattern: &str, slots: &str) -> Result<(), HostError> {
        self.add(&Item { slots: parse_slots(slots)?, source: SlotSource::Listed, ..Item::parse(pattern)? })
    }

    fn add(&mut self, item: &Item) -> Result<(), HostError> {
        let names = hostlist::expand(item.pattern)?;
        if self.0.len() + names.len() > MAX_HOSTS {
            return Err(RangeError::TooMany.into());
        }
        for name in names {
            let entry = item.entry(checked_name(name)?);
            match self.0.last_mut() {
                Some(last) if last.host.name == entry.host.name => last.absorb(entry),
                _ => self.0.push(entry),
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
    source: SlotSource,
    max_slots: Option<u32>,
    user: Option<&'a str>,
    binding: Option<Arc<BindTo>>,
}

impl<'a> Item<'a> {
    fn named(pattern: &'a str) -> Self {
        Self { pattern, slots: 1, source: SlotSource::Unlisted, max_slots: None, user: None, binding: None }
    }

    fn entry(&self, name: String) -> Entry {
        let Self { slots, source, max_slots, .. } = *self;
        let host = Host { user: self.user.map(str::to_owned), ..Host::named(name) };
        Entry { host, slots, source, mentions: 1, max_slots, binding: self.binding.clone() }
    }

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
        let (slots, source) = match rest.split(':').next().unwrap_or_default() {
            "" => (1, SlotSource::Unlisted),
            "*" | "auto" => (1, SlotSource::Cpus),
            slots => (parse_slots(slots)?, SlotSource::Listed),
        };
        Ok(Self { slots, source, user: user.map(checked_user).transpose()?, ..Self::named(pattern) })
    }

    fn amend(&mut self, word: &'a str) -> Result<(), HostError> {
        match word.split_once('=') {
            Some(("user" | "username" | "user_name" | "user-name", user)) => self.user = Some(checked_user(user)?),
            Some(("binding", binding)) if binding.len() > MAX_BINDING => {
                return Err(HostError::TooLong("binding", MAX_BINDING));
            }
            Some(("binding", binding)) => self.binding = Some(Arc::new(binding.parse()?)),
            Some(("slots" | "cpu" | "count", slots)) => {
                (self.slots, self.source) = (parse_slots(slots)?, SlotSource::Listed)
            }
            Some(("max_slots" | "max-slots" | "slots_max" | "slots-max" | "max_cpu" | "max_count", slots)) => {
                self.max_slots = Some(parse_slots(slots)?);
            }
            Some(("port", _)) => return Err(HostError::Port),
            _ => return Err(HostError::Word(word.to_owned())),
        }
        Ok(())
    }
}

/// Open MPI allows blanks round an `=`. The words of `line` must be one space apart.
pub fn tighten(line: &str) -> String {
    line.replace(" =", "=").replace("= ", "=")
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

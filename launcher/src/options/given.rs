//! The options that were given, each with where it came from, and the rules of repetition and precedence.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fmt;
use std::time::Duration;

use super::classes::Repeat;
use super::table::Key;
use super::{Error, Origin};

/// Where options come from. An earlier layer wins over a later one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Layer {
    CommandLine,
    Configuration,
    /// `--mca` and its like, which an option of the same meaning beats.
    Parameters,
    Variables,
    ParameterFile,
    ExtraSite,
    Site,
}

/// One use of an option.
#[derive(Clone, Debug)]
pub struct Given {
    pub key: Key,
    /// The one of the option's names that was used.
    pub spelling: &'static str,
    /// A flag has a value only when a variable set it.
    pub values: Vec<OsString>,
    /// The index of its segment, or `None` if it holds for every segment.
    pub segment: Option<usize>,
    pub layer: Layer,
    pub origin: Origin,
}

impl Given {
    pub fn new(key: Key, values: Vec<OsString>, layer: Layer, origin: Origin) -> Self {
        Self { key, spelling: key.definition().names[0], values, segment: None, layer, origin }
    }

    /// Another option in the same place, for which this one stands.
    pub fn rewritten(&self, key: Key, values: &[&str]) -> Self {
        let values = values.iter().map(OsString::from).collect();
        let segment = self.segment.filter(|_| key.definition().per_segment);
        Self { segment, ..Self::new(key, values, self.layer, self.origin.clone()) }
    }

    pub fn value(&self) -> &OsStr {
        self.values.first().map_or(OsStr::new(""), |value| value)
    }

    pub fn error(&self, problem: impl ToString) -> Error {
        Error::BadOption { given: self.to_string(), problem: problem.to_string() }
    }

    pub fn text(&self) -> Result<&str, Error> {
        self.value().to_str().ok_or_else(|| self.error("this must be UTF-8 text"))
    }

    pub fn parse<T, E: fmt::Display>(&self, parser: impl FnOnce(&str) -> Result<T, E>) -> Result<T, Error> {
        parser(self.text()?).map_err(|problem| self.error(problem))
    }

    /// The value as the table's `choices` spell it.
    pub fn choice(&self) -> Result<&'static str, Error> {
        let choices = self.key.definition().choices;
        let found = choices.iter().find(|choice| self.value().eq_ignore_ascii_case(choice));
        found.copied().ok_or_else(|| self.error(format!("choose one of {}", choices.join(", "))))
    }

    fn is_on(&self) -> Result<bool, Error> {
        if self.values.is_empty() { Ok(true) } else { self.parse(boolean) }
    }
}

impl fmt::Display for Given {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.origin)?;
        if let Origin::Variable(_) | Origin::Parameter(_) = self.origin {
            return write!(f, "{}", self.value().display());
        }
        f.write_str(self.spelling)?;
        for value in &self.values {
            match value.to_string_lossy() {
                text if text.is_empty() => f.write_str(" ''")?,
                text if text.chars().count() > 80 => write!(f, " {text:.80}...")?,
                text => write!(f, " {text}")?,
            }
        }
        Ok(())
    }
}

/// Layers must be added in their order, so that the first match is the one that wins.
#[derive(Debug, Default)]
pub struct Options {
    all: Vec<Given>,
    /// Indices into `all` by segment, so that a job of thousands of segments is planned in linear time.
    places: BTreeMap<Option<usize>, Vec<usize>>,
}

impl Options {
    pub fn add(&mut self, given: Given) -> Result<(), Error> {
        let repeat = given.key.definition().repeat;
        let place = self.places.entry(given.segment).or_default();
        let is_rival = |old: &Given| old.layer == given.layer && old.key.competes_with(given.key);
        let rival = (repeat != Repeat::Adds).then(|| place.iter().find(|&&old| is_rival(&self.all[old]))).flatten();
        match rival.map(|&old| &mut self.all[old]) {
            None => {
                place.push(self.all.len());
                self.all.push(given);
            }
            Some(old) if old.key == given.key && repeat == Repeat::LastWins => *old = given,
            // Two launchers' variables may both be set, and the dialect's own is added first.
            Some(old) if [&old.origin, &given.origin].iter().any(|origin| matches!(origin, Origin::Parameter(_))) => {}
            // Hydra's files often repeat a global option on every line, and it heeds the first.
            Some(old) if old.key == given.key && given.layer == Layer::Configuration && given.segment.is_none() => {}
            Some(old) if old.key == given.key && repeat == Repeat::Same && old.values == given.values => {}
            Some(old) if old.key == given.key && old.values == given.values => {
                return Err(Error::Repeated(given.to_string()));
            }
            Some(old) => return Err(Error::Conflict { first: old.to_string(), second: given.to_string() }),
        }
        Ok(())
    }

    /// The winning use of an option. It is `None` if a rival, such as `--no-pty` for `--pty`, wins instead.
    pub fn get(&self, key: Key) -> Option<&Given> {
        self.contenders(key).next().filter(|given| given.key == key)
    }

    /// Every use of an option and of its rivals, the winner first.
    pub fn contenders(&self, key: Key) -> impl Iterator<Item = &Given> {
        let (shared, all) =
            if key.definition().per_segment { (&[][..], &self.all[..]) } else { (self.at(None), &[][..]) };
        shared.iter().map(|&index| &self.all[index]).chain(all).filter(move |given| given.key.competes_with(key))
    }

    /// The winner among a per-segment option and its rivals.
    pub fn in_segment(&self, segment: usize, key: Key) -> Option<&Given> {
        self.holding_for(Some(segment)).find(|given| given.key.competes_with(key))
    }

    /// Every use of an option and of its rivals in the nearest layer that has one.
    pub fn nearest(&self, key: Key) -> impl Iterator<Item = &Given> {
        let layer = self.contenders(key).next().map(|given| given.layer);
        self.contenders(key).filter(move |given| Some(given.layer) == layer)
    }

    /// Every use of these options that holds for `segment`, ordered so that a later one should override an earlier one.
    pub fn rising(&self, segment: Option<usize>, keys: &[Key]) -> Vec<&Given> {
        let mut uses: Vec<_> = self.holding_for(segment).filter(|given| keys.contains(&given.key)).collect();
        uses.sort_by_key(|given| std::cmp::Reverse(given.layer));
        uses
    }

    pub fn value(&self, key: Key) -> Option<OsString> {
        self.get(key).map(|given| given.value().to_owned())
    }

    pub fn text(&self, key: Key) -> Result<Option<String>, Error> {
        self.get(key).map(|given| given.text().map(str::to_owned)).transpose()
    }

    pub fn choice(&self, key: Key) -> Result<Option<&'static str>, Error> {
        self.get(key).map(Given::choice).transpose()
    }

    pub fn parse<T, E: fmt::Display>(
        &self,
        key: Key,
        parser: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Option<T>, Error> {
        self.get(key).map(|given| given.parse(parser)).transpose()
    }

    pub fn flag(&self, key: Key) -> Result<bool, Error> {
        Ok(self.switch(key)? == Some(true))
    }

    /// Whether a flag is on, where its rival turns it off. `None` if neither was given.
    pub fn switch(&self, key: Key) -> Result<Option<bool>, Error> {
        self.contenders(key).next().map(|given| Ok(given.is_on()? == (given.key == key))).transpose()
    }

    /// A use of a flag that forbids something. It counts in any layer, so that a user cannot undo a site's setting.
    pub fn prohibition(&self, key: Key) -> Result<Option<&Given>, Error> {
        for given in self.rising(None, &[key]) {
            if given.is_on()? {
                return Ok(Some(given));
            }
        }
        Ok(None)
    }

    /// The options of every segment and those of this one, in the order in which they were added.
    fn holding_for(&self, segment: Option<usize>) -> impl Iterator<Item = &Given> {
        let mut indices = [self.at(None), segment.map_or(&[], |_| self.at(segment))].concat();
        indices.sort();
        indices.into_iter().map(|index| &self.all[index])
    }

    fn at(&self, segment: Option<usize>) -> &[usize] {
        self.places.get(&segment).map_or(&[], Vec::as_slice)
    }
}

pub fn boolean(text: &str) -> Result<bool, &'static str> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "yes" | "true" | "on" | "enable" | "enabled" | "y" | "t" => Ok(true),
        "0" | "no" | "false" | "off" | "disable" | "disabled" | "n" | "f" => Ok(false),
        _ => Err("write 1, yes, true or on; or 0, no, false or off"),
    }
}

/// A parser of whole numbers from 1 to `limit`.
pub fn count(limit: u32) -> impl Fn(&str) -> Result<u32, String> {
    move |text| match text.trim().parse::<u32>() {
        Ok(count) if (1..=limit).contains(&count) => Ok(count),
        Err(error) if *error.kind() != std::num::IntErrorKind::PosOverflow => Err("a whole number is needed".into()),
        Ok(0) => Err("at least 1 is needed".into()),
        _ => Err(format!("that is more than the limit of {limit}")),
    }
}

/// A time in seconds, where 0 is none. Ten years at most, so that adding it to a clock cannot overflow.
pub fn seconds(text: &str) -> Result<Option<Duration>, &'static str> {
    const TEN_YEARS: f64 = 315_360_000.0;
    let seconds = text.trim().parse::<f64>().ok().filter(|seconds| seconds.is_finite() && *seconds >= 0.0);
    let seconds = seconds.ok_or("a number of seconds is needed")?;
    Ok((seconds > 0.0).then(|| Duration::from_secs_f64(seconds.min(TEN_YEARS))))
}

//! The job that a `launch` or an `attach` request names, and the reading of a request's arguments.

use std::collections::BTreeMap;
use std::str::FromStr;

use serde::Deserialize;
use serde_json::Value;

use super::error::{Error, Result};
use crate::control::JobName;
use crate::job::choice::Choice;
use crate::render::words;

#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub job: Job,
    /// `None` runs the job without a debugger.
    pub debug_ranks: Option<Choice>,
    pub stop_on_entry: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Job {
    Launch(Launch),
    /// `None` is the user's only job.
    Attach(Option<JobName>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Launch {
    /// The launcher's command line.
    pub words: Vec<String>,
    pub directory: Option<String>,
    /// A variable without a value is removed.
    pub environment: BTreeMap<String, Option<String>>,
}

/// A request's arguments. An error names the field.
#[derive(Clone, Copy)]
pub struct Arguments<'a>(pub &'a Value);

impl<'a> Arguments<'a> {
    /// Lua and Emacs Lisp write an empty list and an empty object alike, so both count as absent.
    pub fn optional<T: Deserialize<'a>>(self, field: &'static str) -> Result<Option<T>> {
        match &self.0[field] {
            Value::Null => Ok(None),
            Value::Array(items) if items.is_empty() => Ok(None),
            Value::Object(items) if items.is_empty() => Ok(None),
            value => T::deserialize(value).map(Some).map_err(|error| wrong(field, error)),
        }
    }

    pub fn required<T: Deserialize<'a>>(self, field: &'static str) -> Result<T> {
        self.optional(field)?.ok_or(Error::Missing(field))
    }

    pub fn or_default<T: Deserialize<'a> + Default>(self, field: &'static str) -> Result<T> {
        Ok(self.optional(field)?.unwrap_or_default())
    }

    /// Takes a number or a string, since an editor's prompt gives a string, and an empty one for no answer.
    pub fn parsed<T: FromStr<Err: ToString>>(self, field: &'static str) -> Result<Option<T>> {
        let text = match &self.0[field] {
            Value::Number(number) => number.to_string(),
            _ => self.or_default(field)?,
        };
        let text = Some(text.trim()).filter(|text| !text.is_empty());
        text.map(|text| text.parse().map_err(|error| wrong(field, error))).transpose()
    }
}

pub fn wrong(field: &'static str, why: impl ToString) -> Error {
    Error::Wrong { field, why: words::quoted(&why.to_string()) }
}

impl Target {
    pub fn launch(arguments: Arguments) -> Result<Self> {
        let chosen = arguments.parsed("debugRanks")?.unwrap_or(Choice::All);
        let debug_ranks = Some(chosen).filter(|_| arguments.0["noDebug"] != true);
        let mut line: Vec<String> = match &debug_ranks {
            None => Vec::new(),
            Some(Choice::All) => vec!["--gdb".into()],
            Some(Choice::Named(ranks)) => vec!["--gdb-ranks".into(), words::as_typed(ranks)],
        };
        if let Some(count) = arguments.parsed::<u32>("ranks")? {
            line.extend(["-n".into(), count.to_string()]);
        }
        line.extend(arguments.or_default::<Vec<String>>("options")?);
        let program = Some(arguments.required::<String>("program")?).filter(|program| !program.is_empty());
        line.extend(["--".into(), program.ok_or(Error::Missing("program"))?]);
        line.extend(arguments.or_default::<Vec<String>>("args")?);

        let mut environment: BTreeMap<String, _> = arguments.or_default("env")?;
        if let Some(name) = environment.keys().find(|name| name.is_empty() || name.contains('=')) {
            return Err(wrong("env", format!("{name:?} cannot be the name of a variable")));
        }
        if debug_ranks.is_none() {
            // These would hold the ranks for a debugger that never comes.
            environment.extend(["RANKRUN_GDB", "RANKRUN_GDB_RANKS"].map(|name| (name.into(), None)));
        }
        let launch = Launch { words: line, directory: arguments.parsed("cwd")?, environment };
        Ok(Self { job: Job::Launch(launch), debug_ranks, stop_on_entry: arguments.or_default("stopOnEntry")? })
    }

    pub fn attach(arguments: Arguments) -> Result<Self> {
        Ok(Self {
            job: Job::Attach(arguments.parsed("job")?),
            debug_ranks: Some(arguments.parsed("debugRanks")?.unwrap_or(Choice::All)),
            // Someone who attaches wants first of all to see where the ranks are.
            stop_on_entry: arguments.optional("stopOnEntry")?.unwrap_or(true),
        })
    }

    pub fn is_launched(&self) -> bool {
        matches!(self.job, Job::Launch(_))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn line(arguments: Value) -> String {
        match Target::launch(Arguments(&arguments)) {
            Ok(Target { job: Job::Launch(launch), .. }) => launch.words.join("|"),
            other => other.unwrap_err().to_string(),
        }
    }

    #[test]
    fn a_launch_becomes_a_command_line() {
        let full = json!({"program": "-a b", "args": ["-n", "$x y"], "ranks": "8", "debugRanks": 3, "options": ["-l"]});
        assert_eq!(line(full), "--gdb-ranks|3|-n|8|-l|--|-a b|-n|$x y");
        assert_eq!(line(json!({"program": "a", "args": {}, "env": [], "debugRanks": ""})), "--gdb|--|a");
        assert_eq!(line(json!({"program": "a", "noDebug": true, "ranks": 2})), "-n|2|--|a");
    }

    #[test]
    fn a_wrong_field_is_named() {
        assert_eq!(line(json!({})), "\"program\" is missing");
        for (field, value) in [("ranks", json!(-1)), ("args", json!("x")), ("env", json!({"A=": "b"}))] {
            assert!(line(json!({"program": "a", field: value})).starts_with(&format!("\"{field}\" is wrong: ")));
        }
    }
}

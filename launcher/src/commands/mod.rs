//! `rankrun COMMAND`. Each command is a file with its clap `command` and its `run`, and a line in [`COMMANDS`].

pub mod daemon;
mod dap;
mod debug;
mod doctor;
mod gdbserver;
mod generate;
mod jobs;
mod links;
mod logs;
mod nameserver;
mod report;
mod stacks;
mod top;

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use clap::{ArgMatches, Command};

pub use self::doctor::hardware::survey_hardware;
use crate::options;
use crate::terminal::{self, Outcome};

/// The name is here as well as in the definition, so that starting a job builds no definition.
type Entry = (&'static str, fn() -> Command, fn(&ArgMatches) -> Outcome);

#[rustfmt::skip]
const COMMANDS: &[Entry] = &[
    ("jobs", jobs::command, jobs::run),
    ("report", report::command, report::run),
    ("stacks", stacks::command, stacks::run),
    ("top", top::command, top::run),
    ("logs", logs::command, logs::run),
    ("debug", debug::command, debug::run),
    ("dap", dap::command, dap::run),
    ("gdbserver", debug::gdbserver_command, debug::run_gdbserver),
    ("daemon", daemon::command, daemon::run),
    ("doctor", doctor::command, doctor::run),
    ("nameserver", nameserver::command, nameserver::run),
    ("links", links::command, links::run),
    ("generate", generate::command, generate::run),
];

pub fn definitions() -> impl Iterator<Item = Command> {
    COMMANDS.iter().map(|(_, command, _)| command())
}

/// Runs the command that the first word names, if it names one.
pub fn run(words: &[OsString]) -> Option<Outcome> {
    let (name, command, run) = COMMANDS.iter().find(|(name, ..)| words.first().is_some_and(|word| word == name))?;
    let command = command().bin_name(format!("rankrun {name}"));
    let words = with_two_dashes(&command, words);
    Some(match command.try_get_matches_from(words) {
        Ok(matches) => run(&matches),
        Err(error) if error.use_stderr() => Err(error.to_string().trim_start_matches("error: ").trim_end().into()),
        Err(help) => terminal::print(help.to_string()),
    })
}

/// Respells Hydra's `-hosts` as the `--hosts` that clap knows.
fn with_two_dashes(command: &Command, words: &[OsString]) -> Vec<OsString> {
    let end = words.iter().position(|word| word == "--").unwrap_or(words.len());
    let respelled = words[..end].iter().map(|word| {
        let (name, value) = options::split_at_equals(word);
        let name = name.to_string_lossy().trim_start_matches('-').to_lowercase();
        if !word.as_bytes().starts_with(b"-") || !has_long_option(command, &name) {
            return word.clone();
        }
        let mut word = OsString::from(format!("--{name}"));
        word.extend(value.into_iter().flat_map(|value| ["=".as_ref(), value]));
        word
    });
    respelled.chain(words[end..].iter().cloned()).collect()
}

fn has_long_option(command: &Command, name: &str) -> bool {
    let mut longs = command.get_arguments().filter_map(|arg| arg.get_long_and_visible_aliases()).flatten();
    name == "help" || longs.any(|long| long == name) || command.get_subcommands().any(|sub| has_long_option(sub, name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_definition_is_sound_and_has_its_entrys_name() {
        for ((name, ..), command) in COMMANDS.iter().zip(definitions()) {
            assert_eq!(*name, command.get_name());
            command.debug_assert();
        }
    }

    #[test]
    fn host_options_take_hydras_spellings() {
        let command = Command::new("probe").args(options::host_args());
        let words = ["probe", "-HOST=a,b:2,a", "-launcher", "fork", "--fanout", "4"].map(OsString::from);
        let matches = command.clone().get_matches_from(with_two_dashes(&command, &words));
        let hosts = crate::plan::Hosts::of_command(&matches).unwrap();
        assert_eq!(hosts.nodes.iter().map(|node| &node.host.name).collect::<Vec<_>>(), ["a", "b"]);
        assert_eq!(hosts.fanout, 4);
    }
}

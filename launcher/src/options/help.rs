//! What the option table tells people: `--help`, an option's own help, `--version`, and its form for clap.

use std::fmt::Write;

use clap::builder::{PossibleValuesParser, ValueParser};
use clap::{Arg, ArgAction, Command, ValueHint};
use rankrun_protocol::Dialect;

use super::classes::Repeat;
use super::table::{Definition, Key, OPTIONS};

pub const ABOUT: &str = "Start an MPI job, and say why it died or hangs";
pub const SYNOPSIS: &str = "[OPTIONS] PROGRAM [ARGS]... [: [OPTIONS] PROGRAM [ARGS]...]...";

pub fn usage(commands: &[Command]) -> String {
    let mut text = format!("{ABOUT}\n\nUsage: rankrun {SYNOPSIS}\n");
    if !commands.is_empty() {
        text += "       rankrun COMMAND [ARGS]...\n\nCommands:\n";
        for command in commands {
            let _ = writeln!(text, "  {:31} {}", command.get_name(), command.get_about().unwrap_or_default());
        }
    }
    for group in OPTIONS.chunk_by(|a, b| a.group == b.group) {
        let _ = writeln!(text, "\n{}:", group[0].group.title());
        for option in group {
            let _ = writeln!(text, "  {:31} {}", option.synopsis(&option.names[..1]), option.summary());
        }
    }
    text + "\nAn option takes one dash or two, in any case. OPTION -h gives its details, spellings and variables.\n"
}

pub fn of_option(key: Key) -> String {
    let option = key.definition();
    let paragraphs = option.paragraphs().into_iter().map(|paragraph| format!("    {paragraph}\n"));
    format!("{}\n{}", option.synopsis(option.names), paragraphs.collect::<String>())
}

/// Tools such as Horovod tell launchers apart by this text. It keeps the words that they look for, and must never
/// name a second vendor's launcher, whose options they would then use.
pub fn version(dialect: Dialect) -> String {
    let ours = format!("This is rankrun {}, a stand-in for that launcher.", env!("CARGO_PKG_VERSION"));
    match dialect {
        Dialect::Hydra => hydra_version(),
        Dialect::OpenMpi4 => format!("mpirun (Open MPI) 4.1.4\n\n{ours}\n"),
        Dialect::OpenMpi5 => format!("mpirun (Open MPI) 5.0.11\n\n{ours}\n"),
        Dialect::Intel => format!("Intel(R) MPI Library for Linux* OS, Version 2021.18 compatible\n{ours}\n"),
    }
}

fn hydra_version() -> String {
    let choices = |key: Key| key.definition().choices.join(" ");
    let rows = [
        (
            "Version",
            format!("5.0.2 compatible (rankrun {}, a stand-in for the mpich launcher)", env!("CARGO_PKG_VERSION")),
        ),
        ("Release Date", "not recorded".to_owned()),
        ("CC", "none (written in Rust)".to_owned()),
        ("Configure options", "none".to_owned()),
        ("Process Manager", "pmi".to_owned()),
        ("Launchers available", choices(Key::Launcher)),
        ("Topology libraries available", choices(Key::Topolib)),
        ("Resource management kernels available", choices(Key::Scheduler)),
        ("Demux engines available", choices(Key::Demux)),
    ];
    let rows = rows.map(|(label, value)| format!("    {:41}{value}\n", format!("{label}:")));
    format!("HYDRA build details:\n{}", rows.concat())
}

impl Definition {
    pub fn summary(&self) -> &'static str {
        self.help.lines().next().unwrap_or_default()
    }

    /// The name without dashes, which is also its id for clap.
    pub fn id(&self) -> &'static str {
        self.names[0].trim_start_matches('-')
    }

    pub fn synopsis(&self, names: &[&str]) -> String {
        self.values.iter().fold(names.join(", "), |text, value| text + " " + value)
    }

    /// All that there is to say of the option.
    pub fn paragraphs(&self) -> Vec<String> {
        let mut paragraphs = vec![format!("{}.", self.summary())];
        paragraphs.extend(self.help.lines().skip(1).map(str::to_owned));
        for (label, items) in [("Values", self.choices), ("Variable", self.variables), ("Parameter", self.parameters)] {
            if !items.is_empty() {
                paragraphs.push(format!("{label}: {}", items.join(", ")));
            }
        }
        paragraphs
    }

    /// The option for clap, which reads the commands' lines.
    pub fn arg(&self) -> Arg {
        let arg = Arg::new(self.id()).help(self.summary()).help_heading(self.group.title());
        let arg = self.names.iter().map(|name| name.trim_start_matches('-')).fold(arg, |arg, name| match name.len() {
            1 if arg.get_short().is_none() => arg.short(name.chars().next()),
            1 => arg.short_alias(name.chars().next()),
            _ if arg.get_long().is_none() => arg.long(name),
            _ => arg.visible_alias(name),
        });
        let Some(&first) = self.values.first() else { return arg.action(ArgAction::SetTrue) };
        let parser = match self.choices {
            [] => ValueParser::os_string(),
            choices => PossibleValuesParser::new(choices.iter().copied()).into(),
        };
        let hint = match first {
            "FILE" | "PATTERN" => ValueHint::FilePath,
            "DIR" => ValueHint::DirPath,
            "PROGRAM" => ValueHint::CommandName,
            "HOSTS" => ValueHint::Hostname,
            _ => ValueHint::Other,
        };
        let action = if self.repeat == Repeat::Adds { ArgAction::Append } else { ArgAction::Set };
        arg.value_names(self.values).value_parser(parser).value_hint(hint).action(action)
    }
}

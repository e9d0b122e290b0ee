//! `rankrun generate`: the man page and shell completions, from the option table and the commands' definitions.

mod completions;

use clap::{Arg, ArgMatches, Command};
use clap_mangen::roff::{Roff, bold, italic, roman};

use super::definitions;
use crate::options::help;
use crate::options::table::{OPTIONS, OTHER_VARIABLES};
use crate::terminal::{self, Outcome};

const DESCRIPTION: [&str; 3] = [
    "rankrun starts the ranks of an MPI job on one or many hosts, brings their output to one console, and says why \
     the job died or hangs. Through a link named mpiexec, mpirun or mpiexec.hydra it stands in for MPICH's Hydra, \
     or for the launcher of Open MPI or Intel MPI (see --dialect); the commands are then not recognised.",
    "An option takes one dash or two, in any case. The first word without a dash is the program, and the words up \
     to a lone colon are its own. Each colon starts another segment of the same job.",
    "The command line wins over the configuration file, that over variables, and those over the site file.",
];

const FILES: [(&str, &str); 2] = [
    ("~/.mpiexec.hydra.conf, /etc/mpiexec.hydra.conf", "Options and segments. Only the first that exists is read."),
    ("/etc/rankrun.conf", "The site's default options."),
];

const EXIT_STATUS: &str = "0 if every rank succeeded. Otherwise the code of the first rank that failed or aborted, \
     or the number of the signal that killed it. 255 for a usage error, a failed start or a timeout. \
     The other dialects give their own launcher's status after a signal or a timeout.";

pub fn command() -> Command {
    Command::new("generate")
        .about("Print the man page, or completions for a shell")
        .arg(Arg::new("WHAT").required(true).value_parser(["man", "bash", "zsh", "fish"]))
}

pub fn run(matches: &ArgMatches) -> Outcome {
    terminal::print(match matches.get_one::<String>("WHAT").map(String::as_str) {
        Some("bash") => completions::bash(),
        Some("zsh") => completions::zsh(),
        Some("fish") => completions::fish(),
        _ => man_page(),
    })
}

/// Written item by item, since clap's own rendering would give Hydra's options two dashes.
fn man_page() -> String {
    let mut page = Roff::new();
    page.control("TH", ["RANKRUN", "1", "\"\"", concat!("rankrun ", env!("CARGO_PKG_VERSION"))]);
    page.control("SH", ["NAME"]).text([roman(format!("rankrun - {}", help::ABOUT))]);
    page.control("SH", ["SYNOPSIS"]).text([bold("rankrun "), roman(help::SYNOPSIS)]);
    page.control("br", []).text([bold("rankrun "), roman("COMMAND [ARGS]...")]);
    page.control("SH", ["DESCRIPTION"]);
    for paragraph in DESCRIPTION {
        page.text([roman(paragraph)]).control("PP", []);
    }
    page.control("SH", ["OPTIONS"]);
    for group in OPTIONS.chunk_by(|a, b| a.group == b.group) {
        page.control("SS", [group[0].group.title()]);
        for option in group {
            page.control("TP", []).text([bold(option.names.join(", ")), italic(option.synopsis(&[]))]);
            for paragraph in option.paragraphs() {
                page.text([roman(paragraph)]).control("br", []);
            }
        }
    }
    page.control("SH", ["COMMANDS"]);
    page.text([roman("Those that work on hosts also take the options for hosts and for reaching them.")]);
    for command in definitions() {
        describe_command(&mut page, command.disable_help_subcommand(true), "rankrun");
    }
    for (title, items) in [("ENVIRONMENT", OTHER_VARIABLES), ("FILES", &FILES[..])] {
        page.control("SH", [title]);
        for &(name, meaning) in items {
            page.control("TP", []).text([bold(name)]).text([roman(meaning)]);
        }
    }
    page.control("SH", ["EXIT STATUS"]).text([roman(EXIT_STATUS)]);
    page.render()
}

fn describe_command(page: &mut Roff, command: Command, parent: &str) {
    let name = format!("{parent} {}", command.get_name());
    for subcommand in command.get_subcommands() {
        describe_command(page, subcommand.clone(), &name);
    }
    if command.has_subcommands() {
        return;
    }
    let mut command = command.bin_name(name).disable_help_flag(true);
    let usage = command.render_usage().to_string();
    page.control("TP", []).text([bold(usage.trim_start_matches("Usage: "))]);
    page.text([roman(format!("{}.", command.get_about().unwrap_or_default()))]);
    // The host options are described above.
    let own = command.get_arguments().filter(|arg| arg.get_help_heading().is_none() && !arg.is_hide_set());
    for (arg, help) in own.filter_map(|arg| Some((arg, arg.get_help()?))) {
        page.control("br", []).text([italic(arg.to_string()), roman(format!(": {help}"))]);
    }
}

//! Completion scripts. clap's own know only options with two dashes, and would read `-launcher` as eight letters.

use std::fmt::Write;

use clap::{Arg, Command, ValueHint};

use crate::commands::definitions;
use crate::options::table::{Definition, OPTIONS};

/// What may follow the words of a command, or `rankrun` alone.
struct Scope {
    /// Such as `daemon start `, with a blank after each word.
    path: String,
    flags: Vec<Flag>,
    /// The commands or fixed values that may come first.
    words: Vec<String>,
}

struct Flag {
    names: Vec<String>,
    help: String,
    /// What its values are called.
    values: Vec<String>,
    choices: Vec<String>,
    hint: ValueHint,
}

pub fn bash() -> String {
    let mut cases = String::new();
    for Scope { path, flags, words } in scopes() {
        let options: Vec<_> = flags.iter().flat_map(|flag| flag.names.clone()).collect();
        let _ = writeln!(cases, "    '{path}'*)\n      path='{path}' words='{}'", words.join(" "));
        let _ = writeln!(cases, "      options='{}'\n      case $3 in", options.join(" "));
        for flag in flags.iter().filter(|flag| !flag.values.is_empty()) {
            let kind = match flag.hint {
                ValueHint::FilePath => "-f".to_owned(),
                ValueHint::DirPath => "-d".to_owned(),
                ValueHint::CommandName => "-c".to_owned(),
                ValueHint::Hostname => "-A hostname".to_owned(),
                _ => format!("-W '{}'", flag.choices.join(" ")),
            };
            let _ = writeln!(cases, "        {}) kinds=({kind}) ;;", flag.names.join(" | "));
        }
        cases += "      esac ;;\n";
    }
    format!(
        r#"_rankrun() {{
  local typed='' path words options kinds=()
  ((COMP_CWORD > 1)) && printf -v typed '%s ' "${{COMP_WORDS[@]:1:COMP_CWORD-1}}"
  case $typed in
{cases}  esac
  if ((${{#kinds[@]}} > 0)); then
    :
  elif [[ $2 == -* ]]; then
    kinds=(-W "$options")
  elif [[ $typed == "$path" && -n $path && -n $words ]]; then
    kinds=(-W "$words")
  else
    kinds=(-f)
    [[ -z $typed ]] && kinds+=(-W "$words")
    [[ -z $path && -n $2 && $2 != */* ]] && kinds+=(-c)
  fi
  mapfile -t COMPREPLY < <(compgen "${{kinds[@]}}" -- "$2")
}}
complete -o filenames -F _rankrun rankrun
"#
    )
}

pub fn zsh() -> String {
    let mut script = "#compdef rankrun\n\ncase \"${words[2,CURRENT-1]} \" in\n".to_owned();
    for Scope { path, flags, words } in scopes() {
        let depth = path.matches(' ').count();
        let _ =
            writeln!(script, "  '{path}'*)\n    shift {depth} words\n    (( CURRENT -= {depth} ))\n    _arguments \\");
        for flag in &flags {
            let action = match flag.hint {
                ValueHint::FilePath => "_files".to_owned(),
                ValueHint::DirPath => "_files -/".to_owned(),
                ValueHint::CommandName => "_command_names -e".to_owned(),
                ValueHint::Hostname => "_hosts".to_owned(),
                _ if flag.choices.is_empty() => " ".to_owned(),
                _ => format!("({})", flag.choices.join(" ")),
            };
            let values: String = flag.values.iter().map(|name| format!(":{}:{action}", escaped(name, ":"))).collect();
            let rest = format!("[{}]{values}", escaped(&flag.help, "[]")).replace('\'', r"'\''");
            for name in &flag.names {
                script += &format!("      '*{name}{rest}' \\\n");
            }
        }
        let first = match words.join(" ") {
            words if path.is_empty() => {
                format!(r#"{{_alternative "commands:command:({words})" "programs:program:_command_names -e"}}"#)
            }
            words if words.is_empty() => "_files".to_owned(),
            words => format!("({words})"),
        };
        let _ = writeln!(script, "      '1: :{first}' '*: :_files' ;;");
    }
    script + "esac\n"
}

pub fn fish() -> String {
    let (mut cases, mut rules) = (String::new(), String::new());
    for Scope { path, flags, words } in scopes() {
        let _ = writeln!(cases, "        case '{path}*'\n            test \"$argv\" = '{path}'");
        for flag in flags {
            let _ = write!(rules, "complete -c rankrun -n '__rankrun_in \"{path}\"'");
            for name in &flag.names {
                let _ =
                    write!(rules, " -{} {}", if name.starts_with("--") { 'l' } else { 'o' }, name.trim_matches('-'));
            }
            let values = match flag.hint {
                _ if flag.values.is_empty() => String::new(),
                ValueHint::FilePath => " -r".to_owned(),
                ValueHint::DirPath => " -xa '(__fish_complete_directories)'".to_owned(),
                ValueHint::CommandName => " -ra '(__fish_complete_command)'".to_owned(),
                ValueHint::Hostname => " -xa '(__fish_print_hostnames)'".to_owned(),
                _ => format!(" -xa '{}'", flag.choices.join(" ")),
            };
            let _ = writeln!(rules, "{values} -d '{}'", escaped(&flag.help, "\\'"));
        }
        if !words.is_empty() {
            let is_first = format!("test (count (commandline -opc)) = {}", path.matches(' ').count() + 1);
            let _ = writeln!(
                rules,
                "complete -c rankrun -n '__rankrun_in \"{path}\"; and {is_first}' -a '{}'",
                words.join(" ")
            );
        }
    }
    let typed = "set -l words (commandline -opc)\n    set -e words[1]\n    switch \"$words \"";
    format!("function __rankrun_in\n    {typed}\n{cases}    end\nend\n\n{rules}")
}

/// Each comes before those whose path it starts with, so that a shell can take the first that matches.
fn scopes() -> Vec<Scope> {
    let top = Command::new("rankrun").args(OPTIONS.iter().map(Definition::arg)).subcommands(definitions());
    let mut scopes = Vec::new();
    add_scopes(&top, String::new(), &mut scopes);
    scopes
}

fn add_scopes(command: &Command, path: String, scopes: &mut Vec<Scope>) {
    let mut words = Vec::new();
    for subcommand in command.get_subcommands() {
        add_scopes(subcommand, format!("{path}{} ", subcommand.get_name()), scopes);
        words.push(subcommand.get_name().to_owned());
    }
    words.extend(command.get_positionals().take(1).flat_map(choices));
    let flags = command.get_arguments().filter(|arg| !arg.is_positional() && !arg.is_hide_set()).map(Flag::of);
    scopes.push(Scope { path, flags: flags.collect(), words });
}

impl Flag {
    fn of(arg: &Arg) -> Self {
        // Only the table's options have a heading.
        let names = match arg.get_help_heading().and_then(|_| Definition::named(arg.get_id().as_str())) {
            Some((option, _)) => option.names.iter().map(|&name| name.to_owned()).collect(),
            None => arg.get_long().map(|long| format!("--{long}")).into_iter().collect(),
        };
        let values = match arg.get_value_names() {
            _ if !arg.get_action().takes_values() => Vec::new(),
            Some(names) => names.iter().map(ToString::to_string).collect(),
            None => vec![arg.get_id().to_string()],
        };
        let help = arg.get_help().map(ToString::to_string).unwrap_or_default();
        Self { names, help, values, choices: choices(arg), hint: arg.get_value_hint() }
    }
}

fn choices(arg: &Arg) -> Vec<String> {
    let values = arg.get_value_parser().possible_values().into_iter().flatten();
    values.map(|value| value.get_name().to_owned()).collect()
}

fn escaped(text: &str, special: &str) -> String {
    let mut escaped = String::new();
    for letter in text.chars() {
        if special.contains(letter) {
            escaped.push('\\');
        }
        escaped.push(letter);
    }
    escaped
}

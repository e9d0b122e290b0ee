//! Sorts what the user types into the console's own commands and gdb's.

use std::time::Duration;

use crate::debugger::Kind;
use crate::job::choice::Choice;

/// The longest command, with all the lines of its block.
pub const MAX_COMMAND: usize = 64 * 1024;

/// The most ranks in focus. Each has a gdb, and a share of the launcher's memory.
pub const MAX_FOCUS: usize = 4096;

/// The console's own commands that gdb would not complete.
pub const OWN_COMMANDS: [&str; 3] = ["pending", "ranks", "wait"];

pub const HELP: &str = "\
Any gdb command goes to the ranks in focus, which the prompt shows. Besides:
  ranks          list who is running, stopped or gone, and where
  ranks RANKS    set the focus, such as 0,4-7 or all; 1:0-3 are ranks of spawned world 1
  bt             the stacks of the ranks in focus, merged
  pending        their sends, receives and collectives that are not complete; needs --check
  continue &     resume them, and come back to the prompt at once
  interrupt      stop the ranks in focus, as Ctrl-C does
  wait [SECS]    wait until they have all stopped
  detach         let them run on, without breakpoints
  quit           leave; this ends a job that --gdb started
help COMMAND asks gdb.
";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Command {
    Nothing,
    List,
    Focus { choice: Choice, ignore_memory: bool },
    Backtrace,
    Pending,
    Interrupt,
    Wait(Option<Duration>),
    Detach,
    Quit,
    Help,
    Gdb { text: String, kind: Kind, background: bool },
}

/// Gathers lines until they make a command: `commands`, `define` and a few more go on until `end`.
#[derive(Default)]
pub struct Reader {
    block: String,
    /// For each open block, whether its lines are gdb's commands and so can open more.
    open: Vec<bool>,
}

impl Reader {
    pub fn in_block(&self) -> bool {
        !self.open.is_empty()
    }

    pub fn push(&mut self, line: &str) -> Result<Option<Command>, String> {
        if self.block.len() + line.len() > MAX_COMMAND {
            *self = Self::default();
            return Err(format!("a command may have at most {MAX_COMMAND} bytes"));
        }
        let (word, rest) = split(line);
        match word {
            "end" if rest.is_empty() && self.in_block() => {
                self.open.pop();
            }
            _ if self.open.last() == Some(&false) => {}
            "if" | "while" | "define" => self.open.push(true),
            _ if abbreviates(word, "commands", 4) => self.open.push(true),
            "document" => self.open.push(false),
            "python" | "py" | "guile" if rest.is_empty() => self.open.push(false),
            _ if !self.in_block() => return parse(line.trim()).map(Some),
            _ => {}
        }
        self.block += line;
        self.block.push('\n');
        if self.in_block() {
            return Ok(None);
        }
        let text = std::mem::take(&mut self.block);
        let kind = if abbreviates(split(&text).0, "commands", 4) { Kind::Breakpoint } else { Kind::Other };
        Ok(Some(Command::Gdb { text, kind, background: false }))
    }
}

fn parse(line: &str) -> Result<Command, String> {
    let (word, rest) = split(line);
    let is = |name, shortest| abbreviates(word, name, shortest);
    Ok(match word {
        _ if line.is_empty() || line.starts_with('#') => Command::Nothing,
        "ranks" | "rank" if rest.is_empty() => Command::List,
        "ranks" | "rank" => {
            let forced = rest.strip_prefix('!');
            let choice = forced.unwrap_or(rest).parse::<Choice>().map_err(|error| error.to_string())?;
            Command::Focus { choice, ignore_memory: forced.is_some() }
        }
        "pending" if rest.is_empty() => Command::Pending,
        "pending" => return Err("pending takes no argument; ranks RANKS chooses whose calls it lists".into()),
        "wait" if rest.is_empty() => Command::Wait(None),
        "wait" => {
            let seconds = rest.parse().ok().filter(|seconds| (0.0..1e9).contains(seconds));
            Command::Wait(Some(Duration::from_secs_f64(seconds.ok_or("wait takes a number of seconds")?)))
        }
        _ if rest.is_empty() && (word == "bt" || is("backtrace", 2) || is("where", 3)) => Command::Backtrace,
        _ if rest.is_empty() && is("help", 1) => Command::Help,
        _ if is("interrupt", 6) => Command::Interrupt,
        _ if is("detach", 3) || is("disconnect", 4) => Command::Detach,
        _ if is("quit", 1) || is("exit", 3) => Command::Quit,
        _ if is("run", 1) || is("starti", 5) => {
            return Err("the ranks have been started already, and cannot be restarted; use continue".into());
        }
        _ if is("attach", 2) || is("target", 3) => {
            return Err(format!(
                "each gdb stays with its rank, so {word} has no use here; ranks RANKS changes the focus"
            ));
        }
        // Each would wait for input on the rank's host, and take gdb's next command for it.
        _ if is("edit", 2)
            || line == "!"
            || rest.is_empty() && (is("shell", 3) || matches!(word, "pi" | "python-interactive")) =>
        {
            return Err(format!("{line} needs a terminal, and gdb has none on the ranks' hosts"));
        }
        _ => {
            let kind = kind_of(word);
            let detached = line.strip_suffix('&').filter(|_| kind.resumes());
            Command::Gdb { text: detached.unwrap_or(line).trim_end().into(), kind, background: detached.is_some() }
        }
    })
}

fn kind_of(word: &str) -> Kind {
    let any = |names: &[(&str, usize)]| names.iter().any(|&(name, shortest)| abbreviates(word, name, shortest));
    match word {
        "c" | "fg" => Kind::Continue,
        _ if any(&[("continue", 4)]) => Kind::Continue,
        "n" | "next" | "s" | "step" => Kind::Step,
        "ni" | "nexti" | "si" | "stepi" | "u" | "j" | "jump" => Kind::Advance,
        _ if any(&[("finish", 3), ("until", 3), ("advance", 3), ("signal", 3)]) => Kind::Advance,
        "d" | "dis" | "rbreak" | "hbreak" | "dprintf" | "catch" | "tcatch" | "ignore" => Kind::Breakpoint,
        _ if any(&[("break", 1), ("tbreak", 2), ("delete", 3), ("clear", 2)]) => Kind::Breakpoint,
        _ if any(&[("disable", 4), ("enable", 2), ("condition", 4)]) => Kind::Breakpoint,
        _ if any(&[("kill", 1)]) => Kind::Kill,
        _ => Kind::Other,
    }
}

fn abbreviates(word: &str, name: &str, shortest: usize) -> bool {
    word.len() >= shortest && name.starts_with(word)
}

/// The command's name, and the rest.
fn split(line: &str) -> (&str, &str) {
    let line = line.trim();
    let ends_name = |character: char| !character.is_alphanumeric() && !"-_".contains(character);
    let (word, rest) = line.split_at(line.find(ends_name).unwrap_or(line.len()));
    (word, rest.trim_start())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gdb(text: &str, kind: Kind, background: bool) -> Result<Command, String> {
        Ok(Command::Gdb { text: text.into(), kind, background })
    }

    #[test]
    fn gdb_keeps_its_abbreviations() {
        assert_eq!(parse("c&"), gdb("c", Kind::Continue, true));
        assert_eq!(parse("b f if x &"), gdb("b f if x &", Kind::Breakpoint, false));
        assert_eq!(parse("bt full"), gdb("bt full", Kind::Other, false));
        assert_eq!(parse("disas"), gdb("disas", Kind::Other, false));
        assert_eq!(parse("where"), Ok(Command::Backtrace));
        assert_eq!(parse("ranks! all"), Ok(Command::Focus { choice: Choice::All, ignore_memory: true }));
        for refused in ["r", "start", "attach 1", "edit main", "shell", "pi", "wait -1", "wait nan", "ranks x"] {
            assert!(parse(refused).is_err(), "{refused}");
        }
    }

    #[test]
    fn a_block_is_one_command() {
        let block = "commands 1\nif x\npython\nif y:\n  pass\nend\nend\nquit\nend\n";
        let mut reader = Reader::default();
        let commands: Vec<_> = block.lines().filter_map(|line| reader.push(line).transpose()).collect();
        assert_eq!(commands, [gdb(block, Kind::Breakpoint, false)]);
    }

    #[test]
    fn fuzz_commands() {
        let samples = [
            "ranks! 0,4-7\nranks 1:0-3\nwait 1.5\nc &\nbt\nb f if x\n",
            "commands 1\nif x\npython\npass\nend\nend\nend\n",
        ];
        rankrun_fuzz::run(samples, |input| {
            let mut reader = Reader::default();
            input.text().lines().map(|line| reader.push(line)).collect::<Vec<_>>()
        });
    }
}

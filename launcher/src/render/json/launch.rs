//! The `launched` event: what was run, where and when.

use std::ffi::OsStr;
use std::path::Path;

use rankrun_pmi::WorldId;
use rankrun_protocol::spec::Segment;
use serde::{Deserialize, Serialize};

use crate::job::event;
use crate::job::layout::Layout;
use crate::render::words;

/// A command is cut after this many characters.
const LONGEST_COMMAND: usize = 2000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Launch {
    /// In the form of RFC 3339.
    pub at: String,
    pub host: String,
    pub pid: u32,
    pub slurm_job: Option<String>,
    pub size: u32,
    pub command: String,
    pub directory: Option<String>,
}

pub fn launch(launch: &event::Launch, layout: &Layout) -> Launch {
    let world = layout.world(WorldId(0));
    let segments = world.map_or(&[][..], |world| &world.segments);
    let commands: Vec<_> = segments.iter().map(command).collect();
    Launch {
        at: format!("{:.3}", launch.at),
        host: launch.host.clone(),
        pid: launch.pid,
        slurm_job: launch.slurm_job.clone(),
        size: world.map_or(0, |world| world.size()),
        command: words::clipped(commands.join(" : ").as_bytes(), LONGEST_COMMAND),
        directory: segments.first().and_then(|first| Some(first.directory.as_ref()?.to_string_lossy().into_owned())),
    }
}

/// Variables may hold secrets, so the values of those that are set through `env` are left out too.
fn command(segment: &Segment) -> String {
    let mut shown = Vec::new();
    let mut sets_variables = false;
    for word in [&segment.program].into_iter().chain(&segment.args).map(|word| word.to_string_lossy()) {
        match word.split_once('=').filter(|(name, _)| sets_variables && !name.starts_with('-')) {
            Some((name, _)) => shown.push(format!("{}=...", quoted(name))),
            None => shown.push(quoted(&word)),
        }
        sets_variables |= Path::new(&*word).file_name() == Some(OsStr::new("env"));
    }
    shown.join(" ")
}

fn quoted(word: &str) -> String {
    let is_plain = |character: char| character.is_alphanumeric() || "-_./:=,+@%".contains(character);
    if !word.is_empty() && word.chars().all(is_plain) {
        word.to_owned()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_reads_as_typed_but_for_its_variables() {
        let shown = |words: &[&str]| {
            let args = words[1..].iter().map(Into::into).collect();
            command(&Segment { program: words[0].into(), args, ..Segment::default() })
        };
        assert_eq!(shown(&["./cg", "n=4", "two words", "it's", ""]), r"./cg n=4 'two words' 'it'\''s' ''");
        assert_eq!(shown(&["/usr/bin/env", "-i", "KEY=secret", "./cg", "--n=4"]), "/usr/bin/env -i KEY=... ./cg --n=4");
    }
}

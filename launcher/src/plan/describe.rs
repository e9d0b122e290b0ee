//! A plan as `--dry-run` prints it.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fmt::Write;
use std::sync::Arc;

use rankrun_pmi::RankSet;
use rankrun_protocol::Dialect;
use rankrun_protocol::binding::BindTo;
use rankrun_proxy::bind;

use super::Plan;
use super::slots::SlotList;
use crate::options::dialect::Reason;

impl Plan {
    pub fn describe(&self) -> String {
        let counted = |count: usize, what| format!("{count} {what}{}", if count == 1 { "" } else { "s" });
        let mut text =
            format!("{} on {}", counted(self.world.size() as usize, "rank"), counted(self.nodes.len(), "host"));
        if self.nodes.iter().any(|node| !node.local) {
            let _ = write!(text, ", reached by {}", words(self.settings.transport.method.description()));
        }
        text += "\n";
        text.extend(self.dialect_line());
        let mut first = 0;
        for segment in &self.world.segments {
            let ranks = RankSet::from_range(first..first + segment.count);
            first += segment.count;
            let directory = segment.directory.as_ref().map(|directory| format!("  in {}", words([directory])));
            let command = words([&segment.program].into_iter().chain(&segment.args));
            let _ = writeln!(text, "[{ranks}] {command}{}", directory.unwrap_or_default());
        }
        text + &self.host_table()
            + &super::tuning::describe(self.settings.tuning)
            + super::tuning::describe_crash_stacks(self.settings.crash_stacks)
    }

    /// Under the name `rankrun` there is no choice to explain.
    fn dialect_line(&self) -> Option<String> {
        let name = match self.settings.dialect {
            Dialect::Hydra => "Hydra",
            Dialect::OpenMpi4 => "Open MPI 4",
            Dialect::OpenMpi5 => "Open MPI 5",
            Dialect::Intel => "Intel MPI",
        };
        let reason = match &self.dialect_reason {
            Reason::OwnName => return None,
            Reason::Asked(given) => format!("of {given}"),
            Reason::Links(library) => format!("the program links {}", library.display()),
            Reason::Replaces(launcher) => format!("this link stands in for {}", launcher.display()),
            Reason::Spelling(word) => format!("only its launcher has {word}"),
            Reason::NotOpenMpi(word) => format!("Open MPI's launcher has no {word}"),
            Reason::NoEvidence => "nothing points to another".to_owned(),
        };
        Some(format!("The dialect is {name}'s, because {reason}\n"))
    }

    /// The lines of `--display-map`. Each host adds its ranks' CPUs when it has bound them.
    pub fn map_lines(&self) -> impl Iterator<Item = String> {
        let hosts = self.nodes.iter().zip(self.ranks_by_node());
        hosts.map(|(node, ranks)| {
            format!("{} has {} {ranks}", node.host.name, if ranks.len() == 1 { "rank" } else { "ranks" })
        })
    }

    /// What Intel's `-print-rank-map` prints.
    pub fn intel_rank_map(&self) -> String {
        let mut text = String::new();
        for (node, ranks) in self.nodes.iter().zip(self.ranks_by_node()) {
            let ranks: Vec<_> = ranks.iter().map(|rank| rank.to_string()).collect();
            let _ = writeln!(text, "({}:{})", node.host.name, ranks.join(","));
        }
        text + "\n"
    }

    fn ranks_by_node(&self) -> Vec<RankSet> {
        let mut ranks = vec![RankSet::new(); self.nodes.len()];
        for (node, run) in self.world.placement.runs() {
            ranks[node.0 as usize].insert_range(run);
        }
        ranks
    }

    fn host_table(&self) -> String {
        let ranks = self.ranks_by_node();
        let names = self.nodes.iter().map(|node| {
            let user = node.host.user.as_ref().map(|user| format!("{user}@")).unwrap_or_default();
            format!("{user}{}{}", node.host.name, if node.local { " (local)" } else { "" })
        });
        let names: Vec<_> = names.collect();
        let width = names.iter().map(String::len).max().unwrap_or(0).min(80);
        let mut text = String::new();
        let mut known = HashMap::new();
        let mut guessed = false;
        for ((name, ranks), node) in names.iter().zip(&ranks).zip(&self.nodes) {
            let _ = writeln!(text, "{name:width$}  {} {ranks}", if ranks.len() == 1 { "rank" } else { "ranks" });
            let key = (node.binding.as_ref().map(Arc::as_ptr), ranks.len());
            let bindings = known.entry(key).or_insert_with(|| self.bindings(node.binding.as_deref(), ranks.len()));
            let lines: Vec<_> = match bindings {
                Ok(bindings) => {
                    let bound = ranks.iter().zip(bindings.iter()).filter(|(_, binding)| !binding.is_empty());
                    bound.map(|(rank, binding)| format!("  [{rank}] {binding}\n")).collect()
                }
                Err(problem) => vec![format!("  cannot be bound: {problem}\n")],
            };
            guessed |= !node.local && !lines.is_empty();
            text.extend(lines);
        }
        if self.assumes_hardware {
            text += "Slots and bindings are shown for this machine's hardware; each host uses its own.\n";
        } else if guessed {
            text += "Bindings are shown for this machine's hardware; each host uses its own.\n";
        }
        text
    }

    /// What `count` ranks would get on this machine, by local rank. `own` is the host's own binding.
    fn bindings(&self, own: Option<&BindTo>, count: usize) -> Result<Vec<String>, bind::Error> {
        let env = self.world.segments.first().map_or(&[][..], |segment| &segment.env);
        let bindings = bind::assign(&self.settings.binding.on_host(own), env, count)?;
        Ok(bindings.iter().map(ToString::to_string).collect())
    }
}

/// The lines of `--display-allocation`.
pub fn slots(list: &SlotList) -> impl Iterator<Item = String> {
    list.0.iter().map(|entry| format!("{} has slots={}", entry.host.name, entry.slots))
}

/// Quoted where a blank or an odd character would otherwise hide where a word ends.
fn words(words: impl IntoIterator<Item = impl AsRef<OsStr>>) -> String {
    let shown = words.into_iter().map(|word| match word.as_ref().to_str() {
        Some(text) if !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic()) => text.to_owned(),
        _ => format!("{:?}", word.as_ref()),
    });
    shown.collect::<Vec<_>>().join(" ")
}

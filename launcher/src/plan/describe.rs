//! A plan as `--dry-run` prints it.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fmt::Write;

use rankrun_pmi::RankSet;
use rankrun_proxy::bind;

use super::Plan;

impl Plan {
    pub fn describe(&self) -> String {
        let counted = |count: usize, what| format!("{count} {what}{}", if count == 1 { "" } else { "s" });
        let mut text =
            format!("{} on {}", counted(self.world.size() as usize, "rank"), counted(self.nodes.len(), "host"));
        if self.nodes.iter().any(|node| !node.local) {
            let _ = write!(text, ", reached by {}", words(self.settings.transport.method.description()));
        }
        text += "\n";
        let mut first = 0;
        for segment in &self.world.segments {
            let ranks = RankSet::from_range(first..first + segment.count);
            first += segment.count;
            let directory = segment.directory.as_ref().map(|directory| format!("  in {}", words([directory])));
            let command = words([&segment.program].into_iter().chain(&segment.args));
            let _ = writeln!(text, "[{ranks}] {command}{}", directory.unwrap_or_default());
        }
        text + &self.host_table() + &super::tuning::describe(self.settings.tuning)
    }

    fn host_table(&self) -> String {
        let mut ranks = vec![RankSet::new(); self.nodes.len()];
        self.world.placement.runs().for_each(|(node, run)| ranks[node.0 as usize].insert_range(run));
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
            let spec = node.binding.as_deref();
            let bindings = known.entry((spec, ranks.len())).or_insert_with(|| self.bindings(spec, ranks.len()));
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
        text + if guessed { "Bindings are shown for this machine's hardware; each host uses its own.\n" } else { "" }
    }

    /// What `count` ranks would get on this machine, by local rank. `spec` is the host file's `binding=`.
    fn bindings(&self, spec: Option<&str>, count: usize) -> Result<Vec<String>, Box<dyn std::error::Error>> {
        let env = self.world.segments.first().map_or(&[][..], |segment| &segment.env);
        let bindings = bind::assign(&self.settings.binding.on_host(spec)?, env, count)?;
        Ok(bindings.iter().map(ToString::to_string).collect())
    }
}

/// Quoted where a blank or an odd character would otherwise hide where a word ends.
fn words(words: impl IntoIterator<Item = impl AsRef<OsStr>>) -> String {
    let shown = words.into_iter().map(|word| match word.as_ref().to_str() {
        Some(text) if !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic()) => text.to_owned(),
        _ => format!("{:?}", word.as_ref()),
    });
    shown.collect::<Vec<_>>().join(" ")
}

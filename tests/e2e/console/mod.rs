//! Collecting many ranks' output, and reading it from elsewhere.

mod collection;
mod events;
mod jobs;
mod routing;
mod terminal;
mod wrap;

use crate::support::{Cluster, Cmd};

/// Two ranks on each host, running a script in which `$R` is the rank. `options` are split at spaces.
fn job(cluster: &Cluster, options: &str, script: &str) -> Cmd {
    let command = cluster.rankrun(["-hosts", &cluster.hosts(), "-ppn", "2"]).args(options.split_whitespace());
    command.args(["sh", "-c", &format!("R=$PMI_RANK; {script}")])
}

fn sorted(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().collect();
    lines.sort_unstable();
    lines
}

/// The names in a folder of the working directory.
fn names_in(cluster: &Cluster, folder: &str) -> String {
    let entries = std::fs::read_dir(cluster.path(folder)).unwrap();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names.join(" ")
}

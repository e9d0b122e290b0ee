//! `-print-all-exitcodes` and `-profile`, in Hydra's format.

use rankrun_pmi::{Rank, WorldId};
use rankrun_protocol::report::Exit;

use crate::job::event::Ended;
use crate::job::layout::Layout;

/// The first world's raw wait statuses, host by host. A rank whose end is unknown shows -1.
pub fn table(own_host: &str, ended: &[Ended], layout: &Layout) -> String {
    let mut text = format!("[mpiexec@{own_host}] Exit codes: ");
    let Some(world) = layout.world(WorldId(0)) else { return text };
    let ended: Vec<_> = ended.iter().filter(|ended| ended.world == world.id).collect();
    let status = |rank: Rank| match ended.iter().find(|ended| ended.ranks.contains(rank)).map(|ended| ended.fate.exit) {
        Some(Exit::Code(code)) => i32::from(code) << 8,
        Some(Exit::Signal { number, core_dumped }) => number | i32::from(core_dumped) << 7,
        None => -1,
    };
    for node in world.placement.nodes().iter() {
        let statuses: Vec<_> = world.placement.ranks_on(node).iter().map(|rank| status(rank).to_string()).collect();
        text += &format!("[{}] {}\n", layout.host(node), statuses.join(","));
    }
    text
}

pub fn profile(own_host: &str, requests: u64) -> String {
    let rule = "=".repeat(80);
    format!("{rule}\n[mpiexec@{own_host}] Number of PMI calls seen by the server: {requests}\n{rule}")
}

#[cfg(test)]
mod tests {
    use rankrun_protocol::report::Agent;

    use super::super::samples::{ended, layout};
    use super::*;

    #[test]
    fn statuses_are_raw_and_grouped_by_host() {
        let dumped = Exit::Signal { number: 11, core_dumped: true };
        let ends = [ended("0,3", Exit::Code(1), Agent::Itself), ended("1", dumped, Agent::Itself)];
        assert_eq!(
            table("login", &ends, &layout(2, 2)),
            "[mpiexec@login] Exit codes: [node1] 256,139\n[node2] -1,256\n"
        );
    }
}

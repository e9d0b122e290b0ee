//! Where a bound rank is in its node, from which Open MPI works out which ranks share a socket or a cache.

use rankrun_pmi::RangeSet;
use rankrun_protocol::binding::{Id, IdSet, Kind, Level};

use crate::bind::Topology;

const LEVELS: [(&str, Level); 7] = [
    ("SK", Level::Socket),
    ("L3", Level::Cache(3)),
    ("L2", Level::Cache(2)),
    ("L1", Level::Cache(1)),
    ("CR", Level::Core),
    ("HT", Level::Thread),
    ("NM", Level::Numa),
];

/// The objects of each level that `cpus` touch, as in `SK0:L30:L20-1:L10-1:CR0-1:HT0-3:NM0`.
pub fn describe(topology: &Topology, cpus: &IdSet) -> String {
    let mut parts = Vec::new();
    for (prefix, level) in LEVELS {
        let objects = (0..).map(Id).zip(topology.objects(&Kind::Level(level)));
        let touched: RangeSet<Id> = objects.filter(|(_, own)| own.intersects(cpus)).map(|(index, _)| index).collect();
        if !touched.is_empty() {
            parts.push(format!("{prefix}{touched}"));
        }
    }
    parts.join(":")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_each_object_that_a_binding_touches() {
        let cpus = IdSet::from_range;
        let cores = (0..4).map(|core| (Some(Level::Core), cpus(2 * core..2 * core + 2)));
        let sockets = [0..4, 4..8].map(|range| (Some(Level::Socket), cpus(range)));
        let topology = Topology::new(cpus(0..8), cores.chain(sockets).collect(), Vec::new());
        assert_eq!(describe(&topology, &cpus(4..6)), "SK1:CR2:HT4-5:NM0");
        assert_eq!(describe(&topology, &cpus(3..5)), "SK0-1:CR1-2:HT3-4:NM0");
    }
}

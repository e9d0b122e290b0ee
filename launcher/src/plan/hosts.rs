//! Hosts and the way to them, for work that starts no ranks.

use clap::ArgMatches;
use rankrun_protocol::spec::NodeSpec;
use rankrun_protocol::transport::TransportConfig;

use super::access::{Access, NodeTable};
use super::host_lists::HostLists;
use super::hostlist::MAX_HOSTS;
use super::slots::Entry;
use crate::options::given::count;
use crate::options::table::Key;
use crate::options::{self, Error, Request};

const WIDEST_DEFAULT_FANOUT: u32 = 32;
const NARROWEST_DEFAULT_FANOUT: u32 = 8;
/// When ranks read each other's addresses at random, every child of the launcher needs them all. At 150 bytes for an
/// address, it takes the launcher about four seconds to send this many.
const MOST_ADDRESSES_SENT: u32 = 10_000_000;

#[derive(Debug)]
pub struct Hosts {
    /// Each host once, indexed by id.
    pub nodes: Vec<NodeSpec>,
    pub transport: TransportConfig,
    pub fanout: u32,
    /// Why daemons must not be used, if the site or a batch allocation forbids them.
    pub no_daemons: Option<String>,
}

impl Hosts {
    /// The hosts that a command's [`options::host_args`] name, or else those that a job would use.
    pub fn of_command(matches: &ArgMatches) -> Result<Self, Error> {
        let request = options::host_request(matches)?;
        let access = Access::resolve(&request, &mut Vec::new())?;
        let lists = HostLists::resolve(&request, &access, &mut Vec::new())?;
        Self::new(&request, &access, &lists.whole.0, lists.whole_allocation)
    }

    pub(super) fn new<'a>(
        request: &Request,
        access: &Access,
        entries: impl IntoIterator<Item = &'a Entry>,
        whole_allocation: bool,
    ) -> Result<Self, Error> {
        let mut nodes = Vec::new();
        let mut table = NodeTable::new(access, &mut nodes);
        for entry in entries {
            table.add(entry);
        }
        let transport = access.transport(request, whole_allocation)?;
        Ok(Self { nodes, transport, fanout: fanout(request, 0)?, no_daemons: access.no_daemons.clone() })
    }
}

/// `size` is the number of ranks.
pub fn fanout(request: &Request, size: u32) -> Result<u32, Error> {
    Ok(request.options.parse(Key::Fanout, count(MAX_HOSTS as u32))?.unwrap_or(default_fanout(size)))
}

fn default_fanout(size: u32) -> u32 {
    (MOST_ADDRESSES_SENT / size.max(1)).clamp(NARROWEST_DEFAULT_FANOUT, WIDEST_DEFAULT_FANOUT)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_very_large_job_gets_a_narrower_tree() {
        assert_eq!([0, 4, 300_000, 1_000_000, 16_000_000].map(default_fanout), [32, 32, 32, 10, 8]);
    }
}

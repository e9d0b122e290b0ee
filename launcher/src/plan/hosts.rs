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

const DEFAULT_FANOUT: u32 = 32;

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
        Ok(Self { nodes, transport, fanout: fanout(request)?, no_daemons: access.no_daemons.clone() })
    }
}

pub fn fanout(request: &Request) -> Result<u32, Error> {
    Ok(request.options.parse(Key::Fanout, count(MAX_HOSTS as u32))?.unwrap_or(DEFAULT_FANOUT))
}

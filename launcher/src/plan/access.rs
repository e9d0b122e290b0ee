//! How hosts are reached: the choice of launcher, and which nodes need none.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use rankrun_link::find_program;
use rankrun_pmi::NodeId;
use rankrun_protocol::spec::NodeSpec;
use rankrun_protocol::transport::{Listen, Method, TransportConfig};

use super::allocation::Scheduler;
use super::machine::{Machine, has_interface};
use super::slots::Entry;
use super::{login, slurm};
use crate::launchers::{self, Choices, Forks, LAUNCHERS, Launcher};
use crate::options::given::boolean;
use crate::options::table::Key;
use crate::options::{Environment, Error, Request};

#[derive(Debug)]
pub struct Access {
    pub launcher: &'static Launcher,
    /// The user chose the launcher.
    is_named: bool,
    pub scheduler: Option<Scheduler>,
    pub machine: Machine,
    /// Why daemons must not be used, if they must not.
    pub no_daemons: Option<String>,
    /// Whether this machine's own names bypass the launcher.
    autofork: bool,
    user: Option<String>,
}

impl Access {
    pub fn resolve(request: &Request, notes: &mut Vec<String>) -> Result<Self, Error> {
        let Request { options, environment, .. } = request;
        let scheduler =
            options.choice(Key::Scheduler)?.map_or_else(|| Scheduler::detect(environment), Scheduler::named);
        let no_daemons = match options.prohibition(Key::NoDaemons)? {
            Some(given) => Some(format!("daemons are turned off ({given})")),
            None => Scheduler::in_a_job(environment).then(|| {
                "daemons are not used inside a batch allocation, which must account for every process".to_owned()
            }),
        };
        let mut named = named_launcher(request)?;
        if let Some(reason) = &no_daemons
            && named.take_if(|launcher| launcher.name == launchers::DAEMONS.name).is_some()
        {
            notes.push(format!("-launcher quic is ignored: {reason}"));
        }
        let launcher = named.unwrap_or_else(|| match scheduler {
            Some(Scheduler::Slurm) => &launchers::SLURM,
            Some(Scheduler::Lsf) => &launchers::LSF,
            Some(Scheduler::Sge) => &launchers::SGE,
            Some(Scheduler::Pbs) if find_program("pbs_tmrsh", environment.get("PATH"), Path::new("")).is_ok() => {
                &launchers::PBS
            }
            Some(Scheduler::Pbs | Scheduler::LoadLeveler | Scheduler::Cobalt) | None => &launchers::SSH,
        });
        let autofork = parse_variable(environment, "HYDRA_LAUNCHER_AUTOFORK", boolean)?.unwrap_or(true);
        let user = environment.text("USER").map(String::from);
        Ok(Self {
            launcher,
            is_named: named.is_some(),
            scheduler,
            machine: Machine::this(),
            no_daemons,
            autofork,
            user,
        })
    }

    /// `whole_allocation` says that the hosts are the batch system's, all and in its order.
    pub fn transport(&self, request: &Request, whole_allocation: bool) -> Result<TransportConfig, Error> {
        let options = &request.options;
        if let Some(given) = options.get(Key::Interface)
            && !has_interface(given.text()?)
        {
            return Err(given.error("this machine has no such interface; ip link lists them"));
        }
        Ok(TransportConfig {
            method: self.method(request, whole_allocation)?,
            copy_self: options.prohibition(Key::NoSelfCopy)?.is_none(),
            hybrid_hosts: options.flag(Key::HybridHosts)?,
            listen: Listen {
                interface: options.text(Key::Interface)?,
                name: options.text(Key::Localhost)?,
                ports: port_range(&request.environment)?,
            },
        })
    }

    fn method(&self, request: &Request, whole_allocation: bool) -> Result<Method, Error> {
        let Request { options, environment, .. } = request;
        let (program, mut extra_args) = login::command(request, self.launcher.name)?;
        if self.launcher.name != launchers::SLURM.name {
            extra_args.retain(|word| word != slurm::EXTERNAL_LAUNCHER);
        }
        let mut method = (self.launcher.method)(Choices {
            program,
            extra_args,
            forwards_x11: options.flag(Key::EnableX)?,
            is_named: self.is_named,
            variable: &|name| environment.get(name).map(PathBuf::from),
        });
        if let Method::Slurm(srun) = &mut method {
            srun.name_nodes = !whole_allocation;
            srun.groups = slurm::node_groups(environment, &srun.args)?;
        }
        Ok(method)
    }

    /// Whether the launcher starts this host's proxy on its own machine.
    pub fn is_forked(&self, entry: &Entry) -> bool {
        let as_ourselves = entry.host.user.is_none() || entry.host.user == self.user;
        match self.launcher.forks {
            Forks::All => true,
            Forks::None => false,
            Forks::ThisMachine => self.autofork && as_ourselves && self.machine.is_called(&entry.host.name),
        }
    }

    fn node(&self, id: NodeId, entry: &Entry) -> NodeSpec {
        let local = self.is_forked(entry);
        let inherits_environment = local || self.launcher.passes_environment;
        NodeSpec { id, host: entry.host.clone(), local, inherits_environment, binding: entry.binding.clone() }
    }
}

/// The job's nodes. A host becomes one when it is first asked for, however often it is listed.
pub struct NodeTable<'a> {
    access: &'a Access,
    nodes: &'a mut Vec<NodeSpec>,
    ids: HashMap<String, NodeId>,
}

impl<'a> NodeTable<'a> {
    pub fn new(access: &'a Access, nodes: &'a mut Vec<NodeSpec>) -> Self {
        Self { ids: nodes.iter().map(|node| (node.host.name.clone(), node.id)).collect(), access, nodes }
    }

    pub fn find(&self, entry: &Entry) -> Option<NodeId> {
        self.ids.get(&entry.host.name).copied()
    }

    pub fn add(&mut self, entry: &Entry) -> NodeId {
        self.find(entry).unwrap_or_else(|| {
            let id = NodeId(self.nodes.len() as u32);
            self.nodes.push(self.access.node(id, entry));
            self.ids.insert(entry.host.name.clone(), id);
            id
        })
    }

    pub fn node(&self, id: NodeId) -> &NodeSpec {
        &self.nodes[id.0 as usize]
    }
}

fn named_launcher(request: &Request) -> Result<Option<&'static Launcher>, Error> {
    let Some(given) = request.options.get(Key::Launcher) else { return Ok(None) };
    match given.text()? {
        "ll" => return Err(given.error("poe is not supported; -launcher ssh reaches LoadLeveler's hosts")),
        "persist" => return Err(given.error("use rankrun daemon start and -launcher quic, which check who is asking")),
        _ => {}
    }
    let name = given.choice()?;
    Ok(LAUNCHERS.iter().find(|launcher| launcher.name == name))
}

fn port_range(environment: &Environment) -> Result<Option<(u16, u16)>, Error> {
    const PREFIXES: [&str; 4] = ["MPIR_CVAR_", "MPIR_PARAM_", "MPICH_", "MPIEXEC_"];
    let of_ch3 = PREFIXES[..3].iter().map(|prefix| format!("{prefix}CH3_PORT_RANGE"));
    let others = PREFIXES.iter().flat_map(|prefix| ["PORTRANGE", "PORT_RANGE"].map(|name| format!("{prefix}{name}")));
    let Some(name) = of_ch3.chain(others).chain(["I_MPI_PORT_RANGE".to_owned()]).find(|name| environment.has(name))
    else {
        return Ok(None);
    };
    let range = parse_variable(environment, &name, |text| {
        let ends = text.split_once([':', '-', ',']);
        let ends = ends.and_then(|(low, high)| Some((low.trim().parse().ok()?, high.trim().parse().ok()?)));
        ends.filter(|(low, high)| low <= high).ok_or("a range of ports such as 50000:50100 is needed")
    })?;
    // `0:0` is MPICH's way to say any port.
    Ok(range.filter(|&range| range != (0, 0)))
}

fn parse_variable<T>(
    environment: &Environment,
    name: &str,
    parser: impl FnOnce(&str) -> Result<T, &'static str>,
) -> Result<Option<T>, Error> {
    let Some(text) = environment.text(name) else { return Ok(None) };
    parser(&text)
        .map(Some)
        .map_err(|problem| Error::BadOption { given: format!("{name}={text}"), problem: problem.into() })
}

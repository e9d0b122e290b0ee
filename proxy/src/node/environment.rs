//! A rank's environment: the proxy's own, the segment's over it, and the rank's variables last.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, OsStr, OsString};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use rankrun_pmi::Rank;
use rankrun_protocol::spec::{NodeSpec, Segment, Settings, WorldSpec};

use crate::sys::etc_hosts;
use crate::sys::spawn::PMI_FD;

const CH3_HOSTNAME: &str = "MPIR_CVAR_CH3_INTERFACE_HOSTNAME";

/// What an outer launcher gave the rank that started us, which would lead our ranks to it.
const OUTER_JOB: [&str; 7] = ["PMI_FD", "PMI_PORT", "PMI_ID", "PMI_RANK", "PMI_SIZE", "PMI_SPAWNED", "PMI_JOBID"];

pub type Variables = Vec<(OsString, OsString)>;

/// What the ranks of one segment share on this node, as `NAME=VALUE`.
pub struct Environment(Vec<Arc<CStr>>);

impl Environment {
    pub fn new(settings: &Settings, node: &NodeSpec, world: &WorldSpec, segment: &Segment) -> Self {
        let mut variables: BTreeMap<OsString, OsString> = std::env::vars_os().collect();
        if node.inherits_environment {
            segment.withheld.iter().for_each(|name| drop(variables.remove(name)));
        }
        variables.extend(segment.env.iter().cloned());
        crate::wireup::pmix::forget_outer_job(&mut variables, world.parent.is_some());
        if variables.contains_key(OsStr::new("PMI_HOSTNAME")) {
            // Then this is the outer rank's host, and no choice of the user's.
            variables.remove(OsStr::new(CH3_HOSTNAME));
        }
        OUTER_JOB.iter().for_each(|name| drop(variables.remove(OsStr::new(name))));

        let mut set = |name: &str, value: &OsStr| variables.insert(name.into(), value.into());
        set("PMI_HOSTNAME", node.host.name.as_ref());
        let user_chose = segment.env.iter().any(|(name, _)| name == CH3_HOSTNAME);
        if settings.propagate_hostname && !user_chose && suits_ch3(node, world) {
            set(CH3_HOSTNAME, node.host.name.as_ref());
        }
        if let Some(directory) = &segment.directory {
            set("PWD", directory);
        }
        if world.parent.is_some() {
            set("PMI_SPAWNED", "1".as_ref());
        }
        Self(variables.iter().filter_map(|(name, value)| entry(name, value)).collect())
    }

    pub fn get(&self, name: &str) -> Option<&OsStr> {
        let value = |entry| CStr::to_bytes(entry).strip_prefix(name.as_bytes())?.strip_prefix(b"=");
        self.0.iter().find_map(|entry| value(entry)).map(OsStr::from_bytes)
    }

    /// All of it, with the entries of `own` in place of those of the same names.
    pub fn with(&self, own: &Variables) -> Vec<Arc<CStr>> {
        let is_replaced = |entry: &CStr| {
            let is_named = |name: &OsStr| {
                entry.to_bytes().strip_prefix(name.as_bytes()).is_some_and(|rest| rest.starts_with(b"="))
            };
            own.iter().any(|(name, _)| is_named(name))
        };
        let shared = self.0.iter().filter(|entry| !is_replaced(entry)).cloned();
        shared.chain(own.iter().filter_map(|(name, value)| entry(name, value))).collect()
    }
}

/// What leads a rank to its PMI socket, or to the `port`.
pub fn pmi_variables(rank: Rank, size: u32, port: Option<SocketAddr>) -> impl Iterator<Item = (OsString, OsString)> {
    let variables = match port {
        Some(port) => vec![("PMI_PORT", port.to_string()), ("PMI_ID", rank.to_string())],
        None => vec![("PMI_FD", PMI_FD.to_string()), ("PMI_RANK", rank.to_string()), ("PMI_SIZE", size.to_string())],
    };
    variables.into_iter().map(|(name, value)| (name.into(), value.into()))
}

/// `None` if either has a NUL, which no environment can hold.
fn entry(name: &OsStr, value: &OsStr) -> Option<Arc<CStr>> {
    CString::new([name.as_bytes(), b"=", value.as_bytes()].concat()).ok().map(Arc::from)
}

/// MPICH's ch3 device resolves the name that we give it, and has the other ranks connect to that
/// address. So it gets none that is loopback here, nor, on a laptop, one that may not resolve.
fn suits_ch3(node: &NodeSpec, world: &WorldSpec) -> bool {
    let name = &node.host.name;
    let pretend = node.local && (world.placement.nodes().len() == 1 || !is_own_name(name));
    // No name server hands out loopback.
    let is_loopback = || etc_hosts::names_of(|address| address.is_loopback()).contains(&name.to_ascii_lowercase());
    name.parse::<IpAddr>().is_ok() || !(pretend || is_loopback())
}

fn is_own_name(name: &str) -> bool {
    let short = |name: &str| name.split('.').next().map(str::to_ascii_lowercase);
    nix::unistd::gethostname().is_ok_and(|own| short(&own.to_string_lossy()) == short(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ranks_own_variables_replace_only_their_namesakes() {
        let shared = Environment([c"A=1", c"AB=2"].map(Arc::from).into());
        assert_eq!(shared.with(&vec![("A".into(), "3".into())]), [c"AB=2", c"A=3"].map(Arc::from));
    }
}

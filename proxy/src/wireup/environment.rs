//! A rank's environment: the proxy's own, the segment's over it, and the rank's variables last.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use rankrun_protocol::spec::{NodeSpec, Protocol, Segment, Settings, WorldSpec};

use super::{ch3_address, outer_job};

/// With these, a site has Intel MPI load the client library of its batch system. Intel's own launcher ignores them.
const INTEL_PROTOCOL: [&str; 2] = ["I_MPI_PMI_LIBRARY", "I_MPI_PMI"];

pub type Variables = Vec<(OsString, OsString)>;

/// What the ranks of one segment share on this node, as `NAME=VALUE`.
pub struct Environment(Vec<Arc<CStr>>);

impl Environment {
    pub fn new(settings: &Settings, node: &NodeSpec, world: &WorldSpec, segment: &Segment) -> Self {
        let mut variables: BTreeMap<OsString, OsString> =
            segment.fallback_env.iter().cloned().chain(std::env::vars_os()).collect();
        if node.inherits_environment {
            for name in &segment.withheld {
                variables.remove(name);
            }
        }
        variables.extend(segment.env.iter().cloned());
        outer_job::forget(&mut variables, world.parent.is_some());
        if settings.protocol != Protocol::Pmix {
            variables.retain(|name, _| !INTEL_PROTOCOL.iter().any(|own| name == own));
        }

        let mut set = |name: &str, value: &OsStr| variables.insert(name.into(), value.into());
        set("PMI_HOSTNAME", node.host.name.as_ref());
        if settings.propagate_hostname
            && segment.env.iter().all(|(name, _)| name != ch3_address::VARIABLE)
            && let Some(address) = ch3_address::of(node, world)
        {
            set(ch3_address::VARIABLE, address.as_ref());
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

/// `None` if either has a NUL, which no environment can hold.
fn entry(name: &OsStr, value: &OsStr) -> Option<Arc<CStr>> {
    CString::new([name.as_bytes(), b"=", value.as_bytes()].concat()).ok().map(Arc::from)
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

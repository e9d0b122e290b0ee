//! Hosts, and the way to reach them. The `link` crate does the reaching.

use std::ffi::{OsStr, OsString};

use serde::{Deserialize, Serialize};

/// Which transport to use and how. It travels to proxies, which reach their children the same way.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TransportConfig {
    pub method: Method,
    /// Whether a host that lacks this build may be sent a copy.
    pub copy_self: bool,
    /// The hosts share no paths with us, so the binary is looked for on their `PATH`.
    pub hybrid_hosts: bool,
    /// Where a peer calls back, should it have to.
    pub listen: Listen,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Method {
    /// Every host is a process on this machine.
    Local,
    /// Built-in SSH, or the system's `ssh` where that would not behave alike.
    Ssh,
    /// `PROGRAM ARGS... [user@]host LINE`, with the link on its stdin and stdout.
    Command { program: OsString, args: Vec<OsString>, form: CommandForm },
    /// A daemon that already runs on each host.
    Daemon,
    /// A job step, whose proxies call back.
    Slurm(Srun),
    /// A PBS task for each host, whose proxy calls back.
    Pbs(Tmrsh),
    /// Print a command for each host, and wait for someone to run them.
    Manual,
}

impl Method {
    /// What reaches the hosts, for a user to read: the words of a command, or a name.
    pub fn description(&self) -> Vec<&OsStr> {
        let (first, rest): (&OsStr, &[OsString]) = match self {
            Self::Local => ("fork".as_ref(), &[]),
            Self::Ssh => ("SSH".as_ref(), &[]),
            Self::Daemon => ("daemons".as_ref(), &[]),
            Self::Manual => ("hand".as_ref(), &[]),
            Self::Command { program, args, .. }
            | Self::Slurm(Srun { program, args, .. })
            | Self::Pbs(Tmrsh { program, args, .. }) => (program, args),
        };
        [first].into_iter().chain(rest.iter().map(OsString::as_os_str)).collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CommandForm {
    /// The remote side joins the words and gives them to a shell, as `ssh` and `rsh` do.
    Shell,
    /// The words are run as they are, as `srun` does.
    Words,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Srun {
    pub program: OsString,
    pub args: Vec<OsString>,
    /// The hosts are not simply the whole allocation, so `srun` must be told which they are.
    pub name_nodes: bool,
    /// Each group gets a step of its own. The last one also takes the hosts that no group lists.
    pub groups: Vec<NodeGroup>,
}

/// Nodes that one step can cover, because the same options describe them all.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeGroup {
    pub hosts: Vec<String>,
    pub args: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tmrsh {
    pub program: OsString,
    pub args: Vec<OsString>,
    /// Whether a host whose task fails is tried by SSH, which needs no shared files.
    pub falls_back_to_ssh: bool,
}

/// Where to listen for peers that call.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listen {
    /// `-iface`.
    pub interface: Option<String>,
    /// `-localhost`.
    pub name: Option<String>,
    /// The lowest and highest port to try.
    pub ports: Option<(u16, u16)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Host {
    pub name: String,
    pub user: Option<String>,
    /// What a proxy needs in order to reach this host, if the transport has such a thing.
    pub credential: Option<Credential>,
}

/// A secret in a form that only its transport knows.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credential(pub Box<[u8]>);

/// Whoever has the bytes can use them, so they stay out of logs.
impl std::fmt::Debug for Credential {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Credential")
    }
}

impl Host {
    pub fn named(name: impl Into<String>) -> Self {
        Self { name: name.into(), user: None, credential: None }
    }
}

/// `[user@]host`.
impl std::fmt::Display for Host {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if let Some(user) = &self.user {
            write!(f, "{user}@")?;
        }
        f.write_str(&self.name)
    }
}

//! Hosts, and the way to reach them. The `link` crate does the reaching.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

/// Which transport to use and how. It travels to proxies, which reach their children the same way.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reach {
    pub method: Method,
    /// Whether a host that lacks this build may be sent a copy.
    pub copy_self: bool,
    /// The hosts share no paths with us: look for the binary on their `PATH`.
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
    Quic,
    /// One `srun` for all hosts, whose proxies call back.
    Slurm { program: OsString, args: Vec<OsString>, name_nodes: bool },
    /// Print a command for each host, and wait for someone to run them.
    Manual,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CommandForm {
    /// The remote side joins the words and gives them to a login shell, as `ssh` and `rsh` do.
    Shell,
    /// The words are run as they are, as `pbs_tmrsh` does.
    Words,
}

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
    /// With this a proxy may reach the host's daemon. The launcher's transport fills it in.
    pub pass: Option<EncodedPass>,
}

/// A credential in the encoding of the transport that issued it.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct EncodedPass(pub Vec<u8>);

/// Whoever has the bytes can use them, so they stay out of logs.
impl std::fmt::Debug for EncodedPass {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("EncodedPass").finish_non_exhaustive()
    }
}

impl Host {
    pub fn named(name: impl Into<String>) -> Self {
        Self { name: name.into(), user: None, pass: None }
    }
}

/// `[user@]host`.
impl std::fmt::Display for Host {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.user.iter().try_for_each(|user| write!(f, "{user}@"))?;
        f.write_str(&self.name)
    }
}

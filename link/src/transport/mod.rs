//! Ways to reach a host. A transport takes hosts and yields authenticated byte streams as the peers
//! arrive. To add one, write a file that implements [`Transport`], add a variant to [`Method`], and open it here.
//!
//! Transports that start a command share `bootstrap`, and those that speak QUIC or TLS share `secure`. `local` is the
//! shortest to read, and `arrive` is the far side of all.

mod arrive;
pub(crate) mod bootstrap;
mod callback;
mod command;
pub(crate) mod daemon;
pub(crate) mod explain;
mod failed_logins;
use rankrun_protocol::transport::{Method, TransportConfig};

#[cfg(test)]
mod fuzz;
mod interface;
mod local;
mod resolve;
pub(crate) mod secure;
mod ssh;
pub(crate) mod suspend;
pub(crate) mod timeouts;

use std::rc::Rc;

pub use self::arrive::{ArriveError, arrive, role};
pub use self::bootstrap::search::PEER_FLAG;
use self::bootstrap::search::PeerOptions;
pub use self::bootstrap::self_copy::is_copy;
pub use self::callback::depart;
use self::callback::{CallBack, LazyListener, Starter};
pub use self::explain::{has_login_text, resources};
pub use self::interface::{ByteStream, Event, Reporter, Stream, Target, Task, Transport, for_each_target};
pub use self::timeouts::LOGIN_TIMEOUT;
pub use crate::endpoint::Endpoint;

/// The transport that `config` asks for. Its peers are proxies unless they are given another `role`,
/// a plain word that they learn from [`role`].
pub fn open(config: &TransportConfig, role: Option<&'static str>) -> Rc<dyn Transport> {
    open_from(config, role, false)
}

/// `in_proxy` says that a host which fails is handed back to the launcher, so giving up early is safe.
pub(crate) fn open_from(config: &TransportConfig, role: Option<&'static str>, in_proxy: bool) -> Rc<dyn Transport> {
    let peer = PeerOptions { copy_self: config.copy_self, hybrid_hosts: config.hybrid_hosts, role };
    let call_back = |starter| CallBack::new(starter, config.hybrid_hosts, config.listen.clone());
    match &config.method {
        Method::Local => Rc::new(local::Local { role }),
        Method::Ssh => ssh::open(peer, in_proxy),
        Method::Command { program, args, form } => {
            let mut command = command::Command::new(program.clone(), args.clone(), *form, peer, in_proxy);
            command.listener = role.is_none().then(|| LazyListener::new(config.listen.clone()));
            Rc::new(command)
        }
        // These can start nothing but proxies.
        Method::Daemon | Method::Slurm(_) | Method::Pbs(_) | Method::Manual if role.is_some() => {
            ssh::open(peer, in_proxy)
        }
        Method::Daemon => Rc::new(daemon::Daemons::new(daemon::Store::from_environment(), in_proxy)),
        Method::Slurm(srun) => Rc::new(call_back(Starter::Slurm(srun.clone()))),
        // This proxy was started by the fallback, so it has no way to ask the launcher for its children.
        Method::Pbs(_) if in_proxy && !callback::has_called_back() => ssh::open(peer, in_proxy),
        Method::Pbs(tmrsh) => {
            let mut transport = call_back(Starter::Pbs(tmrsh.clone()));
            if tmrsh.falls_back_to_ssh && !in_proxy {
                transport.fallback = Some(ssh::open(peer, in_proxy));
            }
            Rc::new(transport)
        }
        Method::Manual => Rc::new(call_back(Starter::Manual)),
    }
}

/// Gives each host what a proxy, which has none of the user's secrets, needs in order to reach it.
pub(crate) fn issue_credentials(config: &TransportConfig, targets: &mut [Target]) {
    if config.method == Method::Daemon {
        daemon::issue_permits(targets.iter_mut().map(|target| &mut target.host));
    }
}

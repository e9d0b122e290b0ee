//! Proxies that call back, because what starts them lends them no stdio: `srun`, `pbs_tmrsh` or a person.
//!
//! All proxies of a job are started at once, and all call the launcher, which keeps them waiting.
//! Asked to connect to one, it tells that one to stay. A proxy that is asked to connect to its own
//! children listens for them, and has the launcher send them over. A child that cannot get there
//! goes on waiting at the launcher, which is where a child that was handed back is looked for.

mod call;
mod external;
mod listener;
mod manual;
mod pbs;
mod slurm;
mod starter;
use rankrun_protocol::Problem;
use rankrun_protocol::transport::{Listen, Srun, Tmrsh};

#[cfg(test)]
mod tests;
mod wire;

use std::cell::OnceCell;
use std::rc::Rc;

pub use call::{CallError, call, depart, has_called_back};
pub use external::await_call;
pub use listener::CallbackListener;
pub use wire::{CallbackArgs, MODE};

use self::wire::{Adoption, Hello, Purpose, Ticket};
use super::interface::{Event, Reporter, Target, Task, Transport, for_each_target};
use super::secure::{Dialer, Key, deliver};
use super::timeouts::LOGIN_TIMEOUT;

pub enum Starter {
    Slurm(Srun),
    Pbs(Tmrsh),
    Manual,
}

pub struct CallBack {
    starter: Starter,
    hybrid_hosts: bool,
    listener: LazyListener,
    /// Takes over the hosts whose proxies do not call.
    pub fallback: Option<Rc<dyn Transport>>,
}

/// Listens only once someone is to call.
pub struct LazyListener {
    listen: Listen,
    opened: OnceCell<Result<Rc<CallbackListener>, Problem>>,
}

impl LazyListener {
    pub fn new(listen: Listen) -> Self {
        Self { listen, opened: OnceCell::new() }
    }

    pub fn get(&self) -> Result<Rc<CallbackListener>, Problem> {
        self.opened.get_or_init(|| CallbackListener::open(&self.listen)).clone()
    }
}

impl Transport for CallBack {
    fn expect(self: Rc<Self>, mut targets: Vec<Target>, reporter: Reporter) -> Task {
        // A failure to listen is reported when the targets are asked for.
        let Ok(listener) = self.listener.get() else { return Box::pin(async {}) };
        targets.retain(|target| !listener.knows(target.id));
        let binary = match std::env::current_exe() {
            Ok(path) if !self.hybrid_hosts => path,
            _ => "rankrun".into(),
        };
        match (&self.starter, call::launcher()) {
            _ if targets.is_empty() => Box::pin(async {}),
            (_, Some(launcher)) => adopt(listener, &targets, launcher, reporter),
            (Starter::Slurm(srun), None) => slurm::start(srun, &listener, targets, &binary, &reporter),
            (Starter::Pbs(tmrsh), None) => pbs::start(tmrsh, &listener, targets, &binary, &reporter),
            (Starter::Manual, None) => {
                manual::invite(&listener, &targets, &binary);
                Box::pin(async {})
            }
        }
    }

    fn connect(self: Rc<Self>, targets: Vec<Target>, reporter: Reporter) -> Task {
        let starting = self.clone().expect(targets.clone(), reporter.clone());
        let serving = for_each_target(targets, move |target| self.clone().serve(target, reporter.clone()));
        Box::pin(async {
            tokio::join!(starting, serving);
        })
    }
}

impl CallBack {
    pub fn new(starter: Starter, hybrid_hosts: bool, listen: Listen) -> Self {
        Self { starter, hybrid_hosts, listener: LazyListener::new(listen), fallback: None }
    }

    async fn serve(self: Rc<Self>, target: Target, reporter: Reporter) {
        let id = target.id;
        let arrival = tokio::select! {
            biased;
            () = reporter.finishing() => return,
            arrival = async { self.listener.get()?.keep(id).await } => arrival,
        };
        match (arrival, &self.fallback) {
            (Ok(connection), _) => deliver(connection, id, &reporter).await,
            (Err(error), None) => reporter.report(Event::Failed { id, error }).await,
            (Err(error), Some(fallback)) => {
                let bytes = format!("{error}; logging in by SSH instead\n").into_bytes();
                reporter.report(Event::Text { id, bytes }).await;
                fallback.clone().connect(vec![target], reporter).await;
            }
        }
    }
}

/// Has the launcher send `children` to this proxy.
fn adopt(listener: Rc<CallbackListener>, children: &[Target], launcher: &'static Ticket, reporter: Reporter) -> Task {
    let token = Key::generate();
    listener.expect(token.public(), children);
    let ticket = Ticket { contact: listener.contact().clone(), token: token.seed() };
    let adoption = Adoption { ticket, children: children.iter().map(|child| child.id).collect() };
    let ask = async move {
        let dialer = Dialer::new(Key::from_seed(launcher.token))?;
        let mut connection = dialer.dial(&launcher.contact, LOGIN_TIMEOUT).await.map_err(std::io::Error::other)?;
        connection.send(&Hello::new(Purpose::Adopt)).await?;
        connection.send(&adoption).await?;
        // The answer comes when every child has either got here or given up.
        connection.receive::<()>().await
    };
    Box::pin(async move {
        tokio::select! {
            outcome = ask => tracing::debug!(?outcome, "the launcher has sent what children it can"),
            () = reporter.finishing() => {}
        }
        let error = Problem::new("its proxy did not reach its parent in the tree", "Raise --fanout.");
        listener.give_up(token.public(), &error);
    })
}

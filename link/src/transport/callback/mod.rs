//! Proxies that call back, because what starts them lends them no stdio: `srun`, or a person.
//!
//! All proxies of a job are started at once, and all call the launcher, which keeps them waiting.
//! Asked to connect to one, it tells that one to stay. A proxy that is asked to connect to its own
//! children listens for them, and has the launcher send them over. A child that cannot get there
//! goes on waiting at the launcher, which is where a child that was handed back is looked for.

mod call;
mod external;
mod manual;
mod slurm;
mod switchboard;
#[cfg(test)]
mod tests;
mod wire;

use std::cell::OnceCell;
use std::rc::Rc;

use rankrun_protocol::Problem;
use rankrun_protocol::transport::Listen;

use self::wire::{Adoption, Hello, Purpose, Ticket};
use super::quic::{Dialer, Key, deliver};
use super::{LOGIN_LIMIT, Reporter, Target, Task, Transport, for_each_target};
pub use call::{CallError, call, depart};
pub use external::await_call;
pub use slurm::Srun;
pub use switchboard::Switchboard;
pub use wire::{Invitation, WAY};

pub enum Starter {
    Slurm(Srun),
    Manual,
}

pub struct CallBack {
    starter: Starter,
    hybrid_hosts: bool,
    switchboard: LazySwitchboard,
}

/// Listens only once someone is to call.
pub struct LazySwitchboard {
    listen: Listen,
    opened: OnceCell<Result<Rc<Switchboard>, Problem>>,
}

impl LazySwitchboard {
    pub fn new(listen: Listen) -> Self {
        Self { listen, opened: OnceCell::new() }
    }

    pub fn get(&self) -> Result<Rc<Switchboard>, Problem> {
        self.opened.get_or_init(|| Switchboard::open(&self.listen)).clone()
    }
}

impl Transport for CallBack {
    fn expect(self: Rc<Self>, mut targets: Vec<Target>, reporter: Reporter) -> Task {
        // A failure to listen is reported when the targets are asked for.
        let Ok(switchboard) = self.switchboard.get() else { return Box::pin(async {}) };
        targets.retain(|target| !switchboard.knows(target.id));
        let binary = match std::env::current_exe() {
            Ok(path) if !self.hybrid_hosts => path,
            _ => "rankrun".into(),
        };
        match (&self.starter, call::launcher()) {
            _ if targets.is_empty() => Box::pin(async {}),
            (_, Some(launcher)) => adopt(switchboard, &targets, launcher, reporter),
            (Starter::Slurm(srun), None) => srun.start(switchboard, &targets, &binary, reporter),
            (Starter::Manual, None) => {
                manual::invite(&switchboard, &targets, &binary);
                Box::pin(async {})
            }
        }
    }

    fn connect(self: Rc<Self>, targets: Vec<Target>, reporter: Reporter) -> Task {
        let starting = self.clone().expect(targets.clone(), reporter.clone());
        let serving = for_each_target(targets, move |target| self.clone().serve(target.id, reporter.clone()));
        Box::pin(async {
            tokio::join!(starting, serving);
        })
    }
}

impl CallBack {
    pub fn new(starter: Starter, hybrid_hosts: bool, listen: Listen) -> Self {
        Self { starter, hybrid_hosts, switchboard: LazySwitchboard::new(listen) }
    }

    async fn serve(self: Rc<Self>, id: u32, reporter: Reporter) {
        if let Some(line) = reporter.attempt(id, async { self.switchboard.get()?.keep(id).await }).await {
            deliver(line, id, &reporter).await;
        }
    }
}

/// Has the launcher send `children` to this proxy.
fn adopt(switchboard: Rc<Switchboard>, children: &[Target], launcher: &'static Ticket, reporter: Reporter) -> Task {
    let token = Key::generate();
    switchboard.expect(token.public(), children);
    let ticket = Ticket { contact: switchboard.contact().clone(), token: token.seed() };
    let adoption = Adoption { ticket, children: children.iter().map(|child| child.id).collect() };
    let ask = async move {
        let dialer = Dialer::new(Key::from_seed(launcher.token))?;
        let mut line = dialer.dial(&launcher.contact, LOGIN_LIMIT).await.map_err(std::io::Error::other)?;
        line.send(&Hello::new(Purpose::Adopt)).await?;
        line.send(&adoption).await?;
        // The answer comes when every child has either got here or given up.
        line.receive::<()>().await
    };
    Box::pin(async move {
        tokio::select! {
            outcome = ask => tracing::debug!(?outcome, "the launcher has sent what children it can"),
            () = reporter.finishing() => {}
        }
        let error = Problem::new("its proxy did not reach its parent in the tree", "Raise --fanout.");
        switchboard.give_up(token.public(), &error);
    })
}

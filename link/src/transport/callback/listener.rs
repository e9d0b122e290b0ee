//! Listens for proxies, lets each expected one in once, and holds it until it is asked for.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::rc::{Rc, Weak};

use rankrun_protocol::Problem;
use rankrun_protocol::transport::Listen;
use tokio::sync::oneshot;
use tokio::task::{AbortHandle, JoinSet, spawn_local};

use super::wire::{Adoption, CallerId, Hello, Instruction, Purpose, Ticket};
use crate::build_id::build_id;
use crate::transport::explain;
use crate::transport::interface::Target;
use crate::transport::secure::{Call, Connection, Contact, Key, Listener, PublicKey, own_addresses};

type Arrival = Result<Connection, Problem>;

pub struct CallbackListener {
    contact: Contact,
    /// Proxies that have arrived use this key to ask for their children. It lets no new proxy in.
    adopters: Key,
    /// The nodes that each token is good for.
    expected: RefCell<HashMap<PublicKey, Vec<Expected>>>,
    known: RefCell<HashSet<u32>>,
    waiting: RefCell<HashMap<u32, oneshot::Receiver<Arrival>>>,
    listening: AbortHandle,
}

struct Expected {
    id: u32,
    name: String,
    /// Taken by the first caller.
    arrival: Option<oneshot::Sender<Arrival>>,
}

impl CallbackListener {
    pub(super) fn open(listen: &Listen) -> Result<Rc<Self>, Problem> {
        let cannot_listen = |error| {
            let problem = format!("cannot listen for its call: {error}");
            Problem::new(problem, "Check -iface, and widen the port range if one is set (MPIEXEC_PORT_RANGE).")
        };
        let addresses = own_addresses(listen.interface.as_deref()).map_err(cannot_listen)?;
        let (only, names) = match (&listen.interface, &listen.name) {
            (Some(_), _) => (addresses.first().copied(), addresses.iter().take(1).map(ToString::to_string).collect()),
            (None, Some(name)) => (None, vec![plain_name(name)?]),
            (None, None) => (None, addresses.iter().map(ToString::to_string).collect()),
        };
        let key = Key::generate();
        let listener = Listener::bind(&key, only, listen.ports).map_err(cannot_listen)?;
        let contact = Contact { names, port: listener.port(), key: key.public() };
        tracing::debug!("listening for calls at {contact}");
        Ok(Rc::new_cyclic(|this| Self {
            contact,
            adopters: Key::generate(),
            expected: RefCell::default(),
            known: RefCell::default(),
            waiting: RefCell::default(),
            listening: spawn_local(answer_calls(listener, this.clone())).abort_handle(),
        }))
    }

    pub fn contact(&self) -> &Contact {
        &self.contact
    }

    /// Lets the holder of `key` in, once for each of `targets`.
    pub fn expect(&self, key: PublicKey, targets: &[Target]) {
        let node = |target: &Target| {
            let (arrival, waiting) = oneshot::channel();
            self.known.borrow_mut().insert(target.id);
            self.waiting.borrow_mut().insert(target.id, waiting);
            Expected { id: target.id, name: target.host.name.clone(), arrival: Some(arrival) }
        };
        self.expected.borrow_mut().insert(key, targets.iter().map(node).collect());
    }

    pub(super) fn knows(&self, id: u32) -> bool {
        self.known.borrow().contains(&id)
    }

    /// Whether any node that may call with `key` has not done so yet.
    pub(super) fn awaits(&self, key: PublicKey) -> bool {
        self.expected.borrow().get(&key).is_some_and(|expected| expected.iter().any(|node| node.arrival.is_some()))
    }

    /// Stops accepting `key`, and fails the nodes that have not called with it.
    pub fn give_up(&self, key: PublicKey, error: &Problem) {
        let expected = self.expected.borrow_mut().remove(&key);
        for arrival in expected.into_iter().flatten().filter_map(|node| node.arrival) {
            let _ = arrival.send(Err(error.clone()));
        }
    }

    /// Waits for `id` to call, and tells it that its link begins.
    pub async fn keep(&self, id: u32) -> Arrival {
        let mut connection = self.take(id).await?;
        connection.send(&Instruction::Stay { adopt: self.adopters.seed() }).await.map_err(|_| hung_up())?;
        Ok(connection)
    }

    async fn take(&self, id: u32) -> Arrival {
        let waiting = self.waiting.borrow_mut().remove(&id).ok_or_else(hung_up)?;
        waiting.await.map_err(|_| hung_up())?
    }

    async fn answer(self: Rc<Self>, Call { connection, key, message: hello }: Call<Hello>) {
        let refusal = match hello.purpose {
            Purpose::Adopt if key == self.adopters.public() => return self.send_children(connection).await,
            Purpose::Adopt => "the token is not this job's",
            Purpose::Arrive(who) => match self.claim(key, &who) {
                Ok(arrival) if hello.build == build_id() => {
                    let _ = arrival.send(Ok(connection));
                    return;
                }
                Ok(arrival) => {
                    let remedy = "Install this build of rankrun there, at the same path.";
                    let _ = arrival.send(Err(Problem::new("its rankrun is another build", remedy)));
                    "this rankrun is another build than the launcher"
                }
                Err(refusal) => refusal,
            },
        };
        tracing::debug!(peer = %connection.peer(), "refused a call: {refusal}");
        connection.send_last(&Instruction::Refused(refusal.into())).await;
    }

    fn claim(&self, key: PublicKey, who: &CallerId) -> Result<oneshot::Sender<Arrival>, &'static str> {
        let mut expected = self.expected.borrow_mut();
        let expected = expected.get_mut(&key).ok_or("the token is not this job's")?;
        let index = match who {
            CallerId::Id(id) => expected.iter().position(|node| node.id == *id),
            CallerId::SlurmNode { name, index } => find_slurm_node(expected, name, index.map(|index| index as usize)),
        };
        let node = index.and_then(|index| expected.get_mut(index)).ok_or("the token is not for this node")?;
        node.arrival.take().ok_or("the token has been used already")
    }

    async fn send_children(self: Rc<Self>, mut parent: Connection) {
        let Ok(Adoption { ticket, children }) = parent.receive().await else { return };
        let mut moving = JoinSet::new();
        for id in children {
            moving.spawn_local(self.clone().send_child(id, ticket.clone()));
        }
        moving.join_all().await;
        parent.send_last(&()).await;
    }

    async fn send_child(self: Rc<Self>, id: u32, parent: Ticket) {
        let outcome = async {
            let mut connection = self.take(id).await?;
            connection
                .send(&Instruction::Go { adopt: self.adopters.seed(), parent, id })
                .await
                .map_err(|_| hung_up())?;
            let moved: bool = connection.receive().await.map_err(|_| hung_up())?;
            Ok((!moved).then_some(connection))
        };
        // A child that could not reach its parent, or its error, is kept for when the parent hands it back.
        if let Some(outcome) = outcome.await.transpose() {
            let (arrival, waiting) = oneshot::channel();
            let _ = arrival.send(outcome);
            self.waiting.borrow_mut().insert(id, waiting);
        }
    }
}

impl Drop for CallbackListener {
    fn drop(&mut self) {
        self.listening.abort();
    }
}

async fn answer_calls(mut socket: Listener<Hello>, listener: Weak<CallbackListener>) {
    loop {
        let call = socket.accept().await;
        let Some(listener) = listener.upgrade() else { return };
        spawn_local(listener.answer(call));
    }
}

/// Slurm numbers a step's nodes in its own order, not the host list's, so the name goes first.
fn find_slurm_node(expected: &[Expected], name: &str, index: Option<usize>) -> Option<usize> {
    let is_exact = |node: &Expected| node.name == name;
    if index.and_then(|index| expected.get(index)).is_some_and(is_exact) {
        return index;
    }
    let is_qualified = |node: &Expected| node.name.split('.').next() == Some(name);
    expected.iter().position(is_exact).or_else(|| expected.iter().position(is_qualified)).or(index)
}

/// The name goes into a command line that a shell may read.
fn plain_name(name: &str) -> Result<String, Problem> {
    if !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || ".-_:".contains(c)) {
        return Ok(name.into());
    }
    Err(Problem::new(format!("{name:?} is neither a host name nor an address"), "Check -localhost."))
}

fn hung_up() -> Problem {
    Problem::new("its proxy called back and hung up again", explain::RUN_WITH_LOG)
}

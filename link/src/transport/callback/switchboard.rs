//! Listens for proxies, lets each expected one in once, and holds it until it is asked for.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::rc::{Rc, Weak};

use rankrun_protocol::Problem;
use rankrun_protocol::transport::Listen;
use tokio::sync::oneshot;
use tokio::task::{AbortHandle, JoinSet, spawn_local};

use super::wire::{Adoption, Hello, Instruction, Purpose, Ticket, Who};
use crate::build_id;
use crate::transport::quic::{Call, Contact, Key, Line, Listener, PublicKey, own_addresses};
use crate::transport::transcript::Transcript;
use crate::transport::{Target, explain};

type Arrival = Result<Line, Problem>;

pub struct Switchboard {
    contact: Contact,
    /// Opens no seat. Proxies that have arrived use it to ask for their children.
    adopters: Key,
    /// The nodes that each token is good for.
    seats: RefCell<HashMap<PublicKey, Vec<Seat>>>,
    known: RefCell<HashSet<u32>>,
    waiting: RefCell<HashMap<u32, oneshot::Receiver<Arrival>>>,
    listening: AbortHandle,
}

struct Seat {
    id: u32,
    name: String,
    /// Taken by the first caller.
    arrival: Option<oneshot::Sender<Arrival>>,
}

impl Switchboard {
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
            seats: RefCell::default(),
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
        let seat = |target: &Target| {
            let (arrival, waiting) = oneshot::channel();
            self.known.borrow_mut().insert(target.id);
            self.waiting.borrow_mut().insert(target.id, waiting);
            Seat { id: target.id, name: target.host.name.clone(), arrival: Some(arrival) }
        };
        self.seats.borrow_mut().insert(key, targets.iter().map(seat).collect());
    }

    pub(super) fn knows(&self, id: u32) -> bool {
        self.known.borrow().contains(&id)
    }

    /// Whether someone has yet to call with `key`.
    pub(super) fn awaits(&self, key: PublicKey) -> bool {
        self.seats.borrow().get(&key).is_some_and(|seats| seats.iter().any(|seat| seat.arrival.is_some()))
    }

    /// Makes `key` worthless, and fails those who have not called with it.
    pub fn give_up(&self, key: PublicKey, error: &Problem) {
        let seats = self.seats.borrow_mut().remove(&key);
        for arrival in seats.into_iter().flatten().filter_map(|seat| seat.arrival) {
            let _ = arrival.send(Err(error.clone()));
        }
    }

    /// The error for a proxy that was started and has not called, with what its starter printed.
    pub(super) fn no_call(&self, problem: &str, transcript: &Transcript) -> Problem {
        let remedy = format!(
            "The host needs rankrun at the same path, and must reach {} by UDP or TCP \
             (see -iface, -localhost and MPIEXEC_PORT_RANGE).",
            self.contact
        );
        Problem::new(format!("{problem}{}", explain::last_words(&transcript.take())), remedy)
    }

    /// Waits for `id` to call, and tells it that its link begins.
    pub async fn keep(&self, id: u32) -> Arrival {
        let mut line = self.take(id).await?;
        line.send(&Instruction::Stay { adopt: self.adopters.seed() }).await.map_err(|_| hung_up())?;
        Ok(line)
    }

    async fn take(&self, id: u32) -> Arrival {
        let waiting = self.waiting.borrow_mut().remove(&id).ok_or_else(hung_up)?;
        waiting.await.map_err(|_| hung_up())?
    }

    async fn answer(self: Rc<Self>, Call { line, key, message: hello }: Call<Hello>) {
        let refusal = match hello.purpose {
            Purpose::Adopt if key == self.adopters.public() => return self.send_children(line).await,
            Purpose::Adopt => "the token is not this job's",
            Purpose::Arrive(who) => match self.claim_seat(key, &who) {
                Ok(arrival) if hello.build == build_id() => return drop(arrival.send(Ok(line))),
                Ok(arrival) => {
                    let remedy = "Install this build of rankrun there, at the same path.";
                    let _ = arrival.send(Err(Problem::new("its rankrun is another build", remedy)));
                    "this rankrun is another build than the launcher"
                }
                Err(refusal) => refusal,
            },
        };
        tracing::debug!(peer = %line.peer(), "refused a call: {refusal}");
        line.dismiss(&Instruction::Refused(refusal.into())).await;
    }

    fn claim_seat(&self, key: PublicKey, who: &Who) -> Result<oneshot::Sender<Arrival>, &'static str> {
        let mut seats = self.seats.borrow_mut();
        let seats = seats.get_mut(&key).ok_or("the token is not this job's")?;
        let index = match who {
            Who::Id(id) => seats.iter().position(|seat| seat.id == *id),
            Who::SlurmNode { name, index } => slurm_seat(seats, name, index.map(|index| index as usize)),
        };
        let seat = index.and_then(|index| seats.get_mut(index)).ok_or("the token is not for this node")?;
        seat.arrival.take().ok_or("the token has been used already")
    }

    async fn send_children(self: Rc<Self>, mut parent: Line) {
        let Ok(Adoption { ticket, children }) = parent.receive().await else { return };
        let mut moving = JoinSet::new();
        for id in children {
            moving.spawn_local(self.clone().send_child(id, ticket.clone()));
        }
        moving.join_all().await;
        parent.dismiss(&()).await;
    }

    async fn send_child(self: Rc<Self>, id: u32, parent: Ticket) {
        let outcome = async {
            let mut line = self.take(id).await?;
            line.send(&Instruction::Go { adopt: self.adopters.seed(), parent, id }).await.map_err(|_| hung_up())?;
            let moved: bool = line.receive().await.map_err(|_| hung_up())?;
            Ok((!moved).then_some(line))
        };
        // One that is still here, or its error, is kept for when its parent hands it back.
        if let Some(outcome) = outcome.await.transpose() {
            let (arrival, waiting) = oneshot::channel();
            let _ = arrival.send(outcome);
            self.waiting.borrow_mut().insert(id, waiting);
        }
    }
}

impl Drop for Switchboard {
    fn drop(&mut self) {
        self.listening.abort();
    }
}

async fn answer_calls(mut listener: Listener<Hello>, switchboard: Weak<Switchboard>) {
    loop {
        let call = listener.accept().await;
        let Some(switchboard) = switchboard.upgrade() else { return };
        spawn_local(switchboard.answer(call));
    }
}

/// Slurm numbers a step's nodes in its own order, not the host list's, so the name goes first.
fn slurm_seat(seats: &[Seat], name: &str, index: Option<usize>) -> Option<usize> {
    let is_exact = |seat: &Seat| seat.name == name;
    if index.and_then(|index| seats.get(index)).is_some_and(is_exact) {
        return index;
    }
    let is_qualified = |seat: &Seat| seat.name.split('.').next() == Some(name);
    seats.iter().position(is_exact).or_else(|| seats.iter().position(is_qualified)).or(index)
}

/// The name goes into a command line that a shell may read.
fn plain_name(name: &str) -> Result<String, Problem> {
    if !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || ".-_:".contains(c)) {
        return Ok(name.into());
    }
    Err(Problem::new(format!("{name:?} is neither a host name nor an address"), "Check -localhost."))
}

fn hung_up() -> Problem {
    Problem::new("its proxy called back and hung up again", "Run again with RANKRUN_LOG=debug.")
}

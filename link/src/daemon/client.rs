//! Calling daemons: the transport behind `-launcher quic`, and the address book that it shares with
//! the `daemon` command.

use std::cell::{Cell, OnceCell};
use std::rc::Rc;
use std::time::SystemTime;

use rankrun_protocol::Problem;
use rankrun_protocol::transport::Host;
use tokio::sync::Semaphore;

use super::pass::{Pass, Permit};
use super::store::{Owner, Records, Store, StoreError};
use super::wire::{Reply, Request};
use crate::build_id;
use crate::transport::pace::timeout;
use crate::transport::quic::{Contact, DialError, Dialer, Key, Line, PublicKey, deliver};
use crate::transport::{
    DIAL_PATIENCE, LOGIN_LIMIT, PARENT_PATIENCE, Reporter, Target, Task, Transport, explain, for_each_target,
};

/// More answers at once than this would overflow our socket.
const CALLS_AT_ONCE: usize = 64;
const RESTART: &str = "Run `rankrun daemon start` with the same hosts, or restart `rankrun daemon serve` there.";

/// Where the user's daemons are, and the key that they let in.
pub(super) struct Book {
    pub key: Key,
    pub records: Records,
    /// The key and port of any daemon that serves from files.
    served: Option<(PublicKey, u16)>,
}

impl Book {
    pub fn read(store: &Store) -> Result<Option<Self>, StoreError> {
        let Some(key) = store.key(Owner::User)? else { return Ok(None) };
        let served = store.public_key(Owner::Daemon)?.map(|key| (key, store.served_port()));
        Ok(Some(Self { key, records: store.records()?, served }))
    }

    /// Where to look for `host`'s daemon, the likelier place first.
    pub fn contacts(&self, host: &Host) -> Vec<Contact> {
        let served = self.served.map(|(key, port)| Contact { names: vec![host.name.clone()], port, key });
        self.records.get(&host.to_string()).cloned().into_iter().chain(served).collect()
    }
}

/// Gives each host what a proxy needs in order to reach its daemon. A host that gets nothing is
/// handed back to the launcher, which then says what is wrong.
pub fn issue_passes<'a>(hosts: impl Iterator<Item = &'a mut Host>) {
    let Ok(Some(book)) = Store::from_environment().and_then(|store| Book::read(&store)) else { return };
    for host in hosts {
        host.pass = book.contacts(host).into_iter().next().map(|daemon| {
            let permit = Permit::issue(&book.key, daemon.key, SystemTime::now());
            Pass { daemon, permit }.encode()
        });
    }
}

/// Why a daemon gave no reply.
#[derive(Debug)]
pub(super) enum Miss {
    Unknown,
    Dial(Contact, DialError),
    HungUp,
}

/// Puts one request to each of any number of daemons.
pub(super) struct Caller {
    dialer: Dialer,
    turns: Semaphore,
}

impl Caller {
    pub fn new(key: Key) -> Result<Self, Problem> {
        let dialer = Dialer::new(key).map_err(|error| explain::resources(&error))?;
        Ok(Self { dialer, turns: Semaphore::new(CALLS_AT_ONCE) })
    }

    /// Asks the first of `contacts` that answers.
    pub async fn ask(&self, contacts: &[Contact], request: &Request) -> Result<(Line, Reply), Miss> {
        let _turn = self.turns.acquire().await;
        let patience =
            if matches!(request, Request::Start { permit: Some(_), .. }) { PARENT_PATIENCE } else { DIAL_PATIENCE };
        let mut first_miss = None;
        for contact in contacts {
            match self.dialer.dial(contact, patience).await {
                Ok(mut line) => {
                    let exchange = async { line.send(request).await.and(line.receive().await) };
                    let reply = timeout(LOGIN_LIMIT, exchange).await.ok().and_then(Result::ok).ok_or(Miss::HungUp)?;
                    return Ok((line, reply));
                }
                Err(error) => first_miss = first_miss.or(Some(Miss::Dial(contact.clone(), error))),
            }
        }
        Err(first_miss.unwrap_or(Miss::Unknown))
    }
}

impl Miss {
    /// Whether it is certain that no daemon of ours runs there.
    pub fn is_absence(&self) -> bool {
        matches!(self, Self::Unknown | Self::Dial(_, DialError::Refused | DialError::WrongKey))
    }
}

impl From<Miss> for Problem {
    fn from(miss: Miss) -> Self {
        if let Miss::Dial(contact, error) = &miss {
            tracing::debug!("no daemon at {contact}: {error}");
        }
        match miss {
            Miss::Unknown => {
                Self::new("no daemon has been started there", "Run `rankrun daemon start` with the same hosts.")
            }
            Miss::Dial(_, DialError::Refused) => Self::new("its daemon is not running", RESTART),
            Miss::Dial(_, DialError::WrongKey) => {
                Self::new("what listens on its daemon's port has another key", RESTART)
            }
            Miss::Dial(_, DialError::UnknownName) => explain::Refusal::UnknownName.into(),
            Miss::Dial(contact, error) => unreachable(&contact, &error),
            Miss::HungUp => Self::new("its daemon did not answer", RESTART),
        }
    }
}

pub(super) fn unreachable(contact: &Contact, error: &DialError) -> Problem {
    Problem::new(
        format!("its daemon cannot be reached at {contact}: {error}"),
        "Check that the host is up and that no firewall closes the port. RANKRUN_DAEMON_PORT chooses another.",
    )
}

impl From<StoreError> for Problem {
    fn from(error: StoreError) -> Self {
        Self::new(error.to_string(), "See `rankrun daemon --help` for the files that daemons use.")
    }
}

/// The error that a reply amounts to, if it was not the one hoped for.
pub(super) fn refusal(reply: Reply) -> Problem {
    match reply {
        Reply::Status(status) => {
            Problem::new(format!("its daemon is another build of rankrun (version {})", status.version), RESTART)
        }
        Reply::Stranger => Problem::new(
            "its daemon does not accept your key",
            "Give it this host's user.pub, or run `rankrun daemon start` with the same hosts.",
        ),
        Reply::Failed(why) => Problem::new(format!("its daemon cannot start a proxy: {why}"), RESTART),
        Reply::Started => Miss::HungUp.into(),
    }
}

pub struct Daemons {
    store: Result<Store, Problem>,
    /// The launcher uses the user's key, even for a host that it has issued a pass for.
    is_launcher: Cell<bool>,
    with_key: OnceCell<Result<(Caller, Book), Problem>>,
    with_passes: OnceCell<Result<Caller, Problem>>,
}

impl Transport for Daemons {
    fn ends_with_its_links(&self) -> bool {
        true
    }

    fn expect(self: Rc<Self>, _: Vec<Target>, _: Reporter) -> Task {
        self.is_launcher.set(true);
        Box::pin(async {})
    }

    fn connect(self: Rc<Self>, targets: Vec<Target>, reporter: Reporter) -> Task {
        for_each_target(targets, move |Target { id, host }| {
            let (this, reporter) = (self.clone(), reporter.clone());
            async move {
                if let Some(line) = reporter.attempt(id, this.start_proxy(host)).await {
                    deliver(line, id, &reporter).await;
                }
            }
        })
    }
}

impl Daemons {
    pub fn new(store: Result<Store, StoreError>) -> Self {
        let (with_key, with_passes) = Default::default();
        Self { store: store.map_err(Into::into), is_launcher: Cell::new(false), with_key, with_passes }
    }

    async fn start_proxy(&self, host: Host) -> Result<Line, Problem> {
        let (caller, contacts, permit) =
            match host.pass.as_ref().filter(|_| !self.is_launcher.get()).and_then(Pass::decode) {
                Some(pass) => {
                    let caller = self.with_passes.get_or_init(|| Caller::new(Key::generate()));
                    (caller.as_ref().map_err(Clone::clone)?, vec![pass.daemon], Some(pass.permit))
                }
                None => {
                    let (caller, book) =
                        self.with_key.get_or_init(|| self.open_book()).as_ref().map_err(Clone::clone)?;
                    (caller, book.contacts(&host), None)
                }
            };
        match caller.ask(&contacts, &Request::Start { build: build_id().into(), permit }).await? {
            (line, Reply::Started) => Ok(line),
            (_, reply) => Err(refusal(reply)),
        }
    }

    fn open_book(&self) -> Result<(Caller, Book), Problem> {
        let book = Book::read(&self.store.clone()?)?.ok_or(Miss::Unknown)?;
        Ok((Caller::new(book.key.clone())?, book))
    }
}

//! Calling daemons: the transport behind `-launcher quic`, and the address book that it shares with
//! the `daemon` command.

use std::cell::OnceCell;
use std::rc::Rc;
use std::time::SystemTime;

use rankrun_protocol::Problem;
use rankrun_protocol::transport::Host;
use tokio::sync::Semaphore;

use super::permit::{Delegation, Permit};
use super::store::{Owner, Records, Store, StoreError};
use super::wire::{Reply, Request};
use crate::build_id::build_id;
use crate::transport::explain;
use crate::transport::interface::{Reporter, Target, Task, Transport, for_each_target};
use crate::transport::secure::{Connection, Contact, DialError, Dialer, Key, PublicKey, deliver};
use crate::transport::timeouts::{CHILD_CONNECT_TIMEOUT, CONNECT_TIMEOUT, LOGIN_TIMEOUT, timeout};

/// More answers at once than this would overflow our socket.
const CALLS_AT_ONCE: usize = 64;
const RESTART: &str = "Run `rankrun daemon start` with the same hosts, or restart `rankrun daemon serve` there.";

/// Where the user's daemons are, and the key that they let in.
pub(crate) struct AddressBook {
    pub key: Key,
    pub records: Records,
    /// The key and port of any daemon that serves from files.
    served: Option<(PublicKey, u16)>,
}

impl AddressBook {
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
pub fn issue_permits<'a>(hosts: impl Iterator<Item = &'a mut Host>) {
    let Ok(Some(book)) = Store::from_environment().and_then(|store| AddressBook::read(&store)) else { return };
    for host in hosts {
        host.credential = book.contacts(host).into_iter().next().and_then(|daemon| {
            let permit = Permit::issue(&book.key, daemon.key, SystemTime::now());
            Delegation { daemon, permit }.to_credential()
        });
    }
}

/// Why a daemon gave no reply.
#[derive(Debug)]
pub(crate) enum CallFailure {
    Unknown,
    Dial(Contact, DialError),
    HungUp,
}

/// Puts one request to each of any number of daemons.
pub(crate) struct Caller {
    dialer: Dialer,
    turns: Semaphore,
}

impl Caller {
    pub fn new(key: Key) -> Result<Self, Problem> {
        let dialer = Dialer::new(key).map_err(|error| explain::resources(&error))?;
        Ok(Self { dialer, turns: Semaphore::new(CALLS_AT_ONCE) })
    }

    /// Asks the first of `contacts` that answers.
    pub async fn ask(&self, contacts: &[Contact], request: &Request) -> Result<(Connection, Reply), CallFailure> {
        let _turn = self.turns.acquire().await;
        let time_limit = if matches!(request, Request::Start { permit: Some(_), .. }) {
            CHILD_CONNECT_TIMEOUT
        } else {
            CONNECT_TIMEOUT
        };
        let mut first_failure = None;
        for contact in contacts {
            match self.dialer.dial(contact, time_limit).await {
                Ok(mut connection) => {
                    let exchange = async { connection.send(request).await.and(connection.receive().await) };
                    let reply =
                        timeout(LOGIN_TIMEOUT, exchange).await.ok().and_then(Result::ok).ok_or(CallFailure::HungUp)?;
                    return Ok((connection, reply));
                }
                Err(error) => first_failure = first_failure.or(Some(CallFailure::Dial(contact.clone(), error))),
            }
        }
        Err(first_failure.unwrap_or(CallFailure::Unknown))
    }
}

impl CallFailure {
    /// Whether it is certain that no daemon of ours runs there.
    pub fn is_absence(&self) -> bool {
        matches!(self, Self::Unknown | Self::Dial(_, DialError::Refused | DialError::WrongKey))
    }
}

impl From<CallFailure> for Problem {
    fn from(failure: CallFailure) -> Self {
        if let CallFailure::Dial(contact, error) = &failure {
            tracing::debug!("no daemon at {contact}: {error}");
        }
        match failure {
            CallFailure::Unknown => {
                Self::new("no daemon has been started there", "Run `rankrun daemon start` with the same hosts.")
            }
            CallFailure::Dial(_, DialError::Refused) => Self::new("its daemon is not running", RESTART),
            CallFailure::Dial(_, DialError::WrongKey) => {
                Self::new("what listens on its daemon's port has another key", RESTART)
            }
            CallFailure::Dial(_, DialError::UnknownName) => explain::SshFailure::UnknownName.into(),
            CallFailure::Dial(contact, error) => unreachable(&contact, &error),
            CallFailure::HungUp => Self::new("its daemon did not answer", RESTART),
        }
    }
}

pub(crate) fn unreachable(contact: &Contact, error: &DialError) -> Problem {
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
pub(crate) fn refusal(reply: Reply) -> Problem {
    match reply {
        Reply::Status(status) => {
            Problem::new(format!("its daemon is another build of rankrun (version {})", status.version), RESTART)
        }
        Reply::Unauthorized => Problem::new(
            "its daemon does not accept your key",
            "Give it this host's user.pub, or run `rankrun daemon start` with the same hosts.",
        ),
        Reply::Failed(why) => Problem::new(format!("its daemon cannot start a proxy: {why}"), RESTART),
        Reply::Started => CallFailure::HungUp.into(),
    }
}

pub struct Daemons {
    store: Result<Store, Problem>,
    /// The launcher uses the user's key, even for a host that it has issued a permit for.
    in_proxy: bool,
    with_key: OnceCell<Result<(Caller, AddressBook), Problem>>,
    with_permits: OnceCell<Result<Caller, Problem>>,
}

impl Transport for Daemons {
    fn ends_with_its_links(&self) -> bool {
        true
    }

    fn connect(self: Rc<Self>, targets: Vec<Target>, reporter: Reporter) -> Task {
        for_each_target(targets, move |Target { id, host }| {
            let (this, reporter) = (self.clone(), reporter.clone());
            async move {
                if let Some(connection) = reporter.attempt(id, this.start_proxy(host)).await {
                    deliver(connection, id, &reporter).await;
                }
            }
        })
    }
}

impl Daemons {
    pub fn new(store: Result<Store, StoreError>, in_proxy: bool) -> Self {
        let (with_key, with_permits) = Default::default();
        Self { store: store.map_err(Into::into), in_proxy, with_key, with_permits }
    }

    async fn start_proxy(&self, host: Host) -> Result<Connection, Problem> {
        let credential = host.credential.as_ref().filter(|_| self.in_proxy);
        let (caller, contacts, permit) = match credential.and_then(Delegation::from_credential) {
            Some(Delegation { daemon, permit }) => {
                let caller = self.with_permits.get_or_init(|| Caller::new(Key::generate()));
                (caller.as_ref().map_err(Clone::clone)?, vec![daemon], Some(permit))
            }
            None => {
                let (caller, book) = self.with_key.get_or_init(|| self.open_book()).as_ref().map_err(Clone::clone)?;
                (caller, book.contacts(&host), None)
            }
        };
        match caller.ask(&contacts, &Request::Start { build: build_id().into(), permit }).await? {
            (connection, Reply::Started) => Ok(connection),
            (_, reply) => Err(refusal(reply)),
        }
    }

    fn open_book(&self) -> Result<(Caller, AddressBook), Problem> {
        let book = AddressBook::read(&self.store.clone()?)?.ok_or(CallFailure::Unknown)?;
        Ok((Caller::new(book.key.clone())?, book))
    }
}

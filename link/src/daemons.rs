//! Starting, finding and stopping the daemons of many hosts, side by side. This lies above the
//! transports, because it logs in through any of them.

use std::cell::RefCell;
use std::ffi::OsString;
use std::io;
use std::os::fd::AsFd;
use std::process::{Command, Stdio};
use std::rc::Rc;
use std::time::Duration;

use rankrun_protocol::Problem;
use rankrun_protocol::transport::{Host, TransportConfig};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::task::JoinSet;

use crate::connector::Connector;
use crate::transport::bootstrap::self_copy::own_binary;
pub use crate::transport::daemon::Daemons;
use crate::transport::daemon::client::{AddressBook, CallFailure, Caller, refusal, unreachable};
use crate::transport::daemon::serve::block_on;
pub use crate::transport::daemon::serve::{ServeError, serve_attended, serve_from_files};
use crate::transport::daemon::store::Owner;
pub use crate::transport::daemon::store::{DIRECTORY_VARIABLE, PORT_VARIABLE, Store, StoreError};
pub use crate::transport::daemon::wire::Status;
use crate::transport::daemon::wire::{Reply, Request, Setup};
use crate::transport::secure::{Contact, message};
use crate::transport::timeouts::{LOGIN_TIMEOUT, timeout};
use crate::transport::{self, ArriveError, Endpoint, Event, Target, explain};

/// The role of a peer that is to leave a daemon behind.
pub const ROLE: &str = "daemon";
const LOGOUT_TIMEOUT: Duration = Duration::from_secs(5);

pub enum State {
    Absent,
    Running(Status),
    Started(Status),
    Stopped(Status),
}

pub type HostState = Result<State, Problem>;

struct Manager {
    store: Store,
    caller: Caller,
    book: RefCell<AddressBook>,
}

/// One state for each host, in their order.
pub fn status(store: &Store, hosts: &[Host]) -> Result<Vec<HostState>, Problem> {
    manage(store, hosts, async |manager| Ok(manager.ask_all(hosts, || Request::Status).await))
}

pub fn stop(store: &Store, hosts: &[Host]) -> Result<Vec<HostState>, Problem> {
    let _lock = store.lock()?;
    manage(store, hosts, async |manager| {
        let states = manager.ask_all(hosts, || Request::Stop).await;
        let mut book = manager.book.borrow_mut();
        for (host, _) in hosts.iter().zip(&states).filter(|(_, state)| state.is_ok()) {
            book.records.remove(&host.to_string());
        }
        store.save_records(&book.records)?;
        Ok(states)
    })
}

/// Leaves a daemon of this build on each host, logging in to those that have none.
pub fn start(store: &Store, config: &TransportConfig, hosts: &[Host]) -> Result<Vec<HostState>, Problem> {
    let _lock = store.lock()?;
    let setup = Setup {
        user: store.key_or_new(Owner::User)?.public(),
        interface: config.listen.interface.clone(),
        ports: store.chosen_port().map(|port| (port, port)).or(config.listen.ports),
    };
    // `Connector::finish` blocks, so the connector is made outside the async runtime.
    let mut connector = Connector::new().map_err(|error| explain::resources(&error))?;
    let (mut started, mut texts) = (Vec::new(), Vec::new());
    let mut states = manage(store, hosts, async |manager| {
        let states = manager.ask_all(hosts, || Request::Status).await;
        let (mut targets, mut stale) = (Vec::new(), Vec::new());
        for (id, (host, state)) in (0..).zip(hosts.iter().zip(&states)) {
            match state {
                Ok(State::Running(status)) if status.is_this_build() => continue,
                Ok(State::Running(_)) => stale.push(host.clone()),
                _ => {}
            }
            targets.push(Target { id, host: host.clone() });
        }
        manager.ask_all(&stale, || Request::Stop).await;
        let config = config.clone();
        connector.connect_with(move || transport::open(&config, Some(ROLE)), targets.clone());
        let logins = manager.set_up_all(&mut connector, &targets, &setup, &mut texts);
        started = logins.await.map_err(|error| explain::resources(&error))?;
        Ok(states)
    })?;
    texts.extend(connector.finish(LOGOUT_TIMEOUT));
    for (id, state) in started {
        states[id as usize] = state.unwrap_or_else(|| Err(no_daemon(id, &texts)));
    }
    Ok(states)
}

/// The far side of [`start`]. The daemon is a process of its own, with `serve` for arguments, so that
/// the login can end and `ps` shows what it is.
pub fn run_role(args: &[OsString], serve: &[&str]) -> Result<(), ArriveError> {
    let Endpoint { read, write, .. } = transport::arrive(args)?;
    let stderr =
        Command::new(own_binary()).args(serve).stdin(read).stdout(write).stderr(Stdio::piped()).spawn()?.stderr;
    // The daemon closes its stderr once it no longer needs the login, which ends this copy.
    io::copy(&mut stderr.expect("stderr is piped"), &mut io::stderr())?;
    Ok(())
}

fn manage(
    store: &Store,
    hosts: &[Host],
    work: impl AsyncFnOnce(Rc<Manager>) -> Result<Vec<HostState>, Problem>,
) -> Result<Vec<HostState>, Problem> {
    let Some(book) = AddressBook::read(store)? else { return Ok(hosts.iter().map(|_| Ok(State::Absent)).collect()) };
    let run = async {
        let caller = Caller::new(book.key.clone())?;
        work(Rc::new(Manager { store: store.clone(), caller, book: RefCell::new(book) })).await
    };
    block_on(run).map_err(|error| explain::resources(&error))?
}

impl Manager {
    async fn ask_all(self: &Rc<Self>, hosts: &[Host], request: fn() -> Request) -> Vec<HostState> {
        let ask = |host| {
            let (this, contacts) = (self.clone(), self.book.borrow().contacts(host));
            tokio::task::spawn_local(async move { this.ask(&contacts, request()).await })
        };
        let mut states = Vec::new();
        for asking in hosts.iter().map(ask).collect::<Vec<_>>() {
            states.push(asking.await.unwrap_or_else(|_| Err(CallFailure::HungUp.into())));
        }
        states
    }

    async fn ask(&self, contacts: &[Contact], request: Request) -> HostState {
        match self.caller.ask(contacts, &request).await {
            Ok((_, Reply::Status(status))) if request == Request::Stop => Ok(State::Stopped(status)),
            Ok((_, Reply::Status(status))) => Ok(State::Running(status)),
            Ok((_, reply)) => Err(refusal(reply)),
            Err(failure) if failure.is_absence() => Ok(State::Absent),
            Err(failure) => Err(failure.into()),
        }
    }

    async fn set_up_all(
        self: &Rc<Self>,
        connector: &mut Connector,
        targets: &[Target],
        setup: &Setup,
        texts: &mut Vec<Event>,
    ) -> io::Result<Vec<(u32, Option<HostState>)>> {
        let wake_rx = pipe::Receiver::from_owned_fd_unchecked(connector.as_fd().try_clone_to_owned()?)?;
        let (mut states, mut setting_up) = (Vec::new(), JoinSet::new());
        while states.len() + setting_up.len() < targets.len() {
            wake_rx.readable().await?;
            match wake_rx.try_io(|| connector.try_next().ok_or(io::ErrorKind::WouldBlock.into())).ok() {
                Some(Event::Arrived { id, stream }) => {
                    let Some(target) = targets.iter().find(|target| target.id == id) else { continue };
                    let set_up = self.clone().set_up(target.host.clone(), stream, setup.clone());
                    setting_up.spawn_local(async move { (id, set_up.await) });
                }
                Some(Event::Failed { id, error }) => states.push((id, Some(Err(error)))),
                Some(text) => texts.push(text),
                None => {}
            }
        }
        states.extend(setting_up.join_all().await);
        Ok(states)
    }

    /// `None` if the daemon ended, in which case its stderr says why.
    async fn set_up(self: Rc<Self>, host: Host, login: Endpoint, setup: Setup) -> Option<HostState> {
        let (mut from_daemon, mut to_daemon) = login.into_async().ok()?;
        message::send(&mut to_daemon, &setup).await.ok()?;
        let contact = timeout(LOGIN_TIMEOUT, message::receive(&mut from_daemon, message::LIMIT)).await.ok()?.ok()?;
        let state = self.record(&host, contact).await;
        if state.is_ok() {
            message::send(&mut to_daemon, &()).await.ok()?;
            let _ = timeout(LOGOUT_TIMEOUT, from_daemon.read_u8()).await;
        }
        Some(state)
    }

    /// Records the address at which the new daemon answers, so that a job needs no name service.
    async fn record(&self, host: &Host, mut contact: Contact) -> HostState {
        // Behind NAT the address that the daemon sees is not reachable, so the host's name is tried too.
        let by_name = Contact { names: vec![host.name.clone()], ..contact.clone() };
        let (connection, status) = match self.caller.ask(&[contact.clone(), by_name], &Request::Status).await {
            Ok((connection, Reply::Status(status))) => (connection, status),
            Ok((_, reply)) => return Err(refusal(reply)),
            Err(CallFailure::Dial(contact, error)) => return Err(unreachable(&contact, &error)),
            Err(failure) => return Err(failure.into()),
        };
        contact.names = vec![connection.peer().ip().to_string()];
        let mut book = self.book.borrow_mut();
        book.records.insert(host.to_string(), contact);
        self.store.save_records(&book.records)?;
        Ok(State::Started(status))
    }
}

fn no_daemon(id: u32, events: &[Event]) -> Problem {
    let texts = events.iter().filter_map(|event| match event {
        Event::Text { id: from, bytes } if *from == id => Some(String::from_utf8_lossy(bytes)),
        _ => None,
    });
    Problem::new(
        format!(
            "the daemon did not start{}",
            explain::quote_complaint(&texts.collect::<String>().replace("rankrun: ", ""))
        ),
        "Choose its port with RANKRUN_DAEMON_PORT, or run jobs over SSH.",
    )
}

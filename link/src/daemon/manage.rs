//! Starting, finding and stopping the daemons of many hosts, side by side.

use std::cell::RefCell;
use std::ffi::OsString;
use std::io;
use std::os::fd::AsFd;
use std::process::{Command, Stdio};
use std::rc::Rc;
use std::time::Duration;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use rankrun_protocol::Problem;
use rankrun_protocol::transport::{Host, Reach};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::task::JoinSet;

use super::client::{Book, Caller, Miss, refusal, unreachable};
use super::serve::block_on;
use super::store::{Owner, Store};
use super::wire::{Reply, Request, Status};
use crate::transport::pace::timeout;
use crate::transport::quic::{Contact, PublicKey, message};
use crate::transport::{self, ArriveError, Connector, Endpoint, Event, LOGIN_LIMIT, Target, explain, own_binary};

/// The errand of a peer that is to leave a daemon behind.
pub const ERRAND: &str = "daemon";
const LOGOUT_LIMIT: Duration = Duration::from_secs(5);

pub enum State {
    Absent,
    Running(Status),
    Started(Status),
    Stopped(Status),
}

pub type Finding = Result<State, Problem>;

/// What a new daemon is told over the login.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Order {
    pub user: PublicKey,
    pub interface: Option<String>,
    pub ports: Option<(u16, u16)>,
}

struct Manager {
    store: Store,
    caller: Caller,
    book: RefCell<Book>,
}

/// One finding for each host, in their order.
pub fn status(store: &Store, hosts: &[Host]) -> Result<Vec<Finding>, Problem> {
    manage(store, hosts, async |manager| Ok(manager.ask_all(hosts, || Request::Status).await))
}

pub fn stop(store: &Store, hosts: &[Host]) -> Result<Vec<Finding>, Problem> {
    let _lock = store.lock()?;
    manage(store, hosts, async |manager| {
        let findings = manager.ask_all(hosts, || Request::Stop).await;
        let mut book = manager.book.borrow_mut();
        for (host, _) in hosts.iter().zip(&findings).filter(|(_, finding)| finding.is_ok()) {
            book.records.remove(&host.to_string());
        }
        store.save_records(&book.records)?;
        Ok(findings)
    })
}

/// Leaves a daemon of this build on each host, logging in to those that have none.
pub fn start(store: &Store, reach: &Reach, hosts: &[Host]) -> Result<Vec<Finding>, Problem> {
    let _lock = store.lock()?;
    let order = Order {
        user: store.key_or_new(Owner::User)?.public(),
        interface: reach.listen.interface.clone(),
        ports: store.chosen_port().map(|port| (port, port)).or(reach.listen.ports),
    };
    // Finishing blocks, so the connector lives outside the runtime.
    let mut connector = Connector::new().map_err(|error| explain::resources(&error))?;
    let (mut started, mut texts) = (Vec::new(), Vec::new());
    let mut findings = manage(store, hosts, async |manager| {
        let findings = manager.ask_all(hosts, || Request::Status).await;
        let (mut targets, mut stale) = (Vec::new(), Vec::new());
        for (id, (host, finding)) in (0..).zip(hosts.iter().zip(&findings)) {
            match finding {
                Ok(State::Running(status)) if status.is_this_build() => continue,
                Ok(State::Running(_)) => stale.push(host.clone()),
                _ => {}
            }
            targets.push(Target { id, host: host.clone() });
        }
        manager.ask_all(&stale, || Request::Stop).await;
        let reach = reach.clone();
        connector.connect_with(move || transport::open(&reach, Some(ERRAND)), targets.clone());
        let logins = manager.settle_all(&mut connector, &targets, &order, &mut texts);
        started = logins.await.map_err(|error| explain::resources(&error))?;
        Ok(findings)
    })?;
    texts.extend(connector.finish(LOGOUT_LIMIT));
    for (id, finding) in started {
        findings[id as usize] = finding.unwrap_or_else(|| Err(no_daemon(id, &texts)));
    }
    Ok(findings)
}

/// The far side of [`start`]. The daemon is a process of its own, with `serve` for arguments, so that
/// the login can end and `ps` shows what it is.
pub fn run_errand(args: &[OsString], serve: &[&str]) -> Result<(), ArriveError> {
    let Endpoint { read, write, .. } = transport::arrive(args)?;
    let stderr =
        Command::new(own_binary()).args(serve).stdin(read).stdout(write).stderr(Stdio::piped()).spawn()?.stderr;
    // It closes its stderr when it has no more need of the login.
    io::copy(&mut stderr.expect("stderr is piped"), &mut io::stderr())?;
    Ok(())
}

fn manage(
    store: &Store,
    hosts: &[Host],
    work: impl AsyncFnOnce(Rc<Manager>) -> Result<Vec<Finding>, Problem>,
) -> Result<Vec<Finding>, Problem> {
    let Some(book) = Book::read(store)? else { return Ok(hosts.iter().map(|_| Ok(State::Absent)).collect()) };
    let run = async {
        let caller = Caller::new(book.key.clone())?;
        work(Rc::new(Manager { store: store.clone(), caller, book: RefCell::new(book) })).await
    };
    block_on(run).map_err(|error| explain::resources(&error))?
}

impl Manager {
    async fn ask_all(self: &Rc<Self>, hosts: &[Host], request: fn() -> Request) -> Vec<Finding> {
        let ask = |host| {
            let (this, contacts) = (self.clone(), self.book.borrow().contacts(host));
            tokio::task::spawn_local(async move { this.ask(&contacts, request()).await })
        };
        let mut findings = Vec::new();
        for asking in hosts.iter().map(ask).collect::<Vec<_>>() {
            findings.push(asking.await.unwrap_or_else(|_| Err(Miss::HungUp.into())));
        }
        findings
    }

    async fn ask(&self, contacts: &[Contact], request: Request) -> Finding {
        match self.caller.ask(contacts, &request).await {
            Ok((_, Reply::Status(status))) if request == Request::Stop => Ok(State::Stopped(status)),
            Ok((_, Reply::Status(status))) => Ok(State::Running(status)),
            Ok((_, reply)) => Err(refusal(reply)),
            Err(miss) if miss.is_absence() => Ok(State::Absent),
            Err(miss) => Err(miss.into()),
        }
    }

    async fn settle_all(
        self: &Rc<Self>,
        connector: &mut Connector,
        targets: &[Target],
        order: &Order,
        texts: &mut Vec<Event>,
    ) -> io::Result<Vec<(u32, Option<Finding>)>> {
        let bell = pipe::Receiver::from_owned_fd_unchecked(connector.as_fd().try_clone_to_owned()?)?;
        let (mut findings, mut settling) = (Vec::new(), JoinSet::new());
        while findings.len() + settling.len() < targets.len() {
            bell.readable().await?;
            match bell.try_io(|| connector.try_next().ok_or(io::ErrorKind::WouldBlock.into())).ok() {
                Some(Event::Arrived { id, stream }) => {
                    let Some(target) = targets.iter().find(|target| target.id == id) else { continue };
                    let settle = self.clone().settle(target.host.clone(), stream, order.clone());
                    settling.spawn_local(async move { (id, settle.await) });
                }
                Some(Event::Failed { id, error }) => findings.push((id, Some(Err(error)))),
                text => texts.extend(text),
            }
        }
        findings.extend(settling.join_all().await);
        Ok(findings)
    }

    /// `None` if the daemon ended, in which case its stderr says why.
    async fn settle(self: Rc<Self>, host: Host, login: Endpoint, order: Order) -> Option<Finding> {
        let (mut from_daemon, mut to_daemon) = halves(login).ok()?;
        message::send(&mut to_daemon, &order).await.ok()?;
        let contact = timeout(LOGIN_LIMIT, message::receive(&mut from_daemon, message::LIMIT)).await.ok()?.ok()?;
        let finding = self.record(&host, contact).await;
        if finding.is_ok() {
            message::send(&mut to_daemon, &()).await.ok()?;
            let _ = timeout(LOGOUT_LIMIT, from_daemon.read_u8()).await;
        }
        Some(finding)
    }

    /// Records the address at which the new daemon answers, so that a job needs no name service.
    async fn record(&self, host: &Host, mut contact: Contact) -> Finding {
        // Behind address translation, only the name leads there.
        let by_name = Contact { names: vec![host.name.clone()], ..contact.clone() };
        let (line, status) = match self.caller.ask(&[contact.clone(), by_name], &Request::Status).await {
            Ok((line, Reply::Status(status))) => (line, status),
            Ok((_, reply)) => return Err(refusal(reply)),
            Err(Miss::Dial(contact, error)) => return Err(unreachable(&contact, &error)),
            Err(miss) => return Err(miss.into()),
        };
        contact.names = vec![line.peer().ip().to_string()];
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
        format!("the daemon did not start{}", explain::last_words(&texts.collect::<String>().replace("rankrun: ", ""))),
        "Choose its port with RANKRUN_DAEMON_PORT, or run jobs over SSH.",
    )
}

/// Pipes or sockets alike.
pub(super) fn halves(Endpoint { read, write, .. }: Endpoint) -> io::Result<(pipe::Receiver, pipe::Sender)> {
    for descriptor in [&read, &write] {
        fcntl(descriptor, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    }
    Ok((pipe::Receiver::from_owned_fd_unchecked(read)?, pipe::Sender::from_owned_fd_unchecked(write)?))
}

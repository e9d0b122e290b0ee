//! Every call into `libpmix`, and every call from it, behind a safe interface.
#![allow(unsafe_code)]

mod abi;
mod accept_filter;
mod epoll_limit;
mod reply;
mod upcall;
mod values;

use std::ffi::{OsString, c_char, c_int};
use std::io;
use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};

use libloading::os::unix::{self, RTLD_GLOBAL, RTLD_NOW};
use mio::Waker;
use nix::unistd::{getegid, geteuid};

use self::abi::{Context, DoneFn, Info, OwnDataFn, Proc, Status};
pub use self::abi::{DataFn, DoneFn as Done, FoundFn, InfoFn, SpawnedFn};
pub use self::reply::Reply;
pub use self::upcall::{App, Request, Upcall};
use self::values::Arena;
pub use self::values::{Infos, Name, Value};

pub const OLDEST: (u32, u32) = (3, 2);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot be loaded: {}", std::error::Error::source(.0).unwrap_or(.0))]
    Load(#[from] libloading::Error),
    #[error("is too old ({0})")]
    TooOld(String),
    #[error("failed in {0} with status {1}")]
    Call(&'static str, Status),
    #[error("does not listen on IPv4")]
    NoAddress,
}

/// A running PMIx server. It is never shut down or unloaded: its threads end with the proxy, and
/// its files go with the proxy's folder.
pub struct Library {
    register_world: unsafe extern "C" fn(*const u8, c_int, *const Info, usize, DoneFn, Context) -> Status,
    deregister_world: unsafe extern "C" fn(*const u8, DoneFn, Context),
    register_client: unsafe extern "C" fn(&Proc, libc::uid_t, libc::gid_t, Context, DoneFn, Context) -> Status,
    setup_fork: unsafe extern "C" fn(&Proc, &mut abi::Strings) -> Status,
    request_data: unsafe extern "C" fn(&Proc, OwnDataFn, Context) -> Status,
    /// PMIx 3 lacks this.
    deregister_resources: Option<unsafe extern "C" fn(*const Info, usize, DoneFn, Context) -> Status>,
}

impl Library {
    /// `needs` are libraries that the loader would not find for `path` in our environment, each
    /// after those that it needs itself. `variables` are set while it starts.
    /// `waker` is woken when there are [`upcalls`](Self::upcalls).
    pub fn start(
        path: &Path,
        needs: &[PathBuf],
        variables: &[(&str, OsString)],
        settings: Infos,
        waker: Arc<Waker>,
    ) -> Result<Self, Error> {
        let _variables = Overridden::with(variables);
        // SAFETY: these are libraries that the user's program would load, with the user's rights.
        // They are global because the plug-ins of `libpmix` take its symbols from there.
        let open = |path: &Path| unsafe { unix::Library::open(Some(path), RTLD_NOW | RTLD_GLOBAL) };
        for need in needs {
            std::mem::forget(open(need));
        }
        let library = std::mem::ManuallyDrop::new(open(path)?);

        // SAFETY: the types are those of the header, and the version is a static string.
        let version =
            unsafe { values::string(library.get::<unsafe extern "C" fn() -> *const c_char>("PMIx_Get_version")?()) };
        let version = String::from_utf8_lossy(&version);
        tracing::debug!(path = %path.display(), %version, "loaded libpmix");
        if release_of(&version) < OLDEST {
            return Err(Error::TooOld(version.into()));
        }
        let _ = upcall::WAKER.set(waker);
        let mut arena = Arena::default();
        let (count, settings) = (settings.len(), arena.infos(settings));
        // SAFETY: the types are those of the header; the module and the settings are copied.
        unsafe {
            let init: unsafe extern "C" fn(&abi::Module, *const Info, usize) -> Status =
                *library.get("PMIx_server_init")?;
            let _ = reply::DEREGISTER_CLIENT.set(*library.get("PMIx_server_deregister_client")?);
            check("PMIx_server_init", init(&upcall::module(), settings, count))?;
            Ok(Self {
                register_world: *library.get("PMIx_server_register_nspace")?,
                deregister_world: *library.get("PMIx_server_deregister_nspace")?,
                register_client: *library.get("PMIx_server_register_client")?,
                setup_fork: *library.get("PMIx_server_setup_fork")?,
                request_data: *library.get("PMIx_server_dmodex_request")?,
                deregister_resources: library.get("PMIx_server_deregister_resources").ok().map(|call| *call),
            })
        }
    }

    /// Removes these keys from what the library adds to every world's information, if it is able to.
    pub fn deregister_resources(&self, keys: &[&str]) {
        let Some(deregister) = self.deregister_resources else { return };
        let mut arena = Arena::default();
        let infos = arena.infos(keys.iter().map(|&key| (key.into(), Value::text(""))).collect());
        // SAFETY: the arena outlives the wait.
        let _ = wait("PMIx_server_deregister_resources", |done, context| unsafe {
            deregister(infos, keys.len(), done, context)
        });
    }

    pub fn register_world(&self, namespace: &str, local_ranks: usize, infos: Infos) -> Result<(), Error> {
        let namespace: abi::Namespace = abi::fixed(namespace.as_bytes());
        let mut arena = Arena::default();
        let (count, infos) = (infos.len(), arena.infos(infos));
        // SAFETY: the name and the arena outlive the wait.
        wait("PMIx_server_register_nspace", |done, context| unsafe {
            (self.register_world)(namespace.as_ptr(), local_ranks as c_int, infos, count, done, context)
        })
    }

    /// Also forgets the world's clients.
    pub fn deregister_world(&self, namespace: &str) {
        // Some answers make the library queue more work, which may concern this world and so must come first.
        reply::flush();
        let namespace: abi::Namespace = abi::fixed(namespace.as_bytes());
        // SAFETY: the name outlives the wait.
        let _ = wait("PMIx_server_deregister_nspace", |done, context| unsafe {
            (self.deregister_world)(namespace.as_ptr(), done, context);
            abi::SUCCESS
        });
    }

    pub fn register_client(&self, name: &Name) -> Result<(), Error> {
        let proc = name.to_c();
        // SAFETY: `proc` outlives the wait.
        wait("PMIx_server_register_client", |done, context| unsafe {
            (self.register_client)(&proc, geteuid().as_raw(), getegid().as_raw(), null_mut(), done, context)
        })?;
        if accept_filter::ADDRESS.get().is_none() {
            let address = self.variables_of(&proc)?.iter().find_map(|variable| address_in(variable));
            let _ = accept_filter::ADDRESS.set(address.ok_or(Error::NoAddress)?);
        }
        Ok(())
    }

    /// The caller must be a client that is registered.
    pub fn hand_over(&self, caller: TcpStream) -> io::Result<()> {
        accept_filter::hand_over(caller)
    }

    /// The variables, as `NAME=value`, that would lead a client to the library's own port.
    fn variables_of(&self, proc: &Proc) -> Result<Vec<Vec<u8>>, Error> {
        let mut env = std::ptr::null();
        // SAFETY: `libpmix` fills `env` with a list from `malloc`, which is ours to free.
        unsafe {
            check("PMIx_server_setup_fork", (self.setup_fork)(proc, &mut env))?;
            let variables = values::strings(env);
            for variable in values::slice(env, variables.len()) {
                libc::free(variable.cast_mut().cast());
            }
            libc::free(env.cast_mut().cast());
            Ok(variables)
        }
    }

    /// Asks for what a local rank has put. [`Upcall::OwnData`] follows once the rank has committed it.
    pub fn request_data(&self, name: &Name, ticket: usize) -> Result<(), Error> {
        // SAFETY: the name is copied, and the context is a plain number.
        let status =
            unsafe { (self.request_data)(&name.to_c(), upcall::own_data, std::ptr::without_provenance_mut(ticket)) };
        check("PMIx_server_dmodex_request", status)
    }

    pub fn upcalls(&self) -> Vec<Upcall> {
        upcall::QUEUE.lock().map(|mut queue| std::mem::take(&mut *queue)).unwrap_or_default()
    }
}

/// Variables of our own environment, which get their old values back when this is dropped, so that no rank inherits
/// the new ones. `libpmix` takes some settings in no other way.
struct Overridden<'a>(Vec<(&'a str, Option<OsString>)>);

impl<'a> Overridden<'a> {
    fn with(variables: &[(&'a str, OsString)]) -> Self {
        let old = Self(variables.iter().map(|(name, _)| (*name, std::env::var_os(name))).collect());
        for (name, value) in variables {
            // SAFETY: our other threads read the environment through `std`, which locks it. `libpmix` has none yet.
            unsafe { std::env::set_var(name, value) };
        }
        old
    }
}

impl Drop for Overridden<'_> {
    fn drop(&mut self) {
        for (name, value) in &self.0 {
            // SAFETY: as above; the threads of `libpmix` are idle until it has a client.
            unsafe {
                match value {
                    Some(value) => std::env::set_var(name, value),
                    None => std::env::remove_var(name),
                }
            }
        }
    }
}

/// From a variable like `PMIX_SERVER_URI3=job@0.0;tcp4://127.0.0.1:4711`.
fn address_in(variable: &[u8]) -> Option<SocketAddr> {
    str::from_utf8(variable.strip_prefix(b"PMIX_SERVER_URI")?).ok()?.rsplit_once("tcp4://")?.1.parse().ok()
}

fn check(function: &'static str, status: Status) -> Result<(), Error> {
    match status {
        abi::SUCCESS | abi::SUCCEEDED_AT_ONCE => Ok(()),
        _ => Err(Error::Call(function, status)),
    }
}

/// Makes a call that ends in a callback, and waits for that.
fn wait(function: &'static str, call: impl FnOnce(DoneFn, Context) -> Status) -> Result<(), Error> {
    unsafe extern "C" fn done(status: Status, sender: Context) {
        // SAFETY: the context is the box made below, and comes back once.
        let _ = unsafe { Box::from_raw(sender.cast::<Sender<Status>>()) }.send(status);
    }
    let (sender, receiver) = channel::<Status>();
    match call(done, Box::into_raw(Box::new(sender)).cast()) {
        abi::SUCCESS => check(function, receiver.recv().unwrap_or(abi::ERROR)),
        status => check(function, status),
    }
}

/// From `2.2.5` or `OpenPMIx 4.2.2 (PMIx Standard: 4.2, ...)`.
fn release_of(version: &str) -> (u32, u32) {
    let mut numbers = version.split(|it: char| !it.is_ascii_digit()).filter_map(|number| number.parse().ok());
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
}

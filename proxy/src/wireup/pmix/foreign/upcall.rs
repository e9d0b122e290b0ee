//! What `libpmix` asks of its host. It calls on its own thread, so each request is copied and
//! queued for the proxy's loop, with the means to answer it.

use std::ffi::{c_char, c_int};
use std::sync::{Arc, Mutex, OnceLock};

use mio::Waker;

use super::abi::{self, Context, DataFn, DoneFn, FoundFn, Info, InfoFn, Proc, SpawnedFn, Status};
use super::reply::Reply;
use super::values::{Infos, Name, infos, slice, string, strings};

pub enum Upcall {
    Rank(Name, Request),
    Fence {
        members: Vec<Name>,
        data: Vec<u8>,
        reply: Reply<DataFn>,
    },
    Connect {
        members: Vec<Name>,
        reply: Reply<DoneFn>,
    },
    Disconnect {
        members: Vec<Name>,
        reply: Reply<DoneFn>,
    },
    Group {
        id: Vec<u8>,
        is_new: bool,
        members: Vec<Name>,
        directives: Infos,
        reply: Reply<InfoFn>,
    },
    /// A local rank wants the data of this remote one.
    Fetch(Name, Reply<DataFn>),
    /// The outcome of [`Library::request_data`](super::Library::request_data).
    OwnData {
        ticket: usize,
        data: Option<Vec<u8>>,
    },
}

/// What one rank does by itself.
pub enum Request {
    Connected,
    Finalize(Reply<DoneFn>),
    Abort { code: i32, message: Vec<u8> },
    Log { entries: Infos, directives: Infos, reply: Reply<DoneFn> },
    Publish { infos: Infos, reply: Reply<DoneFn> },
    Lookup { keys: Vec<Vec<u8>>, directives: Infos, reply: Reply<FoundFn> },
    Unpublish { keys: Vec<Vec<u8>>, reply: Reply<DoneFn> },
    Spawn { directives: Infos, apps: Vec<App>, reply: Reply<SpawnedFn> },
}

pub struct App {
    pub command: Vec<u8>,
    pub argv: Vec<Vec<u8>>,
    pub env: Vec<Vec<u8>>,
    pub directory: Vec<u8>,
    pub count: u32,
    pub directives: Infos,
}

// The host's functions take no argument of ours, and a process can hold only one server.
pub(super) static QUEUE: Mutex<Vec<Upcall>> = Mutex::new(Vec::new());
pub(super) static WAKER: OnceLock<Arc<Waker>> = OnceLock::new();

fn queue(upcall: Upcall) -> Status {
    let (Ok(mut queue), Some(waker)) = (QUEUE.lock(), WAKER.get()) else { return abi::ERROR };
    queue.push(upcall);
    waker.wake().map_or(abi::ERROR, |()| abi::SUCCESS)
}

fn request(proc: &Proc, request: Request) -> Status {
    queue(Upcall::Rank(Name::from_c(proc), request))
}

pub(super) fn module() -> abi::Module {
    let first = [
        connected as *const (),
        finalized as _,
        abort as _,
        fence as _,
        fetch as _,
        publish as _,
        lookup as _,
        unpublish as _,
        spawn as _,
        connect as _,
        disconnect as _,
    ];
    let mut module = [std::ptr::null(); _];
    module[..first.len()].copy_from_slice(&first);
    module[17] = log as _;
    module[25] = group as _;
    module
}

unsafe fn names(start: *const Proc, length: usize) -> Vec<Name> {
    // SAFETY: the callers pass an array of `libpmix` with its length.
    unsafe { slice(start, length) }.iter().map(Name::from_c).collect()
}

extern "C" fn connected(proc: &Proc, _: Context, _: Option<DoneFn>, _: Context) -> Status {
    super::epoll_limit::limit_this_thread();
    request(proc, Request::Connected);
    abi::SUCCEEDED_AT_ONCE
}

extern "C" fn finalized(proc: &Proc, _: Context, done: Option<DoneFn>, context: Context) -> Status {
    request(proc, Request::Finalize(Reply::new(done, context)))
}

/// Never answered: the rank waits for its end, as under PMI.
unsafe extern "C" fn abort(
    proc: &Proc,
    _: Context,
    code: c_int,
    message: *const c_char,
    _: *const Proc,
    _: usize,
    _: Option<DoneFn>,
    _: Context,
) -> Status {
    // SAFETY: here and below, `libpmix` passes what its header declares, valid during the call.
    request(proc, Request::Abort { code, message: unsafe { string(message) } })
}

unsafe extern "C" fn log(
    proc: Option<&Proc>,
    entries: *const Info,
    entry_count: usize,
    directives: *const Info,
    directive_count: usize,
    done: Option<DoneFn>,
    context: Context,
) {
    // SAFETY: as in `abort`.
    let (entries, directives) = unsafe { (infos(entries, entry_count), infos(directives, directive_count)) };
    let name = proc.map_or(Name { namespace: String::new(), rank: None }, Name::from_c);
    queue(Upcall::Rank(name, Request::Log { entries, directives, reply: Reply::new(done, context) }));
}

unsafe extern "C" fn fence(
    procs: *const Proc,
    count: usize,
    _: *const Info,
    _: usize,
    data: *const u8,
    length: usize,
    done: Option<DataFn>,
    context: Context,
) -> Status {
    // SAFETY: as in `abort`.
    let (members, data) = unsafe { (names(procs, count), slice(data, length).to_vec()) };
    queue(Upcall::Fence { members, data, reply: Reply::new(done, context) })
}

extern "C" fn fetch(proc: &Proc, _: *const Info, _: usize, done: Option<DataFn>, context: Context) -> Status {
    queue(Upcall::Fetch(Name::from_c(proc), Reply::new(done, context)))
}

pub(super) unsafe extern "C" fn own_data(status: Status, data: *const u8, length: usize, ticket: Context) {
    // SAFETY: as in `abort`.
    let data = (status == abi::SUCCESS).then(|| unsafe { slice(data, length) }.to_vec());
    queue(Upcall::OwnData { ticket: ticket.addr(), data });
}

unsafe extern "C" fn publish(
    proc: &Proc,
    info: *const Info,
    count: usize,
    done: Option<DoneFn>,
    context: Context,
) -> Status {
    // SAFETY: as in `abort`.
    request(proc, Request::Publish { infos: unsafe { infos(info, count) }, reply: Reply::new(done, context) })
}

unsafe extern "C" fn lookup(
    proc: &Proc,
    keys: abi::Strings,
    info: *const Info,
    count: usize,
    done: Option<FoundFn>,
    context: Context,
) -> Status {
    // SAFETY: as in `abort`.
    let (keys, directives) = unsafe { (strings(keys), infos(info, count)) };
    request(proc, Request::Lookup { keys, directives, reply: Reply::new(done, context) })
}

unsafe extern "C" fn unpublish(
    proc: &Proc,
    keys: abi::Strings,
    _: *const Info,
    _: usize,
    done: Option<DoneFn>,
    context: Context,
) -> Status {
    // SAFETY: as in `abort`.
    request(proc, Request::Unpublish { keys: unsafe { strings(keys) }, reply: Reply::new(done, context) })
}

unsafe extern "C" fn spawn(
    proc: &Proc,
    info: *const Info,
    count: usize,
    apps: *const abi::App,
    app_count: usize,
    done: Option<SpawnedFn>,
    context: Context,
) -> Status {
    // SAFETY: as in `abort`.
    let (directives, apps) = unsafe {
        let from_c = |app: &abi::App| App {
            command: string(app.command),
            argv: strings(app.argv),
            env: strings(app.env),
            directory: string(app.directory),
            count: app.count.max(0) as u32,
            directives: infos(app.info, app.info_length),
        };
        (infos(info, count), slice(apps, app_count).iter().map(from_c).collect())
    };
    request(proc, Request::Spawn { directives, apps, reply: Reply::new(done, context) })
}

unsafe extern "C" fn connect(
    procs: *const Proc,
    count: usize,
    _: *const Info,
    _: usize,
    done: Option<DoneFn>,
    context: Context,
) -> Status {
    // SAFETY: as in `abort`.
    queue(Upcall::Connect { members: unsafe { names(procs, count) }, reply: Reply::new(done, context) })
}

unsafe extern "C" fn disconnect(
    procs: *const Proc,
    count: usize,
    _: *const Info,
    _: usize,
    done: Option<DoneFn>,
    context: Context,
) -> Status {
    // SAFETY: as in `abort`.
    queue(Upcall::Disconnect { members: unsafe { names(procs, count) }, reply: Reply::new(done, context) })
}

unsafe extern "C" fn group(
    operation: c_int,
    id: *const c_char,
    procs: *const Proc,
    count: usize,
    info: *const Info,
    info_count: usize,
    done: Option<InfoFn>,
    context: Context,
) -> Status {
    if operation > 1 {
        return abi::NOT_SUPPORTED;
    }
    // SAFETY: as in `abort`.
    let (id, members, directives) = unsafe { (string(id), names(procs, count), infos(info, info_count)) };
    queue(Upcall::Group { id, is_new: operation == 0, members, directives, reply: Reply::new(done, context) })
}

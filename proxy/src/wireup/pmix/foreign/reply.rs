//! Answers to what `libpmix` has asked, each given on that library's own thread.
//!
//! Its callbacks may be called from any thread by the standard, but some change the library's state without a lock.
//! The one for a finalization lets the rank go first, and notes that it has finalized afterwards. If the library's
//! thread sees the connection close in between, it counts the rank as dead, and later fences on the node never end.

use std::sync::OnceLock;
use std::sync::mpsc::channel;

use super::abi::{self, Context, DataFn, DoneFn, FoundFn, InfoFn, Proc, SpawnedFn, Status};
use super::values::{Arena, Infos, Name, Value};

/// `PMIx_server_deregister_client`. The library has no call that only runs a function on its thread, but this one does
/// no more than that when it does not know the client.
pub(super) static DEREGISTER_CLIENT: OnceLock<unsafe extern "C" fn(&Proc, DoneFn, Context)> = OnceLock::new();

/// A callback of `libpmix`, which may be called once.
pub struct Reply<F>(Option<F>, Context);

// SAFETY: we never look behind the pointer, and it is handed back on the thread that it came from.
unsafe impl<F: Send> Send for Reply<F> {}

impl<F: Send + 'static> Reply<F> {
    pub(super) fn new(callback: Option<F>, context: Context) -> Self {
        Self(callback, context)
    }

    fn answer(self, call: impl FnOnce(F, Context) + Send + 'static) {
        on_its_thread(move || {
            let reply = self;
            if let Some(callback) = reply.0 {
                call(callback, reply.1);
            }
        });
    }
}

impl Reply<DoneFn> {
    pub fn send(self, success: bool) {
        // SAFETY: the callback is called once, with the context that came with it.
        self.answer(move |call, context| unsafe { call(if success { abi::SUCCESS } else { abi::ERROR }, context) });
    }
}

impl Reply<DataFn> {
    pub fn send(self, data: Option<Vec<u8>>) {
        self.answer(|call, context| {
            let status = if data.is_some() { abi::SUCCESS } else { abi::NOT_FOUND };
            let data = data.unwrap_or_default();
            let (start, length) = (if data.is_empty() { std::ptr::null() } else { data.as_ptr() }, data.len());
            let owner = Box::into_raw(Box::new(data)).cast();
            // SAFETY: as above, and the data lives until it is released.
            unsafe { call(status, start, length, context, Some(release::<Vec<u8>>), owner) }
        });
    }
}

impl Reply<InfoFn> {
    pub fn send(self, results: Infos) {
        self.answer(|call, context| {
            let mut arena = Arena::default();
            let (length, start) = (results.len(), arena.infos(results));
            let start = if length == 0 { std::ptr::null() } else { start };
            let owner = Box::into_raw(Box::new(arena)).cast();
            // SAFETY: as above, and the arena lives until it is released.
            unsafe { call(abi::SUCCESS, start, length, context, Some(release::<Arena>), owner) }
        });
    }
}

impl Reply<FoundFn> {
    pub fn send(self, publisher: &Name, found: Vec<(Vec<u8>, Value)>) {
        let publisher = publisher.clone();
        self.answer(move |call, context| {
            let mut arena = Arena::default();
            let to_c = |(key, value): (Vec<u8>, Value)| abi::Published {
                publisher: publisher.to_c(),
                key: abi::fixed(&key),
                value: arena.value(value),
            };
            let found: Vec<_> = found.into_iter().map(to_c).collect();
            let status = if found.is_empty() { abi::NOT_FOUND } else { abi::SUCCESS };
            // SAFETY: as above; the callback copies the entries before it returns.
            unsafe { call(status, found.as_ptr(), found.len(), context) }
        });
    }
}

impl Reply<SpawnedFn> {
    pub fn send(self, namespace: Option<&str>) {
        let status = if namespace.is_some() { abi::SUCCESS } else { abi::ERROR };
        let namespace: abi::Namespace = abi::fixed(namespace.unwrap_or_default().as_bytes());
        // SAFETY: as above; the callback copies the name before it returns.
        self.answer(move |call, context| unsafe { call(status, namespace.as_ptr(), context) });
    }
}

/// Waits until the library has been given every answer so far.
pub(super) fn flush() {
    let (sender, receiver) = channel();
    on_its_thread(move || _ = sender.send(()));
    let _ = receiver.recv();
}

/// Tasks run in the order in which they are given.
fn on_its_thread<T: FnOnce() + Send + 'static>(task: T) {
    unsafe extern "C" fn run<T: FnOnce()>(_: Status, task: Context) {
        // SAFETY: the context is the box made below, and comes back once.
        (unsafe { Box::from_raw(task.cast::<T>()) })();
    }
    let Some(deregister) = DEREGISTER_CLIENT.get() else { return };
    // Every world's namespace has an `@` in it.
    let nobody = Name { namespace: "nobody".into(), rank: Some(0) }.to_c();
    // SAFETY: the name is copied before the call returns.
    unsafe { deregister(&nobody, run::<T>, Box::into_raw(Box::new(task)).cast()) };
}

unsafe extern "C" fn release<T>(owner: Context) {
    // SAFETY: `libpmix` hands back, once, the box that went with this function.
    drop(unsafe { Box::from_raw(owner.cast::<T>()) });
}

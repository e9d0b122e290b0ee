//! Every transport against the one suite. A new transport adds a test that calls [`suite::check`].

#![allow(unsafe_code)]

mod command;
mod quic;
mod ssh;
mod suite;

use rankrun_link::transport;
use rankrun_protocol::transport::{Listen, Method, Reach};

fn reach(method: Method) -> Reach {
    Reach { method, copy_self: true, hybrid_hosts: false, listen: Listen::default() }
}

#[test]
fn local_conforms() {
    suite::check(|| transport::open(&reach(Method::Local), None), &["a", "b", "c"]);
}

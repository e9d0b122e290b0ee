//! Every transport against the one suite. A new transport adds a test that calls [`suite::check`].

#![allow(unsafe_code)]

mod command;
mod secure;
#[path = "../../../tests/e2e/support/skip.rs"]
mod skip;
mod ssh;
mod suite;

use rankrun_link::transport;
use rankrun_protocol::transport::{Listen, Method, TransportConfig};

fn config(method: Method) -> TransportConfig {
    TransportConfig { method, copy_self: true, hybrid_hosts: false, listen: Listen::default() }
}

#[test]
fn local_conforms() {
    suite::check(|| transport::open(&config(Method::Local), None), &["a", "b", "c"]);
}

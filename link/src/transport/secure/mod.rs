//! Encrypted connections between two keys: QUIC, or TLS over TCP where UDP is blocked.
//!
//! A caller knows the listener's public key beforehand and talks to no other. A listener learns the
//! caller's key and first message, and its owner decides whether to let the caller in. Daemons and
//! call-backs are both built on this.
//!
//! QUIC's idle timeout is off, so that a suspended job keeps its links. A killed peer is noticed within about a second
//! by "port unreachable", unless a firewall drops that. After a cut cable is mended QUIC resumes within seconds, while
//! TCP may take up to two minutes.

mod address;
mod congestion;
mod connection;
mod deliver;
mod dial;
mod key;
mod listen;
pub mod message;
mod socket;
#[cfg(test)]
mod tests;
mod tls;

pub use address::{Contact, own_addresses};
pub use connection::Connection;
pub use deliver::deliver;
pub use dial::{DialError, Dialer};
pub use key::{Key, PublicKey, random};
pub use listen::{Call, Listener};

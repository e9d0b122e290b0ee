//! Permission to start one proxy on one daemon, so that a tree needs no private key below its root.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use rankrun_protocol::transport::Credential;
use serde::{Deserialize, Serialize};

use crate::transport::secure::{Contact, Key, PublicKey, random};

/// Longer than a start takes, with room for clocks that disagree.
const LIFETIME: Duration = Duration::from_secs(300);

/// What a proxy needs in order to reach a child's daemon.
#[derive(Serialize, Deserialize)]
pub struct Delegation {
    pub daemon: Contact,
    pub permit: Permit,
}

impl Delegation {
    pub fn to_credential(&self) -> Option<Credential> {
        Some(Credential(postcard::to_stdvec(self).ok()?.into()))
    }

    pub fn from_credential(credential: &Credential) -> Option<Self> {
        postcard::from_bytes(&credential.0).ok()
    }
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Permit {
    pub(super) serial: [u8; 16],
    /// In seconds since 1970.
    pub(super) expires: u64,
    pub(super) signature: Vec<u8>,
}

/// Whoever has the fields can use them, so they stay out of logs.
impl std::fmt::Debug for Permit {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Permit").finish_non_exhaustive()
    }
}

impl Permit {
    pub fn issue(user: &Key, daemon: PublicKey, now: SystemTime) -> Self {
        let mut permit = Self { serial: random(), expires: seconds(now + LIFETIME), signature: Vec::new() };
        permit.signature = user.sign(&permit.statement(daemon));
        permit
    }

    fn statement(&self, daemon: PublicKey) -> Vec<u8> {
        [b"rankrun permit 1".as_slice(), &daemon.0, &self.serial, &self.expires.to_be_bytes()].concat()
    }
}

/// A daemon's memory of the permits that were used and have yet to expire.
#[derive(Default)]
pub struct UsedPermits(HashMap<[u8; 16], u64>);

impl UsedPermits {
    /// Whether `user` issued `permit` for `daemon`, and it is neither used nor expired.
    pub fn redeem(&mut self, permit: &Permit, user: PublicKey, daemon: PublicKey, now: SystemTime) -> bool {
        let now = seconds(now);
        self.0.retain(|_, expires| *expires >= now);
        permit.expires >= now
            && user.signed(&permit.statement(daemon), &permit.signature)
            && self.0.insert(permit.serial, permit.expires).is_none()
    }
}

fn seconds(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs()
}

//! Ed25519 keys, and their form as text.

use std::fmt;
use std::sync::Arc;

use data_encoding::HEXLOWER;
use ring::hmac;
use ring::rand::{SecureRandom, SystemRandom};
use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use serde::{Deserialize, Serialize};

/// A private key. It has no `Debug` or `Display`, so that it cannot slip into a log.
#[derive(Clone)]
pub struct Key {
    seed: [u8; 32],
    pair: Arc<Ed25519KeyPair>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PublicKey(pub [u8; 32]);

impl Key {
    pub fn generate() -> Self {
        Self::from_seed(random())
    }

    pub fn from_seed(seed: [u8; 32]) -> Self {
        let pair = Ed25519KeyPair::from_seed_unchecked(&seed).expect("any 32 bytes are a seed");
        Self { seed, pair: Arc::new(pair) }
    }

    pub fn from_secret_text(text: &str) -> Option<Self> {
        decode(text).map(Self::from_seed)
    }

    /// One of a family of keys, which anyone who has this key can compute.
    pub fn derive(&self, index: u32) -> Self {
        let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &self.seed), &index.to_be_bytes());
        Self::from_seed(tag.as_ref().try_into().expect("SHA-256 gives 32 bytes"))
    }

    pub fn seed(&self) -> [u8; 32] {
        self.seed
    }

    pub fn secret_text(&self) -> String {
        HEXLOWER.encode(&self.seed)
    }

    pub fn public(&self) -> PublicKey {
        PublicKey(self.pair.public_key().as_ref().try_into().expect("an Ed25519 public key has 32 bytes"))
    }

    pub fn sign(&self, message: &[u8]) -> Vec<u8> {
        self.pair.sign(message).as_ref().to_vec()
    }
}

impl PublicKey {
    pub fn from_text(text: &str) -> Option<Self> {
        decode(text).map(Self)
    }

    pub fn signed(&self, message: &[u8], signature: &[u8]) -> bool {
        UnparsedPublicKey::new(&ED25519, &self.0).verify(message, signature).is_ok()
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        HEXLOWER.encode_write(&self.0, f)
    }
}

impl fmt::Debug for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Bytes that no one can guess.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).expect("the kernel supplies random bytes");
    bytes
}

fn decode(text: &str) -> Option<[u8; 32]> {
    HEXLOWER.decode(text.as_bytes()).ok()?.try_into().ok()
}

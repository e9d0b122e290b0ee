//! Deciding, during the handshake, whether the server's key is to be trusted.

use russh::keys::PublicKeyOrCertificate;

use super::known_hosts::{self, Known, Trust};

pub type Session = russh::client::Handle<HostCheck>;

#[derive(Debug, thiserror::Error)]
pub enum HandshakeError {
    #[error("the host key is revoked")]
    Revoked,
    #[error(transparent)]
    Ssh(#[from] russh::Error),
}

pub struct HostCheck {
    pub known: Known,
    /// What is known of the address, if `CheckHostIP` is on.
    pub by_address: Option<Known>,
    pub principal: String,
    pub signature_types: Vec<String>,
    pub least_rsa_bits: u32,
}

impl russh::client::Handler for HostCheck {
    type Error = HandshakeError;

    async fn check_server_key(&mut self, offered: &PublicKeyOrCertificate) -> Result<bool, HandshakeError> {
        let mut trusted = known_hosts::split(offered).0.rsa().is_none_or(|key| key.key_size() >= self.least_rsa_bits);
        for known in [&self.known].into_iter().chain(&self.by_address) {
            match known.check(offered, &self.principal, &self.signature_types) {
                Trust::Revoked => return Err(HandshakeError::Revoked),
                // An address of which nothing is known does not count against the name.
                Trust::Untrusted if known.is_empty() && !self.known.is_empty() => {}
                Trust::Untrusted => trusted = false,
                Trust::Trusted => {}
            }
        }
        Ok(trusted)
    }
}

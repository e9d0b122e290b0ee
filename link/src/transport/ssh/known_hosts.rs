//! Checking a host's key against `known_hosts` files, as sshd(8) describes them.
//!
//! russh's own check misses wildcards, negations, authorities and revocations.

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::PathBuf;
use std::rc::Rc;

use data_encoding::BASE64;
use ring::hmac;
use russh::keys::ssh_key::certificate::CertType;
use russh::keys::ssh_key::public::KeyData;
use russh::keys::{Certificate, HashAlg, PublicKey, PublicKeyOrCertificate};

use super::pattern;

/// The text of each file, read once.
#[derive(Default)]
pub struct Files(RefCell<HashMap<PathBuf, Rc<str>>>);

impl Files {
    /// What `files` say about the host `name` on `port`.
    pub fn look_up(&self, files: impl Iterator<Item = PathBuf>, name: &str, port: u16) -> Known {
        let read = |path: &PathBuf| String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into();
        let texts: Vec<Rc<str>> =
            files.map(|path| self.0.borrow_mut().entry(path).or_insert_with_key(read).clone()).collect();
        Known::find(&texts, name, port)
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Trust {
    Trusted,
    Revoked,
    /// Unknown, changed, or certified in a way that we do not accept.
    Untrusted,
}

/// The lines that apply to one host.
#[derive(Default)]
pub struct Known {
    keys: Vec<KeyData>,
    authorities: Vec<KeyData>,
    revoked: Vec<KeyData>,
}

impl Known {
    fn find(texts: &[impl AsRef<str>], name: &str, port: u16) -> Self {
        let mut known = Self::default();
        let name = name.to_ascii_lowercase();
        let with_port = (port != 22).then(|| format!("[{name}]:{port}"));
        // As in `ssh`, the bare name serves for a port that has no lines of its own.
        for name in with_port.iter().chain([&name]) {
            if known.is_empty() {
                for line in texts.iter().flat_map(|text| text.as_ref().lines()) {
                    known.add(line, name);
                }
            }
        }
        known
    }

    fn add(&mut self, line: &str, name: &str) {
        let mut words = line.split_ascii_whitespace().peekable();
        let list = match words.next_if(|word| word.starts_with(['@', '#'])) {
            None => &mut self.keys,
            Some("@cert-authority") => &mut self.authorities,
            Some("@revoked") => &mut self.revoked,
            Some(_) => return,
        };
        if let (Some(hosts), Some(_key_type), Some(key)) = (words.next(), words.next(), words.next())
            && names(hosts, name)
            && let Ok(key) = BASE64.decode(key.as_bytes())
        {
            let plain = PublicKey::from_bytes(&key).map(|key| key.key_data().clone());
            // A line may hold a certificate, to revoke it.
            list.extend(Certificate::from_bytes(&key).map(|certificate| certificate.public_key().clone()).or(plain));
        }
    }

    /// Whether nothing is listed by which a key of this host could be trusted.
    pub fn is_empty(&self) -> bool {
        self.keys.is_empty() && self.authorities.is_empty()
    }

    pub fn key_types(&self) -> Vec<String> {
        self.keys.iter().map(|key| key.algorithm().to_string()).collect()
    }

    pub fn has_authority(&self) -> bool {
        !self.authorities.is_empty()
    }

    /// A certificate must name `principal`, and be signed with one of `signature_types`.
    pub fn check(&self, offered: &PublicKeyOrCertificate, principal: &str, signature_types: &[String]) -> Trust {
        let (key, certificate) = split(offered);
        if self
            .revoked
            .iter()
            .any(|revoked| revoked == key || Some(revoked) == certificate.map(Certificate::signature_key))
        {
            return Trust::Revoked;
        }
        let authorities: Vec<_> = self.authorities.iter().map(|key| key.fingerprint(HashAlg::Sha256)).collect();
        let certified = certificate.is_some_and(|certificate| {
            certificate.cert_type() == CertType::Host
                && certificate.critical_options().is_empty()
                && certificate.valid_principals().iter().any(|name| name == principal)
                && signature_types.contains(&certificate.signature().algorithm().to_string())
                && certificate.validate(&authorities).is_ok()
        });
        if certified || self.keys.contains(key) { Trust::Trusted } else { Trust::Untrusted }
    }
}

pub fn split(offered: &PublicKeyOrCertificate) -> (&KeyData, Option<&Certificate>) {
    match offered {
        PublicKeyOrCertificate::PublicKey { key, .. } => (key.key_data(), None),
        PublicKeyOrCertificate::Certificate(certificate) => (certificate.public_key(), Some(certificate)),
    }
}

/// Whether a line's first field, a list of patterns or a salted hash, covers `name`.
fn names(hosts: &str, name: &str) -> bool {
    let Some(hashed) = hosts.strip_prefix("|1|") else {
        return pattern::list_matches(hosts.to_ascii_lowercase().split(','), name);
    };
    let mut parts = hashed.split('|').map(|part| BASE64.decode(part.as_bytes()));
    let (Some(Ok(salt)), Some(Ok(hash))) = (parts.next(), parts.next()) else { return false };
    hmac::verify(&hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, &salt), name.as_bytes(), &hash).is_ok()
}

#[cfg(test)]
mod tests {
    use russh::keys::PrivateKey;
    use russh::keys::ssh_key::certificate::Builder;
    use russh::keys::ssh_key::private::Ed25519Keypair;

    use super::Trust::{Revoked, Trusted, Untrusted};
    use super::*;

    fn key(seed: u8) -> PrivateKey {
        Ed25519Keypair::from_seed(&[seed; 32]).into()
    }

    /// In `text`, KEY stands for the host's key, OTHER for another, and CA for an authority's.
    fn check(text: &str, port: u16, offered: &PublicKeyOrCertificate) -> Trust {
        let public = |seed| key(seed).public_key().to_openssh().unwrap();
        let text = text.replace(" CA", " \x01").replace("KEY", &public(1)).replace("OTHER", &public(2));
        Known::find(&[text.replace('\x01', &public(3))], "Node1", port).check(offered, "node1", &["ssh-ed25519".into()])
    }

    fn plain() -> PublicKeyOrCertificate {
        key(1).public_key().clone().into()
    }

    fn certificate(kind: CertType, principal: &str, expiry: u64) -> PublicKeyOrCertificate {
        let mut builder = Builder::new([0; 16], key(1).public_key().key_data().clone(), 0, expiry).unwrap();
        builder.cert_type(kind).unwrap().valid_principal(principal).unwrap();
        PublicKeyOrCertificate::Certificate(builder.sign(&key(3)).unwrap())
    }

    #[test]
    fn plain_keys() {
        for (text, port, verdict) in [
            ("node1 KEY", 22, Trusted),
            ("  a,NODE1\tKEY comment", 22, Trusted),
            ("node? KEY", 22, Trusted),
            ("node1 OTHER\nnode1 KEY", 22, Trusted),
            ("[node1]:2222 KEY", 2222, Trusted),
            ("node1 KEY", 2222, Trusted),
            ("[node1]:2222 OTHER\nnode1 KEY", 2222, Untrusted),
            ("[node1]:2222 KEY", 22, Untrusted),
            ("node1 OTHER", 22, Untrusted),
            ("node10 KEY", 22, Untrusted),
            ("*,!node1 KEY", 22, Untrusted),
            ("# node1 KEY\n#,node1 KEY\n@future node1 KEY", 22, Untrusted),
            ("@cert-authority * KEY", 22, Untrusted),
            ("node1 KEY\n@revoked * KEY", 22, Revoked),
            ("node1 KEY\n@revoked [node1]:2222 KEY", 2222, Revoked),
        ] {
            assert_eq!(check(text, port, &plain()), verdict, "{text}");
        }
    }

    #[test]
    fn certificates() {
        const FAR: u64 = 1 << 36;
        let good = certificate(CertType::Host, "node1", FAR);
        for (text, offered, verdict) in [
            ("@cert-authority node* CA", &good, Trusted),
            ("node1 KEY", &good, Trusted),
            ("node1 CA", &good, Untrusted),
            ("@cert-authority * OTHER", &good, Untrusted),
            ("@cert-authority * CA", &certificate(CertType::Host, "node2", FAR), Untrusted),
            ("@cert-authority * CA", &certificate(CertType::User, "node1", FAR), Untrusted),
            ("@cert-authority * CA", &certificate(CertType::Host, "node1", 1000), Untrusted),
            ("@cert-authority * CA\n@revoked * CA", &good, Revoked),
            ("@cert-authority * CA\n@revoked * KEY", &good, Revoked),
        ] {
            assert_eq!(check(text, 22, offered), verdict, "{text}");
        }
    }

    #[test]
    fn no_jumble_of_fields_trusts_an_unlisted_key() {
        let pieces = ["node1", "*", "!", ",", " ", " ", "\n", "|1|", "|", "AAAA", "=", "@revoked", "OTHER", "é", "\0"];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let text: String = (0..200).map(|_| pieces[random.usize(..pieces.len())]).collect();
            assert_eq!(check(&text, 22, &plain()), Untrusted, "{text}");
        }
    }
}

//! Logging in with the user's keys and certificates, from the agent and from files, in `ssh`'s order.
//!
//! A key that needs a passphrase is left to the system's `ssh`, which can ask for it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::OsString;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use russh::client::AuthResult;
use russh::keys::agent::AgentIdentity;
use russh::keys::agent::client::AgentClient;
use russh::keys::ssh_key::public::KeyData;
use russh::keys::{self, Algorithm, Certificate, HashAlg, PrivateKey, PrivateKeyWithHashAlg};
use tokio::net::UnixStream;

use super::host_check::Session;
use super::settings::{Settings, expand_home};

type Agent = AgentClient<UnixStream>;

/// What is on disk for each `IdentityFile`, read once.
#[derive(Default)]
pub struct KeyFiles(RefCell<HashMap<PathBuf, KeyFile>>);

#[derive(Clone)]
struct KeyFile {
    public: Option<KeyData>,
    private: Option<Arc<PrivateKey>>,
    certificate: Option<Certificate>,
}

impl KeyFile {
    fn read(path: &Path) -> Self {
        let beside = |suffix: &str| PathBuf::from(OsString::from_iter([path.as_os_str(), suffix.as_ref()]));
        // `ssh` ignores a key that others can read.
        let guarded = path.metadata().is_ok_and(|file| file.permissions().mode() & 0o077 == 0);
        let private = guarded.then(|| keys::load_secret_key(path, None).ok()).flatten().map(Arc::new);
        let public = match &private {
            Some(key) => Some(key.public_key().clone()),
            None => keys::load_public_key(beside(".pub")).or_else(|_| keys::load_public_key(path)).ok(),
        };
        let certificate = keys::load_openssh_certificate(beside("-cert.pub")).ok();
        Self { public: public.map(|key| key.key_data().clone()), private, certificate }
    }
}

#[derive(Clone)]
enum Holder {
    File(Arc<PrivateKey>),
    Agent(Box<AgentIdentity>),
}

#[derive(Clone)]
struct Credential {
    key: KeyData,
    certificate: Option<Certificate>,
    holder: Holder,
}

/// Whether any key could be offered, as far as can be told without a connection.
pub async fn any(settings: &Settings, files: &KeyFiles) -> bool {
    let files = files.of(settings);
    if files.iter().any(|file| file.private.is_some()) {
        return true;
    }
    let ask_agent = async { Agent::connect_uds(agent_socket(settings)?).await.ok()?.request_identities().await.ok() };
    !gather(settings, &files, ask_agent.await.unwrap_or_default()).is_empty()
}

/// Offers each credential in turn. Returns whether the server let us in.
pub async fn authenticate(session: &mut Session, settings: &Settings, files: &KeyFiles) -> bool {
    let mut agent = connect_agent(session, settings).await;
    let identities = match &mut agent {
        Some(agent) => agent.request_identities().await.unwrap_or_default(),
        None => Vec::new(),
    };
    for credential in gather(settings, &files.of(settings), identities) {
        match offer(session, settings, credential, agent.as_mut()).await {
            Some(AuthResult::Success) => return true,
            // A second factor is a question for the user.
            Some(AuthResult::Failure { partial_success: true, .. }) => break,
            _ => {}
        }
    }
    false
}

impl KeyFiles {
    fn of(&self, settings: &Settings) -> Vec<KeyFile> {
        let read = |path| self.0.borrow_mut().entry(path).or_insert_with_key(|path| KeyFile::read(path)).clone();
        settings.all("identityfile").map(expand_home).map(read).collect()
    }
}

fn agent_socket(settings: &Settings) -> Option<PathBuf> {
    match settings.one("identityagent") {
        Some("none") => None,
        None | Some("SSH_AUTH_SOCK") => std::env::var_os("SSH_AUTH_SOCK").map(PathBuf::from),
        Some(path) => Some(expand_home(path)),
    }
}

async fn connect_agent(session: &Session, settings: &Settings) -> Option<Agent> {
    let mut agent = Agent::connect_uds(agent_socket(settings)?).await.ok()?;
    if let Some(binding) = session.agent_session_binding() {
        // Keys that are limited to some hosts need this. An older agent declines it, and has none.
        let _ = agent.bind_session(binding, false).await;
    }
    Some(agent)
}

/// Certificates come first, then the agent's keys that the configuration names, its other keys, and files.
fn gather(settings: &Settings, files: &[KeyFile], identities: Vec<AgentIdentity>) -> Vec<Credential> {
    let from_agent = |identity: AgentIdentity| {
        let (key, certificate) = match &identity {
            AgentIdentity::PublicKey { key, .. } => (key.key_data().clone(), None),
            AgentIdentity::Certificate { certificate, .. } => {
                (certificate.public_key().clone(), Some(certificate.clone()))
            }
        };
        Credential { key, certificate, holder: Holder::Agent(Box::new(identity)) }
    };
    let named = |credential: &Credential| files.iter().any(|file| file.public.as_ref() == Some(&credential.key));
    let (mut all, unnamed): (Vec<_>, Vec<_>) = identities.into_iter().map(from_agent).partition(named);
    if !settings.is_on("identitiesonly") {
        all.extend(unnamed);
    }
    for private in files.iter().filter_map(|file| file.private.clone()) {
        let key = private.public_key().key_data().clone();
        if !all.iter().any(|credential| credential.key == key) {
            all.push(Credential { key, certificate: None, holder: Holder::File(private) });
        }
    }
    let configured =
        settings.all("certificatefile").filter_map(|path| keys::load_openssh_certificate(expand_home(path)).ok());
    for certificate in configured.chain(files.iter().filter_map(|file| file.certificate.clone())) {
        if let Some(owner) = all.iter().find(|credential| credential.key == *certificate.public_key()) {
            all.push(Credential { certificate: Some(certificate), ..owner.clone() });
        }
    }
    all.sort_by_key(|credential| credential.certificate.is_none());
    all
}

/// `None` if the credential could not be used.
async fn offer(
    session: &mut Session,
    settings: &Settings,
    credential: Credential,
    agent: Option<&mut Agent>,
) -> Option<AuthResult> {
    let Credential { key, certificate, holder } = credential;
    let (algorithm, hash) = if key.is_rsa() {
        let hash = session.best_supported_rsa_hash().await.ok()?.unwrap_or(Some(HashAlg::Sha512));
        (Algorithm::Rsa { hash }, hash)
    } else {
        (key.algorithm(), None)
    };
    let name = if certificate.is_some() { algorithm.to_certificate_type() } else { algorithm.to_string() };
    let mut accepted = settings.list("pubkeyacceptedalgorithms").chain(settings.list("pubkeyacceptedkeytypes"));
    accepted.find(|accepted| *accepted == name)?;
    let user = settings.one("user")?;
    tracing::debug!(host = settings.hostname, "offering {name} {}", key.fingerprint(HashAlg::Sha256));
    match holder {
        Holder::File(private) => {
            let private = PrivateKeyWithHashAlg::new(private, hash);
            match certificate {
                Some(certificate) => session.authenticate_openssh_cert(user, private, certificate).await.ok(),
                // Signing without first asking whether the key would do saves a round trip.
                None => session.authenticate_publickey_direct(user, private).await.ok(),
            }
        }
        Holder::Agent(identity) => {
            let signer = &mut AgentKey { agent: agent?, identity: &identity };
            match certificate {
                Some(certificate) => session.authenticate_certificate_with(user, certificate, hash, signer).await.ok(),
                None => session.authenticate_publickey_with(user, key.into(), hash, signer).await.ok(),
            }
        }
    }
}

/// Signs with one of the agent's keys, also for a certificate that the agent has not seen.
struct AgentKey<'a> {
    agent: &'a mut Agent,
    identity: &'a AgentIdentity,
}

impl russh::Signer for AgentKey<'_> {
    type Error = russh::AgentAuthError;

    async fn auth_sign(
        &mut self,
        _: &AgentIdentity,
        hash: Option<HashAlg>,
        data: Vec<u8>,
    ) -> Result<Vec<u8>, Self::Error> {
        Ok(self.agent.sign_request(self.identity, hash, data).await?)
    }
}

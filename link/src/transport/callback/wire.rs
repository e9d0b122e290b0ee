//! What a calling proxy is told on its command line, and what it and a listener then say.

use std::ffi::OsString;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::build_id::build_id;
use crate::transport::secure::{Contact, PublicKey};

/// The first word after `PEER_FLAG`.
pub const MODE: &str = "call";
/// Holds the token under `srun`. The proxy removes it before it starts anything.
pub const TOKEN_VARIABLE: &str = "RANKRUN_CALL_TOKEN";

/// The seed of a key that a listener expects.
pub type Token = [u8; 32];

/// A calling proxy's arguments. `--control-port` and `--proxy-id` are named as Hydra's are, for
/// programs that take the `manual` launcher's lines apart.
#[derive(Debug, PartialEq, Eq)]
pub struct CallbackArgs {
    pub contact: Contact,
    /// Without one, the proxy asks Slurm's variables which node it is on.
    pub id: Option<u32>,
    /// Only under `manual`.
    pub token: Option<String>,
    /// Only under PBS: the file with the secret from which each proxy derives its token.
    pub secret_file: Option<PathBuf>,
}

impl CallbackArgs {
    pub const SECRET_FILE: &str = "--secret-file";

    pub fn new(contact: &Contact) -> Self {
        Self { contact: contact.clone(), id: None, token: None, secret_file: None }
    }

    /// The arguments that need no quoting for a shell, which are all but the secret's file.
    pub fn words(&self) -> Vec<String> {
        let Contact { names, port, key } = &self.contact;
        let options = [
            ("--control-port", names.first().map(|name| format!("{name}:{port}"))),
            ("--also", names.get(1..).filter(|more| !more.is_empty()).map(|more| more.join(","))),
            ("--key", Some(key.to_string())),
            ("--token", self.token.clone()),
            ("--proxy-id", self.id.map(|id| id.to_string())),
        ];
        let given = options.into_iter().filter_map(|(option, value)| Some([option.into(), value?]));
        [MODE.into()].into_iter().chain(given.flatten()).collect()
    }

    /// Reads the words after [`MODE`].
    pub fn parse(words: &[OsString]) -> Option<Self> {
        let word = |option: &str| Some(&words.chunks_exact(2).find(|pair| pair[0] == option)?[1]);
        let value = |option: &str| word(option)?.to_str();
        let (first, port) = value("--control-port")?.rsplit_once(':')?;
        let more = value("--also").into_iter().flat_map(|more| more.split(','));
        let names = [first].into_iter().chain(more).map(String::from).collect();
        Some(Self {
            contact: Contact { names, port: port.parse().ok()?, key: PublicKey::from_text(value("--key")?)? },
            id: value("--proxy-id").map(str::parse).transpose().ok()?,
            token: value("--token").map(String::from),
            secret_file: word(Self::SECRET_FILE).map(PathBuf::from),
        })
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Ticket {
    pub contact: Contact,
    pub token: Token,
}

/// A caller's first message. Its form is the same in every build, so that a caller of another build can be told so.
#[derive(Serialize, Deserialize)]
pub struct Hello {
    pub build: String,
    pub purpose: Purpose,
}

impl Hello {
    pub fn new(purpose: Purpose) -> Self {
        Self { build: build_id().into(), purpose }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Purpose {
    Arrive(CallerId),
    /// An [`Adoption`] follows.
    Adopt,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum CallerId {
    Id(u32),
    /// Slurm's name for the node, and its place in the step.
    SlurmNode {
        name: String,
        index: Option<u32>,
    },
}

/// A proxy asks the launcher to send `children` on with `ticket`.
#[derive(Serialize, Deserialize)]
pub struct Adoption {
    pub ticket: Ticket,
    pub children: Vec<u32>,
}

/// `adopt` is the token with which the caller may later ask this listener for children.
#[derive(Serialize, Deserialize)]
pub enum Instruction {
    Refused(String),
    /// The link begins.
    Stay {
        adopt: Token,
    },
    /// Call there as `id`, and answer whether that worked. If not, wait for another instruction.
    Go {
        adopt: Token,
        parent: Ticket,
        id: u32,
    },
}

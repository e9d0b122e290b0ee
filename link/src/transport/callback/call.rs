//! The proxy's side: calls the launcher, goes where it is sent, and carries its link on a thread.

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::slurm;
use super::wire::{CallbackArgs, CallerId, Hello, Instruction, Purpose, TOKEN_VARIABLE, Ticket};
use crate::endpoint::Endpoint;
use crate::os_error::reason;
use crate::transport::bootstrap::greeting::HandshakeLine;
use crate::transport::secure::{Connection, Contact, DialError, Dialer, Key};
use crate::transport::timeouts::CHILD_CONNECT_TIMEOUT;

/// The first few nodes call at once, and each further one this much later than the last. Hundreds
/// of handshakes at once overflow the launcher's socket, and then take many seconds.
const PACE: Duration = Duration::from_millis(1);
const UNPACED: u32 = 32;
/// This is shorter than the launcher waits for us, so that it can quote our complaint.
const LAUNCHER_TIMEOUT: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_millis(50);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(10);

static LAUNCHER: OnceLock<Ticket> = OnceLock::new();
/// Disconnects when the link's thread has ended.
static LINK_THREAD: Mutex<Option<Receiver<()>>> = Mutex::new(None);

#[derive(Debug, thiserror::Error)]
pub enum CallError {
    #[error("the token for the call back is missing or damaged; srun must export {TOKEN_VARIABLE}")]
    Token,
    #[error("cannot read the token in {}: {}", .0.display(), reason(.1))]
    SecretFile(PathBuf, io::Error),
    #[error("cannot call the launcher at {0}: {1}")]
    Dial(Contact, DialError),
    #[error("the launcher refused the call: {0}")]
    Refused(String),
    #[error("the launcher hung up")]
    HungUp,
    #[error("cannot call the launcher: {}", reason(.0))]
    Io(#[from] io::Error),
}

struct Caller {
    key: Key,
    who: CallerId,
    /// The key is our own, and the launcher learns of it by way of stdout.
    announced: bool,
}

/// Returns the link to this proxy's parent. The process must have no other thread yet.
pub fn call(args: CallbackArgs) -> Result<Endpoint, CallError> {
    let caller = Caller::new(&args)?;
    // From here on, a stray `println!` cannot pass for a rank's output.
    nix::unistd::dup2_stdout(io::stderr()).map_err(io::Error::from)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (connection, (endpoint, socket)) =
        runtime.block_on(async { Ok::<_, CallError>((caller.find_parent(args.contact).await?, Endpoint::pair()?)) })?;
    let (running, ended) = mpsc::channel::<()>();
    std::thread::Builder::new().name("link".into()).spawn(move || {
        runtime.block_on(async {
            connection.forward(socket, tokio::io::empty(), async |_| {}).await;
            // QUIC sends its closing packet from a task of its own, which needs one more turn.
            tokio::task::yield_now().await;
        });
        drop(running);
    })?;
    *LINK_THREAD.lock().unwrap_or_else(PoisonError::into_inner) = Some(ended);
    Ok(endpoint)
}

/// Waits until what was written to the link has arrived. Close the link first, and exit afterwards.
pub fn depart() {
    if let Some(ended) = LINK_THREAD.lock().unwrap_or_else(PoisonError::into_inner).take() {
        let _ = ended.recv_timeout(FLUSH_TIMEOUT);
    }
}

pub fn has_called_back() -> bool {
    launcher().is_some()
}

/// How to ask for children, if this process is a proxy that called back.
pub(super) fn launcher() -> Option<&'static Ticket> {
    LAUNCHER.get()
}

impl Caller {
    fn new(args: &CallbackArgs) -> Result<Self, CallError> {
        let from_text = |text: Option<&str>| text.and_then(Key::from_secret_text).ok_or(CallError::Token);
        match (args.id, &args.secret_file, &args.token) {
            (Some(id), Some(path), _) => {
                let text = std::fs::read_to_string(path).map_err(|error| CallError::SecretFile(path.clone(), error))?;
                Ok(Self { key: from_text(Some(&text))?.derive(id), who: CallerId::Id(id), announced: false })
            }
            (Some(id), None, Some(token)) => {
                Ok(Self { key: from_text(Some(token))?, who: CallerId::Id(id), announced: false })
            }
            (Some(id), None, None) => {
                let key = Key::generate();
                io::stdout().write_all(HandshakeLine::Calling(key.public()).text().as_bytes())?;
                Ok(Self { key, who: CallerId::Id(id), announced: true })
            }
            (None, ..) => {
                let variable = |name| std::env::var(name).ok();
                let name = variable("SLURMD_NODENAME").unwrap_or_default();
                let index = variable("SLURM_NODEID").and_then(|id| id.parse().ok());
                let key = from_text(slurm::restore_environment().as_deref())?;
                Ok(Self { key, who: CallerId::SlurmNode { name, index }, announced: false })
            }
        }
    }

    async fn find_parent(self, launcher: Contact) -> Result<Connection, CallError> {
        if let CallerId::SlurmNode { index: Some(index @ UNPACED..), .. } = self.who {
            sleep(PACE * (index - UNPACED)).await;
        }
        let dialer = Dialer::new(self.key.clone())?;
        let (mut connection, mut instruction) = self.call_launcher(&dialer, &launcher).await?;
        let launcher = Contact { names: vec![connection.peer().ip().to_string()], ..launcher };
        loop {
            let (adopt, onward) = match instruction {
                Instruction::Refused(why) => return Err(CallError::Refused(why)),
                Instruction::Stay { adopt } => (adopt, None),
                Instruction::Go { adopt, parent, id } => (adopt, Some((parent, id))),
            };
            LAUNCHER.get_or_init(|| Ticket { contact: launcher.clone(), token: adopt });
            let Some((parent, id)) = onward else { return Ok(connection) };
            let dialer = dialer.with_key(Key::from_seed(parent.token));
            if let Ok((parent, Instruction::Stay { .. })) =
                introduce(&dialer, &parent.contact, CallerId::Id(id), CHILD_CONNECT_TIMEOUT).await
            {
                tokio::spawn(connection.send_last(&true));
                return Ok(parent);
            }
            connection.send(&false).await.map_err(|_| CallError::HungUp)?;
            instruction = connection.receive().await.map_err(|_| CallError::HungUp)?;
        }
    }

    async fn call_launcher(&self, dialer: &Dialer, launcher: &Contact) -> Result<(Connection, Instruction), CallError> {
        let deadline = Instant::now() + LAUNCHER_TIMEOUT;
        loop {
            let outcome = introduce(dialer, launcher, self.who.clone(), LAUNCHER_TIMEOUT).await;
            let is_worth_retrying = match &outcome {
                // The call may have reached the launcher before the key that we printed did.
                Ok((_, Instruction::Refused(_))) => self.announced,
                // A listener with too many callers drops handshakes, so this error is worth another try.
                Err(error) => matches!(error, CallError::Dial(_, DialError::Other(_))),
                Ok(_) => false,
            };
            if !is_worth_retrying || Instant::now() > deadline {
                return outcome;
            }
            sleep(RETRY).await;
        }
    }
}

/// `time_limit` is for the connection alone. The instruction comes only when the tree above us has started.
async fn introduce(
    dialer: &Dialer,
    contact: &Contact,
    who: CallerId,
    time_limit: Duration,
) -> Result<(Connection, Instruction), CallError> {
    let mut connection =
        dialer.dial(contact, time_limit).await.map_err(|error| CallError::Dial(contact.clone(), error))?;
    connection.send(&Hello::new(Purpose::Arrive(who))).await.map_err(|_| CallError::HungUp)?;
    let instruction = connection.receive().await.map_err(|_| CallError::HungUp)?;
    Ok((connection, instruction))
}

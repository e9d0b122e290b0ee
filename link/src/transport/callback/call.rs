//! The proxy's side: calls the launcher, goes where it is sent, and carries its link on a thread.

use std::io::{self, Write};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::slurm;
use super::wire::{Hello, Instruction, Invitation, Purpose, TOKEN_VARIABLE, Ticket, Who};
use crate::transport::connector::socket_pair;
use crate::transport::greeting::Remark;
use crate::transport::quic::{Contact, DialError, Dialer, Key, Line};
use crate::transport::{Endpoint, PARENT_PATIENCE};

/// The first few nodes call at once, and each further one this much later than the last. Hundreds
/// of handshakes at once overflow the launcher's socket, and then take many seconds.
const PACE: Duration = Duration::from_millis(1);
const UNPACED: u32 = 32;
/// Less than the launcher waits for us, so that it can quote our complaint.
const LAUNCHER_PATIENCE: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_millis(50);
const LAST_BYTES_LIMIT: Duration = Duration::from_secs(10);

static LAUNCHER: OnceLock<Ticket> = OnceLock::new();
/// Disconnects when the link's thread has ended.
static CARRIER: Mutex<Option<Receiver<()>>> = Mutex::new(None);

#[derive(Debug, thiserror::Error)]
pub enum CallError {
    #[error("the token for the call back is missing or damaged; srun must export {TOKEN_VARIABLE}")]
    Token,
    #[error("cannot call the launcher at {0}: {1}")]
    Dial(Contact, DialError),
    #[error("the launcher refused the call: {0}")]
    Refused(String),
    #[error("the launcher hung up")]
    HungUp,
    #[error("cannot call the launcher: {0}")]
    Io(#[from] io::Error),
}

struct Caller {
    key: Key,
    who: Who,
    /// The key is our own, and the launcher learns of it by way of stdout.
    announced: bool,
}

/// Returns the link to this proxy's parent. The process must have no other thread yet.
pub fn call(invitation: Invitation) -> Result<Endpoint, CallError> {
    let caller = Caller::new(&invitation)?;
    // From here on, a stray `println!` cannot pass for a rank's output.
    nix::unistd::dup2_stdout(io::stderr()).map_err(io::Error::from)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (line, (endpoint, socket)) = runtime
        .block_on(async { Ok::<_, CallError>((caller.find_parent(invitation.contact).await?, socket_pair()?)) })?;
    let (running, ended) = mpsc::channel::<()>();
    std::thread::Builder::new().name("link".into()).spawn(move || {
        runtime.block_on(async {
            line.carry(socket, tokio::io::empty(), async |_| {}).await;
            // QUIC says goodbye from a task of its own.
            tokio::task::yield_now().await;
        });
        drop(running);
    })?;
    *CARRIER.lock().unwrap_or_else(PoisonError::into_inner) = Some(ended);
    Ok(endpoint)
}

/// Waits until what was written to the link has arrived. Close the link first, and exit afterwards.
pub fn depart() {
    if let Some(ended) = CARRIER.lock().unwrap_or_else(PoisonError::into_inner).take() {
        let _ = ended.recv_timeout(LAST_BYTES_LIMIT);
    }
}

/// How to ask for children, if this process is a proxy that called back.
pub(super) fn launcher() -> Option<&'static Ticket> {
    LAUNCHER.get()
}

impl Caller {
    fn new(invitation: &Invitation) -> Result<Self, CallError> {
        let from_text = |text: Option<&str>| text.and_then(Key::from_secret_text).ok_or(CallError::Token);
        match (invitation.id, &invitation.token) {
            (Some(id), Some(token)) => Ok(Self { key: from_text(Some(token))?, who: Who::Id(id), announced: false }),
            (Some(id), None) => {
                let key = Key::generate();
                io::stdout().write_all(Remark::Calling(key.public()).line().as_bytes())?;
                Ok(Self { key, who: Who::Id(id), announced: true })
            }
            (None, _) => {
                let variable = |name| std::env::var(name).ok();
                let name = variable("SLURMD_NODENAME").unwrap_or_default();
                let index = variable("SLURM_NODEID").and_then(|id| id.parse().ok());
                let key = from_text(slurm::restore_environment().as_deref())?;
                Ok(Self { key, who: Who::SlurmNode { name, index }, announced: false })
            }
        }
    }

    async fn find_parent(self, launcher: Contact) -> Result<Line, CallError> {
        if let Who::SlurmNode { index: Some(index @ UNPACED..), .. } = self.who {
            sleep(PACE * (index - UNPACED)).await;
        }
        let dialer = Dialer::new(self.key.clone())?;
        let (mut line, mut instruction) = self.call_launcher(&dialer, &launcher).await?;
        let launcher = Contact { names: vec![line.peer().ip().to_string()], ..launcher };
        loop {
            let (adopt, onward) = match instruction {
                Instruction::Refused(why) => return Err(CallError::Refused(why)),
                Instruction::Stay { adopt } => (adopt, None),
                Instruction::Go { adopt, parent, id } => (adopt, Some((parent, id))),
            };
            LAUNCHER.get_or_init(|| Ticket { contact: launcher.clone(), token: adopt });
            let Some((parent, id)) = onward else { return Ok(line) };
            let dialer = dialer.with_key(Key::from_seed(parent.token));
            if let Ok((parent, Instruction::Stay { .. })) =
                introduce(&dialer, &parent.contact, Who::Id(id), PARENT_PATIENCE).await
            {
                tokio::spawn(line.dismiss(&true));
                return Ok(parent);
            }
            line.send(&false).await.map_err(|_| CallError::HungUp)?;
            instruction = line.receive().await.map_err(|_| CallError::HungUp)?;
        }
    }

    async fn call_launcher(&self, dialer: &Dialer, launcher: &Contact) -> Result<(Line, Instruction), CallError> {
        let deadline = Instant::now() + LAUNCHER_PATIENCE;
        loop {
            let outcome = introduce(dialer, launcher, self.who.clone(), LAUNCHER_PATIENCE).await;
            let may_pass = match &outcome {
                // The call has overtaken the key.
                Ok((_, Instruction::Refused(_))) => self.announced,
                // A crowded listener drops handshakes.
                Err(error) => matches!(error, CallError::Dial(_, DialError::Other(_))),
                Ok(_) => false,
            };
            if !may_pass || Instant::now() > deadline {
                return outcome;
            }
            sleep(RETRY).await;
        }
    }
}

/// `patience` is for the dialling. The instruction takes as long as the tree above us does.
async fn introduce(
    dialer: &Dialer,
    contact: &Contact,
    who: Who,
    patience: Duration,
) -> Result<(Line, Instruction), CallError> {
    let mut line = dialer.dial(contact, patience).await.map_err(|error| CallError::Dial(contact.clone(), error))?;
    line.send(&Hello::new(Purpose::Arrive(who))).await.map_err(|_| CallError::HungUp)?;
    let instruction = line.receive().await.map_err(|_| CallError::HungUp)?;
    Ok((line, instruction))
}

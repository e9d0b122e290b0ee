//! The console of `--gdb` and `--gdb-on-crash`, on a thread of the launcher.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender, TryRecvError};
use std::time::Duration;

use super::choice::Choice;
use super::client::{self, FAILED, QUEUE};
use super::console::{Farewell, Input, Options};
use super::route::Route;
use super::terminal::Terminal;
use super::view::Subject;
use super::wire::Ask;
use super::DebugError;
use crate::console::Diversion;
use crate::control::Client;

/// How long the job's end waits for the console's last words, which a stalled reader could hold up.
const LAST_WORDS: Duration = Duration::from_secs(5);

pub struct Resident {
    inputs: SyncSender<Input>,
    diversion: Option<Diversion>,
    /// Closed when the thread ends.
    alive: Receiver<()>,
}

impl Resident {
    /// With `stdin_taken`, the ranks read the launcher's stdin.
    pub fn open(focus: Choice, owns_job: bool, stdin_taken: bool) -> Result<Self, DebugError> {
        let (sender, inputs) = mpsc::sync_channel(QUEUE);
        let terminal = Terminal::open(sender.clone(), stdin_taken)?;
        let screen = terminal.screen.clone();
        let diversion = terminal.interactive.then(|| Arc::new(move |bytes: &[u8]| screen.show(bytes)) as Diversion);
        let options = Options { subject: Subject::Ranks, interactive: terminal.interactive, owns_job };
        // Connecting needs nothing of the launcher's loop, so a failure is known before anything waits for us.
        let socket = Client::find(Some(std::process::id()))?;
        let (living, alive) = mpsc::channel();
        let channel = (sender.clone(), inputs);
        std::thread::Builder::new().name("debugger".into()).spawn(move || {
            let _living = living;
            let job = socket.try_clone().map_err(DebugError::from).and_then(|copy| Ok(Client::over(copy.into(), socket.into())?));
            // This fails only when the job has ended meanwhile.
            let Ok(mut route) = job.and_then(|job| Route::open(job, true)) else { return };
            let end_job = match client::converse(&mut route, terminal, options, &focus, channel) {
                Ok(Farewell::Left) => None,
                Ok(Farewell::EndJob) => Some(0),
                Ok(Farewell::Failed) | Err(_) => owns_job.then_some(FAILED),
            };
            route.ask(Ask::Leave { end_job });
        })?;
        Ok(Self { inputs: sender, diversion, alive })
    }

    /// Where the launcher's text for the terminal must go, so that it lands above the prompt.
    pub fn diversion(&self) -> Option<Diversion> {
        self.diversion.clone()
    }

    /// Takes a Ctrl-C, unless the console has closed.
    pub fn interrupt(&self) -> bool {
        let _ = self.inputs.try_send(Input::Interrupt);
        self.alive.try_recv() == Err(TryRecvError::Empty)
    }

    /// Waits for the console to give the terminal back. Close its connection first.
    pub fn finish(self) {
        let _ = self.alive.recv_timeout(LAST_WORDS);
    }
}

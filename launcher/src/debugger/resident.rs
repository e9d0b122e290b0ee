//! The console of `--gdb` and `--gdb-on-crash`, on a thread of the launcher.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender, TryRecvError};

use mio::Waker;

use super::DebugError;
use super::client::{self, QUEUE};
use super::console::{Input, Options};
use super::route::Route;
use super::terminal::Terminal;
use super::view::Subject;
use super::wire::{Ask, Farewell};
use crate::control::Client;
use crate::control::choice::Choice;
use crate::output::Diversion;

pub struct Resident {
    inputs: SyncSender<Input>,
    diversion: Option<Diversion>,
    /// Closed when the thread ends.
    alive: Receiver<()>,
}

impl Resident {
    /// With `stdin_taken`, the ranks read the launcher's stdin. `waker` fires when the console has closed.
    pub fn open(focus: Choice, owns_job: bool, stdin_taken: bool, waker: Arc<Waker>) -> Result<Self, DebugError> {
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
            let job = socket.try_clone().map_err(Into::into).and_then(|copy| Client::over(copy.into(), socket.into()));
            // This fails only when the job has ended meanwhile.
            if let Ok(mut route) = job.map_err(DebugError::from).and_then(|job| Route::open(job, true)) {
                let farewell = client::converse(&mut route, terminal, options, &focus, channel);
                route.ask(Ask::Leave(if owns_job { farewell.unwrap_or(Farewell::Failed) } else { Farewell::Left }));
            }
            drop(living);
            let _ = waker.wake();
        })?;
        Ok(Self { inputs: sender, diversion, alive })
    }

    /// Where the launcher's text for the terminal must go, so that it lands above the prompt.
    pub fn diversion(&self) -> Option<Diversion> {
        self.diversion.clone()
    }

    pub fn interrupt(&self) {
        let _ = self.inputs.try_send(Input::Interrupt);
    }

    /// It has yet to give the terminal back.
    pub fn is_open(&self) -> bool {
        self.alive.try_recv() == Err(TryRecvError::Empty)
    }
}

//! The console of `--gdb` and `--gdb-on-crash`, on a thread of the launcher.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender, TryRecvError};

use mio::Waker;

use super::console::{Input, Options};
use super::session::{self, QUEUE};
use super::terminal::Terminal;
use crate::control::Client;
use crate::control::debug::{DebugError, Route};
use crate::debugger::Subject;
use crate::debugger::wire::{Ask, Parting};
use crate::job::choice::Choice;
use crate::output::Diversion;

pub struct Resident {
    inputs: SyncSender<Input>,
    diversion: Option<Diversion>,
    /// Closed when the thread ends.
    alive: Receiver<()>,
}

impl Resident {
    /// `socket` leads to the launcher's control server. With `stdin_taken`, the ranks read the launcher's stdin.
    /// `waker` fires when the console has closed.
    pub fn open(
        socket: UnixStream,
        focus: Choice,
        owns_job: bool,
        stdin_taken: bool,
        waker: Arc<Waker>,
    ) -> Result<Self, DebugError> {
        let (sender, inputs) = mpsc::sync_channel(QUEUE);
        let terminal = Terminal::open(sender.clone(), stdin_taken)?;
        let screen = terminal.screen.clone();
        let diversion = terminal.interactive.then(|| Arc::new(move |bytes: &[u8]| screen.show(bytes)) as Diversion);
        let options = Options { subject: Subject::Ranks, interactive: terminal.interactive, owns_job };
        let (living, alive) = mpsc::channel();
        let channel = (sender.clone(), inputs);
        std::thread::Builder::new().name("debugger".into()).spawn(move || {
            let job = Client::on_socket(socket);
            // This fails only when the job has ended meanwhile.
            if let Ok(mut route) = job.map_err(DebugError::from).and_then(|job| Route::open(job, true)) {
                let parting = session::run(&mut route, terminal, options, &focus, channel);
                route.ask(Ask::Leave(if owns_job { parting.unwrap_or(Parting::Failed) } else { Parting::Left }));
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

    /// Whether the console's thread still runs, and so still owns the terminal.
    pub fn is_open(&self) -> bool {
        self.alive.try_recv() == Err(TryRecvError::Empty)
    }
}

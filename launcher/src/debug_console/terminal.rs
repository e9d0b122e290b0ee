//! Where commands come from and text goes: a line editor on a terminal, or a script on stdin.
//!
//! Reading blocks, so it has a thread, which reads one line each time that it is given a prompt.

mod modes;

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, IsTerminal, Read, Write};
use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use rustyline::completion::Completer;
use rustyline::error::ReadlineError;
use rustyline::history::FileHistory;
use rustyline::{Behavior, CompletionType, Config, Context, Editor, ExternalPrinter};
use signal_hook::consts::SIGCONT;
use signal_hook::iterator::Signals;

use self::modes::Modes;
use super::command::MAX_COMMAND;
use super::console::Input;

/// Past this much text that waits for the line editor, its writers wait.
const MAX_PENDING: usize = 256 * 1024;
/// How long we let the line editor redraw. It tells us when it begins, but not when it has finished.
const REDRAWING: Duration = Duration::from_millis(20);
/// How often a console in the background checks whether it has the terminal again. No signal announces that.
const BACKGROUND_RETRY: Duration = Duration::from_millis(200);
const COMPLETION_TIMEOUT: Duration = Duration::from_secs(10);
/// What ends the word that Tab completes.
const WORD_BREAKS: &str = " \t*&(),[]=+-<>!.:/";

pub struct Terminal {
    pub screen: Arc<Screen>,
    pub interactive: bool,
    prompts: Sender<String>,
    completions: SyncSender<Vec<String>>,
}

impl Terminal {
    /// With `stdin_taken`, stdin is the ranks', and commands come from the controlling terminal.
    pub fn open(inputs: SyncSender<Input>, stdin_taken: bool) -> io::Result<Self> {
        let tty = File::options().read(true).write(true).open("/dev/tty");
        let interactive = io::stdin().is_terminal() || stdin_taken && tty.is_ok();
        let screen = Arc::new(Screen::default());
        screen.lock().modes = tty.ok().filter(|_| interactive).and_then(Modes::of);
        let (prompts, asked) = mpsc::channel();
        let (completions, completed) = mpsc::sync_channel(1);
        let reader = thread::Builder::new().name("commands".into());
        if interactive {
            let editor = LineEditor::new(Completion { inputs: inputs.clone(), completed, screen: screen.clone() })?;
            reader.spawn(move || editor.run(&asked, &inputs))?;
            let (mut resumptions, screen) = (Signals::new([SIGCONT])?, screen.clone());
            thread::Builder::new()
                .name("resume".into())
                .spawn(move || resumptions.forever().for_each(|_| screen.resume()))?;
        } else {
            let screen = screen.clone();
            reader.spawn(move || read_script(&asked, &inputs, &screen, stdin_taken))?;
        }
        Ok(Self { screen, interactive, prompts, completions })
    }

    pub fn prompt(&self, prompt: String) {
        let _ = self.prompts.send(prompt);
    }

    pub fn complete(&self, matches: Vec<String>) {
        let _ = self.completions.try_send(matches);
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        // The line editor's blocking read cannot be interrupted, so we restore the terminal's modes ourselves.
        if self.screen.await_editor() {
            self.screen.lock().modes.iter_mut().for_each(Modes::abandon_editing);
        }
        self.screen.set_editing(false);
    }
}

/// Prints from any thread. While a line is being typed, text goes above it.
#[derive(Default)]
pub struct Screen {
    state: Mutex<ScreenState>,
    changed: Condvar,
}

#[derive(Default)]
struct ScreenState {
    editing: bool,
    pending: Vec<u8>,
    /// The editor has been given text, and has not redrawn its line since.
    handed_over: bool,
    modes: Option<Modes>,
}

impl Screen {
    pub fn print(&self, bytes: &[u8]) {
        self.write(&mut io::stdout().lock(), bytes);
    }

    pub fn warn(&self, text: &str) {
        self.write(&mut io::stderr().lock(), format!("rankrun: {text}\n").as_bytes());
    }

    /// For text that was bound for the terminal, by either of our streams.
    pub fn show(&self, bytes: &[u8]) {
        if io::stdout().is_terminal() { self.print(bytes) } else { self.write(&mut io::stderr().lock(), bytes) }
    }

    fn write(&self, stream: &mut (impl Write + IsTerminal), bytes: &[u8]) {
        let state = self.changed.wait_while(self.lock(), |state| state.editing && state.pending.len() > MAX_PENDING);
        let mut state = state.unwrap_or_else(PoisonError::into_inner);
        if state.editing && stream.is_terminal() {
            state.pending.extend_from_slice(bytes);
            self.changed.notify_all();
        } else {
            // A reader that has gone away is no reason to leave the ranks stopped.
            let _ = stream.write_all(bytes).and_then(|()| stream.flush());
        }
    }

    fn set_editing(&self, editing: bool) {
        let mut state = self.lock();
        state.editing = editing;
        state.modes.iter_mut().for_each(Modes::end_editing);
        let pending = std::mem::take(&mut state.pending);
        self.changed.notify_all();
        if let (false, Ok(mut tty)) = (pending.is_empty(), File::options().write(true).open("/dev/tty")) {
            let _ = tty.write_all(&pending);
        }
    }

    /// Waits until the editor has shown all that it was given, and returns whether it is editing.
    fn await_editor(&self) -> bool {
        let busy = |state: &mut ScreenState| state.editing && (state.handed_over || !state.pending.is_empty());
        let state = self.changed.wait_timeout_while(self.lock(), Duration::from_secs(2), busy);
        let editing = state.unwrap_or_else(PoisonError::into_inner).0.editing;
        if editing {
            thread::sleep(REDRAWING);
        }
        editing
    }

    fn redrawn(&self) {
        let mut state = self.lock();
        state.handed_over = false;
        state.modes.iter_mut().for_each(Modes::note_editors);
        self.changed.notify_all();
    }

    /// Gives the editor its modes and its line back, once we have the terminal again.
    fn resume(&self) {
        while self.lock().modes.as_ref().is_some_and(Modes::is_in_background) {
            thread::sleep(BACKGROUND_RETRY);
        }
        let mut state = self.lock();
        if state.editing {
            state.modes.iter_mut().for_each(Modes::resume_editing);
            // Any text makes the editor draw its line anew.
            state.pending.push(b'\n');
            self.changed.notify_all();
        }
    }

    /// The editor's printer can block until the next prompt, so only this thread calls it.
    fn feed(&self, mut printer: impl ExternalPrinter) {
        loop {
            let idle = self.changed.wait_while(self.lock(), |state| state.pending.is_empty() || state.handed_over);
            // The editor ends what it is given with a newline, so let a line that comes in parts arrive.
            let unfinished = |state: &mut ScreenState| state.pending.last().is_some_and(|&last| last != b'\n');
            let whole = self.changed.wait_timeout_while(
                idle.unwrap_or_else(PoisonError::into_inner),
                Duration::from_millis(50),
                unfinished,
            );
            let (mut state, _) = whole.unwrap_or_else(PoisonError::into_inner);
            let text = std::mem::take(&mut state.pending);
            state.handed_over = !text.is_empty();
            drop(state);
            self.changed.notify_all();
            if !text.is_empty() {
                let _ = printer.print(String::from_utf8_lossy(&text).into());
            }
        }
    }

    fn lock(&self) -> MutexGuard<'_, ScreenState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Each command is shown after its prompt, so that the transcript reads as a session would.
fn read_script(prompts: &Receiver<String>, inputs: &SyncSender<Input>, screen: &Screen, stdin_taken: bool) {
    for prompt in prompts {
        let mut line = Vec::new();
        let mut stdin = io::stdin().lock();
        if stdin_taken || !matches!((&mut stdin).take(MAX_COMMAND as u64 + 2).read_until(b'\n', &mut line), Ok(1..)) {
            let _ = inputs.send(Input::End);
            return;
        }
        let text = String::from_utf8_lossy(line.trim_ascii_end()).into_owned();
        if line.len() <= MAX_COMMAND {
            screen.print(format!("{prompt}{text}\n").as_bytes());
        } else if !line.ends_with(b"\n") {
            let _ = stdin.skip_until(b'\n');
        }
        let _ = inputs.send(Input::Line(text));
    }
}

struct LineEditor {
    editor: Editor<Completion, FileHistory>,
    history: Option<PathBuf>,
    screen: Arc<Screen>,
    /// Whether the terminal can have text put above the prompt.
    redraws: bool,
}

impl LineEditor {
    fn new(completion: Completion) -> io::Result<Self> {
        let screen = completion.screen.clone();
        let config = Config::builder().behavior(Behavior::PreferTerm).completion_type(CompletionType::List);
        let mut editor = Editor::with_config(config.max_history_size(1000).map_err(io::Error::other)?.build())
            .map_err(io::Error::other)?;
        editor.set_helper(Some(completion));
        let history = history_file();
        if let Some(path) = &history {
            let _ = editor.load_history(path);
        }
        let printer = editor.create_external_printer().ok();
        let redraws = printer.is_some();
        if let Some(printer) = printer {
            let screen = screen.clone();
            thread::Builder::new().name("printer".into()).spawn(move || screen.feed(printer))?;
        }
        Ok(Self { editor, history, screen, redraws })
    }

    fn run(mut self, prompts: &Receiver<String>, inputs: &SyncSender<Input>) {
        let mut pasted = VecDeque::new();
        for prompt in prompts {
            let input = match pasted.pop_front() {
                Some(line) => Input::Line(line),
                None => match self.read(&prompt) {
                    Ok(text) => {
                        pasted.extend(text.lines().map(String::from));
                        Input::Line(pasted.pop_front().unwrap_or_default())
                    }
                    Err(ReadlineError::Interrupted) => Input::LineDropped,
                    Err(_) => Input::End,
                },
            };
            let _ = inputs.send(input);
        }
    }

    fn read(&mut self, prompt: &str) -> rustyline::Result<String> {
        self.screen.set_editing(self.redraws);
        let text = self.editor.readline(prompt);
        self.screen.set_editing(false);
        if let (Ok(text), history) = (&text, &self.history)
            && self.editor.add_history_entry(text.as_str()).is_ok_and(|added| added)
            && let Some(path) = history
        {
            // History is a convenience: a home that cannot be written to is no error.
            let _ = path.parent().map(std::fs::create_dir_all);
            let _ = self.editor.append_history(path);
        }
        text
    }
}

fn history_file() -> Option<PathBuf> {
    Some(crate::state_folder::state_folder()?.join("debug-history"))
}

/// Asks the console, which asks the gdb of a stopped rank.
struct Completion {
    inputs: SyncSender<Input>,
    completed: Receiver<Vec<String>>,
    screen: Arc<Screen>,
}

impl Completer for Completion {
    type Candidate = String;

    fn complete(&self, line: &str, cursor: usize, _: &Context<'_>) -> rustyline::Result<(usize, Vec<String>)> {
        let typed = &line[..cursor];
        // An answer that came too late for an earlier Tab.
        let _ = self.completed.try_recv();
        let _ = self.inputs.send(Input::Complete(typed.into()));
        let lines = self.completed.recv_timeout(COMPLETION_TIMEOUT).unwrap_or_default();
        let start = typed.rfind(|character| WORD_BREAKS.contains(character)).map_or(0, |at| at + 1);
        Ok((start, lines.iter().filter_map(|line| line.strip_prefix(&typed[..start])).map(String::from).collect()))
    }
}

impl rustyline::hint::Hinter for Completion {
    type Hint = String;

    /// Gives no hint. The editor asks whenever it draws its line, as it does below text that it was given.
    fn hint(&self, _: &str, _: usize, _: &Context<'_>) -> Option<String> {
        self.screen.redrawn();
        None
    }
}
impl rustyline::highlight::Highlighter for Completion {}
impl rustyline::validate::Validator for Completion {}
impl rustyline::Helper for Completion {}

//! The live view's loop. Keys, answers and signals each come from a thread of their own, and meet in one queue.

use std::io;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use rankrun_protocol::top::Sort;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use signal_hook::consts::{SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

use super::navigation::Navigation;
use super::viewer::Viewer;
use crate::analysis::slowness::Slowness;
use crate::control::{ControlError, Reply};
use crate::render::top::{Theme, sentences};
use crate::terminal::{self, Outcome};

/// The user is told when an answer takes longer than this.
const LATE: Duration = Duration::from_secs(3);
/// A key that is held down asks the job no more often than this.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);

enum Input {
    Terminal(io::Result<Event>),
    Reply(Box<Result<Option<Reply>, ControlError>>),
    Signal(i32),
}

enum Ending {
    Quit,
    Signal(i32),
}

struct Live {
    viewer: Viewer,
    navigation: Navigation,
    terminal: DefaultTerminal,
    theme: Theme,
    is_waiting: bool,
    /// The opening sentence from when most ranks were sampled, and their number.
    last_verdict: Option<(u64, String)>,
}

pub fn run(viewer: Viewer, sort: Sort) -> Outcome {
    let inputs = listen(&viewer)?;
    let (navigation, terminal) = (Navigation::new(sort), ratatui::try_init()?);
    let mut live = Live { viewer, navigation, terminal, theme: theme(), is_waiting: false, last_verdict: None };
    let ending = live.run(&inputs);
    // This fails only if the terminal has gone.
    let _ = live.leave_screen();
    match ending {
        Ok(Ending::Quit) => Ok(0),
        Ok(Ending::Signal(signal)) => Ok(emulate_default_handler(signal).map(|()| 0)?),
        Err(ControlError::Ended) => {
            let last = live.last_verdict.map(|(_, text)| format!(". When it was last seen:\n  {text}"));
            terminal::note(format!("{}{}", ControlError::Ended, last.unwrap_or_default()));
            Ok(0)
        }
        Err(error) => Err(error.into()),
    }
}

impl Live {
    fn run(&mut self, inputs: &mpsc::Receiver<Input>) -> Result<Ending, ControlError> {
        loop {
            let wake = self.draw_and_ask()?;
            let first = inputs.recv_timeout(wake.saturating_duration_since(Instant::now())).ok();
            for input in first.into_iter().chain(inputs.try_iter()) {
                if let Some(ending) = self.handle(input)? {
                    return Ok(ending);
                }
            }
        }
    }

    /// Returns when to do so again.
    fn draw_and_ask(&mut self) -> Result<Instant, ControlError> {
        let (scene, waited) = (&self.viewer.scene, Duration::from_secs(self.viewer.asked.elapsed().as_secs()));
        self.navigation.focus.unanswered = (self.is_waiting && waited >= LATE).then_some(waited);
        let mut rows = 0;
        let frame = self
            .terminal
            .draw(|frame| rows = scene.draw(Some(&self.navigation.focus), self.theme, frame.buffer_mut()))?;
        self.navigation.handle_drawn(rows);

        let view = self.navigation.view(scene, frame.area);
        let due = if view == scene.overview.view {
            self.viewer.next_question()
        } else {
            self.viewer.asked + SHORTEST_INTERVAL
        };
        if !self.is_waiting && due <= Instant::now() {
            self.viewer.ask(view)?;
            self.is_waiting = true;
        }
        Ok(if self.is_waiting { Instant::now() + Duration::from_secs(1) } else { due })
    }

    fn handle(&mut self, input: Input) -> Result<Option<Ending>, ControlError> {
        match input {
            Input::Reply(reply) => self.handle_reply((*reply)?)?,
            Input::Terminal(Ok(Event::Key(key))) => match (key.code, key.modifiers.contains(KeyModifiers::CONTROL)) {
                (KeyCode::Char('q'), false) | (KeyCode::Char('c' | 'd'), true) => return Ok(Some(Ending::Quit)),
                (KeyCode::Char('z'), true) => self.suspend()?,
                (KeyCode::Char('l'), true) => self.enter_screen()?,
                (code, _) => self.navigation.handle_key(code, &self.viewer.scene.overview),
            },
            // A new size needs only the drawing that follows every input.
            Input::Terminal(Ok(_)) => {}
            Input::Terminal(Err(_)) => return Ok(Some(Ending::Signal(SIGHUP))),
            Input::Signal(SIGTSTP) => self.suspend()?,
            Input::Signal(SIGCONT) => self.enter_screen()?,
            Input::Signal(signal) => return Ok(Some(Ending::Signal(signal))),
        }
        Ok(None)
    }

    fn handle_reply(&mut self, reply: Option<Reply>) -> Result<(), ControlError> {
        self.viewer.handle_reply(reply)?;
        self.is_waiting = false;
        let scene = &self.viewer.scene;
        self.navigation.handle_overview(&scene.overview);
        let sampled = scene.overview.sampled();
        if sampled >= self.last_verdict.as_ref().map_or(1, |(most, _)| *most) {
            self.last_verdict = Some((sampled, sentences::verdict(&Slowness::of(&scene.overview), scene)));
        }
        Ok(())
    }

    fn suspend(&mut self) -> io::Result<()> {
        self.leave_screen()?;
        emulate_default_handler(SIGTSTP)?;
        self.enter_screen()
    }

    fn leave_screen(&mut self) -> io::Result<()> {
        self.terminal.show_cursor()?;
        ratatui::try_restore()
    }

    /// Sets the terminal's modes anew, since a shell may have had it meanwhile, and has all of the screen drawn.
    fn enter_screen(&mut self) -> io::Result<()> {
        ratatui::try_restore()?;
        self.terminal = ratatui::try_init()?;
        Ok(())
    }
}

fn listen(viewer: &Viewer) -> io::Result<mpsc::Receiver<Input>> {
    let (sender, inputs) = mpsc::channel();
    let mut signals = Signals::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGCONT])?;
    let mut client = viewer.client.try_clone()?;
    forward(sender.clone(), move || signals.forever().next().map(Input::Signal))?;
    forward(sender.clone(), || Some(Input::Terminal(event::read())))?;
    forward(sender, move || Some(Input::Reply(Box::new(client.receive()))))?;
    Ok(inputs)
}

/// Passes on a source's inputs, up to the first that says that no more will come.
fn forward(sender: mpsc::Sender<Input>, mut next: impl FnMut() -> Option<Input> + Send + 'static) -> io::Result<()> {
    let is_last = |input: &Input| match input {
        Input::Terminal(event) => event.is_err(),
        Input::Reply(reply) => !matches!(**reply, Ok(Some(_))),
        Input::Signal(_) => false,
    };
    let work = move || {
        while let Some(input) = next() {
            if is_last(&input) | sender.send(input).is_err() {
                return;
            }
        }
    };
    std::thread::Builder::new().spawn(work).map(drop)
}

fn theme() -> Theme {
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let locale = ["LC_ALL", "LC_CTYPE", "LANG"].into_iter().find_map(variable).unwrap_or_default();
    let is_monochrome = variable("TERM").is_some_and(|name| name.starts_with("vt") || name.ends_with("-mono"));
    Theme {
        has_colour: variable("NO_COLOR").is_none() && !is_monochrome,
        has_unicode: locale.to_lowercase().replace('-', "").contains("utf8"),
    }
}

//! Runs the console: joins its state machine to a terminal, a route and the clock.

use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;

use rankrun_tree::Clock;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::console::{Action, DebugConsole, Input, Options};
use super::terminal::Terminal;
use crate::control::debug::{DebugError, Incoming, Route};
use crate::debugger::Subject;
use crate::debugger::wire::{Ask, Parting};
use crate::job::choice::Choice;
use crate::render;

/// Inputs that may wait for the console. Their senders wait when there are more.
pub(super) const QUEUE: usize = 64;

/// The status of a console that could debug nothing.
const FAILED: u8 = 1;

/// `rankrun debug`.
pub fn attach(mut route: Route, focus: &Choice) -> Result<u8, DebugError> {
    route.resolve(focus)?;
    let (sender, inputs) = mpsc::sync_channel(QUEUE);
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    let from_signals = sender.clone();
    std::thread::Builder::new().name("signals".into()).spawn(move || {
        for signal in &mut signals {
            let _ = from_signals.send(if signal == SIGINT { Input::Interrupt } else { Input::End });
        }
    })?;
    let terminal = Terminal::open(sender.clone(), false)?;
    let options = Options { subject: route.subject(), interactive: terminal.interactive, owns_job: false };
    if options.subject == Subject::Ranks {
        route.follow_output();
    }
    let parting = run(&mut route, terminal, options, focus, (sender, inputs))?;
    route.close();
    Ok(if parting == Parting::Failed { FAILED } else { 0 })
}

pub(super) fn run(
    route: &mut Route,
    terminal: Terminal,
    options: Options,
    focus: &Choice,
    (sender, inputs): (SyncSender<Input>, Receiver<Input>),
) -> Result<Parting, DebugError> {
    let screen = terminal.screen.clone();
    route.listen(move |incoming| match incoming {
        Incoming::Tell(tell) => sender.send(Input::Job(tell)).is_ok(),
        Incoming::Output(chunk) => sender.send(Input::Output(chunk)).is_ok(),
        Incoming::Closed => sender.send(Input::JobEnded).is_ok(),
        Incoming::Skipped(bytes) => {
            screen.warn(&render::debugger::skipped(bytes));
            true
        }
    })?;
    let clock = Clock::start();
    let mut console = DebugConsole::new(options, route.layout.clone(), focus, clock.now());
    loop {
        while let Some(action) = console.poll_action() {
            match action {
                Action::Send(node, request) => route.send(node, request),
                Action::AskForPending(ranks) => route.ask(Ask::Pending(ranks)),
                Action::Print(text) => terminal.screen.print(text.as_bytes()),
                Action::Warn(text) => terminal.screen.warn(&text),
                Action::Prompt(prompt) => terminal.prompt(prompt),
                Action::Completions(matches) => terminal.complete(matches),
                Action::Close(parting) => return Ok(parting),
            }
        }
        let timeout = console.deadline().map_or(Duration::MAX, |deadline| deadline - clock.now());
        console.handle(inputs.recv_timeout(timeout).unwrap_or(Input::Deadline), clock.now());
    }
}

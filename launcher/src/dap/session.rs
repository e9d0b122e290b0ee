//! Runs the adapter: joins its state machine to stdin and stdout, a job and the clock.

use std::io::{self, BufWriter, Read, Write};
use std::sync::mpsc::{self, SyncSender};
use std::time::Duration;

use rankrun_tree::Clock;

use super::adapter::{Action, Adapter, Input};
use super::job::{self, Link, News};

/// Messages that may wait for the adapter. Their senders wait when there are more.
const QUEUE: usize = 256;

enum Message {
    Editor(Input),
    /// Jobs are numbered, so that the last news of one are not taken for those of the next.
    Job(u64, News),
}

/// `rankrun dap`. It catches no signal: the launcher sees the adapter's death as it sees any other leaving.
pub fn serve() -> io::Result<()> {
    let (sender, messages) = mpsc::sync_channel(QUEUE);
    let of_editor = sender.clone();
    job::spawn("editor", move || read_editor(&of_editor))?;
    let mut editor = BufWriter::new(io::stdout().lock());
    let (clock, mut adapter, mut link, mut job_number) = (Clock::start(), Adapter::default(), Link::default(), 0);
    loop {
        let timeout = adapter.deadline().map_or(Duration::MAX, |deadline| deadline - clock.now());
        let first = messages.recv_timeout(timeout).ok();
        for message in first.into_iter().chain(messages.try_iter().take(QUEUE)) {
            let input = match message {
                Message::Editor(input) => Some(input),
                Message::Job(number, news) if number == job_number => link.handle(news),
                Message::Job(..) => None,
            };
            if let Some(input) = input {
                adapter.handle(input, clock.now());
            }
        }
        adapter.advance(clock.now());

        let mut is_heard = true;
        while let Some(action) = adapter.poll_action() {
            let mut input = None;
            match action {
                Action::Write(bytes) => is_heard &= editor.write_all(&bytes).is_ok(),
                Action::Send(node, request) => link.send(node, request),
                Action::AskForPending(ranks) => link.ask_for_pending(ranks),
                Action::Open(job) => {
                    job_number += 1;
                    let sender = sender.clone();
                    match Link::open(job, move |news| sender.send(Message::Job(job_number, news)).is_ok()) {
                        Ok(opened) => link = opened,
                        Err(why) => input = Some(Input::Failed(why)),
                    }
                }
                Action::Close if link.close() => {
                    job_number += 1;
                    input = Some(Input::Closed(None));
                }
                Action::Close => {}
                Action::Kill => link.kill(),
                Action::Exit => {
                    let _ = editor.flush();
                    return Ok(());
                }
            }
            if let Some(input) = input {
                adapter.handle(input, clock.now());
                adapter.advance(clock.now());
            }
        }
        if !is_heard || editor.flush().is_err() {
            adapter.handle(Input::EditorGone, clock.now());
        }
    }
}

fn read_editor(sender: &SyncSender<Message>) {
    let mut buffer = vec![0; 64 * 1024];
    while let Ok(count @ 1..) = io::stdin().read(&mut buffer) {
        let _ = sender.send(Message::Editor(Input::Editor(buffer[..count].to_vec())));
    }
    let _ = sender.send(Message::Editor(Input::EditorGone));
}

//! `rankrun gdbserver`: gdb's remote protocol between our stdio and a gdbserver on a rank's node.

use std::io::{self, Read, Write};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, mpsc};

use bytes::Bytes;
use rankrun_protocol::debug::{Order, Refusal, Reply, Request, Tool};
use rankrun_protocol::stack::CannotTrace;
use signal_hook::consts::SIGINT;

use crate::control::debug::{DebugError, Incoming, Route};
use crate::debugger::wire::Tell;
use crate::job::choice::Choice;
use crate::render;

/// How many events may wait. Their senders block when there are more.
const QUEUE: usize = 64;

enum Event {
    /// Empty at the end of stdin.
    FromGdb(Bytes),
    FromJob(Incoming),
}

pub fn serve(mut route: Route, target: &Choice) -> Result<u8, DebugError> {
    let ranks = route.resolve(target)?;
    let only = ranks.iter().next().filter(|_| ranks.len() == 1);
    let Some((process, node)) = only.and_then(|process| Some((process, route.layout.node_of(process)?))) else {
        return Err(DebugError::Refused("gdbserver takes one rank; `rankrun debug` takes several".into()));
    };
    // Ctrl-C must not end this process. gdb gets it too, and sends the interrupt through its own protocol.
    signal_hook::flag::register(SIGINT, Arc::<AtomicBool>::default())?;
    let (sender, events) = mpsc::sync_channel(QUEUE);
    let from_job = sender.clone();
    route.listen(move |incoming| from_job.send(Event::FromJob(incoming)).is_ok())?;
    route.send(node, Request::Start { processes: vec![process], tool: Tool::Gdbserver, ignore_memory: true });

    let mut from_gdb = Some(sender);
    let (mut held, mut scope) = (false, None);
    let refusal = loop {
        let mut order = |order| route.send(node, Request::To(process, order));
        match events.recv() {
            Ok(Event::FromGdb(bytes)) if bytes.is_empty() => order(Order::Release),
            Ok(Event::FromGdb(bytes)) => order(Order::Input(bytes)),
            Ok(Event::FromJob(Incoming::Tell(Tell::Reply(_, reply)))) => match reply {
                Reply::Started { hold, yama, .. } => {
                    (held, scope) = (hold.is_some(), yama);
                    from_gdb.take().map(read_stdin).transpose()?;
                }
                Reply::Output(bytes) => {
                    // gdbserver speaks only once it has attached.
                    if std::mem::take(&mut held) {
                        order(Order::ClearStop);
                    }
                    let written = io::stdout().write_all(&bytes).and_then(|()| io::stdout().flush());
                    order(if written.is_ok() { Order::Credit(bytes.len() as u32) } else { Order::Release });
                }
                Reply::Refused(refusal) => break Some(refusal),
                Reply::Closed { complaint: Some(text) } if text.contains("not permitted") => {
                    break Some(Refusal::CannotTrace(CannotTrace::Forbidden { yama: scope }));
                }
                Reply::Closed { complaint } => break complaint.map(Refusal::Other),
                Reply::Regions(_) | Reply::Script { .. } | Reply::Aborting => {}
            },
            Ok(Event::FromJob(Incoming::Closed)) | Err(_) => break None,
            Ok(Event::FromJob(_)) => {}
        }
    };
    let refusal = refusal.map(|it| render::debugger::refusal(&it, route.subject(), &ranks, &route.layout));
    route.close();
    refusal.map_or(Ok(0), |text| Err(DebugError::Refused(text)))
}

fn read_stdin(events: mpsc::SyncSender<Event>) -> io::Result<()> {
    let read = move || {
        let mut buffer = [0; 16 * 1024];
        loop {
            let count = io::stdin().read(&mut buffer).unwrap_or(0);
            if events.send(Event::FromGdb(Bytes::copy_from_slice(&buffer[..count]))).is_err() || count == 0 {
                return;
            }
        }
    };
    std::thread::Builder::new().name("stdin".into()).spawn(read).map(drop)
}

//! PMIx's publish and lookup, made of the plain requests that the job's name service takes.
//!
//! PMIx adds typed values, values that go when read, and lookups that wait. Open MPI uses all three
//! to join two worlds.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use data_encoding::HEXLOWER;
use rankrun_pmi::{NameReply, NameRequest, Process};
use rankrun_protocol::Instant;

use super::foreign::{Done, FoundFn, Infos, Name, Reply, Value};

/// The prefix of a stored value that is no string, or that goes when it is read. Plain strings have none, so that any
/// MPI library can read them.
const MARK: &[u8] = b"\x01pmix";
const PERSIST_UNTIL_READ: u32 = 1;
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Names {
    /// Each of these awaits the reply to one request. The replies to a process come in order.
    asking: VecDeque<Operation>,
    paused: Vec<(Instant, Operation)>,
    requests: VecDeque<(Process, NameRequest)>,
}

struct Operation {
    process: Process,
    /// The first step is the one whose reply is awaited.
    steps: VecDeque<NameRequest>,
    goal: Goal,
}

enum Goal {
    Change(Reply<Done>),
    Lookup(Lookup),
}

struct Lookup {
    asker: Name,
    found: Vec<(Vec<u8>, Value)>,
    /// Until when a missing name is asked for again.
    until: Instant,
    pause: Duration,
    reply: Reply<FoundFn>,
}

impl Names {
    pub fn publish(&mut self, process: Process, mut infos: Infos, reply: Reply<Done>) {
        let once = infos.contains(&("pmix.persist".into(), Value::U32(PERSIST_UNTIL_READ)));
        infos.retain(|(key, _)| !key.starts_with("pmix."));
        let step = |(key, value): (String, Value)| {
            Some(NameRequest::Publish { service: key.into(), port: encode(value, once)? })
        };
        match infos.into_iter().map(step).collect() {
            Some(steps) => self.advance(Operation { process, steps, goal: Goal::Change(reply) }),
            None => reply.send(false),
        }
    }

    pub fn unpublish(&mut self, process: Process, keys: Vec<Vec<u8>>, reply: Reply<Done>) {
        let steps = keys.into_iter().map(|key| NameRequest::Unpublish { service: key.into() }).collect();
        self.advance(Operation { process, steps, goal: Goal::Change(reply) });
    }

    pub fn look_up(
        &mut self,
        now: Instant,
        (process, asker): (Process, Name),
        keys: Vec<Vec<u8>>,
        directives: &Infos,
        reply: Reply<FoundFn>,
    ) {
        let directive = |wanted| directives.iter().find(|(key, _)| key == wanted).map(|(_, value)| value);
        let until = match (directive("pmix.wait"), directive("pmix.timeout")) {
            (None | Some(Value::Flag(false)), _) => Instant::ZERO,
            (_, Some(&Value::U32(seconds @ 1..))) => now + Duration::from_secs(seconds.into()),
            _ => Instant::MAX,
        };
        let steps = keys.into_iter().map(|key| NameRequest::Lookup { service: key.into() }).collect();
        let goal = Goal::Lookup(Lookup { asker, found: Vec::new(), until, pause: FIRST_PAUSE, reply });
        self.advance(Operation { process, steps, goal });
    }

    pub fn handle_reply(&mut self, now: Instant, process: Process, reply: &NameReply) {
        let index = self.asking.iter().position(|operation| operation.process == process);
        let Some(mut operation) = index.and_then(|index| self.asking.remove(index)) else { return };
        match (operation.steps.pop_front(), reply, &mut operation.goal) {
            (Some(NameRequest::Lookup { service }), NameReply::Found(port), Goal::Lookup(lookup)) => {
                let (value, once) = decode(port);
                lookup.found.push((service.to_vec(), value));
                if once {
                    operation.steps.push_front(NameRequest::Unpublish { service });
                }
            }
            (Some(step @ NameRequest::Lookup { .. }), _, Goal::Lookup(lookup)) if now < lookup.until => {
                lookup.pause = (lookup.pause * 5 / 4).min(LONGEST_PAUSE);
                operation.steps.push_front(step);
                self.paused.push((now + lookup.pause, operation));
                return;
            }
            (_, NameReply::Failed, Goal::Change(_)) => return operation.goal.conclude(false),
            _ => {}
        }
        self.advance(operation);
    }

    pub fn poll_request(&mut self, now: Instant) -> Option<(Process, NameRequest)> {
        let due: Vec<_> = self.paused.extract_if(.., |(until, _)| *until <= now).collect();
        for (_, operation) in due {
            self.advance(operation);
        }
        self.requests.pop_front()
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.paused.iter().map(|(until, _)| *until).min()
    }

    fn advance(&mut self, operation: Operation) {
        let Some(step) = operation.steps.front() else { return operation.goal.conclude(true) };
        self.requests.push_back((operation.process, step.clone()));
        self.asking.push_back(operation);
    }
}

impl Goal {
    fn conclude(self, success: bool) {
        match self {
            Self::Change(reply) => reply.send(success),
            // The name service does not record who published, and MPI does not ask.
            Self::Lookup(lookup) => lookup.reply.send(&lookup.asker, lookup.found),
        }
    }
}

fn encode(value: Value, once: bool) -> Option<Bytes> {
    let (is_text, bytes) = match value {
        Value::Text(text) if !once && !text.is_empty() => return Some(text.into()),
        Value::Text(text) => (true, text),
        Value::Bytes(bytes) => (false, bytes),
        _ => return None,
    };
    // Hydra's name server takes C strings.
    let hex = HEXLOWER.encode(&[&[is_text.into(), once.into()], &bytes[..]].concat());
    Some([MARK, hex.as_bytes()].concat().into())
}

fn decode(port: &[u8]) -> (Value, bool) {
    match port.strip_prefix(MARK).and_then(|hex| HEXLOWER.decode(hex).ok()).as_deref() {
        Some([0, once, bytes @ ..]) => (Value::Bytes(bytes.into()), *once != 0),
        Some([_, once, text @ ..]) => (Value::text(text), *once != 0),
        _ => (Value::text(port), false),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_keep_their_type_and_lifetime() {
        for value in [Value::text("port"), Value::text(""), Value::Bytes(vec![0, 255])] {
            for once in [false, true] {
                assert_eq!(decode(&encode(value.clone(), once).unwrap()), (value.clone(), once));
            }
        }
        assert_eq!(encode(Value::text("port"), false).unwrap(), "port");
    }

    #[test]
    fn fuzz_ports() {
        rankrun_fuzz::run([encode(Value::Bytes(vec![0, 255]), true).unwrap()], |input| decode(input.bytes));
    }
}

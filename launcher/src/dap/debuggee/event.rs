//! The protocol's events.

use rankrun_protocol::report::Stream;
use serde_json::{Value, json};

pub struct Event {
    pub name: &'static str,
    pub body: Value,
}

impl Event {
    pub fn new(name: &'static str, body: Value) -> Self {
        Self { name, body }
    }

    pub fn output(stream: Stream, text: String) -> Self {
        let category = if stream == Stream::Stdout { "stdout" } else { "stderr" };
        Self::new("output", json!({"category": category, "output": text}))
    }

    /// The debugger's own text, in whole lines.
    pub fn console(text: String) -> Self {
        Self::new("output", json!({"category": "console", "output": text}))
    }

    pub fn warning(text: &str) -> Self {
        Self::console(format!("rankrun: {text}\n"))
    }

    pub fn thread(reason: &str, id: i64) -> Self {
        Self::new("thread", json!({"reason": reason, "threadId": id}))
    }

    pub fn continued(id: i64, with_all_others: bool) -> Self {
        Self::new("continued", json!({"threadId": id, "allThreadsContinued": with_all_others}))
    }
}

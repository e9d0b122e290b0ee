//! Open MPI 5 does not print its errors and help messages, but sends them to the server.

use std::collections::HashSet;

use super::foreign::{Infos, Value};

#[derive(Default)]
pub struct Log {
    /// The file and topic of each help message that has been printed on this node.
    printed: HashSet<[Vec<u8>; 2]>,
}

impl Log {
    /// What to print. Every rank tends to send the same help message, so the sender may ask for it to appear once.
    pub fn text_of(&mut self, entries: Infos, directives: &Infos) -> Vec<u8> {
        let directive = |wanted| directives.iter().find(|(key, _)| key == wanted).map(|(_, value)| value);
        if let [Some(Value::Flag(true)), Some(Value::Text(file)), Some(Value::Text(topic))] =
            ["pmix.log.agg", "pmix.log.key", "pmix.log.val"].map(directive)
            && !self.printed.insert([file.clone(), topic.clone()])
        {
            return Vec::new();
        }
        let mut text = Vec::new();
        for (key, value) in entries {
            if let ("pmix.log.stderr" | "pmix.log.stdout", Value::Text(line)) = (key.as_str(), value) {
                text.extend_from_slice(line.strip_suffix(b"\n").unwrap_or(&line));
                text.push(b'\n');
            }
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wireup::pmix::describe::infos;

    #[test]
    fn a_topic_is_printed_once_only_if_the_sender_asks() {
        let mut log = Log::default();
        let mut send = |once| {
            let topic = [
                ("pmix.log.agg", Value::Flag(once)),
                ("pmix.log.key", Value::text("f")),
                ("pmix.log.val", Value::text("t")),
            ];
            log.text_of(infos([("pmix.log.stderr", Value::text("help"))]), &infos(topic))
        };
        assert_eq!([send(true), send(true), send(false)], [&b"help\n"[..], b"", b"help\n"]);
    }
}

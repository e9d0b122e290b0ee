//! A breakpoint as a front end describes it, and where gdb has put it.

use super::mi::{self, Value};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Breakpoint {
    pub location: Location,
    pub condition: Option<String>,
    /// How many hits each rank lets pass.
    pub ignored_hits: u32,
    /// With a message, the rank prints it and does not stop.
    pub message: Option<Vec<MessagePart>>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Location {
    Line { path: String, line: u32 },
    Function(String),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum MessagePart {
    Text(String),
    Expression(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placed {
    /// gdb's number for it.
    pub number: u32,
    /// No code that the rank has loaded so far is at its location.
    pub is_pending: bool,
    pub line: Option<u32>,
}

impl Breakpoint {
    /// A message is printed by a `dprintf`, since an ordinary breakpoint whose commands go on would end a step.
    pub(super) fn insertion(&self) -> String {
        let mut words = vec![if self.message.is_some() { "-dprintf-insert -f" } else { "-break-insert -f" }.into()];
        if let Some(condition) = &self.condition {
            words.push(format!("-c {}", mi::quoted(condition)));
        }
        if self.ignored_hits > 0 {
            words.push(format!("-i {}", self.ignored_hits));
        }
        words.push(match &self.location {
            Location::Line { path, line } => format!("--source {} --line {line}", mi::quoted(path)),
            Location::Function(name) => format!("-- {}", mi::quoted(name)),
        });
        if self.message.is_some() {
            // This format is never printed. gdb 18 would take one that begins with a dash for an option.
            words.push(mi::quoted("."));
        }
        words.join(" ")
    }

    /// The line that replaces the format of a `dprintf`, which would need each expression's type.
    pub(super) fn message_commands(&self, number: u32) -> Option<String> {
        let mut line = format!("-break-commands {number}");
        for part in self.message.as_ref()? {
            let command = match part {
                // `echo` trims spaces and reads backslashes, so every byte is written in octal.
                MessagePart::Text(text) => {
                    format!("echo {}", text.bytes().map(|byte| format!("\\{byte:03o}")).collect::<String>())
                }
                MessagePart::Expression(expression) => format!("output {}", expression.replace(['\n', '\r'], " ")),
            };
            line += &format!(" {}", mi::quoted(&command));
        }
        Some(format!("{line} {}\n", mi::quoted(r"echo \n")))
    }
}

impl Placed {
    /// From gdb's `bkpt` tuple. One with several addresses lists them under `locations`.
    pub(super) fn read(fields: &Value) -> Self {
        let first = fields.field("locations").items().next().unwrap_or(fields);
        Self {
            number: fields.field("number").number().unwrap_or(0),
            is_pending: fields.text_of("addr") == Some("<PENDING>"),
            line: first.field("line").number(),
        }
    }
}

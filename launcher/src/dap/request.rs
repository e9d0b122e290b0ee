//! The editor's requests as typed values.

use serde_json::Value;

use super::error::{Error, Result};
use super::target::{Arguments, Target, wrong};
use crate::debugger::{Breakpoint, Location, MessagePart};

/// The longest expression, condition, message or path. Each goes to every gdb, some a hundred times over.
const MAX_TEXT: usize = 4096;
const MAX_BREAKPOINTS: usize = 1000;

/// What the editor has said of itself.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Editor {
    /// 1 for an editor that counts lines from 0.
    pub line_shift: u32,
    pub column_shift: u32,
    pub can_invalidate: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Request {
    Initialize(Editor),
    Start(Target),
    ConfigurationDone,
    /// With the arguments of a new `launch` or `attach`, or null.
    Restart(Value),
    Terminate,
    Disconnect,
    Cancel(Option<i64>),
    /// Replaces those of one file, or with no file those on functions.
    SetBreakpoints {
        file: Option<String>,
        breakpoints: Vec<Result<Breakpoint>>,
    },
    SetExceptionBreakpoints,
    Threads,
    Ranks(RankRequest),
}

/// The requests that need a job whose ranks have their gdbs.
#[derive(Clone, Debug, PartialEq)]
pub enum RankRequest {
    Resume {
        thread: i64,
        motion: Motion,
        alone: bool,
    },
    Pause,
    StackTrace {
        thread: i64,
        start: usize,
        count: usize,
    },
    ExceptionInfo(i64),
    Scopes(i64),
    Variables {
        reference: i64,
        page: Page,
    },
    Evaluate {
        expression: String,
        frame: Option<i64>,
    },
    SetVariable {
        reference: i64,
        name: String,
        value: String,
    },
    SetExpression {
        expression: String,
        frame: Option<i64>,
        value: String,
    },
    /// What the user typed in the editor's debug console.
    Console {
        text: String,
        frame: Option<i64>,
    },
    /// The text up to the cursor.
    Completions(String),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Motion {
    Continue,
    Next,
    StepIn,
    StepOut,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Page {
    pub start: usize,
    /// 0 is all of them.
    pub count: usize,
    /// Whether only an array's elements are wanted, or only everything else.
    pub indexed: Option<bool>,
}

impl Request {
    pub fn read(message: &Value, editor: Editor) -> Result<Self> {
        let (Some("request"), Some(command), true) =
            (message["type"].as_str(), message["command"].as_str(), message["seq"].is_i64())
        else {
            return Err(Error::Malformed("it needs a \"seq\", the \"type\" request, and a \"command\"".into()));
        };
        let arguments = Arguments(&message["arguments"]);
        Ok(match command {
            "initialize" => Self::Initialize(Editor::read(arguments)?),
            "launch" => Self::Start(Target::launch(arguments)?),
            "attach" => Self::Start(Target::attach(arguments)?),
            "configurationDone" => Self::ConfigurationDone,
            "restart" => Self::Restart(arguments.or_default("arguments")?),
            "terminate" => Self::Terminate,
            "disconnect" => Self::Disconnect,
            "cancel" => Self::Cancel(arguments.optional("requestId")?),
            "setBreakpoints" => {
                let path = text(Arguments(&arguments.0["source"]), "path")?;
                let breakpoints = breakpoints(arguments, |fields| {
                    let line = fields.required::<u32>("line")?.saturating_add(editor.line_shift);
                    Ok(Location::Line { path: path.clone(), line })
                })?;
                Self::SetBreakpoints { file: Some(path), breakpoints }
            }
            "setFunctionBreakpoints" => {
                let breakpoints = breakpoints(arguments, |fields| Ok(Location::Function(text(fields, "name")?)))?;
                Self::SetBreakpoints { file: None, breakpoints }
            }
            "setExceptionBreakpoints" => Self::SetExceptionBreakpoints,
            "threads" => Self::Threads,
            "source" => return Err(Error::NoSource),
            _ => Self::Ranks(RankRequest::read(command, arguments, editor)?),
        })
    }
}

impl RankRequest {
    fn read(command: &str, arguments: Arguments, editor: Editor) -> Result<Self> {
        let resume = |motion| -> Result<Self> {
            Ok(Self::Resume {
                thread: arguments.required("threadId")?,
                motion,
                alone: arguments.or_default("singleThread")?,
            })
        };
        let count = |field| arguments.or_default::<u32>(field).map(|count| count as usize);
        let frame = || arguments.optional("frameId");
        Ok(match command {
            "continue" => resume(Motion::Continue)?,
            "next" => resume(Motion::Next)?,
            "stepIn" => resume(Motion::StepIn)?,
            "stepOut" => resume(Motion::StepOut)?,
            "pause" => Self::Pause,
            "stackTrace" => Self::StackTrace {
                thread: arguments.required("threadId")?,
                start: count("startFrame")?,
                count: count("levels")?,
            },
            "exceptionInfo" => Self::ExceptionInfo(arguments.required("threadId")?),
            "scopes" => Self::Scopes(arguments.required("frameId")?),
            "variables" => {
                let indexed = arguments.optional::<&str>("filter")?.map(|filter| filter == "indexed");
                let page = Page { start: count("start")?, count: count("count")?, indexed };
                Self::Variables { reference: arguments.required("variablesReference")?, page }
            }
            "evaluate" if arguments.0["context"] == "repl" => {
                Self::Console { text: arguments.required("expression")?, frame: frame()? }
            }
            "evaluate" => Self::Evaluate { expression: text(arguments, "expression")?, frame: frame()? },
            "setVariable" => Self::SetVariable {
                reference: arguments.required("variablesReference")?,
                name: text(arguments, "name")?,
                value: text(arguments, "value")?,
            },
            "setExpression" => Self::SetExpression {
                expression: text(arguments, "expression")?,
                frame: frame()?,
                value: text(arguments, "value")?,
            },
            "completions" => {
                let typed = (count("column")? + editor.column_shift as usize).saturating_sub(1);
                Self::Completions(arguments.required::<&str>("text")?.chars().take(typed.min(MAX_TEXT)).collect())
            }
            _ => return Err(Error::UnknownRequest(command.chars().take(80).collect())),
        })
    }
}

impl Editor {
    fn read(arguments: Arguments) -> Result<Self> {
        if arguments.optional::<&str>("pathFormat")?.is_some_and(|format| format != "path") {
            return Err(wrong("pathFormat", "rankrun takes only plain paths"));
        }
        let shift = |field| arguments.optional(field).map(|from_one| u32::from(from_one == Some(false)));
        Ok(Self {
            line_shift: shift("linesStartAt1")?,
            column_shift: shift("columnsStartAt1")?,
            can_invalidate: arguments.or_default("supportsInvalidatedEvent")?,
        })
    }
}

fn text(arguments: Arguments, field: &'static str) -> Result<String> {
    match arguments.required::<String>(field)? {
        text if text.trim().is_empty() => Err(Error::Missing(field)),
        text if text.len() > MAX_TEXT => Err(wrong(field, format!("it may have at most {MAX_TEXT} bytes"))),
        text => Ok(text),
    }
}

/// An editor sends an empty string for a condition or a message that the user has cleared.
fn optional_text(arguments: Arguments, field: &'static str) -> Result<Option<String>> {
    match text(arguments, field) {
        Err(Error::Missing(_)) => Ok(None),
        result => result.map(Some),
    }
}

/// A fault in one breakpoint leaves the others alone.
fn breakpoints(
    arguments: Arguments,
    location: impl Fn(Arguments) -> Result<Location>,
) -> Result<Vec<Result<Breakpoint>>> {
    let all: Vec<Value> = arguments.or_default("breakpoints")?;
    if all.len() > MAX_BREAKPOINTS {
        return Err(wrong("breakpoints", format!("a file may have at most {MAX_BREAKPOINTS}")));
    }
    let read = |fields| {
        Ok(Breakpoint {
            location: location(fields)?,
            condition: optional_text(fields, "condition")?,
            ignored_hits: optional_text(fields, "hitCondition")?.map_or(Ok(0), |text| ignored_hits(&text))?,
            message: optional_text(fields, "logMessage")?.map(|text| message_parts(&text)),
        })
    };
    Ok(all.iter().map(Arguments).map(read).collect())
}

fn ignored_hits(condition: &str) -> Result<u32> {
    let condition = condition.trim();
    let number = condition.strip_prefix(">=").or(condition.strip_prefix('>')).unwrap_or(condition);
    let is_strict = condition.starts_with('>') && !condition.starts_with(">=");
    match number.trim().parse::<u32>() {
        Ok(number @ ..=0x7fff_ffff) => Ok(if is_strict { number } else { number.saturating_sub(1) }),
        _ => Err(wrong("hitCondition", "give the first hit to stop at, as in 100, >= 100 or > 99")),
    }
}

/// Cuts `step {i} of {n}` into text and expressions.
fn message_parts(mut message: &str) -> Vec<MessagePart> {
    let mut parts = Vec::new();
    while let Some((before, after)) = message.split_once('{')
        && let Some((expression, rest)) = after.split_once('}')
    {
        parts.push(MessagePart::Text(before.into()));
        parts.push(match expression.trim() {
            "" => MessagePart::Text(format!("{{{expression}}}")),
            expression => MessagePart::Expression(expression.into()),
        });
        message = rest;
    }
    parts.push(MessagePart::Text(message.into()));
    parts.retain(|part| *part != MessagePart::Text(String::new()));
    parts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_message_has_its_expressions_in_braces() {
        let (text, expression) = (|it: &str| MessagePart::Text(it.into()), MessagePart::Expression("a[i]".into()));
        assert_eq!(message_parts("{ a[i] } is {} {b"), [expression, text(" is "), text("{}"), text(" {b")]);
    }

    #[test]
    fn a_hit_condition_names_the_first_hit() {
        assert_eq!(["3", ">= 3", ">2", "0"].map(ignored_hits), [Ok(2), Ok(2), Ok(2), Ok(0)]);
        assert!(["%2", "== 3", "-1", "4000000000"].iter().all(|text| ignored_hits(text).is_err()));
    }
}

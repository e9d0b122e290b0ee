//! Questions for the gdb of one rank whose answers are values and not text, and how each is said in GDB/MI.

use rankrun_protocol::debug::Region;
use rankrun_protocol::script::Script;

use super::breakpoint::{Breakpoint, Placed};
use super::mi::{self, Value};
use super::stack::{MAX_FRAMES, Stack};

/// The name of the one variable object that a query makes. Each query deletes it again, so none goes stale.
const OBJECT: &str = "rankrun";

/// The result of one MI command, or its error message.
pub(super) type Outcome = Result<Value, String>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FrameId {
    pub thread: u32,
    /// An index into the thread's [`Stack`].
    pub level: usize,
}

/// The way to a value: an expression, and then from member to member. The elements of a C++ container have no
/// expression that gdb could evaluate without calling the program.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ValuePath {
    pub root: String,
    /// Each member's position in its parent, and gdb's name for its variable object.
    members: Vec<(usize, String)>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Query {
    /// Answered with [`Answer::Threads`].
    Threads,
    /// Answered with [`Answer::Stacks`], for those of the threads that have one.
    Stacks(Vec<u32>),
    /// Answered with [`Answer::Names`].
    Locals(FrameId),
    /// Answered with [`Answer::Variables`], one for each expression. It reads no array or structure.
    Describe(FrameId, Vec<String>),
    /// Answered with [`Answer::Texts`], one for each expression.
    Print(FrameId, Vec<String>),
    /// Answered with [`Answer::Variables`]. gdb makes an object for every element of an array, whatever the range.
    Members { frame: FrameId, path: ValuePath, start: usize, count: usize },
    /// Answered with [`Answer::Texts`], which holds the new value.
    Assign { frame: FrameId, path: ValuePath, value: String },
    /// Answered with [`Answer::Done`] if gdb has a command of this name.
    Help(String),
    /// Removes breakpoints by gdb's numbers, and adds others under the caller's. Answered with [`Answer::Placed`].
    Breakpoints { remove: Vec<u32>, add: Vec<(u32, Breakpoint)> },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    Threads(Vec<u32>),
    Stacks(Vec<ThreadStack>),
    Names(Vec<String>),
    Variables(Vec<Option<Variable>>),
    /// Values as gdb prints them, or its error messages.
    Texts(Vec<Result<String, String>>),
    Placed(Vec<Result<Placed, String>>),
    Done,
    Failed(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ThreadStack {
    pub thread: u32,
    pub stack: Stack,
    /// The full path of each frame's source.
    pub paths: Vec<Option<String>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Variable {
    pub name: String,
    pub path: ValuePath,
    /// An array has only its length here, and a structure has `{...}`.
    pub value: String,
    /// C++'s `public` and `private` come as members without a type.
    pub type_name: Option<String>,
    pub shape: Shape,
    /// Known only for the root of a path.
    pub is_fortran: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Shape {
    Scalar,
    /// The length is that of the outermost dimension.
    Array(usize),
    /// A structure, or a pointer.
    Record,
    /// One of gdb's pretty printers gives the members, and does not tell their number.
    Container,
    /// The same, with keys and values in turns.
    Map,
}

impl ValuePath {
    pub fn of(expression: &str) -> Self {
        Self { root: expression.into(), members: Vec::new() }
    }

    /// The commands that make the value's variable object, and that object's quoted name.
    fn walk(&self, frame: FrameId) -> (Vec<String>, String) {
        let mut commands = vec!["-enable-pretty-printing".into(), create(frame, &self.root)];
        let mut object = mi::quoted(OBJECT);
        for (position, member) in &self.members {
            commands.push(format!("-var-list-children {object} {position} {}", position + 1));
            object = mi::quoted(member);
        }
        (commands, object)
    }
}

impl Query {
    pub(super) fn frame_mut(&mut self) -> Option<&mut FrameId> {
        match self {
            Query::Locals(frame) | Query::Describe(frame, _) | Query::Print(frame, _) => Some(frame),
            Query::Members { frame, .. } | Query::Assign { frame, .. } => Some(frame),
            Query::Threads | Query::Stacks(_) | Query::Help(_) | Query::Breakpoints { .. } => None,
        }
    }

    /// Each of these gives exactly one result.
    pub(super) fn commands(&self) -> Vec<String> {
        let delete = format!("-var-delete {OBJECT}");
        match self {
            Query::Threads => vec!["-thread-list-ids".into()],
            Query::Stacks(threads) => {
                threads.iter().map(|id| format!("-stack-list-frames --thread {id} 0 {}", MAX_FRAMES - 1)).collect()
            }
            Query::Locals(frame) => vec![format!("-stack-list-variables {} --no-values", frame.options())],
            Query::Describe(frame, expressions) => {
                let mut commands = vec!["-enable-pretty-printing".into()];
                for expression in expressions {
                    commands.extend([create(*frame, expression), format!("-var-info-expression {OBJECT}")]);
                    commands.push(delete.clone());
                }
                commands
            }
            Query::Print(frame, expressions) => {
                let print =
                    |text: &String| format!("-data-evaluate-expression {} {}", frame.options(), mi::quoted(text));
                expressions.iter().map(print).collect()
            }
            Query::Members { frame, path, start, count } => {
                let (mut commands, object) = path.walk(*frame);
                commands
                    .extend([format!("-var-list-children --all-values {object} {start} {}", start + count), delete]);
                commands
            }
            Query::Assign { frame, path, value } => {
                let (mut commands, object) = path.walk(*frame);
                commands.extend([format!("-var-assign {} {object} {}", frame.options(), mi::quoted(value)), delete]);
                commands
            }
            Query::Help(word) => vec![mi::console(&format!("help {word}")).trim_end().into()],
            Query::Breakpoints { remove, add } => {
                let removals = remove.iter().map(|number| format!("-break-delete {number}"));
                removals.chain(add.iter().map(|(_, breakpoint)| breakpoint.insertion())).collect()
            }
        }
    }

    /// `outcomes` may start with those of other commands that went ahead of the query's own.
    pub(super) fn answer(&self, outcomes: &[Outcome], regions: &[Region]) -> Answer {
        let Some(first) = outcomes.len().checked_sub(self.commands().len()) else {
            return Answer::Failed("gdb was interrupted".into());
        };
        self.read(&outcomes[first..], regions).unwrap_or_else(Answer::Failed)
    }

    fn read(&self, outcomes: &[Outcome], regions: &[Region]) -> Result<Answer, String> {
        // After a walk, the last command but one does the work, and the last deletes the object.
        let after_walk = || outcomes[outcomes.len() - 2].as_ref();
        let value = |fields: &Value| fields.text_of("value").unwrap_or_default().to_owned();
        Ok(match self {
            Query::Threads => {
                let fields = outcomes[0].as_ref()?;
                let mut all: Vec<u32> = fields.field("thread-ids").items().filter_map(Value::number).collect();
                all.sort_unstable();
                Answer::Threads(all)
            }
            Query::Stacks(threads) => {
                let listed = threads.iter().zip(outcomes).filter_map(|(&id, it)| Some((id, it.as_ref().ok()?)));
                Answer::Stacks(listed.map(|(thread, fields)| ThreadStack::read(thread, fields, regions)).collect())
            }
            Query::Locals(_) => {
                let names = outcomes[0].as_ref()?.field("variables").items().filter_map(|item| item.text_of("name"));
                Answer::Names(names.map(String::from).collect())
            }
            Query::Describe(_, expressions) => {
                let described = expressions.iter().zip(outcomes[1..].chunks(3)).map(|(expression, outcomes)| {
                    let mut variable =
                        Variable::read(expression, ValuePath::of(expression), outcomes[0].as_ref().ok()?);
                    variable.is_fortran = outcomes[1].as_ref().is_ok_and(|it| it.text_of("lang") == Some("Fortran"));
                    Some(variable)
                });
                Answer::Variables(described.collect())
            }
            Query::Print(..) => {
                Answer::Texts(outcomes.iter().map(|it| it.as_ref().map(value).map_err(String::clone)).collect())
            }
            Query::Members { path, start, .. } => {
                let members = (*start..).zip(after_walk()?.field("children").items()).map(|(position, fields)| {
                    let mut path = path.clone();
                    path.members.push((position, fields.text_of("name")?.into()));
                    Some(Variable::read(fields.text_of("exp")?, path, fields))
                });
                Answer::Variables(members.collect())
            }
            Query::Assign { .. } => Answer::Texts(vec![Ok(value(after_walk()?))]),
            Query::Help(_) => outcomes[0].as_ref().map(|_| Answer::Done)?,
            Query::Breakpoints { remove, .. } => {
                let placed = |outcome: &Outcome| Ok(Placed::read(outcome.as_ref()?.field("bkpt")));
                Answer::Placed(outcomes[remove.len()..].iter().map(placed).collect())
            }
        })
    }
}

impl FrameId {
    fn options(self) -> String {
        format!("--thread {} --frame {}", self.thread, self.level)
    }
}

impl ThreadStack {
    fn read(thread: u32, fields: &Value, regions: &[Region]) -> Self {
        let paths = fields.field("stack").items().map(|frame| frame.text_of("fullname").map(String::from));
        Self { thread, stack: Stack::read(fields, regions), paths: paths.collect() }
    }

    pub(super) fn insert_script(&mut self, script: Script) {
        let path = |path: &String| path.starts_with('/').then(|| path.clone());
        let paths: Vec<_> = script.frames.iter().map(|frame| path(&frame.path)).collect();
        if let Some(replaced) = self.stack.insert_script(script) {
            self.paths.splice(replaced, paths);
        }
    }
}

impl Variable {
    fn read(name: &str, path: ValuePath, fields: &Value) -> Self {
        let value = fields.text_of("value").unwrap_or_default();
        let members: usize = fields.field("numchild").number().unwrap_or(0);
        let shape = match (fields.text_of("dynamic"), fields.text_of("displayhint")) {
            (Some(_), Some("map")) => Shape::Map,
            // A printer with members leaves the value to them. Only a root says whether there are any.
            (Some(_), _) if value == "{...}" || fields.text_of("has_more") == Some("1") => Shape::Container,
            _ if value == format!("[{members}]") => Shape::Array(members),
            _ if members > 0 => Shape::Record,
            _ => Shape::Scalar,
        };
        let type_name = fields.text_of("type").map(String::from);
        Self { name: name.into(), path, value: value.into(), type_name, shape, is_fortran: false }
    }
}

fn create(frame: FrameId, expression: &str) -> String {
    format!("-var-create {} {OBJECT} * {}", frame.options(), mi::quoted(expression))
}

//! The Python frames of a stopped thread with their variables, as a debugger shows them.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Script {
    /// Innermost first.
    pub frames: Vec<ScriptFrame>,
    /// The global variables of each module that has a frame.
    pub modules: Vec<Vec<Variable>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ScriptFrame {
    pub function: String,
    /// Absolute, unless the code came from no file.
    pub path: String,
    pub line: u32,
    /// The text of that line, if the file could be read.
    pub text: Option<String>,
    /// With the arguments. A module's own code has none, since its variables are global.
    pub locals: Vec<Variable>,
    /// An index into [`Script::modules`].
    pub module: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Variable {
    pub name: String,
    pub value: Value,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Value {
    None,
    Bool(bool),
    Int(i128),
    Float(Float),
    Complex(Float, Float),
    Text(Prefix<char>),
    Bytes(Prefix<u8>),
    List(Prefix<Value>),
    Tuple(Prefix<Value>),
    Dict(Prefix<(Value, Value)>),
    /// NumPy's. The items are in the order of their indices, the last index changing fastest.
    Array {
        dtype: String,
        shape: Vec<u64>,
        items: Prefix<Value>,
    },
    /// Anything else is known only by its class.
    Object(String),
}

/// The first items of a collection that has `length` in all.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Prefix<T> {
    pub items: Vec<T>,
    pub length: u64,
}

/// A number as its bits, so that a NaN equals itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Float {
    Single(u32),
    Double(u64),
}

impl Script {
    /// The variables that Python's `locals()` would list.
    pub fn locals<'a>(&'a self, frame: &'a ScriptFrame) -> &'a [Variable] {
        if frame.function == "<module>" && frame.locals.is_empty() { self.globals(frame) } else { &frame.locals }
    }

    pub fn globals(&self, frame: &ScriptFrame) -> &[Variable] {
        self.modules.get(frame.module).map_or(&[], Vec::as_slice)
    }
}

impl<T> Prefix<T> {
    pub fn is_whole(&self) -> bool {
        self.items.len() as u64 == self.length
    }
}

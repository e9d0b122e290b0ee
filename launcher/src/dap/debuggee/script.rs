//! The values in a frame of a Python script. The rank's node has read them with the stack, so gdb is not asked.

use rankrun_protocol::script::{Script, ScriptFrame, Value};

use super::Debuggee;
use super::frames::Place;
use super::values::Item;
use crate::dap::error::Result;
use crate::debugger::{Shape, ValuePath, Variable};
use crate::render::debugger::script as wording;

pub(super) struct ScriptScope<'a> {
    script: &'a Script,
    frame: &'a ScriptFrame,
}

impl Debuggee {
    /// `None` for a frame of compiled code.
    pub(super) fn script_scope(&self, place: Place) -> Result<Option<ScriptScope<'_>>> {
        let stack = &self.stack(place.process, place.frame.thread)?.stack;
        let found = stack.script().zip(stack.script_frame(place.frame.level));
        Ok(found.map(|(script, frame)| ScriptScope { script, frame }))
    }
}

impl ScriptScope<'_> {
    pub fn names(&self) -> Vec<String> {
        self.script.locals(self.frame).iter().map(|variable| variable.name.clone()).collect()
    }

    pub fn item(&self, expression: String) -> Item {
        match self.look_up(&expression) {
            Ok(value) => item(expression.clone(), value, Some(expression)),
            Err(why) => Item::unreadable(expression, why),
        }
    }

    pub fn members(&self, parent: &Item, start: usize, count: usize) -> Vec<Item> {
        let Some((parent, Ok(value))) = parent.expression().map(|it| (it, self.look_up(it))) else { return Vec::new() };
        let member = |(subscript, value): (String, &Value)| {
            // A dictionary's key may be one that cannot be typed, such as a tuple.
            let expression = Some(format!("{parent}{subscript}")).filter(|it| self.look_up(it) == Ok(value));
            item(subscript, value, expression)
        };
        wording::members(value).into_iter().skip(start).take(count).map(member).collect()
    }

    fn look_up(&self, expression: &str) -> std::result::Result<&Value, String> {
        let found = crate::debugger::script::evaluate(self.script, self.frame, expression.trim());
        let found = found.ok_or_else(|| wording::no_such_variable(expression))?;
        found.map_err(|why| wording::answer(&why).trim_end().into())
    }
}

fn item(name: String, value: &Value, expression: Option<String>) -> Item {
    let shape = match value {
        _ if expression.is_none() => Shape::Scalar,
        Value::Dict(entries) if !entries.items.is_empty() => Shape::Record,
        Value::List(all) | Value::Tuple(all) | Value::Array { items: all, .. } if !all.items.is_empty() => {
            Shape::Array(all.items.len())
        }
        _ => Shape::Scalar,
    };
    let (path, type_name) = (ValuePath::of(expression.as_ref().unwrap_or(&name)), Some(wording::class(value)));
    let variable = Variable { name, path, value: wording::value(value), type_name, shape, is_fortran: false };
    Item::of(&variable, expression, false)
}

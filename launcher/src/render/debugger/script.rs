//! A Python frame and its values, which are written as Python would write them.

use rankrun_protocol::script::{Float, Prefix, ScriptFrame, Value};

use crate::debugger::ScriptAnswer;

/// Whole lines, or nothing.
pub fn answer(answer: &ScriptAnswer) -> String {
    let line = match answer {
        ScriptAnswer::Line(frame) => return source_line(frame),
        ScriptAnswer::Frame(index, frame) => {
            let file = frame.path.rsplit('/').next().unwrap_or_default();
            let place = harmless(&format!("{} ({file}:{})", frame.function, frame.line));
            return format!("#{index}  {place}\n{}", source_line(frame));
        }
        ScriptAnswer::Value(found) => value(found),
        ScriptAnswer::Variables(variables) if variables.is_empty() => "no variables".into(),
        ScriptAnswer::Variables(variables) => {
            return variables.iter().map(|it| format!("{} = {}\n", harmless(&it.name), value(&it.value))).collect();
        }
        ScriptAnswer::NotEvaluated => {
            "Python is not run here: give a variable and its subscripts, as in rows[2]['x']".into()
        }
        ScriptAnswer::NoSuchItem => "no such item among the first ones, which are all that is read".into(),
        ScriptAnswer::NoSuchFrame => "there is no such frame".into(),
        ScriptAnswer::CannotStep => {
            "gdb cannot step through Python; break in an MPI call or a C function, and continue".into()
        }
    };
    line + "\n"
}

pub fn value(shown: &Value) -> String {
    match shown {
        Value::None => "None".into(),
        Value::Bool(true) => "True".into(),
        Value::Bool(false) => "False".into(),
        Value::Int(number) => number.to_string(),
        Value::Float(number) => float(*number),
        Value::Complex(real, imaginary) => format!("({}+{}j)", float(*real), float(*imaginary)).replace("+-", "-"),
        Value::Text(text) => {
            let escaped = String::from_iter(&text.items).escape_debug().to_string().replace("\\\"", "\"");
            format!("'{escaped}'{}", rest(text, ""))
        }
        Value::Bytes(bytes) => format!("b'{}'{}", bytes.items.escape_ascii(), rest(bytes, "")),
        Value::List(all) => format!("[{}]", items(all, value)),
        Value::Tuple(all) => format!("({}{})", items(all, value), if all.length == 1 { "," } else { "" }),
        Value::Dict(all) => format!("{{{}}}", items(all, |(key, item)| format!("{}: {}", value(key), value(item)))),
        Value::Array { dtype, shape, items: all } => {
            let shape: Vec<_> = shape.iter().map(u64::to_string).collect();
            format!("array([{}], shape={}, dtype={})", items(all, value), shape.join("x"), harmless(dtype))
        }
        Value::Object(class) => format!("<{}>", harmless(class)),
    }
}

pub fn class(shown: &Value) -> String {
    match shown {
        Value::None => "NoneType",
        Value::Bool(_) => "bool",
        Value::Int(_) => "int",
        Value::Float(_) => "float",
        Value::Complex(..) => "complex",
        Value::Text(_) => "str",
        Value::Bytes(_) => "bytes",
        Value::List(_) => "list",
        Value::Tuple(_) => "tuple",
        Value::Dict(_) => "dict",
        Value::Array { .. } => "ndarray",
        Value::Object(class) => return harmless(class),
    }
    .into()
}

/// The items that have been read, each under its subscript, such as `[1, 0]` or `['name']`.
pub fn members(collection: &Value) -> Vec<(String, &Value)> {
    let (shape, all) = match collection {
        Value::Dict(all) => return all.items.iter().map(|(key, item)| (format!("[{}]", value(key)), item)).collect(),
        Value::List(all) | Value::Tuple(all) => (std::slice::from_ref(&all.length), all),
        Value::Array { shape, items, .. } => (&shape[..], items),
        _ => return Vec::new(),
    };
    let subscript = |mut position: u64| {
        let mut indices = Vec::new();
        for &extent in shape.iter().rev() {
            indices.insert(0, (position % extent.max(1)).to_string());
            position /= extent.max(1);
        }
        format!("[{}]", indices.join(", "))
    };
    (0..).map(subscript).zip(&all.items).collect()
}

pub fn no_such_variable(expression: &str) -> String {
    format!("{} begins with no variable of the script", harmless(expression))
}

fn items<T>(all: &Prefix<T>, show: impl Fn(&T) -> String) -> String {
    let shown: Vec<_> = all.items.iter().map(show).collect();
    shown.join(", ") + &rest(all, if shown.is_empty() { "" } else { ", " })
}

fn rest<T>(all: &Prefix<T>, separator: &str) -> String {
    if all.is_whole() { String::new() } else { format!("{separator}... {} in all", all.length) }
}

fn float(number: Float) -> String {
    match number {
        Float::Single(bits) => format!("{:?}", f32::from_bits(bits)),
        Float::Double(bits) => format!("{:?}", f64::from_bits(bits)),
    }
    .to_lowercase()
}

fn source_line(frame: &ScriptFrame) -> String {
    frame.text.as_ref().map(|text| format!("{}\t{}\n", frame.line, harmless(text))).unwrap_or_default()
}

/// A script's names and lines must not command the terminal.
fn harmless(text: &str) -> String {
    text.replace(|it: char| it.is_control() && it != '\t', "\u{fffd}")
}

//! The commands that gdb cannot answer in a Python frame, and their answers from what the rank's node has read.

use rankrun_protocol::script::{Script, ScriptFrame, Value, Variable};

#[derive(Clone, Debug, PartialEq)]
pub enum ScriptAnswer {
    /// The user has selected the frame with this index.
    Frame(usize, ScriptFrame),
    /// The rank has stopped in this frame, so its line of source is wanted.
    Line(ScriptFrame),
    Value(Value),
    Variables(Vec<Variable>),
    /// The expression begins with a variable of the script, but is more than that and its subscripts.
    NotEvaluated,
    /// The item is not there, or is beyond those that were read.
    NoSuchItem,
    NoSuchFrame,
    CannotStep,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScriptCommand<'a> {
    /// `up`, `down` and a bare `frame`.
    Move(isize),
    Frame(usize),
    Print(&'a str),
    /// gdb's `output`, whose answers are never summed up.
    Output(&'a str),
    Locals,
    Thread(u32),
}

impl<'a> ScriptCommand<'a> {
    pub fn parse(line: &'a str) -> Option<Self> {
        let (word, rest) = line.split_once(' ').map_or((line, ""), |(word, rest)| (word, rest.trim()));
        let count = || if rest.is_empty() { Some(1) } else { rest.parse::<i32>().ok().map(|count| count as isize) };
        let is = |word: &str, name: &str, shortest| word.len() >= shortest && name.starts_with(word);
        Some(match word {
            "up" => Self::Move(count()?),
            _ if is(word, "down", 3) => Self::Move(-count()?),
            _ if is(word, "frame", 1) && rest.is_empty() => Self::Move(0),
            _ if is(word, "frame", 1) => Self::Frame(rest.parse().ok()?),
            "p" | "print" | "inspect" => Self::Print(rest),
            _ if is(word, "output", 2) => Self::Output(rest),
            _ if is(word, "info", 1) && (is(rest, "locals", 2) || is(rest, "args", 2)) => Self::Locals,
            _ if is(word, "thread", 1) => Self::Thread(rest.parse().ok()?),
            _ => return None,
        })
    }
}

/// Finds the likes of `rows[3]['name']`. `None` if the expression starts with none of the script's variables, so that
/// it may be meant for gdb.
pub fn evaluate<'a>(
    script: &'a Script,
    frame: &'a ScriptFrame,
    expression: &str,
) -> Option<Result<&'a Value, ScriptAnswer>> {
    let end = expression.find(|it: char| !it.is_alphanumeric() && it != '_').unwrap_or(expression.len());
    let (name, subscripts) = expression.split_at(end);
    let variable = frame.locals.iter().chain(script.globals(frame)).find(|variable| variable.name == name)?;
    Some(follow(&variable.value, subscripts))
}

fn follow<'a>(value: &'a Value, subscripts: &str) -> Result<&'a Value, ScriptAnswer> {
    if subscripts.is_empty() {
        return Ok(value);
    }
    let (key, rest) =
        subscripts.strip_prefix('[').and_then(|it| it.split_once(']')).ok_or(ScriptAnswer::NotEvaluated)?;
    let key = key.trim();
    let quoted = ['\'', '"'].into_iter().find_map(|quote| key.strip_prefix(quote)?.strip_suffix(quote));
    let indices: Result<Vec<i64>, _> = key.split(',').map(|index| index.trim().parse()).collect();
    let item = match (value, quoted, indices.as_deref()) {
        (Value::Dict(entries), Some(wanted), _) => {
            let is_wanted = |key: &Value| matches!(key, Value::Text(text) if text.is_whole() && text.items.iter().copied().eq(wanted.chars()));
            entries.items.iter().find(|(key, _)| is_wanted(key)).map(|(_, value)| value)
        }
        (Value::Dict(entries), _, Ok(&[wanted])) => {
            entries.items.iter().find(|(key, _)| *key == Value::Int(wanted.into())).map(|(_, value)| value)
        }
        (Value::List(all) | Value::Tuple(all), _, Ok(indices @ [_])) => {
            position(indices, &[all.length]).and_then(|at| all.items.get(at))
        }
        (Value::Array { shape, items, .. }, _, Ok(indices)) if indices.len() == shape.len() => {
            position(indices, shape).and_then(|at| items.items.get(at))
        }
        _ => return Err(ScriptAnswer::NotEvaluated),
    };
    follow(item.ok_or(ScriptAnswer::NoSuchItem)?, rest)
}

/// A negative index counts from the end.
fn position(indices: &[i64], shape: &[u64]) -> Option<usize> {
    let mut position = 0u64;
    for (&index, &extent) in indices.iter().zip(shape) {
        let index = if index < 0 { extent.checked_add_signed(index)? } else { index.cast_unsigned() };
        position = position.checked_mul(extent)?.checked_add(Some(index).filter(|&index| index < extent)?)?;
    }
    position.try_into().ok()
}

#[cfg(test)]
mod tests {
    use rankrun_protocol::script::Prefix;

    use super::*;

    /// The first 5 items of a 2 by 3 array, under the key `grid`.
    fn sample() -> Value {
        let items = Prefix { items: (0..5).map(Value::Int).collect(), length: 6 };
        let key = Value::Text(Prefix { items: "grid".chars().collect(), length: 4 });
        Value::Dict(Prefix {
            items: vec![(key, Value::Array { dtype: "int64".into(), shape: vec![2, 3], items })],
            length: 1,
        })
    }

    #[test]
    fn subscripts_mean_what_they_do_in_python_or_are_refused() {
        for (subscripts, expected) in [
            ("['grid'][1, 0]", Ok(Value::Int(3))),
            ("[\"grid\"][-1,-2]", Ok(Value::Int(4))),
            ("['grid'][1,2]", Err(ScriptAnswer::NoSuchItem)),
            ("['grid'][0,3]", Err(ScriptAnswer::NoSuchItem)),
            ("['gri']", Err(ScriptAnswer::NoSuchItem)),
            ("['grid'][1]", Err(ScriptAnswer::NotEvaluated)),
            ("['grid'][0,0] + 1", Err(ScriptAnswer::NotEvaluated)),
            (".keys()", Err(ScriptAnswer::NotEvaluated)),
        ] {
            assert_eq!(follow(&sample(), subscripts).cloned(), expected, "{subscripts}");
        }
    }

    #[test]
    fn fuzz_script_commands() {
        rankrun_fuzz::run(
            ["p ['grid'][1,-2]", "down -3", "frame 2", "info locals"],
            |input| match ScriptCommand::parse(&input.text()) {
                Some(ScriptCommand::Print(subscripts)) => format!("{:?}", follow(&sample(), subscripts)),
                other => format!("{other:?}"),
            },
        );
    }
}

//! GDB/MI: gdb's output as records, and commands in the form that gdb reads.

/// Longer lines are cut short, and then no longer parse.
const MAX_LINE: usize = 4 << 20;
const MAX_DEPTH: usize = 32;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Record {
    /// `^done` and its kin: the end of a command, with the number that the command was given.
    Result { token: Option<u64>, class: String, fields: Value },
    /// `*stopped`, `=library-loaded` and other news.
    News { class: String, fields: Value },
    /// What gdb would have shown on a terminal, or a line from a program that it ran.
    Text(String),
}

/// Tuples and lists are alike: items, which may have names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    Text(String),
    Items(Vec<(String, Value)>),
}

static NOTHING: Value = Value::Items(Vec::new());

impl Value {
    /// A missing field is an empty one.
    pub fn field(&self, name: &str) -> &Value {
        self.pairs().iter().find(|(key, _)| key == name).map_or(&NOTHING, |(_, value)| value)
    }

    pub fn text_of(&self, name: &str) -> Option<&str> {
        self.field(name).text()
    }

    pub fn text(&self) -> Option<&str> {
        match self {
            Value::Text(text) => Some(text),
            Value::Items(_) => None,
        }
    }

    pub fn number<T: std::str::FromStr>(&self) -> Option<T> {
        self.text()?.parse().ok()
    }

    pub fn items(&self) -> impl Iterator<Item = &Value> {
        self.pairs().iter().map(|(_, value)| value)
    }

    fn pairs(&self) -> &[(String, Value)] {
        match self {
            Value::Text(_) => &[],
            Value::Items(items) => items,
        }
    }
}

impl Default for Value {
    fn default() -> Self {
        NOTHING.clone()
    }
}

#[derive(Default)]
pub struct Decoder {
    line: Vec<u8>,
}

impl Decoder {
    pub fn feed(&mut self, bytes: &[u8]) -> Vec<Record> {
        let mut records = Vec::new();
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.line.extend_from_slice(&piece[..piece.len().min(MAX_LINE - self.line.len())]);
            if piece.ends_with(b"\n") {
                let line = std::mem::take(&mut self.line);
                if line.trim_ascii_end() != b"(gdb)" {
                    let parsed = Parser(line.trim_ascii_end()).record();
                    records.push(parsed.unwrap_or_else(|| Record::Text(String::from_utf8_lossy(&line).into())));
                }
            }
        }
        records
    }
}

/// The line that runs `command` as if it had been typed at gdb's own prompt.
pub fn console(command: &str) -> String {
    format!("-interpreter-exec console {}\n", quoted(command))
}

pub fn quoted(text: &str) -> String {
    let escaped = text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n").replace('\r', r"\r");
    format!("\"{}\"", escaped.replace('\0', ""))
}

struct Parser<'a>(&'a [u8]);

impl Parser<'_> {
    fn record(mut self) -> Option<Record> {
        let token = self.word(|byte| byte.is_ascii_digit()).parse().ok();
        let record = match self.next()? {
            b'~' | b'@' | b'&' => Record::Text(self.string()?),
            kind @ (b'^' | b'*' | b'=' | b'+') => {
                let class = Some(self.name()).filter(|class| !class.is_empty())?;
                let fields = if self.eat(b',') { self.items(0)? } else { Value::default() };
                if kind == b'^' { Record::Result { token, class, fields } } else { Record::News { class, fields } }
            }
            _ => return None,
        };
        self.0.is_empty().then_some(record)
    }

    fn items(&mut self, depth: usize) -> Option<Value> {
        let mut items = Vec::new();
        loop {
            let name = self.name();
            if !name.is_empty() && !self.eat(b'=') {
                return None;
            }
            items.push((name, self.value(depth)?));
            if !self.eat(b',') {
                return Some(Value::Items(items));
            }
        }
    }

    fn value(&mut self, depth: usize) -> Option<Value> {
        let close = match self.0.first()? {
            b'{' if depth < MAX_DEPTH => b'}',
            b'[' if depth < MAX_DEPTH => b']',
            _ => return self.string().map(Value::Text),
        };
        self.next();
        if self.eat(close) {
            return Some(Value::default());
        }
        let items = self.items(depth + 1)?;
        self.eat(close).then_some(items)
    }

    /// A C string, in which gdb writes every byte outside ASCII in octal.
    fn string(&mut self) -> Option<String> {
        self.eat(b'"').then_some(())?;
        let mut bytes = Vec::new();
        loop {
            let byte = match self.next()? {
                b'"' => return Some(String::from_utf8_lossy(&bytes).into()),
                b'\\' => self.escape()?,
                byte => byte,
            };
            bytes.push(byte);
        }
    }

    fn escape(&mut self) -> Option<u8> {
        Some(match self.next()? {
            b'a' => 7,
            b'b' => 8,
            b'e' => 27,
            b'f' => 12,
            b'n' => b'\n',
            b'r' => b'\r',
            b't' => b'\t',
            first @ b'0'..=b'3' => {
                u8::from_str_radix(str::from_utf8(&[first, self.next()?, self.next()?]).ok()?, 8).ok()?
            }
            other => other,
        })
    }

    fn name(&mut self) -> String {
        self.word(|byte| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_')
    }

    fn word(&mut self, belongs: impl Fn(u8) -> bool) -> String {
        let (word, rest) = self.0.split_at(self.0.iter().take_while(|&&byte| belongs(byte)).count());
        self.0 = rest;
        String::from_utf8_lossy(word).into()
    }

    fn eat(&mut self, byte: u8) -> bool {
        self.0.first() == Some(&byte) && self.next().is_some()
    }

    fn next(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STACK: &str = r#"4^done,stack=[frame={level="0",args=[]},frame={level="1",func="operator\"\" _m"}],more={}"#;

    #[test]
    fn nested_fields_are_read_however_the_line_arrives() {
        let mut decoder = Decoder::default();
        let records: Vec<_> = format!("{STACK}\n(gdb) \n").bytes().flat_map(|byte| decoder.feed(&[byte])).collect();
        let [Record::Result { token: Some(4), class, fields }] = &records[..] else { panic!("{records:?}") };
        assert_eq!(class, "done");
        let functions: Vec<_> = fields.field("stack").items().map(|frame| frame.text_of("func")).collect();
        assert_eq!(functions, [None, Some("operator\"\" _m")]);
    }

    #[test]
    fn text_is_unescaped_and_other_lines_pass_as_they_are() {
        let records = Decoder::default().feed(b"~\"6\\t\\303\\251\\n\"\n42 is from a shell\n=== so is this\n");
        let expected = ["6\t\u{e9}\n", "42 is from a shell\n", "=== so is this\n"];
        assert_eq!(records, expected.map(|text| Record::Text(text.into())));
    }

    #[test]
    fn a_command_stays_one_line_and_one_argument() {
        let command = "print \"a\\b\"\n-gdb-exit";
        assert_eq!(Parser(quoted(command).as_bytes()).string().as_deref(), Some(command));
        assert_eq!(console(command).lines().count(), 1);
    }

    #[test]
    fn damaged_deep_and_endless_lines_each_give_one_record() {
        let mut random = fastrand::Rng::with_seed(5);
        let damaged = (0..3000).map(|_| {
            let mut line = STACK.as_bytes()[..random.usize(1..=STACK.len())].to_vec();
            let at = random.usize(..line.len());
            line[at] = *random.choice(b"\\\"{}[],=3\xff").unwrap();
            line
        });
        for line in damaged.chain([[&b"^done,a="[..], &[b'['; 100_000]].concat(), vec![b'x'; MAX_LINE + 9]]) {
            assert_eq!(Decoder::default().feed(&[&line[..], b"\n"].concat()).len(), 1);
        }
    }

    #[test]
    fn fuzz_records() {
        let samples = [
            "4^done,stack=[frame={level=\"0\",args=[]},frame={level=\"1\",func=\"operator\\\"\\\" _m\"}],more={}\n(gdb) \n",
            "*stopped,reason=\"breakpoint-hit\",frame={addr=\"0x10\",line=\"7\"},threads=[\"1\",\"2\"]\n=thread-exited\n",
            "~\"6\\t\\303\\251\\n\"\n&\"warning\\e\"\n^error,msg=\"No symbol\"\ntext from a shell\n",
        ];
        rankrun_fuzz::run(samples, |input| {
            let (mut decoder, whole) = (Decoder::default(), Decoder::default().feed(input.bytes));
            assert_eq!(whole, input.pieces().flat_map(|piece| decoder.feed(piece)).collect::<Vec<_>>());
            let echoed = Decoder::default().feed(format!("~{}\n", quoted(&input.text())).as_bytes());
            assert_eq!(echoed, [Record::Text(input.text().replace('\0', ""))]);
            whole
        });
    }
}

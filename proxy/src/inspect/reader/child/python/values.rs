//! The variables of Python frames: numbers, strings, the plain collections and NumPy's arrays.
//!
//! None of the rank's code is run for this, so any other object is known only by its class.

use rankrun_protocol::script::{Float, Prefix, Value, Variable};

use super::Interpreter;

/// These bound the time and the memory for one thread, also when a collection holds itself.
pub const MOST_ITEMS_IN_ALL: usize = 20_000;
const MOST_ITEMS: u64 = 100;
const MOST_VARIABLES: u64 = 500;
const MOST_CHARACTERS: u64 = 200;
const DEEPEST: u32 = 3;
/// A dictionary keeps the places of deleted entries, so more are looked at than are wanted.
const MOST_ENTRIES: u64 = 10_000;

/// Words of a type object, after its header.
const NAME: u64 = 1;
const BASIC_SIZE: u64 = 2;
const FLAGS: u64 = 19;
const BASE: u64 = 30;

/// Bits of a type's flags. The last six also mark the subclasses.
const WRITTEN_IN_PYTHON: u64 = 1 << 9;
const INT: u64 = 1 << 24;
const LIST: u64 = 1 << 25;
const TUPLE: u64 = 1 << 26;
const BYTES: u64 = 1 << 27;
const DICT: u64 = 1 << 29;
const CLASS: u64 = 1 << 31;

struct Class {
    name: String,
    flags: u64,
}

impl Interpreter<'_> {
    /// Variables that have no value yet are left out.
    pub(super) fn locals(&mut self, frame: u64, code: u64) -> Vec<Variable> {
        let mut names = Vec::new();
        for offset in self.layout.names.clone() {
            let tuple = self.field(code, offset).and_then(|tuple| self.tuple_items(tuple, MOST_VARIABLES));
            names.extend(tuple.into_iter().flat_map(|tuple| tuple.items));
        }
        let mut variables = Vec::new();
        for (name, offset) in names.into_iter().zip((self.layout.variables[1]..).step_by(8)) {
            let object = self.reference(frame, offset).and_then(|object| self.out_of_cell(object));
            variables.extend(object.and_then(|object| self.variable(name, object)));
        }
        variables
    }

    /// A module's data, without its imports, functions and classes, and without the likes of `__name__`.
    pub(super) fn globals(&mut self, dictionary: u64) -> Vec<Variable> {
        const CODE: [&str; 4] = ["module", "function", "builtin_function_or_method", "cython_function_or_method"];
        let mut variables = Vec::new();
        for (name, object) in self.entries(dictionary, MOST_VARIABLES).into_iter().flat_map(|entries| entries.items) {
            let is_code = |class: Class| {
                class.flags & CLASS != 0 || CODE.iter().any(|&it| class.name.rsplit('.').next() == Some(it))
            };
            let is_special = self.text(name, 2).is_some_and(|name| name.items == ['_', '_']);
            if !is_special && !self.class_of(object).is_some_and(is_code) {
                variables.extend(self.variable(name, object));
            }
        }
        variables
    }

    pub(super) fn text(&mut self, string: u64, most: u64) -> Option<Prefix<char>> {
        if self.type_of(string)? != self.string_type {
            return None;
        }
        let [flags, ascii, other] = self.layout.text;
        let (length, flags) = (self.member(string, 0)?, self.number(string, flags)?);
        // Two bits come before the width of a character, or a whole byte in a free-threaded build.
        let flags = if flags & 0xfc == 0 { flags >> 8 } else { flags >> 2 };
        let (width, is_compact, is_ascii) = (flags as usize & 7, flags & 8 != 0, flags & 16 != 0);
        if !is_compact || !matches!(width, 1 | 2 | 4) {
            return None;
        }
        let start = string.checked_add(if is_ascii { ascii } else { other })?;
        let bytes = self.memory.bytes(start, length.min(most) as usize * width)?;
        let character = |unit: &[u8]| char::from_u32(unsigned(unit) as u32).unwrap_or(char::REPLACEMENT_CHARACTER);
        Some(Prefix { items: bytes.chunks(width).map(character).collect(), length })
    }

    pub(super) fn bytes(&mut self, object: u64, most: u64) -> Option<Prefix<u8>> {
        let (length, start) = (self.member(object, 0)?, object.checked_add(self.layout.header + 16)?);
        Some(Prefix { items: self.memory.bytes(start, length.min(most) as usize)?, length })
    }

    fn variable(&mut self, name: u64, object: u64) -> Option<Variable> {
        let name = self.text(name, MOST_CHARACTERS)?.items.into_iter().collect();
        Some(Variable { name, value: self.value(object, 0)? })
    }

    /// A variable that an inner function uses is kept in a cell.
    fn out_of_cell(&mut self, object: u64) -> Option<u64> {
        let class = self.class_of(object)?;
        if class.name == "cell" && class.flags & WRITTEN_IN_PYTHON == 0 { self.member(object, 0) } else { Some(object) }
    }

    fn class_of(&mut self, object: u64) -> Option<Class> {
        let class = self.type_of(object)?;
        self.describe(class)
    }

    fn describe(&mut self, class: u64) -> Option<Class> {
        let start = self.member(class, NAME)?;
        let bytes =
            (0..MOST_CHARACTERS).map_while(|at| self.memory.array(start.checked_add(at)?).filter(|&byte| byte != [0]));
        let name = String::from_utf8_lossy(&bytes.flatten().collect::<Vec<_>>()).into_owned();
        Some(Class { name, flags: self.member(class, FLAGS)? })
    }

    fn value(&mut self, object: u64, depth: u32) -> Option<Value> {
        let class = self.class_of(object)?;
        Some(self.simple_value(object, &class, depth).unwrap_or(Value::Object(class.name)))
    }

    fn simple_value(&mut self, object: u64, class: &Class, depth: u32) -> Option<Value> {
        let most = if depth < DEEPEST { MOST_ITEMS.min(self.budget as u64) } else { 0 };
        // A user's class may have any name.
        let name = if class.flags & WRITTEN_IN_PYTHON == 0 { class.name.as_str() } else { "" };
        Some(match name {
            "NoneType" => Value::None,
            "bool" => Value::Bool(self.integer(object)? != 0),
            "float" => Value::Float(Float::Double(self.member(object, 0)?)),
            "complex" => Value::Complex(Float::Double(self.member(object, 0)?), Float::Double(self.member(object, 1)?)),
            "str" => Value::Text(self.text(object, MOST_CHARACTERS)?),
            "numpy.ndarray" => self.array(object, most)?,
            _ if name.starts_with("numpy.") => self.element(name, object.checked_add(self.layout.header)?)?,
            _ if class.flags & INT != 0 => Value::Int(self.integer(object)?),
            _ if class.flags & BYTES != 0 => Value::Bytes(self.bytes(object, MOST_CHARACTERS)?),
            _ if class.flags & LIST != 0 => {
                let start = self.member(object, 1)?;
                let objects = self.pointers(object, start, most)?;
                Value::List(self.read_all(objects, |python, item| python.value(item, depth + 1))?)
            }
            _ if class.flags & TUPLE != 0 => {
                let objects = self.tuple_items(object, most)?;
                Value::Tuple(self.read_all(objects, |python, item| python.value(item, depth + 1))?)
            }
            _ if class.flags & DICT != 0 => {
                let entries = self.entries(object, most)?;
                let read =
                    |python: &mut Self, (key, value)| python.value(key, depth + 1).zip(python.value(value, depth + 1));
                Value::Dict(self.read_all(entries, read)?)
            }
            _ => return None,
        })
    }

    fn read_all<A, B>(&mut self, prefix: Prefix<A>, read: impl Fn(&mut Self, A) -> Option<B>) -> Option<Prefix<B>> {
        self.budget = self.budget.saturating_sub(prefix.items.len());
        let items = prefix.items.into_iter().map(|item| read(self, item)).collect::<Option<_>>()?;
        Some(Prefix { items, length: prefix.length })
    }

    /// `None` beyond 120 bits.
    fn integer(&mut self, object: u64) -> Option<i128> {
        const DIGIT_BITS: u64 = 30;
        let size = self.member(object, 0)?;
        let (digits, is_negative) = if self.layout.has_tagged_integers {
            (size >> 3, size & 3 == 2)
        } else {
            (size.cast_signed().unsigned_abs(), size.cast_signed() < 0)
        };
        if digits > 4 {
            return None;
        }
        let mut magnitude = 0;
        for index in 0..digits {
            let digit = self.number(object, self.layout.header + 8 + 4 * index)? & ((1 << DIGIT_BITS) - 1);
            magnitude |= i128::from(digit) << (DIGIT_BITS * index);
        }
        Some(if is_negative { -magnitude } else { magnitude })
    }

    fn tuple_items(&mut self, tuple: u64, most: u64) -> Option<Prefix<u64>> {
        // A subclass may be larger, but has its items where a plain tuple has them.
        let class = self.type_of(tuple)?;
        let classes = self.chain(class, self.layout.header + 8 * BASE);
        let &[.., plain, _object] = classes.as_slice() else { return None };
        let start = tuple.checked_add(self.member(plain, BASIC_SIZE)?)?;
        self.pointers(tuple, start, most)
    }

    /// The items of a list or a tuple, which begin at `start`.
    fn pointers(&mut self, collection: u64, start: u64, most: u64) -> Option<Prefix<u64>> {
        let length = self.member(collection, 0)?;
        let items = (0..length.min(most)).map(|index| self.field(start, 8 * index)).collect::<Option<_>>()?;
        Some(Prefix { items, length })
    }

    /// The keys and values of a dictionary. `None` for an object's attributes, whose values are kept apart.
    fn entries(&mut self, dictionary: u64, most: u64) -> Option<Prefix<(u64, u64)>> {
        if self.class_of(dictionary)?.flags & DICT == 0 || self.member(dictionary, 3)? != 0 {
            return None;
        }
        let (length, keys) = (self.member(dictionary, 0)?, self.member(dictionary, 2)?);
        // The entries follow a hash table of their indices. One without a hash has only its key and its value.
        let (count, start, has_hashes) = if self.layout.has_compact_keys {
            let [_, log_of_table_bytes, kind] = self.memory.array(keys.checked_add(8)?)?;
            (self.field(keys, 24)?, 32 + 1u64.checked_shl(log_of_table_bytes.into())?, kind == 0)
        } else {
            let slots = u32::try_from(self.field(keys, 8)?).ok()?;
            let index_bytes = match slots {
                ..=0xff => 1,
                0x100..=0xffff => 2,
                _ => 4,
            };
            (self.field(keys, 32)?, 40 + u64::from(slots) * index_bytes, true)
        };
        let (size, key) = if has_hashes { (24, 8) } else { (16, 0) };
        let (start, mut items) = (keys.checked_add(start)?, Vec::new());
        for entry in (0..count.min(MOST_ENTRIES)).map(|index| index * size + key) {
            if items.len() as u64 == most {
                break;
            }
            let (key, value) = (self.field(start, entry)?, self.field(start, entry + 8)?);
            if value != 0 {
                items.push((key, value));
            }
        }
        Some(Prefix { items, length })
    }

    /// These fields are part of NumPy's binary interface, and the same in its versions 1 and 2.
    fn array(&mut self, array: u64, most: u64) -> Option<Value> {
        const MOST_DIMENSIONS: u32 = 64;
        let [data, dimensions, shape, strides, _, dtype] = [0, 1, 2, 3, 4, 5].map(|index| self.member(array, index));
        let dimensions = Some(dimensions? as u32).filter(|&count| count <= MOST_DIMENSIONS)?;
        let mut read =
            |start: u64| (0..dimensions).map(|at| self.field(start, 8 * u64::from(at))).collect::<Option<Vec<_>>>();
        let (shape, strides) = (read(shape?)?, read(strides?)?);
        let length = shape.iter().try_fold(1u64, |product, &extent| product.checked_mul(extent))?;
        let element = self.member(dtype?, 0)?;
        let class = self.describe(element)?.name;
        let [_, _, byte_order, ..] = self.member(dtype?, 1)?.to_ne_bytes();
        let mut items = Vec::new();
        for index in (0..length.min(most)).take_while(|_| byte_order != b'>') {
            let (mut rest, mut address) = (index, data?);
            for (extent, stride) in shape.iter().zip(&strides).rev() {
                // A stride may be negative.
                address = address.wrapping_add((rest % extent).wrapping_mul(*stride));
                rest /= extent;
            }
            let Some(item) = self.element(&class, address) else { break };
            items.push(item);
        }
        self.budget = self.budget.saturating_sub(items.len());
        let dtype = class.trim_start_matches("numpy.").to_owned();
        Some(Value::Array { dtype, shape, items: Prefix { items, length } })
    }

    /// A number of one of NumPy's classes, such as `numpy.float32`.
    fn element(&mut self, class: &str, address: u64) -> Option<Value> {
        let name = class.strip_prefix("numpy.")?.trim_end_matches('_');
        let (kind, bits) = name.split_at(name.find(|it: char| it.is_ascii_digit()).unwrap_or(name.len()));
        let bits =
            if kind == "bool" { 8 } else { bits.parse::<u8>().ok().filter(|&bits| (8..=128).contains(&bits))? };
        let bytes = self.memory.bytes(address, usize::from(bits / 8))?;
        let float = |bytes: &[u8]| match bytes.len() {
            4 => Some(Float::Single(unsigned(bytes) as u32)),
            8 => Some(Float::Double(unsigned(bytes) as u64)),
            _ => None,
        };
        let (real, imaginary) = bytes.split_at(bytes.len() / 2);
        Some(match kind {
            "bool" => Value::Bool(bytes != [0]),
            "int" => Value::Int((unsigned(&bytes) << (128 - bits)).cast_signed() >> (128 - bits)),
            "uint" => Value::Int(unsigned(&bytes).cast_signed()),
            "float" => Value::Float(float(&bytes)?),
            "complex" => Value::Complex(float(real)?, float(imaginary)?),
            _ => return None,
        })
    }
}

/// Both processors that we run on have the lowest byte first.
fn unsigned(bytes: &[u8]) -> u128 {
    bytes.iter().rfold(0, |number, &byte| (number << 8) | u128::from(byte))
}

//! Type signatures, in a form that costs a call nothing.
//!
//! Take a signature as a polynomial with a term for each basic type, at its offset in the packed data. If that is `H`
//! for `n` bytes, its endless repetition is `H / (1 - x^n)`. That value, at one fixed `x`, is the datatype's *pattern*.
//! Two amounts of data have the same signature exactly if they have the same pattern and the same size.

use super::checker::Checker;
use super::index::hash;
use super::objects::{Kind, Object};
use super::predefined::{Class, Predefined};
use super::records::{Amount, Checks};
use crate::calls::{Abi, Call, Function, Handle, Invocation};

const PRIME: u64 = (1 << 61) - 1;
const X: u64 = 0x0b7e_1516_28ae_d2a6;

static TYPE_SIZE: Function = Function::new(c"PMPI_Type_size_x");
static TYPE_GET_EXTENT: Function = Function::new(c"PMPI_Type_get_extent_x");
static TYPE_GET_TRUE_EXTENT: Function = Function::new(c"PMPI_Type_get_true_extent_x");

/// Blocks of data, one after the other.
#[derive(Default)]
struct Sequence {
    size: u64,
    polynomial: u64,
    /// That of the first block.
    pattern: u64,
    /// The size of all that comes before a second basic type.
    unmixed_size: u64,
    is_mixed: bool,
    is_untyped: bool,
}

impl Sequence {
    fn push(&mut self, block: Amount, bytes: u64) {
        if bytes == 0 {
            return;
        }
        if self.size == 0 {
            self.pattern = block.pattern;
        }
        self.is_untyped |= block.pattern == 0;
        self.is_mixed |= block.pattern != self.pattern || block.flags & Amount::MIXED != 0;
        let start = power(X, self.size);
        self.size = self.size.wrapping_add(bytes);
        self.unmixed_size = if self.is_mixed { self.unmixed_size } else { self.size };
        self.polynomial = (self.polynomial + times(block.pattern, minus(start, power(X, self.size)))) % PRIME;
    }

    fn element(&self) -> Amount {
        let pattern = match (self.is_untyped, self.is_mixed) {
            (true, _) => 0,
            (false, false) => self.pattern,
            (false, true) => times(self.polynomial, power(minus(1, power(X, self.size)), PRIME - 2)),
        };
        let flags = Amount::SIZED | if self.is_mixed { Amount::MIXED } else { 0 };
        Amount { pattern, size: self.size, flags, ..Amount::default() }
    }
}

pub fn predefined(datatype: &Predefined, name: u16) -> Object {
    let mut sequence = Sequence::default();
    for &(class, size) in datatype.parts {
        let pattern = if class == Class::Untyped { 0 } else { hash([class as u64, size.into()]) % PRIME };
        sequence.push(Amount { pattern, ..Amount::default() }, size.into());
    }
    let element = sequence.element();
    let flags = element.flags | if sequence.is_mixed { 0 } else { Amount::DENSE };
    Object { element: Amount { name, flags, ..element }, ..Object::default() }
}

/// A constructor has succeeded, so the library may be asked about its arguments.
pub fn made(checks: &'static Checks, call: &Invocation) -> Option<()> {
    let last = call.call.arity() - 1;
    let made = Kind::Datatype.behind(call, last)?;
    let element_of = |datatype| checks.lock(call).map(|mut checker: Checker| checker.amount(1, datatype));
    let mut element = match call.call {
        Call::Type_create_struct | Call::Type_struct => {
            let mut sequence = Sequence::default();
            for block in 0..call.count(0) as usize {
                // SAFETY: the library has just read both arrays.
                let (length, datatype) = unsafe { (call.count_in(1, block), call.handle_in(3, block)) };
                if length > 0 {
                    sequence.push(element_of(datatype)?, size(call.abi, datatype)?.wrapping_mul(length as u64));
                }
            }
            let element = sequence.element();
            if sequence.is_mixed && element.pattern != 0 {
                checks.lock(call)?.own.shapes.add_beginning(element.pattern, sequence.pattern, sequence.unmixed_size);
            }
            element
        }
        // Every other constructor repeats one datatype, which leaves its pattern as it is.
        Call::Type_create_resized => element_of(call.handle(0))?,
        _ => element_of(call.handle(last - 1))?,
    };
    let is_copy = matches!(call.call, Call::Type_dup | Call::Type_create_resized);
    element.layout = match vector_layout(call, element) {
        Some((block, stride)) => checks.lock(call)?.own.shapes.add_layout(block, stride),
        None if is_copy => element.layout,
        None => 0,
    };
    (element.name, element.size) = (0, size(call.abi, made)?);
    let is_dense = [&TYPE_GET_EXTENT, &TYPE_GET_TRUE_EXTENT].into_iter().all(|function| {
        let (mut start, mut length) = (0u64, 0u64);
        // SAFETY: the datatype is valid, and the function writes two counts.
        let error = unsafe { call.abi.call(function, [made.0, &raw mut start as usize, &raw mut length as usize]) };
        error == Some(0) && (start, length) == (0, element.size)
    });
    element.flags = element.flags & Amount::MIXED | Amount::SIZED | if is_dense { Amount::DENSE } else { 0 };
    checks.lock(call)?.add_made(Kind::Datatype, made, Object { element, ..Object::default() });
    Some(())
}

/// The size of a block and the stride, in bytes, if the call makes a vector with gaps of the dense datatype `old`.
fn vector_layout(call: &Invocation, old: Amount) -> Option<(u64, u64)> {
    let stride = match call.call {
        Call::Type_vector => u64::try_from(call.count(2)).ok()?.checked_mul(old.size)?,
        Call::Type_create_hvector | Call::Type_hvector => u64::try_from(call.arguments[2] as i64).ok()?,
        _ => return None,
    };
    let block = u64::try_from(call.count(1)).ok()?.checked_mul(old.size)?;
    (old.flags & Amount::DENSE != 0 && block > 0 && stride > block).then_some((block, stride))
}

fn size(abi: &Abi, datatype: Handle) -> Option<u64> {
    let mut size = 0i64;
    // SAFETY: the datatype is valid, and the function writes one count.
    unsafe { abi.call(&TYPE_SIZE, [datatype.0, &raw mut size as usize]) }.filter(|&error| error == 0)?;
    size.try_into().ok()
}

fn times(a: u64, b: u64) -> u64 {
    let product = u128::from(a) * u128::from(b);
    ((product >> 61) as u64 + (product as u64 & PRIME)) % PRIME
}

fn minus(a: u64, b: u64) -> u64 {
    (a + PRIME - b) % PRIME
}

fn power(base: u64, exponent: u64) -> u64 {
    (0..u64::BITS - exponent.leading_zeros()).rev().fold(1, |result, bit| {
        let squared = times(result, result);
        if exponent >> bit & 1 == 1 { times(squared, base) } else { squared }
    })
}

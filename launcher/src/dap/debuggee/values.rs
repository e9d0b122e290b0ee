//! The values in one frame of one rank: its variables, their members and their elements.
//!
//! An array is read a page at a time through expressions such as `u[7]`, because gdb would otherwise make an object
//! for each of its millions of elements.

use super::Debuggee;
use super::frames::Place;
use crate::dap::error::{Error, Result};
use crate::debugger::{Answer, Query, Shape, ValuePath, Variable};

/// The most members of a structure that are shown, and the longest array that gdb is allowed to list by itself.
const MAX_MEMBERS: usize = 10_000;

#[derive(Clone, Debug)]
pub(super) struct Item {
    pub name: String,
    pub value: String,
    pub type_name: Option<String>,
    pub shape: Shape,
    /// `None` if gdb cannot read the value.
    pub path: Option<ValuePath>,
    /// The expression for the value. For a base class or an anonymous union, it is that of the whole object.
    expression: Option<String>,
    is_part_of_parent: bool,
    is_fortran: bool,
}

impl Item {
    pub fn expression(&self) -> Option<&str> {
        self.expression.as_deref().filter(|_| !self.is_part_of_parent)
    }

    /// The number of an array's elements. One of Fortran counts those of all its dimensions.
    pub fn length(&self) -> Option<usize> {
        let Shape::Array(outermost) = self.shape else { return None };
        let all = |bounds: Vec<(i64, usize)>| bounds.iter().fold(1, |all: usize, (_, it)| all.saturating_mul(*it));
        Some(self.fortran_bounds().map_or(outermost, all))
    }

    /// The same value as that of a set of ranks, which has no expression.
    pub fn renamed(&self, name: &str, value: &str) -> Self {
        Self { name: name.into(), value: value.into(), shape: Shape::Scalar, expression: None, ..self.clone() }
    }

    /// `why` stands in place of its value.
    pub fn unreadable(expression: String, why: String) -> Self {
        Self {
            name: expression.clone(),
            value: why,
            type_name: None,
            shape: Shape::Scalar,
            path: None,
            expression: Some(expression),
            is_part_of_parent: false,
            is_fortran: false,
        }
    }

    pub fn of(variable: &Variable, expression: Option<String>, is_fortran: bool) -> Self {
        let Variable { name, path, value, type_name, shape, .. } = variable.clone();
        Self { name, value, type_name, shape, path: Some(path), expression, is_part_of_parent: false, is_fortran }
    }

    /// Each dimension's first index and extent, from a type such as `real(kind=8), allocatable (0:9,100)`.
    fn fortran_bounds(&self) -> Option<Vec<(i64, usize)>> {
        let type_name = self.type_name.as_ref().filter(|_| self.is_fortran && self.expression().is_some())?;
        let (_, dimensions) = type_name.strip_suffix(')')?.rsplit_once('(')?;
        let bounds = dimensions.split(',').map(|dimension| {
            let (first, last) = dimension.split_once(':').unwrap_or(("1", dimension));
            let (first, last): (i64, i64) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
            Some((first, usize::try_from(last.checked_sub(first)?.checked_add(1)?).unwrap_or(0)))
        });
        bounds.collect()
    }

    /// `[7]`, or in Fortran `(3,2)`, in the order of the elements in memory.
    fn subscript(&self, mut position: usize) -> String {
        let Some(bounds) = self.fortran_bounds() else { return format!("[{position}]") };
        let mut indices = Vec::new();
        for (first, extent) in bounds {
            indices.push((first + (position % extent) as i64).to_string());
            position /= extent;
        }
        format!("({})", indices.join(","))
    }

    /// The expression, in parentheses unless a member or a subscript can follow it as it is.
    fn operand(&self) -> Option<String> {
        let expression = self.expression.as_ref()?;
        let is_plain = |character: char| character.is_alphanumeric() || "_.[]".contains(character);
        // Fortran's own operators bind less tightly than these, and gdb takes no subscript after parentheses there.
        Some(if self.is_fortran || expression.chars().all(is_plain) {
            expression.clone()
        } else {
            format!("({expression})")
        })
    }

    fn member(&self, variable: &Variable) -> Self {
        let name = &variable.name;
        let is_base_class = variable.type_name.as_ref() == Some(name);
        let is_part_of_parent = is_base_class || name.starts_with("<anonymous") || variable.type_name.is_none();
        let expression = match self.operand() {
            _ if self.shape != Shape::Record => None,
            _ if is_part_of_parent => self.expression.clone(),
            Some(operand) if name.starts_with('*') => Some(format!("*{operand}")),
            operand => operand.map(|operand| format!("{operand}{}{name}", if self.is_fortran { '%' } else { '.' })),
        };
        Self { is_part_of_parent, ..Self::of(variable, expression, self.is_fortran) }
    }
}

impl Debuggee {
    pub(super) fn local_names(&self, place: Place) -> Result<Vec<String>> {
        if let Some(scope) = self.script_scope(place)? {
            return Ok(scope.names());
        }
        let Answer::Names(all) = self.answer(place.process, Query::Locals(place.frame))? else {
            return Err(Error::Stale);
        };
        // The innermost of several variables of one name comes first, and hides the others.
        let mut names = Vec::new();
        for name in all {
            if !names.contains(name) {
                names.push(name.clone());
            }
        }
        Ok(names)
    }

    /// One item for each expression. One that gdb cannot evaluate has its message in place of a value.
    pub(super) fn items(&self, place: Place, expressions: Vec<String>) -> Result<Vec<Item>> {
        if let Some(scope) = self.script_scope(place)? {
            return Ok(expressions.into_iter().map(|expression| scope.item(expression)).collect());
        }
        let items = self.describe(place, expressions)?;
        self.with_previews(place, items)
    }

    /// Up to `count` members or elements of `parent`, from the one at `start`.
    pub(super) fn members(&self, place: Place, parent: &Item, start: usize, count: usize) -> Result<Vec<Item>> {
        if let Some(scope) = self.script_scope(place)? {
            return Ok(scope.members(parent, start, count));
        }
        let members = match (parent.shape, parent.expression()) {
            (Shape::Scalar, _) => Vec::new(),
            (Shape::Array(_), Some(expression)) => return self.elements(place, expression, start, count),
            (Shape::Array(length), None) if length > MAX_MEMBERS => return Err(Error::TooLong),
            (Shape::Array(_) | Shape::Container, _) => self.listed(place, parent, start, count)?,
            (Shape::Map, _) => {
                let keys_and_values = self.listed(place, parent, 2 * start, 2 * count)?;
                let entry = |pair: &[Item]| match pair[0].shape {
                    Shape::Scalar => vec![Item { name: format!("[{}]", pair[0].value), ..pair[1].clone() }],
                    _ => pair.to_vec(),
                };
                keys_and_values.chunks_exact(2).flat_map(entry).collect()
            }
            (Shape::Record, _) => {
                let mut members = Vec::new();
                for member in self.listed(place, parent, 0, MAX_MEMBERS)? {
                    match member.type_name {
                        Some(_) => members.push(member),
                        None => members.extend(self.listed(place, &member, 0, MAX_MEMBERS)?),
                    }
                }
                members.into_iter().skip(start).take(count).collect()
            }
        };
        self.with_previews(place, members)
    }

    fn elements(&self, place: Place, expression: &str, start: usize, count: usize) -> Result<Vec<Item>> {
        // The array may have other bounds in this rank than in the one that it was first seen in.
        let array = self.describe(place, vec![expression.into()])?.pop().ok_or(Error::Stale)?;
        let positions = start..array.length().unwrap_or(0).min(start + count);
        let subscripts: Vec<_> = positions.map(|position| array.subscript(position)).collect();
        let operand = array.operand().unwrap_or_default();
        let elements = self.items(place, subscripts.iter().map(|it| format!("{operand}{it}")).collect())?;
        Ok(elements.into_iter().zip(subscripts).map(|(element, name)| Item { name, ..element }).collect())
    }

    fn describe(&self, place: Place, expressions: Vec<String>) -> Result<Vec<Item>> {
        let Answer::Variables(variables) =
            self.answer(place.process, Query::Describe(place.frame, expressions.clone()))?
        else {
            return Err(Error::Stale);
        };
        let item = |(variable, expression): (&Option<Variable>, String)| match variable {
            Some(variable) => Item::of(variable, Some(expression), variable.is_fortran),
            None => Item::unreadable(expression, String::new()),
        };
        Ok(variables.iter().zip(expressions).map(item).collect())
    }

    fn listed(&self, place: Place, parent: &Item, start: usize, count: usize) -> Result<Vec<Item>> {
        let path = parent.path.clone().ok_or(Error::Stale)?;
        match self.answer(place.process, Query::Members { frame: place.frame, path, start, count })? {
            Answer::Variables(variables) => Ok(variables.iter().flatten().map(|it| parent.member(it)).collect()),
            _ => Err(Error::Stale),
        }
    }

    /// Gives arrays and structures the start of their contents as their value, where gdb will print that.
    /// A value that cannot be read gets the reason.
    fn with_previews(&self, place: Place, mut items: Vec<Item>) -> Result<Vec<Item>> {
        let lacks_value = |item: &Item| {
            let is_empty = item.value.is_empty() || item.value == "{...}" || matches!(item.shape, Shape::Array(_));
            is_empty && item.expression().is_some()
        };
        let lacking: Vec<_> = items.iter_mut().filter(|item| lacks_value(item)).collect();
        if lacking.is_empty() {
            return Ok(items);
        }
        let expressions = lacking.iter().filter_map(|item| item.expression.clone()).collect();
        let Answer::Texts(texts) = self.answer(place.process, Query::Print(place.frame, expressions))? else {
            return Err(Error::Stale);
        };
        for (item, text) in lacking.into_iter().zip(texts) {
            match text {
                Ok(text) => item.value.clone_from(text),
                Err(why) if item.value.is_empty() => item.value.clone_from(why),
                Err(_) => {}
            }
        }
        Ok(items)
    }
}

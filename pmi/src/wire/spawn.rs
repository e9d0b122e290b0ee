//! Spawn requests, whose fields mean the same in both versions under different names.
//!
//! Clients send numbered fields in order, but disagree on where the counts go. So we read neither numbers nor counts.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use bytes::Bytes;

use super::{Malformed, number, split_field};
use crate::{Program, Spawn};

pub(super) const MAX_BYTES: usize = 4 << 20;

#[derive(Clone, Copy)]
enum Field {
    Count,
    Path,
    Argument,
    PreputKey,
    PreputValue,
    InfoKey,
    InfoValue,
    Redundant,
}

/// Collects PMI-1's request, a block of lines for each program.
#[derive(Default)]
pub(super) struct Reader {
    spawn: Spawn,
    programs: Option<usize>,
    bytes: usize,
}

impl Reader {
    /// Returns the request after its last line.
    pub fn line(&mut self, line: &[u8]) -> Result<Option<Spawn>, Malformed> {
        self.bytes += line.len();
        if self.bytes > MAX_BYTES {
            return Err(Malformed::LongSpawn);
        }
        if line.trim_ascii_end() == b"endcmd" {
            let is_last = self.spawn.programs.len() >= self.programs.ok_or(Malformed::Field("totspawns"))?;
            return is_last.then(|| finish(std::mem::take(&mut self.spawn))).transpose();
        }
        let (name, value) = split_field(line).ok_or(Malformed::Garbage)?;
        match stem(name) {
            b"mcmd" => self.spawn.programs.push(Program::default()),
            b"totspawns" => self.programs = number(value),
            b"cmd" => return Err(Malformed::Field("endcmd")),
            name => set(&mut self.spawn, pmi1_field(name), value)?,
        }
        Ok(None)
    }
}

fn pmi1_field(stem: &[u8]) -> Field {
    match stem {
        b"nprocs" => Field::Count,
        b"execname" => Field::Path,
        b"arg" => Field::Argument,
        b"preput_key_" => Field::PreputKey,
        b"preput_val_" => Field::PreputValue,
        b"info_key_" => Field::InfoKey,
        b"info_val_" => Field::InfoValue,
        _ => Field::Redundant,
    }
}

pub(super) fn from_pmi2<'a>(fields: impl Iterator<Item = (&'a [u8], Cow<'a, [u8]>)>) -> Result<Spawn, Malformed> {
    let mut known: Vec<(Field, Vec<u8>)> = Vec::new();
    for (name, value) in fields {
        match (pmi2_field(stem(name)), known.last_mut()) {
            (Some(field), _) => known.push((field, value.into_owned())),
            // MPICH escapes nothing, so the argument `a;b=c` looks like two fields.
            (None, Some((Field::Argument | Field::InfoValue, last))) => {
                last.extend([b";", name, b"=", &value].concat())
            }
            (None, _) => {}
        }
    }
    let mut spawn = Spawn::default();
    for (field, value) in known {
        if let Field::Path = field {
            spawn.programs.push(Program::default());
        }
        set(&mut spawn, field, &value)?;
    }
    finish(spawn)
}

fn pmi2_field(stem: &[u8]) -> Option<Field> {
    Some(match stem {
        b"maxprocs" => Field::Count,
        b"subcmd" => Field::Path,
        b"argv" => Field::Argument,
        b"ppkey" => Field::PreputKey,
        b"ppval" => Field::PreputValue,
        b"infokey" => Field::InfoKey,
        b"infoval" => Field::InfoValue,
        b"ncmds" | b"preputcount" | b"argc" | b"infokeycount" | b"thrid" => Field::Redundant,
        _ => return None,
    })
}

/// A field's name without its number.
fn stem(name: &[u8]) -> &[u8] {
    &name[..name.iter().rposition(|byte| !byte.is_ascii_digit()).map_or(0, |last| last + 1)]
}

fn set(spawn: &mut Spawn, field: Field, value: &[u8]) -> Result<(), Malformed> {
    let program = spawn.programs.last_mut().ok_or(Malformed::Field("program"));
    let text = || OsStr::from_bytes(value).to_owned();
    match field {
        Field::Count => program?.count = number(value).ok_or(Malformed::Field("number of processes"))?,
        Field::Path => program?.path = text(),
        Field::Argument => program?.args.push(text()),
        Field::InfoKey => program?.info.push((String::from_utf8_lossy(value).into(), Default::default())),
        Field::InfoValue => program?.info.last_mut().ok_or(Malformed::Field("info key"))?.1 = text(),
        Field::PreputKey => spawn.preput.push((Bytes::copy_from_slice(value), Bytes::new())),
        Field::PreputValue => {
            spawn.preput.last_mut().ok_or(Malformed::Field("preput key"))?.1 = Bytes::copy_from_slice(value);
        }
        Field::Redundant => {}
    }
    Ok(())
}

fn finish(mut spawn: Spawn) -> Result<Spawn, Malformed> {
    if spawn.programs.is_empty() {
        return Err(Malformed::Field("program"));
    }
    // MPICH up to 4.0 repeats these for each program.
    spawn.preput.sort();
    spawn.preput.dedup();
    Ok(spawn)
}

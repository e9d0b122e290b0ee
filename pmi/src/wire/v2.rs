//! PMI-2: six bytes that hold a length, then `cmd=NAME;key=value;...;`.

use std::borrow::Cow;

use bytes::Bytes;
use memchr::memchr;

use super::{Header, Malformed, Message, PREFIX, Request, Version, may_start_with, number, spawn, split_field};
use crate::NameRequest;

pub(super) fn frame(input: &[u8]) -> Result<Option<usize>, Malformed> {
    let Some((prefix, body)) = input.split_at_checked(PREFIX) else { return Ok(None) };
    if input.starts_with(b"cmd=init ") {
        return Err(Malformed::SecondInit);
    }
    let length: usize = number(prefix).filter(|_| may_start_with(body, b"cmd=")).ok_or(Malformed::Garbage)?;
    Ok((body.len() >= length).then_some(PREFIX + length))
}

pub(super) fn decode(frame: &[u8]) -> Result<Message<'_>, Malformed> {
    let fields = Fields(&frame[PREFIX..]);
    let (request, name) = command(&fields)?;
    let header = Header { version: Version::Two, name, thread: fields.text("thrid").ok() };
    Ok(Message { request, header })
}

/// The request, and the name of its reply.
fn command<'a>(fields: &Fields<'a>) -> Result<(Request<'a>, &'static str), Malformed> {
    let key = || fields.text("key");
    let value = || fields.text("value");
    let owned = |name| fields.text(name).map(|text| Bytes::from(text.into_owned()));
    Ok(match fields.raw("cmd").ok_or(Malformed::Garbage)? {
        b"kvs-get" => {
            (Request::Get { world: fields.raw("jobid").unwrap_or_default(), key: key()? }, "kvs-get-response")
        }
        b"kvs-put" => (Request::Put { key: key()?, value: value()? }, "kvs-put-response"),
        b"kvs-fence" => (Request::Barrier, "kvs-fence-response"),
        b"fullinit" => {
            let id = ["pmirank", "srcid"].into_iter().find_map(|name| number(fields.raw(name)?));
            (Request::FullInit { id }, "fullinit-response")
        }
        b"job-getid" => (Request::WorldName, "job-getid-response"),
        b"info-getjobattr" => (Request::Get { world: b"", key: key()? }, "info-getjobattr-response"),
        b"info-putnodeattr" => (Request::PutOnNode { key: key()?, value: value()? }, "info-putnodeattr-response"),
        b"info-getnodeattr" => {
            let wait = fields.raw("wait").is_some_and(|wait| wait.eq_ignore_ascii_case(b"TRUE"));
            (Request::GetOnNode { key: key()?, wait }, "info-getnodeattr-response")
        }
        b"spawn" => {
            let fields = fields.clone().map(|(name, value)| (name, unescape(value)));
            (Request::Spawn(spawn::from_pmi2(fields)?), "spawn-response")
        }
        b"name-publish" => {
            let request = NameRequest::Publish { service: owned("name")?, port: owned("port")? };
            (Request::Name(request), "name-publish-response")
        }
        b"name-lookup" => (Request::Name(NameRequest::Lookup { service: owned("name")? }), "name-lookup-response"),
        b"name-unpublish" => {
            (Request::Name(NameRequest::Unpublish { service: owned("name")? }), "name-unpublish-response")
        }
        b"job-connect" => (Request::Connect, "job-connect-response"),
        b"job-disconnect" => (Request::Disconnect, "job-disconnect-response"),
        b"finalize" => (Request::Finalize, "finalize-response"),
        b"abort" => {
            let message = fields.text("message").or_else(|_| fields.text("msg")).unwrap_or_default();
            let message = String::from_utf8_lossy(&message).into_owned();
            // Slurm's client names no code, and exits with 1.
            let code = code_in(&message).or_else(|| number(fields.raw("exitcode")?)).unwrap_or(1);
            (Request::Abort { code, message }, "")
        }
        b"ring" => (Request::Unsupported, "ring-response"),
        _ => return Err(Malformed::UnknownCommand),
    })
}

/// MPICH always sends the code -1, but its message reads `... MPI_Abort(MPI_COMM_WORLD, 17) ...`.
fn code_in(message: &str) -> Option<i32> {
    let (arguments, _) = message.split_once("MPI_Abort(")?.1.split_once(')')?;
    arguments.rsplit_once(", ")?.1.parse().ok()
}

/// Yields names, and values that are still escaped.
#[derive(Clone)]
struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn raw(&self, name: &str) -> Option<&'a [u8]> {
        self.clone().find(|field| field.0 == name.as_bytes()).map(|field| field.1)
    }

    fn text(&self, name: &'static str) -> Result<Cow<'a, [u8]>, Malformed> {
        self.raw(name).map(unescape).ok_or(Malformed::Field(name))
    }
}

impl<'a> Iterator for Fields<'a> {
    type Item = (&'a [u8], &'a [u8]);

    fn next(&mut self) -> Option<Self::Item> {
        let (name, mut rest) = split_field(self.0)?;
        let all = rest;
        // Slurm doubles a semicolon in a value. MPICH does not, so one that no field follows is part of the value.
        while let Some(at) = memchr(b';', rest) {
            rest = &rest[at + 1..];
            if let Some(after_pair) = rest.strip_prefix(b";") {
                rest = after_pair;
            } else if rest.is_empty() || rest.iter().find(|byte| b";=".contains(byte)) == Some(&b'=') {
                self.0 = rest;
                return Some((name, &all[..all.len() - rest.len() - 1]));
            }
        }
        self.0 = &[];
        Some((name, all))
    }
}

fn unescape(value: &[u8]) -> Cow<'_, [u8]> {
    if !value.contains(&b';') {
        return value.into();
    }
    let mut after_semicolon = false;
    let kept = value.iter().copied().filter(|&byte| {
        let is_second = after_semicolon && byte == b';';
        after_semicolon = byte == b';' && !is_second;
        !is_second
    });
    kept.collect()
}

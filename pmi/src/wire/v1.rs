//! PMI-1.1 and 1.2: one line for each message, `cmd=NAME key=value ...`, with nothing escaped.

use bytes::Bytes;
use memchr::{memchr, memmem};

use super::{Header, MAX_LINE, Malformed, Message, Request, Version, may_start_with, number, spawn, split_field};
use crate::NameRequest;

pub(super) fn frame(input: &[u8], in_spawn: bool) -> Result<Option<usize>, Malformed> {
    // Stray bytes are refused at once, since their newline may never come.
    if !in_spawn && !may_start_with(input, b"cmd=") && !may_start_with(input, b"mcmd=spawn") {
        return Err(Malformed::Garbage);
    }
    match memchr(b'\n', &input[..input.len().min(MAX_LINE)]) {
        Some(end) => Ok(Some(end + 1)),
        None if input.len() >= MAX_LINE => Err(Malformed::LongLine),
        None => Ok(None),
    }
}

pub(super) fn decode<'a>(frame: &'a [u8], spawn: &mut Option<Box<spawn::Reader>>) -> Result<Message<'a>, Malformed> {
    let line = &frame[..frame.len() - 1];
    let (request, name) = if spawn.is_some() || line.starts_with(b"mcmd=") {
        let request = spawn.get_or_insert_default().line(line)?;
        if request.is_some() {
            *spawn = None;
        }
        (request.map_or(Request::Partial, Request::Spawn), "spawn_result")
    } else {
        command(Line(line))?
    };
    Ok(Message { request, header: Header { version: Version::One, name, thread: None } })
}

/// The request, and the name of its reply.
fn command(line: Line<'_>) -> Result<(Request<'_>, &'static str), Malformed> {
    let service = || line.rest(" service=").map(Bytes::copy_from_slice).ok_or(Malformed::Field("service"));
    Ok(match line.field("cmd")? {
        b"get" => {
            let world = line.field("kvsname").unwrap_or_default();
            (Request::Get { world, key: line.field("key")?.into() }, "get_result")
        }
        b"put" => (Request::Put { key: line.field("key")?.into(), value: line.field("value")?.into() }, "put_result"),
        b"barrier_in" => (barrier(line)?, "barrier_out"),
        b"init" => (Request::Init { version: line.number("pmi_version")? }, "response_to_init"),
        b"initack" => (Request::InitAck { id: line.number("pmiid")? }, "initack"),
        b"singinit" => (Request::SingletonInit, "singinit_info"),
        b"get_maxes" => (Request::Maxes, "maxes"),
        b"get_appnum" => (Request::AppNum, "appnum"),
        b"get_my_kvsname" => (Request::WorldName, "my_kvsname"),
        b"get_universe_size" => (Request::UniverseSize, "universe_size"),
        b"finalize" => (Request::Finalize, "finalize_ack"),
        b"abort" => {
            let code = line.field("exitcode").ok().and_then(number).unwrap_or(1);
            // From 4.3, MPICH's message is only this word.
            let message = line.rest(" message=").filter(|&text| text != b"abort").unwrap_or_default();
            (Request::Abort { code, message: String::from_utf8_lossy(message).into() }, "")
        }
        b"publish_name" => {
            let service = service()?;
            let at = memmem::find(&service, b" port=").ok_or(Malformed::Field("port"))?;
            let (service, port) = (service.slice(..at), service.slice(at + " port=".len()..));
            (Request::Name(NameRequest::Publish { service, port }), "publish_result")
        }
        b"lookup_name" => (Request::Name(NameRequest::Lookup { service: service()? }), "lookup_result"),
        b"unpublish_name" => (Request::Name(NameRequest::Unpublish { service: service()? }), "unpublish_result"),
        _ => return Err(Malformed::UnknownCommand),
    })
}

fn barrier(line: Line<'_>) -> Result<Request<'_>, Malformed> {
    let Ok(group) = line.field("group") else { return Ok(Request::Barrier) };
    let request = str::from_utf8(group).ok().and_then(|group| {
        let (members, tag) = group.split_once(':')?;
        Some(Request::GroupBarrier { members, tag: tag.parse().ok()? })
    });
    request.ok_or(Malformed::Field("group"))
}

#[derive(Clone, Copy)]
struct Line<'a>(&'a [u8]);

impl<'a> Line<'a> {
    fn field(self, name: &'static str) -> Result<&'a [u8], Malformed> {
        let mut fields = self.0.split(|&byte| byte == b' ').filter_map(split_field);
        fields.find(|field| field.0 == name.as_bytes()).map(|field| field.1).ok_or(Malformed::Field(name))
    }

    fn number(self, name: &'static str) -> Result<u32, Malformed> {
        number(self.field(name)?).ok_or(Malformed::Field(name))
    }

    /// All that follows `marker`, for the fields in which clients leave spaces.
    fn rest(self, marker: &str) -> Option<&'a [u8]> {
        memmem::find(self.0, marker.as_bytes()).map(|at| &self.0[at + marker.len()..])
    }
}

//! Writes a reply straight into a client's output, in the client's version.

use std::borrow::Cow;
use std::fmt::Display;
use std::io::Write;

use super::{PREFIX, Version};

/// What a reply takes from its request.
#[derive(Clone)]
pub(crate) struct Header<'a> {
    pub version: Version,
    pub name: &'static str,
    /// PMI-2's `thrid`.
    pub thread: Option<Cow<'a, [u8]>>,
}

impl Header<'_> {
    /// For a line that answers no request of its own.
    pub fn line(name: &'static str) -> Header<'static> {
        Header { version: Version::One, name, thread: None }
    }

    pub fn to_owned(&self) -> Header<'static> {
        Header { version: self.version, name: self.name, thread: self.thread.as_deref().map(|id| id.to_vec().into()) }
    }
}

/// A message that is being written. Dropping it ends the message.
pub(crate) struct Reply<'a> {
    output: &'a mut Vec<u8>,
    version: Version,
    start: usize,
}

impl<'a> Reply<'a> {
    pub fn ok(output: &'a mut Vec<u8>, header: &Header<'_>) -> Self {
        Self::bare(output, header).bytes("rc", b"0")
    }

    /// `why` has no space in it: old clients cannot parse one.
    pub fn failed(output: &mut Vec<u8>, header: &Header<'_>, why: &str) {
        let field = if header.version == Version::One { "msg" } else { "errmsg" };
        Reply::bare(output, header).bytes("rc", b"1").bytes(field, why.as_bytes());
    }

    /// The answer to any kind of get.
    pub fn value(output: &mut Vec<u8>, header: &Header<'_>, value: Option<&[u8]>) {
        match (header.version, value) {
            // An empty value is what ch3 expects of `PMI_dead_processes`. Newer clients read it as not found.
            (Version::One, Some(value)) if !value.contains(&b'\n') => {
                Reply::ok(output, header).bytes("value", value);
            }
            (Version::One, _) => Reply::failed(output, header, "key_not_found"),
            (Version::Two, Some(value)) if !value.is_empty() => {
                Reply::ok(output, header).bytes("found", b"TRUE").bytes("value", value);
            }
            // Slurm's client takes `rc=1` as an error.
            (Version::Two, _) => {
                Reply::ok(output, header).bytes("found", b"FALSE");
            }
        }
    }

    /// Starts a reply without `rc`, as the handshakes before `init` have none.
    pub fn bare(output: &'a mut Vec<u8>, header: &Header<'_>) -> Self {
        let start = output.len();
        if header.version == Version::Two {
            output.extend_from_slice(&[b' '; PREFIX]);
        }
        let reply = Self { output, version: header.version, start }.bytes("cmd", header.name.as_bytes());
        match &header.thread {
            Some(thread) => reply.bytes("thrid", thread),
            None => reply,
        }
    }

    pub fn bytes(self, name: &str, value: &[u8]) -> Self {
        let escaped = self.version == Version::Two && value.contains(&b';');
        self.field(name, |output| {
            if escaped {
                output.extend(value.split(|&byte| byte == b';').collect::<Vec<_>>().join(&b";;"[..]));
            } else {
                output.extend_from_slice(value);
            }
        })
    }

    /// Ends the message, as dropping it does.
    pub fn end(self) {}

    /// For numbers and names, which need no escaping.
    pub fn text(self, name: &str, value: impl Display) -> Self {
        self.field(name, |output| write!(output, "{value}").expect("a Vec takes any write"))
    }

    fn field(self, name: &str, value: impl FnOnce(&mut Vec<u8>)) -> Self {
        self.output.extend_from_slice(name.as_bytes());
        self.output.push(b'=');
        value(self.output);
        self.output.push(if self.version == Version::One { b' ' } else { b';' });
        self
    }
}

impl Drop for Reply<'_> {
    fn drop(&mut self) {
        let message = &mut self.output[self.start..];
        match self.version {
            Version::One => message[message.len() - 1] = b'\n',
            Version::Two => {
                let (mut prefix, body) = message.split_at_mut(PREFIX);
                // The length can overflow its field only through a huge `thrid`, which harms only the client that sent it.
                let _ = write!(prefix, "{:PREFIX$}", body.len());
            }
        }
    }
}

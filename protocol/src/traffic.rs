//! What a link needs to know about the messages that it carries.

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Kinds of traffic, in the order in which they get the wire. All but control flow on credit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Control,
    /// Never traced, since the trace itself travels in it.
    Log,
    Input,
    Output,
    Bulk,
}

impl Class {
    pub const ALL: [Self; 5] = [Self::Control, Self::Log, Self::Input, Self::Output, Self::Bulk];
}

pub trait Message: Serialize + DeserializeOwned {
    /// Bytes that, if they are many, follow the encoded message as they are, so that neither end copies them.
    fn payload(&mut self) -> Option<&mut Bytes> {
        None
    }
}

//! Lets a message hold a process id, with `#[serde(with = "pid")]`.
//!
//! The whole program uses the one type that system calls take, so no process id is ever a bare number.

pub use nix::unistd::Pid;
use serde::{Deserialize, Deserializer, Serializer};

pub fn serialize<S: Serializer>(pid: &Pid, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_i32(pid.as_raw())
}

pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Pid, D::Error> {
    i32::deserialize(deserializer).map(Pid::from_raw)
}

/// The same for an `Option`, with `#[serde(with = "pid::optional")]`.
pub mod optional {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use super::Pid;

    pub fn serialize<S: Serializer>(pid: &Option<Pid>, serializer: S) -> Result<S::Ok, S::Error> {
        pid.map(Pid::as_raw).serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Pid>, D::Error> {
        Ok(Option::deserialize(deserializer)?.map(Pid::from_raw))
    }
}

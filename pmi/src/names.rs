//! The name service behind `MPI_Publish_name` and `MPI_Lookup_name`.

use std::collections::HashMap;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// What all published names may take together.
const MAX_BYTES: usize = 64 << 20;
const ENTRY_OVERHEAD: usize = 128;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NameRequest {
    Publish { service: Bytes, port: Bytes },
    Lookup { service: Bytes },
    Unpublish { service: Bytes },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NameReply {
    Done,
    Found(Bytes),
    /// The name is taken, or is not there, or the table is full.
    Failed,
}

/// The published names of one job, or of one name server.
#[derive(Debug, Default)]
pub struct Names {
    ports: HashMap<Bytes, Bytes>,
    bytes: usize,
}

impl Names {
    pub fn handle(&mut self, request: NameRequest) -> NameReply {
        let weight = |service: &Bytes, port: &Bytes| service.len() + port.len() + ENTRY_OVERHEAD;
        match request {
            NameRequest::Publish { service, port } => {
                let bytes = self.bytes + weight(&service, &port);
                if bytes > MAX_BYTES || self.ports.contains_key(&service) {
                    return NameReply::Failed;
                }
                self.bytes = bytes;
                self.ports.insert(service, port);
                NameReply::Done
            }
            NameRequest::Lookup { service } => {
                self.ports.get(&service).cloned().map_or(NameReply::Failed, NameReply::Found)
            }
            NameRequest::Unpublish { service } => {
                let Some(port) = self.ports.remove(&service) else { return NameReply::Failed };
                self.bytes -= weight(&service, &port);
                NameReply::Done
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refused_publish_changes_nothing() {
        let mut names = Names::default();
        let service = || Bytes::from("ocean");
        let publish = |port| NameRequest::Publish { service: service(), port: Bytes::from(port) };
        assert_eq!(names.handle(publish("first")), NameReply::Done);
        assert_eq!(names.handle(publish("second")), NameReply::Failed);
        assert_eq!(names.handle(NameRequest::Lookup { service: service() }), NameReply::Found("first".into()));
        assert_eq!(names.handle(NameRequest::Unpublish { service: service() }), NameReply::Done);
        assert_eq!(names.handle(NameRequest::Unpublish { service: service() }), NameReply::Failed);
        assert_eq!(names.handle(NameRequest::Lookup { service: service() }), NameReply::Failed);
    }

    #[test]
    fn a_full_table_refuses_until_a_name_goes() {
        let mut names = Names::default();
        let port = Bytes::from(vec![0; MAX_BYTES / 2]);
        let publish = |service| NameRequest::Publish { service: Bytes::from(service), port: port.clone() };
        assert_eq!(names.handle(publish("a")), NameReply::Done);
        assert_eq!(names.handle(publish("b")), NameReply::Failed);
        names.handle(NameRequest::Unpublish { service: "a".into() });
        assert_eq!(names.handle(publish("b")), NameReply::Done);
    }
}

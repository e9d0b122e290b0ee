//! Published names: in the job's own table, or at the server that `-nameserver` names.

use rankrun_pmi::{NameRequest, Names, Process};
use rankrun_protocol::message::Directed;

use super::Launcher;
use crate::nameserver::{Answer, Client};

pub enum NameService {
    Own(Names),
    Shared(Client),
}

impl Launcher {
    pub(super) fn ask_name(&mut self, asker: Process, request: NameRequest) {
        match &mut self.names {
            NameService::Own(names) => self.job.tell(asker, Directed::Named { asker, reply: names.handle(request) }),
            NameService::Shared(client) => client.send(asker, request),
        }
    }

    pub(super) fn poll_name_server(&mut self) {
        let NameService::Shared(client) = &self.names else { return };
        while let Some(Answer { asker, reply, trouble }) = client.poll() {
            if let Some(trouble) = trouble {
                self.console.say(&trouble);
            }
            self.job.tell(asker, Directed::Named { asker, reply });
        }
    }
}

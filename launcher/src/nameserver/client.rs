//! `-nameserver`: a job's requests go out from a thread of their own, so that a slow server
//! delays only the ranks that ask.

use std::io::{self, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use mio::Waker;
use rankrun_pmi::{NameReply, NameRequest, Process};

use super::{TIMEOUT, wire};

/// A rank waits for its answer, so the queues hold about one entry for each rank at most.
pub struct Client {
    requests: Sender<(Process, NameRequest)>,
    answers: Receiver<Answer>,
}

pub struct Answer {
    pub asker: Process,
    pub reply: NameReply,
    /// Why the server could not be asked, the first time that happens.
    pub trouble: Option<String>,
}

impl Client {
    pub fn start((host, port): (String, u16), waker: Arc<Waker>) -> io::Result<Self> {
        let ((requests, asked), (answered, answers)) = (channel(), channel());
        std::thread::Builder::new().name("nameserver".into()).spawn(move || {
            let mut has_failed = false;
            for (asker, request) in asked {
                let result = ask(&host, port, &request);
                let trouble =
                    result.as_ref().err().filter(|_| !std::mem::replace(&mut has_failed, true)).map(|error| {
                        format!(
                            "{asker} cannot use the name server at {host}:{port}: {error}. \
                         Start one there with 'rankrun nameserver', and give it --listen if that is another host."
                        )
                    });
                let _ = answered.send(Answer { asker, reply: result.unwrap_or(NameReply::Failed), trouble });
                let _ = waker.wake();
            }
        })?;
        Ok(Self { requests, answers })
    }

    pub fn send(&self, asker: Process, request: NameRequest) {
        let _ = self.requests.send((asker, request));
    }

    /// Answers come in the order of their requests.
    pub fn poll(&self) -> Option<Answer> {
        self.answers.try_recv().ok()
    }
}

fn ask(host: &str, port: u16, request: &NameRequest) -> io::Result<NameReply> {
    let connect = |failure: io::Result<_>, address| failure.or_else(|_| TcpStream::connect_timeout(&address, TIMEOUT));
    let mut stream = (host, port).to_socket_addrs()?.fold(Err(io::ErrorKind::AddrNotAvailable.into()), connect)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.set_write_timeout(Some(TIMEOUT))?;
    stream.write_all(&wire::encode_request(request))?;
    wire::read_reply(request, &mut stream)
}

//! Follows gdb's remote protocol between a client and gdbserver, to finish for a client that vanishes.
//!
//! gdbserver leaves its breakpoints in a process whose client died during `continue`, and the
//! process later dies of SIGTRAP. So this notes every breakpoint, and takes them out itself.

use std::collections::BTreeSet;

use bytes::BytesMut;
use nix::unistd::Pid;

const INTERRUPT: u8 = 3;

/// At most this many breakpoints are remembered.
const MAX_BREAKPOINTS: usize = 65_536;

pub struct Relay {
    pid: Pid,
    from_client: Packets,
    from_server: Packets,
    /// Each as `TYPE,ADDRESS,KIND`.
    breakpoints: BTreeSet<Vec<u8>>,
    /// gdbserver owes an answer, which after `continue` comes when the process stops.
    awaiting: bool,
    driver: Driver,
}

#[derive(PartialEq)]
enum Driver {
    Client,
    Relay,
    Nobody,
}

impl Relay {
    pub fn new(pid: Pid) -> Self {
        Self {
            pid,
            from_client: Packets::default(),
            from_server: Packets::default(),
            breakpoints: BTreeSet::new(),
            awaiting: false,
            driver: Driver::Client,
        }
    }

    /// The length of the client's packet that is not whole yet.
    pub fn unfinished(&self) -> usize {
        self.from_client.packet.len()
    }

    /// Passes on whole packets only, so that none is left torn. Returns whether the client wants
    /// the running process interrupted.
    pub fn client_sent(&mut self, bytes: &[u8], to_server: &mut BytesMut) -> bool {
        let mut interrupt = false;
        for &byte in bytes {
            match self.from_client.push(byte) {
                Some(Piece::Byte(INTERRUPT)) => interrupt |= self.awaiting,
                Some(Piece::Byte(byte)) => to_server.extend_from_slice(&[byte]),
                Some(Piece::Packet(packet)) => {
                    self.note(body(&packet));
                    to_server.extend_from_slice(&packet);
                }
                None => {}
            }
        }
        interrupt
    }

    pub fn server_sent(&mut self, bytes: &[u8], to_server: &mut BytesMut) {
        for &byte in bytes {
            let Some(Piece::Packet(packet)) = self.from_server.push(byte) else { continue };
            let body = body(&packet);
            let is_console_text = body.starts_with(b"O") && body != b"OK";
            self.awaiting &= is_console_text;
            if self.driver != Driver::Client {
                to_server.extend_from_slice(b"+");
                self.speak(to_server);
            }
        }
    }

    /// From now on this sends gdbserver its own packets in place of the client's. The caller stops the process.
    pub fn take_over(&mut self, to_server: &mut BytesMut) {
        self.driver = Driver::Relay;
        if !self.awaiting {
            // The client may have died owing an acknowledgement; one too many is ignored.
            to_server.extend_from_slice(b"+");
            self.speak(to_server);
        }
    }

    fn note(&mut self, body: &[u8]) {
        self.awaiting = true;
        // Conditions and commands follow a semicolon, and are no part of the breakpoint's name.
        match body.split(|&byte| byte == b';').next() {
            Some([b'Z', name @ ..]) if self.breakpoints.len() < MAX_BREAKPOINTS && name.len() < 64 => {
                self.breakpoints.insert(name.to_vec());
            }
            Some([b'z', name @ ..]) => {
                self.breakpoints.remove(name);
            }
            _ => {}
        }
    }

    /// One packet at a time: gdbserver discards what arrives while it waits for the process.
    fn speak(&mut self, to_server: &mut BytesMut) {
        if self.awaiting || self.driver != Driver::Relay {
            return;
        }
        let body = match self.breakpoints.pop_first() {
            Some(name) => [b"z", &name[..]].concat(),
            None => {
                self.driver = Driver::Nobody;
                format!("D;{:x}", self.pid.as_raw()).into_bytes()
            }
        };
        let checksum = body.iter().fold(0u8, |sum, &byte| sum.wrapping_add(byte));
        to_server.extend_from_slice(&[b"$", &body[..], format!("#{checksum:02x}").as_bytes()].concat());
        self.awaiting = true;
    }
}

/// Cuts a stream into packets, `$BODY#XX`, and the single bytes between them.
#[derive(Default)]
struct Packets {
    packet: Vec<u8>,
}

enum Piece {
    Byte(u8),
    Packet(Vec<u8>),
}

impl Packets {
    fn push(&mut self, byte: u8) -> Option<Piece> {
        if self.packet.is_empty() && byte != b'$' {
            return Some(Piece::Byte(byte));
        }
        self.packet.push(byte);
        matches!(self.packet[..], [_, .., b'#', _, _]).then(|| Piece::Packet(std::mem::take(&mut self.packet)))
    }
}

fn body(packet: &[u8]) -> &[u8] {
    &packet[1..packet.len() - 3]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn taken(bytes: &mut BytesMut) -> String {
        String::from_utf8(bytes.split().to_vec()).unwrap()
    }

    #[test]
    fn a_client_lost_during_continue_has_its_breakpoints_removed() {
        let (mut relay, mut out) = (Relay::new(Pid::from_raw(0x2a)), BytesMut::new());
        for packet in ["$Z0,1000,1;X3,220027#00", "$Z2,2000,4#00", "$Z0,3000,1#00", "$z0,3000,1#00"] {
            relay.client_sent(packet.as_bytes(), &mut out);
            relay.server_sent(b"$OK#9a", &mut out);
        }
        relay.client_sent(b"$vCont;c#a8$m10", &mut out);
        assert!(taken(&mut out).ends_with("$vCont;c#a8"), "a torn packet is held back");

        relay.take_over(&mut out);
        assert_eq!(taken(&mut out), "", "nothing is said while the process runs");
        let mut answer = |packet: &str| {
            relay.server_sent(packet.as_bytes(), &mut out);
            taken(&mut out)
        };
        assert_eq!(answer("$O6869#00"), "+");
        assert_eq!(answer("$T11#b6"), "+$z0,1000,1#f4");
        assert_eq!(answer("$OK#9a"), "+$z2,2000,4#fa");
        assert_eq!(answer("$OK#9a"), "+$D;2a#12");
        assert_eq!(answer("$OK#9a"), "+");
    }

    #[test]
    fn an_interrupt_counts_only_between_packets_and_while_the_process_runs() {
        let (mut relay, mut out) = (Relay::new(Pid::from_raw(1)), BytesMut::new());
        assert!(!relay.client_sent(b"\x03$X10,1:\x03#00", &mut out));
        assert!(relay.client_sent(b"\x03", &mut out));
        assert_eq!(taken(&mut out), "$X10,1:\x03#00");
    }

    #[test]
    fn fuzz_packets() {
        rankrun_fuzz::run(
            ["+$Z0,1000,1;X3,220027#00$z0,1000,1#f4$Z2,2000,4#00$vCont;c#a8\x03$O6869#00$OK#9a"],
            |input| {
                let (mut relay, mut out) = (Relay::new(Pid::from_raw(1)), BytesMut::new());
                let interrupted = relay.client_sent(input.bytes, &mut out);
                assert!(out.len() + relay.unfinished() <= input.bytes.len());
                relay.take_over(&mut out);
                relay.server_sent(input.bytes, &mut out);
                (interrupted, relay.awaiting, relay.breakpoints.is_empty())
            },
        );
    }
}

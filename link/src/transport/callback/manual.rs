//! `-launcher manual`: prints a command for each host, in the two forms of line that Hydra prints.

use std::fmt::Write as _;
use std::io::Write as _;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rankrun_protocol::Problem;

use super::{Invitation, Switchboard};
use crate::transport::quic::Key;
use crate::transport::search::quote;
use crate::transport::{PEER_FLAG, Target};

pub fn invite(switchboard: &Switchboard, targets: &[Target], binary: &Path) {
    let binary = quote(binary.as_os_str().as_bytes());
    let (mut lines, mut keys) = (String::new(), Vec::new());
    for target in targets {
        let token = Key::generate();
        switchboard.expect(token.public(), std::slice::from_ref(target));
        keys.push(token.public());
        let invitation = Invitation {
            contact: switchboard.contact().clone(),
            id: Some(target.id),
            token: Some(token.secret_text()),
        };
        let _ = writeln!(lines, "HYDRA_LAUNCH: {binary} {PEER_FLAG} {} ", invitation.words().join(" "));
    }
    if let Err(error) = writeln!(std::io::stdout(), "{lines}HYDRA_LAUNCH_END") {
        let error = Problem::new(format!("cannot print its command: {error}"), "Keep stdout open.");
        keys.into_iter().for_each(|key| switchboard.give_up(key, &error));
    }
}

//! `-launcher manual`: prints a command for each host, in the two forms of line that Hydra prints.

use std::fmt::Write as _;
use std::io::Write as _;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rankrun_protocol::Problem;

use super::listener::CallbackListener;
use super::wire::CallbackArgs;
use crate::transport::bootstrap::search::{PEER_FLAG, quote};
use crate::transport::interface::Target;
use crate::transport::secure::Key;

pub fn invite(listener: &CallbackListener, targets: &[Target], binary: &Path) {
    let binary = quote(binary.as_os_str().as_bytes());
    let (mut lines, mut keys) = (String::new(), Vec::new());
    for target in targets {
        let token = Key::generate();
        listener.expect(token.public(), std::slice::from_ref(target));
        keys.push(token.public());
        let (id, token) = (Some(target.id), Some(token.secret_text()));
        let args = CallbackArgs { id, token, ..CallbackArgs::new(listener.contact()) };
        let _ = writeln!(lines, "HYDRA_LAUNCH: {binary} {PEER_FLAG} {} ", args.words().join(" "));
    }
    if let Err(error) = writeln!(std::io::stdout(), "{lines}HYDRA_LAUNCH_END") {
        let error = Problem::new(format!("cannot print its command: {error}"), "Keep stdout open.");
        for key in keys {
            listener.give_up(key, &error);
        }
    }
}

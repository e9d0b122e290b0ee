//! Where rankrun keeps what it remembers for a user.

use std::path::PathBuf;

/// `~/.local/state/rankrun`, or the same under `XDG_STATE_HOME`. It may not exist yet.
pub fn state_folder() -> Option<PathBuf> {
    let state = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    Some(state.or_else(|| Some(std::env::home_dir()?.join(".local/state")))?.join("rankrun"))
}

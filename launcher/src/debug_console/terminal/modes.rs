//! The terminal's modes, for the two times that the line editor cannot look after them: when the console closes
//! while the editor reads, and when the shell has put its own modes back after Ctrl-Z.

use std::fs::File;
use std::io::Write;

use nix::sys::termios::{LocalFlags, SetArg, Termios, tcgetattr, tcsetattr};
use nix::unistd::{getpgrp, tcgetpgrp};

pub struct Modes {
    tty: File,
    original: Termios,
    editors: Option<Termios>,
    /// We have set the editor's modes, perhaps just after it gave them up.
    resumed: bool,
}

impl Modes {
    pub fn of(tty: File) -> Option<Self> {
        Some(Self { original: tcgetattr(&tty).ok()?, tty, editors: None, resumed: false })
    }

    /// Records the terminal modes that the line editor uses. Call it from one of the editor's callbacks.
    pub fn note_editors(&mut self) {
        if self.editors.is_none() {
            self.editors = tcgetattr(&self.tty).ok().filter(|modes| !modes.local_flags.contains(LocalFlags::ICANON));
        }
    }

    pub fn is_in_background(&self) -> bool {
        tcgetpgrp(&self.tty).is_ok_and(|group| group != getpgrp())
    }

    pub fn resume_editing(&mut self) {
        if let Some(modes) = &self.editors {
            self.resumed = tcsetattr(&self.tty, SetArg::TCSANOW, modes).is_ok();
            // Begins bracketed paste.
            let _ = self.tty.write_all(b"\x1b[?2004h");
        }
    }

    pub fn end_editing(&mut self) {
        if std::mem::take(&mut self.resumed) {
            let _ = tcsetattr(&self.tty, SetArg::TCSANOW, &self.original);
        }
    }

    pub fn abandon_editing(&mut self) {
        // Clears the prompt, and ends bracketed paste.
        let _ = self.tty.write_all(b"\r\x1b[K\x1b[?2004l");
        let _ = tcsetattr(&self.tty, SetArg::TCSADRAIN, &self.original);
    }
}

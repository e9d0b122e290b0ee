//! The size of a terminal.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Window {
    rows: u16,
    columns: u16,
}

impl Window {
    /// The customary size stands in where `terminal` is none, or has none.
    pub fn of(terminal: impl AsFd) -> Self {
        let mut size = libc::winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
        // SAFETY: the request fills the structure, or fails and leaves it alone.
        unsafe { libc::ioctl(terminal.as_fd().as_raw_fd(), libc::TIOCGWINSZ, &mut size) };
        match (size.ws_row, size.ws_col) {
            (rows @ 1.., columns @ 1..) => Self { rows, columns },
            _ => Self { rows: 24, columns: 80 },
        }
    }

    /// Does nothing to a pipe.
    pub fn give_to(self, terminal: impl AsFd) {
        let size = libc::winsize { ws_row: self.rows, ws_col: self.columns, ws_xpixel: 0, ws_ypixel: 0 };
        // SAFETY: the request only reads the structure.
        unsafe { libc::ioctl(terminal.as_fd().as_raw_fd(), libc::TIOCSWINSZ, &size) };
    }
}

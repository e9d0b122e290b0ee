//! The size of a terminal.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd};

use rankrun_protocol::spec::Window;

/// Gives the customary size if `terminal` is not a terminal, or does not know its size.
pub fn size_of(terminal: impl AsFd) -> Window {
    let mut size = libc::winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: the request fills the structure, or fails and leaves it alone.
    unsafe { libc::ioctl(terminal.as_fd().as_raw_fd(), libc::TIOCGWINSZ, &mut size) };
    match (size.ws_row, size.ws_col) {
        (rows @ 1.., columns @ 1..) => Window { rows, columns },
        _ => Window { rows: 24, columns: 80 },
    }
}

/// Does nothing to a pipe.
pub fn resize(terminal: impl AsFd, window: Window) {
    let size = libc::winsize { ws_row: window.rows, ws_col: window.columns, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: the request only reads the structure.
    unsafe { libc::ioctl(terminal.as_fd().as_raw_fd(), libc::TIOCSWINSZ, &size) };
}

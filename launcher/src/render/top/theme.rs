//! The colours and signs of `rankrun top`. Nothing is told by colour alone.

use rankrun_protocol::top::Share;
use ratatui::style::{Color, Style};

/// From green to red, in tones that read on both light and dark backgrounds.
const RAMP: [u8; 8] = [36, 35, 70, 106, 142, 178, 172, 166];
const HEIGHTS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '▇'];
const EIGHTHS: [&str; 8] = ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"];

/// What the terminal can show.
#[derive(Clone, Copy)]
pub struct Theme {
    pub has_colour: bool,
    pub has_unicode: bool,
}

impl Theme {
    pub const PLAIN: Self = Self { has_colour: false, has_unicode: false };

    /// The colour for a share of time in MPI.
    pub(super) fn share(self, share: Share) -> Style {
        self.coloured(Color::Indexed(RAMP[eighth(share)]))
    }

    pub(super) fn heading(self) -> Style {
        self.coloured(Color::Cyan).bold()
    }

    pub(super) fn warning(self) -> Style {
        self.coloured(Color::Indexed(172)).bold()
    }

    /// For the ranks that the others wait for.
    pub(super) fn culprit(self) -> Style {
        self.coloured(Color::Indexed(170)).bold()
    }

    pub(super) fn selection(self) -> Style {
        if self.has_colour {
            Style::new().fg(Color::Indexed(231)).bg(Color::Indexed(24))
        } else {
            Style::new().reversed()
        }
    }

    pub(super) fn culprit_sign(self) -> char {
        self.either('◆', '*')
    }

    /// One character whose height, or whose digit, grows with the share.
    pub(super) fn level(self, share: Share) -> char {
        self.either(HEIGHTS[eighth(share)], char::from(b'0' + (share.as_percent() / 10).min(9)))
    }

    pub(super) fn bar(self, share: Share, width: usize) -> String {
        let eighths = (share.min(Share::ALL).as_fraction() * 8.0 * width as f64).round() as usize;
        let bar = self.either("█".repeat(eighths / 8) + EIGHTHS[eighths % 8], "#".repeat((eighths + 4) / 8));
        format!("{bar:width$}")
    }

    pub(super) fn rule(self) -> &'static str {
        self.either("─", "-")
    }

    pub(super) fn arrow(self, is_down: bool) -> char {
        if is_down { self.either('▼', 'v') } else { self.either('▲', '^') }
    }

    fn coloured(self, colour: Color) -> Style {
        if self.has_colour { Style::new().fg(colour) } else { Style::new() }
    }

    fn either<T>(self, unicode: T, ascii: T) -> T {
        if self.has_unicode { unicode } else { ascii }
    }
}

fn eighth(share: Share) -> usize {
    (usize::from(share.as_percent()) * 8 / 100).min(7)
}

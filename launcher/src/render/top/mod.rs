//! The screen of `rankrun top`. It is drawn into a buffer, for a terminal or for plain text.

mod detail;
mod map;
pub mod sentences;
mod table;
#[cfg(test)]
mod tests;
mod theme;

use std::time::Duration;

use rankrun_pmi::NodeSet;
use rankrun_protocol::top::{Overview, Scale, Share, Site};
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use ratatui::style::Stylize;
use ratatui::text::{Line, Span};
use ratatui::widgets::Widget;

pub use self::table::COLUMNS;
pub use self::theme::Theme;
use super::words;
use crate::analysis::slowness::{self, Slowness};
use crate::job::layout::Layout;

/// The table keeps this many lines, its heading included, however much else there is to say.
const LEAST_TABLE: u16 = 4;

/// A job as its nodes last described it.
#[derive(Default)]
pub struct Scene {
    pub command: String,
    pub age: Duration,
    pub layout: Layout,
    pub overview: Overview,
    /// The nodes that gave no answer in time.
    pub silent: NodeSet,
}

/// What the user has done to the live view. Rows are counted from the start of the whole table.
#[derive(Default)]
pub struct Focus {
    pub first_row: u64,
    pub selected_row: u64,
    /// One rank is shown, in place of the job.
    pub is_detailed: bool,
    /// The rank whose number is being typed.
    pub typed: String,
    /// For how long the launcher has owed an answer, if that is long.
    pub unanswered: Option<Duration>,
}

impl Scene {
    /// How much a cell of the map must stand for on a screen of this size.
    pub fn scale_for(&self, screen: Rect) -> Scale {
        map::scale(self, screen.width, map_height(screen))
    }

    /// Returns how many rows the table has room for. Without a `focus`, there is no selection and no line of keys.
    pub fn draw(&self, focus: Option<&Focus>, theme: Theme, buffer: &mut Buffer) -> u16 {
        let screen = buffer.area;
        let mut page = Page { free: screen, buffer, theme };
        if let Some(focus) = focus {
            page.footer(keys(focus));
        }
        page.line(self.title(screen.width));
        if let Some(detail) = self.overview.chosen.as_ref().filter(|_| focus.is_some_and(|focus| focus.is_detailed)) {
            detail::draw(detail, self, &mut page);
            return 0;
        }
        let slowness = Slowness::of(&self.overview);
        for line in wrap(&sentences::verdict(&slowness, self), screen.width) {
            page.line(Line::from(line).bold());
        }
        self.draw_notes(focus.map_or(u16::MAX, |_| screen.height / 6), &mut page);

        let selected = focus.and_then(|focus| self.overview.row_at(focus.selected_row));
        map::draw(self, slowness.culprits(), selected, map_height(screen), &mut page);

        // The sites get an eighth of the screen, and whatever a short table leaves.
        let spacing = page.heading_height();
        let sites = self.overview.sites.len().min(usize::from(screen.height / 8)) as u16;
        let for_table = page.free.height.saturating_sub(2 * spacing + sites).max(LEAST_TABLE);
        let room = table::draw(self, focus, slowness.culprits(), for_table, &mut page);
        let sites = self.overview.sites.iter().map(|(site, sum)| (site, self.overview.share_of(*sum)));
        draw_sites("Hottest call sites", sites.collect(), u16::MAX, &mut page);
        room
    }

    /// One screen of this size as plain text.
    pub fn text(&self, screen: Rect) -> String {
        let mut buffer = Buffer::empty(screen);
        self.draw(None, Theme::PLAIN, &mut buffer);
        text_of(&buffer)
    }

    fn title(&self, width: u16) -> Line<'static> {
        let (ranks, hosts) = (self.overview.ranks, self.layout.nodes.len() as u64);
        let mut facts =
            format!("{} on {}, {}", counted(ranks, "rank"), counted(hosts, "host"), words::duration(self.age));
        if let Some(share) = slowness::in_mpi(&self.overview) {
            facts += &format!(", {} in MPI", percent(share));
        }
        let command = words::clipped(self.command.as_bytes(), usize::from(width).saturating_sub(facts.len() + 7));
        let (left, right) = (Span::from(format!(" {command}")).bold(), Span::from(facts + " "));
        let gap = " ".repeat(usize::from(width).saturating_sub(left.width() + right.width()));
        Line::from(vec![left, gap.into(), right]).reversed()
    }

    fn draw_notes(&self, most_lines: u16, page: &mut Page<'_>) {
        let mut lines = Vec::new();
        for note in sentences::notes(self) {
            let wrapped = wrap(&note.text, page.free.width.saturating_sub(2));
            if lines.len() + wrapped.len() > most_lines.into() {
                break;
            }
            for (index, line) in wrapped.into_iter().enumerate() {
                let mark = Span::styled(if index == 0 { "! " } else { "  " }, page.theme.warning());
                lines.push(Line::from(vec![mark, line.into()]));
            }
        }
        lines.into_iter().for_each(|line| page.line(line));
    }
}

/// A screen that is filled from the top. What does not fit is left out.
struct Page<'a> {
    buffer: &'a mut Buffer,
    free: Rect,
    theme: Theme,
}

impl Page<'_> {
    fn take(&mut self, lines: u16) -> Rect {
        let taken = Rect { height: lines.min(self.free.height), ..self.free };
        self.free = Rect { y: taken.bottom(), height: self.free.height - taken.height, ..self.free };
        taken
    }

    fn line(&mut self, line: Line<'_>) {
        line.render(self.take(1), self.buffer);
    }

    fn footer(&mut self, line: Line<'_>) {
        let height = self.free.height.min(1);
        self.free.height -= height;
        line.render(Rect { y: self.free.bottom(), height, ..self.free }, self.buffer);
    }

    /// A tall screen has an empty line above each heading.
    fn heading_height(&self) -> u16 {
        if self.buffer.area.height >= 32 { 2 } else { 1 }
    }

    /// The remark stands at the right, if there is room for it.
    fn heading(&mut self, title: &str, remark: Line<'_>) {
        self.take(self.heading_height() - 1);
        let title = Span::styled(format!("{title} "), self.theme.heading());
        let room = usize::from(self.free.width).saturating_sub(title.width());
        let remark = Some(remark).filter(|remark| (1..room.saturating_sub(2)).contains(&remark.width()));
        let rule = self.theme.rule().repeat(room - remark.as_ref().map_or(0, |remark| remark.width() + 1));
        let mut line = Line::from(vec![title, Span::from(rule + " ").dim()]);
        line.extend(remark.into_iter().flatten());
        self.line(line);
    }
}

fn map_height(screen: Rect) -> u16 {
    (screen.height / 5).clamp(1, 12)
}

fn keys(focus: &Focus) -> Line<'static> {
    if let Some(time) = focus.unanswered {
        let text =
            format!("The job has not answered for {}, and may be suspended. Press q to quit.", words::duration(time));
        return Line::from(text).bold();
    }
    let typed = format!("Rank: {}_", focus.typed);
    let keys: &[_] = if !focus.typed.is_empty() {
        &[(typed.as_str(), ""), ("Enter", "show it"), ("Esc", "cancel")]
    } else if focus.is_detailed {
        &[("Esc", "back"), ("Up/Down", "another rank"), ("0-9", "go to rank"), ("q", "quit")]
    } else {
        &[
            ("Up/Down", "choose"),
            ("Enter", "stack"),
            ("Left/Right", "sort"),
            ("r", "reverse"),
            ("0-9", "rank"),
            ("q", "quit"),
        ]
    };
    keys.iter().flat_map(|(key, does)| [key.to_string().bold(), format!(" {does}  ").dim()]).collect()
}

fn draw_sites(title: &str, mut sites: Vec<(&Site, Share)>, most: u16, page: &mut Page<'_>) {
    sites.retain(|(_, share)| share.as_percent() > 0);
    if sites.is_empty() || page.free.height <= page.heading_height() {
        return;
    }
    page.heading(title, Line::default());
    for (site, share) in sites.into_iter().take(most.into()) {
        let style = page.theme.share(if site.in_mpi { Share::ALL } else { Share::default() });
        let bar = Span::styled(page.theme.bar(share, 10), style);
        let mut line = Line::from(vec![format!("{:>4} ", percent(share)).into(), bar, " ".into()]);
        line.extend(site_spans(site));
        page.line(line);
    }
}

/// `MPI_Allreduce in solve cg.c:88`, with the less telling parts dimmed.
fn site_spans(site: &Site) -> Vec<Span<'static>> {
    let mut spans = vec![Span::from(short_name(site.name().unwrap_or("unknown code")))];
    let Some(frame) = &site.frame else { return spans };
    if let Some(function) = frame.function.as_ref().filter(|_| site.in_mpi || site.call.is_some()) {
        spans.extend([" in ".dim(), short_name(function).into()]);
    }
    let place = words::place(frame);
    if Some(place.as_str()) != site.name() {
        spans.push(format!("  {}", words::printable(place.as_bytes())).dim());
    }
    spans
}

/// A C++ function without the namespaces around its class.
fn short_name(function: &str) -> String {
    let before_arguments = function.split(['<', '(']).next().unwrap_or_default();
    let start = before_arguments.rmatch_indices("::").nth(1).map_or(0, |(at, _)| at + 2);
    words::printable(&function.as_bytes()[start..])
}

fn percent(share: Share) -> String {
    format!("{:.0}%", share.as_fraction() * 100.0)
}

fn counted(count: u64, thing: &str) -> String {
    format!("{count} {thing}{}", if count == 1 { "" } else { "s" })
}

fn wrap(text: &str, width: u16) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in text.split(' ') {
        match lines.last_mut() {
            Some(line) if Span::from(&**line).width() + Span::from(word).width() < width.into() => {
                line.extend([" ", word])
            }
            _ => lines.push(word.to_owned()),
        }
    }
    lines
}

fn text_of(buffer: &Buffer) -> String {
    let mut text = String::new();
    for cells in buffer.content.chunks(buffer.area.width.max(1).into()) {
        let (mut line, mut column) = (String::new(), 0);
        // A wide character covers the cell after it.
        while let Some(cell) = cells.get(column) {
            line += cell.symbol();
            column += Span::from(cell.symbol()).width().max(1);
        }
        text.extend([line.trim_end(), "\n"]);
    }
    format!("{}\n", text.trim_end())
}

//! What each key does to the live view, and what must then be asked of the job. It does no I/O.

use rankrun_pmi::{Process, Rank, WorldId};
use rankrun_protocol::top::{Anchor, Column, Overview, Sort, View};
use ratatui::crossterm::event::KeyCode;
use ratatui::layout::Rect;

use crate::render::top::{COLUMNS, Focus, Scene};

const LONGEST_NUMBER: usize = 16;

pub struct Navigation {
    pub focus: Focus,
    /// How many rows the table had room for when it was last drawn.
    page: u64,
    sort: Sort,
    anchor: Anchor,
    chosen: Option<Process>,
}

/// Each column starts with its more telling end.
pub fn sort_by(column: Column) -> Sort {
    Sort { column, descending: matches!(column, Column::Memory | Column::Threads) }
}

impl Navigation {
    pub fn new(sort: Sort) -> Self {
        Self { focus: Focus::default(), page: 1, sort, anchor: Anchor::Start, chosen: None }
    }

    pub fn view(&self, scene: &Scene, screen: Rect) -> View {
        let (anchor, scale) = (self.anchor.clone(), Some(scene.scale_for(screen)));
        View { sort: self.sort, anchor, rows: screen.height, scale, chosen: self.chosen }
    }

    /// Takes what [`Scene::draw`] returned.
    pub fn handle_drawn(&mut self, rows: u16) {
        if rows > 0 {
            self.page = rows.into();
        }
    }

    /// Rows change places between answers. The view stays at the same row numbers as far as the answer has them.
    pub fn handle_overview(&mut self, overview: &Overview) {
        if overview.view.chosen == self.chosen && overview.chosen.is_none() {
            self.choose(None);
        }
        if (overview.view.sort, &overview.view.anchor) == (self.sort, &self.anchor) {
            self.select(self.focus.selected_row, overview);
        }
    }

    pub fn handle_key(&mut self, key: KeyCode, overview: &Overview) {
        let (row, is_typing) = (self.focus.selected_row, !self.focus.typed.is_empty());
        match key {
            KeyCode::Char(typed @ ('0'..='9' | ':')) if self.focus.typed.len() < LONGEST_NUMBER => {
                self.focus.typed.push(typed)
            }
            KeyCode::Backspace if is_typing => _ = self.focus.typed.pop(),
            KeyCode::Esc if is_typing => self.focus.typed.clear(),
            KeyCode::Enter if is_typing => {
                let typed = std::mem::take(&mut self.focus.typed);
                self.choose(parse_rank(&typed));
            }
            KeyCode::Esc | KeyCode::Backspace | KeyCode::Enter if self.chosen.is_some() => self.choose(None),
            KeyCode::Enter => self.choose(overview.row_at(row).map(|row| row.process)),
            KeyCode::Up | KeyCode::Char('k') => self.go_to(row.saturating_sub(1), overview),
            KeyCode::Down | KeyCode::Char('j') => self.go_to(row + 1, overview),
            KeyCode::PageUp => self.go_to(row.saturating_sub(self.page), overview),
            KeyCode::PageDown | KeyCode::Char(' ') => self.go_to(row + self.page, overview),
            KeyCode::Home | KeyCode::Char('g') => self.sort_anew(self.sort),
            KeyCode::End | KeyCode::Char('G') => {
                (self.anchor, self.focus.selected_row) = (Anchor::End, overview.ranks.saturating_sub(1));
            }
            KeyCode::Left | KeyCode::Char('h' | '<') => self.sort_anew(self.column_after(COLUMNS.len() - 1)),
            KeyCode::Right | KeyCode::Char('l' | '>') => self.sort_anew(self.column_after(1)),
            KeyCode::Char('r') => self.sort_anew(Sort { descending: !self.sort.descending, ..self.sort }),
            _ => {}
        }
    }

    fn choose(&mut self, process: Option<Process>) {
        (self.chosen, self.focus.is_detailed) = (process, process.is_some());
    }

    fn column_after(&self, steps: usize) -> Sort {
        let at = COLUMNS.iter().position(|(column, _)| *column == self.sort.column).unwrap_or(0);
        sort_by(COLUMNS[(at + steps) % COLUMNS.len()].0)
    }

    fn sort_anew(&mut self, sort: Sort) {
        (self.sort, self.anchor, self.focus.first_row, self.focus.selected_row) = (sort, Anchor::Start, 0, 0);
    }

    fn go_to(&mut self, row: u64, overview: &Overview) {
        if overview.view.sort != self.sort {
            return;
        }
        self.select(row, overview);
        let first = overview.row_at(self.focus.first_row).filter(|_| self.focus.first_row > 0);
        self.anchor = first.map_or(Anchor::Start, |row| Anchor::At(self.sort.key(row)));
        if self.chosen.is_some() {
            self.choose(overview.row_at(self.focus.selected_row).map(|row| row.process));
        }
    }

    /// Selects the nearest row that is at hand, and scrolls as little as brings it into sight.
    fn select(&mut self, row: u64, overview: &Overview) {
        let (start, end) = (overview.skipped, overview.skipped + overview.rows.len().max(1) as u64);
        let row = row.clamp(start, end - 1);
        let first =
            self.focus.first_row.min(end.saturating_sub(self.page)).clamp((row + 1).saturating_sub(self.page), row);
        (self.focus.selected_row, self.focus.first_row) = (row, first.max(start));
    }
}

/// `17`, or `1:0` in spawned world 1.
fn parse_rank(text: &str) -> Option<Process> {
    let (world, rank) = text.split_once(':').unwrap_or(("0", text));
    Some(Process { world: WorldId(world.parse().ok()?), rank: Rank(rank.parse().ok()?) })
}

#[cfg(test)]
mod tests {
    use rankrun_pmi::NodeId;
    use rankrun_protocol::top::Row;

    use super::*;

    /// Presses keys on a table of 1000 ranks, with an answer after each. Returns the first and the selected rank.
    fn after(keys: &[KeyCode]) -> (u32, u32) {
        let rows: Vec<_> =
            (0..1000).map(|rank| Row::new(parse_rank(&rank.to_string()).unwrap(), NodeId(0), rank)).collect();
        let (mut navigation, mut scene) = (Navigation::new(sort_by(Column::Rank)), Scene::default());
        navigation.handle_drawn(10);
        for &key in [KeyCode::Null].iter().chain(keys) {
            navigation.handle_key(key, &scene.overview);
            scene.overview =
                Overview::of_node(&navigation.view(&scene, Rect::new(0, 0, 80, 24)), rows.clone(), Vec::new());
            navigation.handle_overview(&scene.overview);
        }
        let rank_at = |row| scene.overview.row_at(row).unwrap().process.rank.0;
        (rank_at(navigation.focus.first_row), rank_at(navigation.focus.selected_row))
    }

    #[test]
    fn the_table_scrolls_through_far_more_rows_than_one_answer_has() {
        use KeyCode::{Char, Down, End, Home, PageDown, PageUp, Up};
        assert_eq!(after(&[Up, Down, Down]), (0, 2));
        assert_eq!(after(&[PageDown; 30]), (291, 300));
        assert_eq!(after(&[&[PageDown; 30][..], &[PageUp; 20]].concat()), (100, 100));
        assert_eq!(after(&[End, Down]), (990, 999));
        assert_eq!(after(&[&[End][..], &[PageUp; 10]].concat()), (899, 899));
        assert_eq!(after(&[End, Home]), (0, 0));
        assert_eq!(after(&[PageDown, Char('r'), Down]), (999, 998));
    }
}

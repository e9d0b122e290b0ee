//! The table of ranks.

use std::time::Duration;

use rankrun_pmi::{Process, WorldId};
use rankrun_protocol::top::{Column, Overview, Row, State};
use ratatui::layout::{Alignment, Constraint};
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{self, Table, Widget};

use super::{Focus, Page, Scene, Theme, map, percent, site_spans};
use crate::render::words;

/// From left to right, each with its title, which is also its name for `--sort`.
pub const COLUMNS: [(Column, &str); 9] = [
    (Column::Rank, "rank"),
    (Column::Host, "host"),
    (Column::State, "state"),
    (Column::Mpi, "mpi"),
    (Column::Memory, "memory"),
    (Column::Threads, "thr"),
    (Column::Cpu, "cpu"),
    (Column::Cpus, "cpus"),
    (Column::Function, "function"),
];

/// From this width on, the time in MPI has a bar and the columns stand further apart.
const ROOMY: u16 = 110;
const WIDEST_COLUMN: usize = 16;

/// `height` includes the line of titles. Returns for how many rows there is room.
pub fn draw(scene: &Scene, focus: Option<&Focus>, culprits: &[Row], height: u16, page: &mut Page<'_>) -> u16 {
    let (overview, theme, room) = (&scene.overview, page.theme, height.saturating_sub(1));
    // The table is shorter when there are more notes, and the selected row must stay in sight.
    let first = focus.map_or(0, |focus| focus.first_row.max((focus.selected_row + 1).saturating_sub(room.into())));
    let shown: Vec<_> = (first..).map_while(|index| overview.row_at(index)).take(room.into()).collect();
    if shown.is_empty() {
        return room;
    }
    let mut remark =
        format!("over the last {}", words::duration(Duration::from_secs(overview.window.as_secs().max(1))));
    if (shown.len() as u64) < overview.ranks {
        remark = format!("{}-{} of {}, {remark}", first + 1, first + shown.len() as u64, overview.ranks);
    }
    page.heading("Ranks", remark.dim().into());

    let is_roomy = page.free.width >= ROOMY;
    let mut lines = vec![COLUMNS.map(|(column, title)| self::title(column, title, overview, theme))];
    for row in &shown {
        let is_culprit = culprits.iter().any(|culprit| culprit.process == row.process);
        lines.push(COLUMNS.map(|(column, _)| cell(column, row, is_culprit, is_roomy, scene, theme)));
    }
    let widths = COLUMNS.iter().enumerate().map(|(index, (column, _))| {
        let widest = lines.iter().map(|cells| cells[index].width()).max().unwrap_or(0);
        // The state changes every second, and the columns after it should not move when it does.
        let width = if *column == Column::State { widest.max("sleeping".len()) } else { widest };
        if *column == Column::Function {
            Constraint::Fill(1)
        } else {
            Constraint::Length(width.min(WIDEST_COLUMN) as u16)
        }
    });
    let widths: Vec<_> = widths.collect();
    let selected = focus.map(|focus| (focus.selected_row + 1).saturating_sub(first));
    let rows = (0..).zip(lines).map(|(line, cells)| {
        let is_selected = selected == Some(line);
        let cells = cells.into_iter().zip(COLUMNS).map(|(mut cell, (column, _))| {
            if is_selected {
                cell.spans.iter_mut().for_each(|span| span.style = Style::new());
            }
            cell.alignment(alignment(column))
        });
        widgets::Row::new(cells).style(if is_selected { theme.selection() } else { Style::new() })
    });
    let area = page.take(shown.len() as u16 + 1);
    Table::new(rows, widths).column_spacing(if is_roomy { 2 } else { 1 }).render(area, page.buffer);
    room
}

/// `3`, or `1:3` in a spawned world.
pub fn rank(process: Process) -> String {
    match process.world {
        WorldId(0) => process.rank.to_string(),
        world => format!("{world}:{}", process.rank),
    }
}

pub fn state(state: &State) -> &'static str {
    match state {
        State::Unknown => "-",
        State::InMpi => "in MPI",
        State::Running => "running",
        State::Sleeping => "sleeping",
        State::Disk => "disk",
        State::Stopped => "stopped",
        State::Hidden(_) => "no stack",
        State::Finalized => "finalized",
        State::Ended => "ended",
    }
}

fn title(column: Column, title: &str, overview: &Overview, theme: Theme) -> Line<'static> {
    let (sort, title) = (overview.view.sort, title.to_uppercase());
    if sort.column == column {
        Span::styled(format!("{title}{}", theme.arrow(sort.descending)), theme.heading()).into()
    } else {
        title.bold().into()
    }
}

fn alignment(column: Column) -> Alignment {
    match column {
        Column::Host | Column::State | Column::Cpus | Column::Function => Alignment::Left,
        Column::Rank | Column::Mpi | Column::Memory | Column::Threads | Column::Cpu => Alignment::Right,
    }
}

fn cell(column: Column, row: &Row, is_culprit: bool, is_roomy: bool, scene: &Scene, theme: Theme) -> Line<'static> {
    match column {
        Column::Rank if is_culprit => {
            Span::styled(format!("{} {}", theme.culprit_sign(), rank(row.process)), theme.culprit()).into()
        }
        Column::Rank => rank(row.process).into(),
        Column::Host => map::label(scene, row.node).into(),
        Column::State if matches!(row.state, State::Stopped | State::Disk) => {
            Span::styled(state(&row.state), theme.warning()).into()
        }
        Column::State => state(&row.state).into(),
        Column::Mpi => match row.in_mpi {
            Some(share) if is_roomy => {
                Span::styled(format!("{} {:>4}", theme.bar(share, 8), percent(share)), theme.share(share)).into()
            }
            Some(share) => Span::styled(percent(share), theme.share(share)).into(),
            None => "-".into(),
        },
        Column::Function => row.now.iter().flat_map(site_spans).collect(),
        _ if row.threads == 0 => "-".into(),
        Column::Memory if row.growth.is_some() => {
            Span::styled(format!("+{}", words::size(row.resident_bytes)), theme.warning()).into()
        }
        Column::Memory => words::size(row.resident_bytes).into(),
        Column::Threads => row.threads.to_string().into(),
        Column::Cpu => format!("{:>4}", percent(row.cpu)).into(),
        Column::Cpus => words::clipped(row.cpus.to_string().as_bytes(), WIDEST_COLUMN - 3).into(),
    }
}

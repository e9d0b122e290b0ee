//! The map of ranks by host.
//!
//! While there is room, each host has its name and a block of cells. With more hosts than that, a cell is one or
//! more whole hosts, and each line has the name of its first.

use rankrun_pmi::NodeId;
use rankrun_protocol::top::{Cell, MOST_CELLS, Row, Scale, Share};
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};

use super::{Page, Scene};
use crate::render::words;

const WHOLE_HOST: u32 = u32::MAX;
const LONGEST_LABEL: usize = 16;
/// Between two hosts' blocks.
const GAP: u32 = 2;
/// A host's name is not worth its room beside fewer cells than this, unless it has no more ranks.
const FEWEST_CELLS: u32 = 4;
/// A small job's cells take this many columns each, of which the last is empty.
const WIDE: u32 = 3;
const WIDEST_MAP: u16 = 320;

/// The room that the map has, and what must go into it.
struct Grid {
    hosts: u32,
    ranks_on_a_host: u32,
    /// With the space after it.
    label: u32,
    width: u32,
    height: u32,
}

impl Grid {
    fn new(scene: &Scene, width: u16, height: u16) -> Self {
        let longest = scene.layout.nodes.iter().map(|node| label(scene, node.id).chars().count()).max();
        Self {
            hosts: (scene.layout.nodes.len() as u32).max(1),
            ranks_on_a_host: scene.overview.most_on_a_host.max(1),
            label: longest.unwrap_or(0) as u32 + 1,
            width: width.min(WIDEST_MAP).into(),
            height: height.into(),
        }
    }

    /// How many hosts go on a line, if all fit with blocks of this many columns.
    fn blocks_on_a_line(&self, columns: u32) -> Option<u32> {
        let blocks = (self.width + GAP) / (self.label + GAP).saturating_add(columns);
        (blocks * self.height >= self.hosts).then_some(blocks)
    }

    fn cells_on_a_line(&self) -> u32 {
        self.width.saturating_sub(self.label).max(1)
    }
}

pub fn scale(scene: &Scene, width: u16, height: u16) -> Scale {
    let grid = Grid::new(scene, width, height);
    let mut ranks = 1;
    loop {
        let cells = grid.ranks_on_a_host.div_ceil(ranks);
        if grid.blocks_on_a_line(cells).is_some() {
            return Scale { hosts: 1, ranks };
        } else if cells <= FEWEST_CELLS {
            let room = (grid.cells_on_a_line() * grid.height).min(MOST_CELLS as u32);
            return Scale { hosts: grid.hosts.div_ceil(room), ranks: WHOLE_HOST };
        }
        ranks *= 2;
    }
}

pub fn draw(scene: &Scene, culprits: &[Row], selected: Option<&Row>, height: u16, page: &mut Page<'_>) {
    let Some(scale) = scene.overview.view.scale.filter(|_| scene.overview.ranks > 0) else { return };
    let (grid, theme) = (Grid::new(scene, page.free.width, height), page.theme);
    let cells = grid.ranks_on_a_host.div_ceil(scale.ranks.max(1));
    let is_wide = scale.ranks == 1 && grid.blocks_on_a_line(cells.saturating_mul(WIDE)).is_some();
    let draw_cell = |cell: Cell| {
        let is_culprit = culprits.iter().any(|row| scale.cell_of(row) == cell);
        let (sign, mut style) = match scene.overview.map.get(&cell) {
            _ if is_culprit => (theme.culprit_sign(), theme.culprit()),
            Some(&Some(share)) => (theme.level(share), theme.share(share)),
            Some(None) => ('.', Style::new().dim()),
            None if scene.silent.contains(NodeId(cell.0.saturating_mul(scale.hosts))) => ('?', theme.warning()),
            None => (' ', Style::new()),
        };
        if selected.is_some_and(|row| scale.cell_of(row) == cell) {
            style = style.underlined();
        }
        let repeats = if is_wide && theme.has_unicode { 2 } else { 1 };
        [Span::styled(sign.to_string().repeat(repeats), style), Span::from(if is_wide { " " } else { "" })]
    };
    let draw_label = |node| format!("{:1$}", label(scene, NodeId(node)), grid.label as usize).dim();

    let mut lines = Vec::new();
    if scale.ranks == WHOLE_HOST {
        let groups: Vec<_> = (0..grid.hosts.div_ceil(scale.hosts.max(1))).collect();
        for groups in groups.chunks(grid.cells_on_a_line() as usize) {
            let mut line = Line::from(draw_label(groups[0] * scale.hosts));
            line.extend(groups.iter().flat_map(|&group| draw_cell((group, 0))));
            lines.push(line);
        }
    } else {
        // After a resize, the cells may not fit until the next answer comes.
        let blocks = grid.blocks_on_a_line(cells.saturating_mul(if is_wide { WIDE } else { 1 })).unwrap_or(1);
        for hosts in Vec::from_iter(0..grid.hosts).chunks(blocks as usize).take(height.into()) {
            let mut line = Line::default();
            for &host in hosts {
                line.push_span(draw_label(host));
                line.extend((0..cells.min(grid.width)).flat_map(|place| draw_cell((host, place))));
                line.push_span(" ".repeat(GAP as usize));
            }
            lines.push(line);
        }
    }
    page.heading(&format!("Time in MPI, {}", what_a_cell_is(scale)), legend(!culprits.is_empty(), page));
    lines.into_iter().take(height.into()).for_each(|line| page.line(line));
}

fn what_a_cell_is(scale: Scale) -> String {
    match scale {
        Scale { ranks: 1, .. } => "by rank".to_owned(),
        Scale { hosts: 1, ranks: WHOLE_HOST } => "least on each host".to_owned(),
        Scale { hosts, ranks: WHOLE_HOST } => format!("least on each {hosts} hosts"),
        Scale { ranks, .. } => format!("least of each {ranks} ranks"),
    }
}

fn legend(has_culprits: bool, page: &Page<'_>) -> Line<'static> {
    let (theme, mut line) = (page.theme, Line::default());
    if has_culprits {
        line.extend([Span::styled(theme.culprit_sign().to_string(), theme.culprit()), " waited for  ".dim()]);
    }
    line.push_span("0% ".dim());
    let steps = if theme.has_unicode { 8 } else { 10 };
    for share in (0..steps).map(|step| Share::of(2 * step + 1, 2 * steps)) {
        line.push_span(Span::styled(theme.level(share).to_string(), theme.share(share)));
    }
    line.push_span(" 100%".dim());
    line
}

/// A host's name without its domain, and if that is still long, only its end, which tells it from the others.
pub fn label(scene: &Scene, node: NodeId) -> String {
    let name = scene.layout.host(node);
    let is_address = name.starts_with(|first: char| first.is_ascii_digit());
    let name = words::printable(name.split('.').next().filter(|_| !is_address).unwrap_or(name).as_bytes());
    name.chars().skip(name.chars().count().saturating_sub(LONGEST_LABEL)).collect()
}

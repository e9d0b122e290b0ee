//! The screen for one rank: where its time goes, its stack, and its recent output.

use rankrun_protocol::stack::Stack;
use rankrun_protocol::top::{Detail, Row, State};
use ratatui::style::Stylize;
use ratatui::text::Line;

use super::{Page, Scene, counted, draw_sites, percent, table, wrap};
use crate::render::stacks::why_no_stack;
use crate::render::words;

pub fn draw(detail: &Detail, scene: &Scene, page: &mut Page<'_>) {
    for line in wrap(&facts(&detail.row, scene), page.free.width) {
        page.line(Line::from(line).bold());
    }
    let sites = detail.sites.iter().map(|(site, share)| (site, *share)).collect();
    draw_sites("Where its time goes", sites, page.free.height / 5, page);

    let output = String::from_utf8_lossy(&detail.output);
    let output: Vec<_> = output.lines().map(|line| line.rsplit('\r').next().unwrap_or(line)).collect();
    // The output gets up to half of what is left, and more if the stack is short.
    let room = usize::from(page.free.height.saturating_sub(2 * page.heading_height()));
    let for_stack = room.saturating_sub(output.len().max(1).min(room / 2));
    let mut stack = match (&detail.row.state, &detail.stack) {
        (State::Hidden(reason), _) => vec![Line::from(format!("None: {}.", why_no_stack(reason))).dim()],
        (_, Some(stack)) => stack_lines(stack),
        (_, None) => vec![Line::from("None.").dim()],
    };
    if stack.len() > for_stack {
        let left_out = stack.drain(for_stack.saturating_sub(1)..).count();
        stack.push(Line::from(format!("... and {left_out} more")).dim());
    }
    page.heading("Stack", "innermost first".dim().into());
    stack.into_iter().for_each(|line| page.line(line));

    page.heading("Recent output", Line::default());
    if output.is_empty() {
        page.line(Line::from("None.").dim());
    }
    for line in &output[output.len().saturating_sub(page.free.height.into())..] {
        page.line(words::printable(line.as_bytes()).into());
    }
}

fn facts(row: &Row, scene: &Scene) -> String {
    let host = words::printable(scene.layout.host(row.node).as_bytes());
    let mut facts = vec![table::state(&row.state).to_owned()];
    facts.extend(row.in_mpi.map(|share| format!("{} of its time in MPI", percent(share))));
    if row.threads > 0 {
        facts.push(words::size(row.resident_bytes));
        facts.extend(row.growth.map(|growth| format!("growing by {} a minute", words::size(growth * 60))));
        let (threads, cpus) = (counted(row.threads.into(), "thread"), super::sentences::cpus(&row.cpus));
        facts.push(format!("{threads} using {} of a CPU, on {cpus}", percent(row.cpu)));
    }
    format!("{} on {host}: {}.", words::subject(&[row.process].into_iter().collect()), facts.join(", "))
}

fn stack_lines(stack: &Stack) -> Vec<Line<'static>> {
    let names: Vec<_> =
        stack.frames.iter().map(|it| words::printable(it.function.as_deref().unwrap_or("?").as_bytes())).collect();
    let width = names.iter().map(|name| name.chars().count()).max().unwrap_or(0).min(48);
    let mut lines = Vec::from_iter(stack.call.as_ref().map(|call| Line::from(words::printable(call.as_bytes()))));
    for (frame, name) in stack.frames.iter().zip(names) {
        let place = words::printable(words::place(frame).as_bytes());
        lines.push(Line::from(vec![format!("{name:width$}  ").into(), place.dim()]));
        if frame.omitted > 0 {
            lines.push(Line::from(format!("... {} left out", counted(frame.omitted.into(), "call"))).dim());
        }
    }
    lines
}

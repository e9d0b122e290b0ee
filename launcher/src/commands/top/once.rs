//! `--once` and `--json`: watch for some seconds, and print what was seen.

use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};
use rankrun_protocol::top::{Anchor, Column, MOST_ROWS, Overview, Sort, View, WINDOW};
use ratatui::crossterm;
use ratatui::layout::Rect;

use super::viewer::Viewer;
use crate::analysis::slowness::Slowness;
use crate::control::ControlError;
use crate::render::json;
use crate::render::top::Scene;
use crate::terminal::{self, Outcome};

/// With this many samples, a rank's share of time is within 5 points of the truth 19 times in 20.
const GOOD_SAMPLES: u32 = 400;
/// A script gets its answer after this time, unless there is no verdict yet, as on a host with very many ranks.
const USUAL_WATCH: Duration = Duration::from_secs(10);
/// A running launcher answers within two seconds, so only a stopped one takes this long.
const ANSWER_LIMIT_MS: u16 = 15_000;
/// The screen for a file or a pipe.
const PAGE: Rect = Rect::new(0, 0, 100, 48);

pub fn print_screen(mut viewer: Viewer, sort: Sort, time: Option<Duration>) -> Outcome {
    let size = io::stdout().is_terminal().then(crossterm::terminal::size).and_then(Result::ok);
    let screen = Rect { width: size.map_or(PAGE.width, |(width, _)| width.max(80)), ..PAGE };
    let view =
        |scene: &Scene| View { sort, rows: screen.height, scale: Some(scene.scale_for(screen)), ..View::default() };
    watch(&mut viewer, view, time)?;
    terminal::print(viewer.scene.text(screen))
}

pub fn print_json(mut viewer: Viewer, time: Option<Duration>) -> Outcome {
    let sort = Sort { column: Column::Rank, descending: false };
    let view = View { sort, rows: MOST_ROWS, ..View::default() };
    watch(&mut viewer, |_| view.clone(), time)?;
    let mut rows = viewer.scene.overview.rows.clone();
    let is_last_page = |page: &Overview| page.skipped + page.rows.len() as u64 >= page.ranks;
    while let Some(last) = rows.last().map(|row| sort.key(row)).filter(|_| !is_last_page(&viewer.scene.overview)) {
        refresh(&mut viewer, View { anchor: Anchor::At(last.clone()), ..view.clone() })?;
        rows.extend(viewer.scene.overview.rows.iter().filter(|row| sort.key(row) > last).cloned());
    }
    terminal::print(json::top::line(&viewer.scene, &rows))
}

/// If the job ends meanwhile, the scene keeps the last overview from before its ranks began to leave.
fn watch(viewer: &mut Viewer, view: impl Fn(&Scene) -> View, time: Option<Duration>) -> Result<(), ControlError> {
    let began = Instant::now();
    let mut fullest = Overview::default();
    loop {
        match refresh(viewer, view(&viewer.scene)) {
            Err(ControlError::Ended) if fullest.sampled() > 0 => {
                terminal::note("the job has ended; this is how it was last seen");
                viewer.scene.overview = fullest;
                return Ok(());
            }
            outcome => outcome?,
        }
        let overview = &viewer.scene.overview;
        let needs_longer = overview.sampled() > 0 && Slowness::of(overview) == Slowness::TooFewSamples;
        let limit = time.unwrap_or(if needs_longer { WINDOW } else { USUAL_WATCH });
        let is_good = time.is_none() && overview.fewest_samples.is_some_and(|samples| samples >= GOOD_SAMPLES);
        // The first answer tells the job's size, and only the next has a map of the right scale.
        if (is_good || began.elapsed() >= limit) && overview.view == view(&viewer.scene) {
            return Ok(());
        }
        if overview.sampled() >= fullest.sampled() {
            fullest = overview.clone();
        }
        std::thread::sleep(viewer.next_question().min(began + limit).saturating_duration_since(Instant::now()));
    }
}

fn refresh(viewer: &mut Viewer, view: View) -> Result<(), ControlError> {
    viewer.ask(view)?;
    if poll(&mut [PollFd::new(viewer.client.as_fd(), PollFlags::POLLIN)], ANSWER_LIMIT_MS) == Ok(0) {
        return Err(ControlError::Silent);
    }
    let reply = viewer.client.receive()?;
    viewer.handle_reply(reply)
}

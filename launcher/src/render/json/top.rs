//! What `rankrun top --json` prints. Scripts read it, so its fields only ever grow in number.

use rankrun_protocol::top::{Row, Share, Site, State};
use serde::Serialize;

use super::{record, stacks};
use crate::analysis::slowness::{self, Slowness};
use crate::render::top::Scene;
use crate::render::top::sentences::{self, Topic};

const VERSION: u32 = 1;

#[derive(Serialize)]
struct Top<'a> {
    version: u32,
    seconds: f64,
    mpi_percent: Option<f64>,
    verdict: Verdict,
    notes: Vec<Note>,
    sites: Vec<HotSite>,
    ranks: Vec<Rank<'a>>,
}

#[derive(Serialize)]
struct Verdict {
    kind: &'static str,
    text: String,
    /// Up to eight of the `count` that the verdict is about.
    ranks: Vec<Who>,
    count: u64,
}

#[derive(Serialize)]
struct Who {
    world: u32,
    rank: u32,
}

#[derive(Serialize)]
struct Note {
    kind: Topic,
    text: String,
}

#[derive(Serialize)]
struct HotSite {
    percent: f64,
    #[serde(flatten)]
    place: Place,
}

#[derive(Serialize)]
struct Place {
    in_mpi: bool,
    call: Option<String>,
    frame: Option<record::Frame>,
}

#[derive(Serialize)]
struct Rank<'a> {
    #[serde(flatten)]
    who: Who,
    host: &'a str,
    state: &'static str,
    samples: u32,
    mpi_percent: Option<f64>,
    resident_bytes: u64,
    growth_bytes_per_second: Option<u64>,
    threads: u32,
    cpu_percent: f64,
    cpu_wait_percent: f64,
    cpus: String,
    now: Option<Place>,
    work: Option<Place>,
}

/// `rows` has every rank. The line ends with its newline.
pub fn line(scene: &Scene, rows: &[Row]) -> String {
    let overview = &scene.overview;
    let hot = |(site, sum): &(Site, u64)| HotSite { percent: percent(overview.share_of(*sum)), place: place(site) };
    let top = Top {
        version: VERSION,
        seconds: overview.window.as_millis() as f64 / 1000.0,
        mpi_percent: slowness::in_mpi(overview).map(percent),
        verdict: verdict(scene),
        notes: sentences::notes(scene).into_iter().map(|note| Note { kind: note.topic, text: note.text }).collect(),
        sites: overview.sites.iter().map(hot).collect(),
        ranks: rows.iter().map(|row| rank(row, scene)).collect(),
    };
    serde_json::to_string(&top).expect("these types have only string keys") + "\n"
}

fn verdict(scene: &Scene) -> Verdict {
    let slowness = Slowness::of(&scene.overview);
    let (kind, few) = match slowness {
        Slowness::Starting => ("starting", None),
        Slowness::TooFewSamples | Slowness::Hidden | Slowness::NoneStandsOut => ("unknown", None),
        Slowness::Stopped(few) => ("stopped", Some(few)),
        Slowness::HeldUp { by, .. } => ("held_up", Some(by)),
        Slowness::Underworked(few) => ("underworked", Some(few)),
        Slowness::AllWaiting => ("all_waiting", None),
        Slowness::Communicating => ("communicating", None),
        Slowness::Balanced => ("balanced", None),
        Slowness::OutsideMpi => ("outside_mpi", None),
    };
    let ranks = few.iter().flat_map(|few| few.rows).map(who).collect();
    Verdict { kind, text: sentences::verdict(&slowness, scene), ranks, count: few.map_or(0, |few| few.count) }
}

fn rank<'a>(row: &Row, scene: &'a Scene) -> Rank<'a> {
    Rank {
        who: who(row),
        host: scene.layout.host(row.node),
        state: match row.state {
            State::Unknown => "unknown",
            State::InMpi => "mpi",
            State::Running => "running",
            State::Sleeping => "sleeping",
            State::Disk => "disk",
            State::Stopped => "stopped",
            State::Hidden(_) => "hidden",
            State::Finalized => "finalized",
            State::Ended => "ended",
        },
        samples: row.samples,
        mpi_percent: row.in_mpi.map(percent),
        resident_bytes: row.resident_bytes,
        growth_bytes_per_second: row.growth,
        threads: row.threads,
        cpu_percent: percent(row.cpu),
        cpu_wait_percent: percent(row.queued),
        cpus: row.cpus.to_string(),
        now: row.now.as_ref().map(place),
        work: row.work.as_ref().map(place),
    }
}

fn who(row: &Row) -> Who {
    Who { world: row.process.world.0, rank: row.process.rank.0 }
}

fn place(site: &Site) -> Place {
    Place { in_mpi: site.in_mpi, call: site.call.clone(), frame: site.frame.as_ref().map(stacks::frame) }
}

fn percent(share: Share) -> f64 {
    f64::from(share.0 / 10) / 10.0
}

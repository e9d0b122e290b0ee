//! What `rankrun top` says in words: who holds the job up, and what else is amiss.

use std::time::Duration;

use rankrun_protocol::Ranks;
use rankrun_protocol::top::{Cpus, Crowding, Notable, Row, Site, State};
use serde::Serialize;

use super::{Scene, counted, percent};
use crate::analysis::slowness::{self, Few, Slowness};
use crate::render::stacks::why_no_stack;
use crate::render::words;

pub struct Remark {
    pub topic: Topic,
    pub text: String,
}

/// Scripts see these names in the JSON.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Topic {
    SilentHosts,
    SharedCpus,
    GrowingMemory,
    WaitsForCpu,
    NoStack,
}

pub fn verdict(slowness: &Slowness<'_>, scene: &Scene) -> String {
    let overview = &scene.overview;
    let in_mpi = percent(slowness::in_mpi(overview).unwrap_or_default());
    let chiefly =
        slowness::hottest(overview, true).map(|site| format!(", chiefly in {}", place(site))).unwrap_or_default();
    let work = slowness::hottest(overview, false)
        .map(|site| format!(" Most work is done in {}.", place(site)))
        .unwrap_or_default();
    let text = match slowness {
        Slowness::Starting if scene.silent.is_empty() => "The job is still starting.".to_owned(),
        Slowness::Starting => "No host has answered.".to_owned(),
        Slowness::TooFewSamples if overview.sampled() == 0 && overview.window.as_secs() > 2 => {
            "No rank is left to sample.".to_owned()
        }
        Slowness::TooFewSamples => "There are too few samples yet to say who holds the job up.".to_owned(),
        Slowness::Hidden => "Who holds the job up cannot be said, since no rank's stack can be read.".to_owned(),
        Slowness::Stopped(few) => format!("{} {} stopped by a signal.", who(*few, scene), verb(*few, "is", "are")),
        Slowness::HeldUp { by, waiting } => {
            let first = &by.rows[0];
            // A rank that sleeps may just as well have nothing to do.
            let sleeps = first.work.as_ref().is_some_and(|site| site.call.is_some());
            let holds = if sleeps { verb(*by, "seems to hold", "seem to hold") } else { verb(*by, "holds", "hold") };
            let it = if by.count == 1 { "it".to_owned() } else { first.process.to_string() };
            let doing =
                first.work.as_ref().map(|site| format!(", while {it} is in {}", place(site))).unwrap_or_default();
            let (who, waiting) = (who(*by, scene), percent(*waiting));
            format!("{who} {holds} the others up: they spend {waiting} of their time in MPI{chiefly}{doing}.")
        }
        Slowness::Underworked(few) => {
            let (who, has) = (
                who(*few, scene),
                verb(*few, "has less to do than most: it spends", "have less to do than most: they spend up to"),
            );
            format!(
                "{who} {has} {} of the time in MPI{chiefly}.{work}",
                percent(few.rows[0].in_mpi.unwrap_or_default())
            )
        }
        Slowness::AllWaiting => {
            format!("Every rank is in MPI all the time{chiefly}. `rankrun stacks` says whether the job is stuck.")
        }
        Slowness::Communicating => {
            format!("No one rank holds the others up, but they spend {in_mpi} of their time in MPI{chiefly}.")
        }
        Slowness::Balanced if overview.sampled() == 1 => {
            format!("One rank runs, and spends {in_mpi} of its time in MPI.{work}")
        }
        Slowness::Balanced => format!("The job is balanced, with {in_mpi} of its time in MPI.{work}"),
        Slowness::NoneStandsOut => format!("No rank stands out so far, and {in_mpi} of the time goes to MPI{chiefly}."),
        Slowness::OutsideMpi => format!("No rank waits in MPI.{work}"),
    };
    words::printable(text.as_bytes())
}

/// The most pressing first.
pub fn notes(scene: &Scene) -> Vec<Remark> {
    let (overview, mut notes) = (&scene.overview, Vec::new());
    let mut note = |topic, text: String| notes.push(Remark { topic, text: words::printable(text.as_bytes()) });
    if !scene.silent.is_empty() {
        note(
            Topic::SilentHosts,
            format!("No answer from {}, whose ranks are left out.", words::hosts(&scene.silent, &scene.layout)),
        );
    }
    if let Some((worst, hosts)) = &overview.crowding {
        note(Topic::SharedCpus, crowding(worst, *hosts, scene));
    }
    if let Some(few) = Few::all(overview, Notable::Growing) {
        let (keeps, by) = (verb(few, "keeps", "keep"), verb(few, "by", "by up to"));
        let rate = words::size(few.rows[0].growth.unwrap_or(0).saturating_mul(60));
        let full = overview.memory_runs_out.filter(|(time, _)| time.as_secs() < 24 * 3600).map(|(time, node)| {
            let time = if time.as_secs() < 120 { time } else { Duration::from_secs(time.as_secs() / 60 * 60) };
            format!(" At that rate {} is full in {}.", scene.layout.host(node), words::duration(time))
        });
        note(
            Topic::GrowingMemory,
            format!("{} {keeps} growing, {by} {rate} a minute.{}", who(few, scene), full.unwrap_or_default()),
        );
    }
    // Where the job crowds itself, that is the reason, and has been said.
    if let Some(few) = Few::all(overview, Notable::Starved).filter(|_| overview.crowding.is_none()) {
        let (waits, share) = (verb(few, "waits for a CPU", "wait for a CPU up to"), percent(few.rows[0].queued));
        note(
            Topic::WaitsForCpu,
            format!("{} {waits} {share} of the time, while something else runs there.", who(few, scene)),
        );
    }
    if let Some(few) = Few::all(overview, Notable::Hidden)
        && let State::Hidden(reason) = &few.rows[0].state
    {
        note(
            Topic::NoStack,
            format!("{} {} no stack: {}.", who(few, scene), verb(few, "has", "have"), why_no_stack(reason)),
        );
    }
    notes
}

/// `CPU 3` or `CPUs 0-7`.
pub fn cpus(cpus: &Cpus) -> String {
    format!("{} {}", if cpus.len() == 1 { "CPU" } else { "CPUs" }, words::clipped(cpus.to_string().as_bytes(), 24))
}

fn crowding(Crowding { node, ranks, threads, cpus: shared, idle }: &Crowding, hosts: u32, scene: &Scene) -> String {
    let who = if *threads as usize > ranks.len() {
        format!("{threads} busy threads of {}", words::named(ranks))
    } else {
        words::subject(ranks)
    };
    let mut text = format!("{who} on {} share {}", scene.layout.host(*node), cpus(shared));
    if !idle.is_empty() {
        text += &format!(", while {} {} idle", cpus(idle), if idle.len() == 1 { "is" } else { "are" });
    }
    if hosts > 1 {
        let others = counted((hosts - 1).into(), "other host");
        text += &format!(". {others} {} crowded too", if hosts == 2 { "is" } else { "are" });
    }
    text + "."
}

/// `Ranks 3,7 on node1`, or `500 ranks, such as 3 on node1,` if they are not all known.
fn who(few: Few<'_>, scene: &Scene) -> String {
    let ranks_of = |rows: &[Row]| rows.iter().map(|row| row.process).collect::<Ranks>();
    if few.count == few.rows.len() as u64 {
        let ranks = ranks_of(few.rows);
        return format!("{} on {}", words::subject(&ranks), words::hosts_of(&ranks, &scene.layout));
    }
    let first = ranks_of(&few.rows[..1]);
    format!("{} ranks, such as {} on {},", few.count, words::brief(&first), words::hosts_of(&first, &scene.layout))
}

fn verb<'a>(few: Few<'_>, one: &'a str, many: &'a str) -> &'a str {
    if few.count == 1 { one } else { many }
}

/// `MPI_Allreduce at cg.c:88`, `refine (mesh.c:204)`, or as near to that as the symbols allow.
fn place(site: &Site) -> String {
    let (name, is_call) = (site.name().unwrap_or("unknown code"), site.in_mpi || site.call.is_some());
    let Some(frame) = &site.frame else { return name.to_owned() };
    match (&frame.source, &frame.function) {
        (Some(source), _) if is_call => format!("{name} at {source}"),
        (Some(source), _) => format!("{name} ({source})"),
        (None, Some(function)) if is_call => format!("{name} from {function}"),
        (None, _) if is_call => format!("{name} from {}", words::place(frame)),
        (None, _) => name.to_owned(),
    }
}

//! The lines of `--summary`.

use std::cmp::Reverse;
use std::time::Duration;

use rankrun_protocol::calls::{MpiSite, Unobserved};
use rankrun_protocol::profile::{Profile, SiteTimes};
use rankrun_protocol::stack::Frame;

use super::memory::peak_sentence;
use super::words::{self, by_number, duration, quoted};
use crate::analysis::summary::{Holdup, Summary};
use crate::job::layout::Layout;

const SITES_SHOWN: usize = 3;
/// A site with less of the ranks' time than this is not worth a line.
const LEAST_SITE_SHARE: f64 = 0.01;

pub fn text(summary: &Summary, layout: &Layout) -> String {
    let profile = &summary.profile;
    let mut lines = vec![headline(summary, layout)];
    match &summary.holdup {
        Some(holdup) => lines.push(holdup_sentence(holdup, layout)),
        None if profile.total.ranks < 2 => {}
        None if profile.unobserved.is_empty() && summary.lost.is_empty() => {
            lines.push("The work is balanced: no rank holds the others up.".into());
        }
        None => lines.push("The work is balanced among the ranks that were timed.".into()),
    }
    lines.extend(site_table(profile));
    lines.extend(peak_sentence(&summary.peaks));
    for (&reason, ranks) in &profile.unobserved {
        lines.push(format!("{} could not be timed: {}.", words::subject(ranks), why_unobserved(reason)));
    }
    if !summary.lost.is_empty() {
        lines.push(format!("The times of the ranks on {} were lost.", words::hosts(&summary.lost, layout)));
    }
    lines.join("\n  ")
}

/// The sites, with the most time first.
pub fn by_time(profile: &Profile) -> Vec<(&MpiSite, &SiteTimes)> {
    let mut sites = Vec::from_iter(&profile.sites);
    sites.sort_by_key(|(_, times)| Reverse(times.time));
    sites
}

/// Zero if the whole is.
pub fn share(part: Duration, whole: Duration) -> f64 {
    if whole.is_zero() { 0.0 } else { part.div_duration_f64(whole) }
}

pub fn why_unobserved(reason: Unobserved) -> &'static str {
    match reason {
        Unobserved::NoSharedMpi => "MPI is linked statically, or the program runs under valgrind",
        Unobserved::NoGlibc => "the program does not use glibc",
        Unobserved::CannotTrace => "ptrace is forbidden, or another tool traces the program",
        Unobserved::BlocksSignal => "the program blocks or ignores SIGSEGV during MPI_Init",
        Unobserved::ShadowStack => "the program runs with a shadow stack",
        Unobserved::NotWaiting => "the MPI library does not wait in MPI_Init in a way that rankrun knows",
        Unobserved::CannotLoad => "rankrun's library could not be loaded; check /proc, ulimit -f and ulimit -v",
        Unobserved::CannotHook => "the system forbids changes to the MPI library's symbols, or memory is short",
        Unobserved::Ended => "the program ended during MPI_Init",
    }
}

fn headline(summary: &Summary, layout: &Layout) -> String {
    let Profile { total, longest, unobserved, .. } = &summary.profile;
    if total.ranks == 0 {
        let is_known = unobserved.is_empty() && summary.lost.is_empty();
        return if is_known { "no rank called MPI after MPI_Init" } else { "there are no times to show" }.into();
    }
    let counted = |count: usize, noun| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    format!(
        "{} on {} ran for {}, {:.0}% of it in MPI",
        counted(
            layout.all_worlds().map(|(_, world)| world.size() as usize).sum::<usize>().max(total.ranks as usize),
            "rank"
        ),
        counted(layout.nodes.len(), "host"),
        duration(*longest),
        100.0 * share(total.in_mpi, total.span)
    )
}

fn holdup_sentence(Holdup { ranks, busiest, wait, wait_site }: &Holdup, layout: &Layout) -> String {
    let (holds, it) = (by_number(ranks, "holds", "hold"), by_number(ranks, "it", "them"));
    let hosts = if ranks.len() == 1 { layout.host(busiest.node).to_owned() } else { words::hosts_of(ranks, layout) };
    let on = if hosts.is_empty() { hosts } else { format!(" on {hosts}") };
    let who = format!("{}{on} {holds} the others up", words::subject(ranks));
    let place = match wait_site {
        Some((site, part)) if share(*part, *wait) >= 0.9 => format!(" in {}", call_at(site)),
        Some((site, part)) => format!(", {} of that in {}", duration(*part), call_at(site)),
        None => String::new(),
    };
    let meanwhile = busiest.busy_in.as_ref().map_or(String::new(), |frame| {
        let name = if ranks.len() == 1 { "it".to_owned() } else { busiest.process.to_string() };
        format!(", while {name} is in {}", function_at(frame))
    });
    format!("{who}: they wait {} for {it}{place}{meanwhile}.", duration(*wait))
}

fn site_table(profile: &Profile) -> Vec<String> {
    let mut sites = by_time(profile);
    sites.retain(|(_, times)| share(times.time, profile.total.span) >= LEAST_SITE_SHARE);
    sites.truncate(SITES_SHOWN);
    let width = sites.iter().map(|(site, _)| site.call.len()).max().unwrap_or(0);
    let row = |(site, times): &(&MpiSite, &SiteTimes)| {
        let percent = 100.0 * share(times.time, profile.total.span);
        format!("{percent:>4.0}%  {:width$}  {}", quoted(&site.call), function_at(&site.frame))
    };
    sites.iter().map(row).collect()
}

/// `MPI_Allreduce at cg.c:88`, or `MPI_Allreduce from solve` without source lines.
fn call_at(MpiSite { call, frame }: &MpiSite) -> String {
    match &frame.source {
        Some(source) => quoted(&format!("{call} at {source}")),
        None => format!("{} from {}", quoted(call), function_at(frame)),
    }
}

/// `refine (mesh.c:204)`.
fn function_at(frame: &Frame) -> String {
    match (&frame.function, words::place(frame)) {
        (None, place) if place.is_empty() => "other places".to_owned(),
        (None, place) => quoted(&place),
        (Some(function), place) => format!("{} ({})", quoted(function), quoted(&place)),
    }
}

#[cfg(test)]
mod tests {
    use rankrun_pmi::NodeId;

    use super::*;
    use crate::analysis::fixtures::ranks;
    use crate::render::samples::{layout, peaks, summary};

    /// What is said of the balance of a job in which most ranks work for `usual` seconds of 100, and `odd` ones do not.
    fn verdict(size: u32, usual: u64, odd: &str, seconds: u64) -> String {
        let mut all = vec![usual; size as usize];
        ranks(odd).iter().for_each(|process| all[process.rank.0 as usize] = seconds);
        text(&summary(&all), &layout(size / 4, 4)).lines().nth(1).unwrap().trim().to_owned()
    }

    #[test]
    fn only_ranks_whose_extra_work_costs_the_job_time_are_named() {
        let verdicts = [
            verdict(8, 15, "5", 90),
            verdict(8, 15, "1,5", 90),
            verdict(4000, 15, "3001", 90),
            verdict(4000, 15, "0-999", 90),
            verdict(8, 85, "5", 90),
            verdict(64, 95, "0", 1),
            verdict(8, 10, "0", 10),
        ];
        insta::assert_snapshot!(verdicts.join("\n"), @r"
        Rank 5 on node2 holds the others up: they wait 75 s for it in MPI_Allreduce at cg.c:88, while it is in refine (cg.c:204).
        Ranks 1,5 on node[1-2] hold the others up: they wait 75 s for them in MPI_Allreduce at cg.c:88, while rank 1 is in refine (cg.c:204).
        Rank 3001 on node751 holds the others up: they wait 75 s for it in MPI_Allreduce at cg.c:88, while it is in refine (cg.c:204).
        Ranks 0-999 on node[1-250] hold the others up: they wait 75 s for them in MPI_Allreduce at cg.c:88, while rank 0 is in refine (cg.c:204).
        The work is balanced: no rank holds the others up.
        The work is balanced: no rank holds the others up.
        The work is balanced: no rank holds the others up.
        ");
    }

    #[test]
    fn what_is_missing_from_the_figures_is_said() {
        let mut summary = Summary { peaks: peaks(&[("0-3", 1126)]), ..summary(&[40, 40]) };
        summary.profile.unobserved.insert(Unobserved::CannotTrace, ranks("2-3"));
        summary.lost.insert(NodeId(1));
        insta::assert_snapshot!(text(&summary, &layout(2, 4)), @r"
        8 ranks on 2 hosts ran for 100 s, 60% of it in MPI
          The work is balanced among the ranks that were timed.
            60%  MPI_Allreduce  solve (cg.c:88)
          Peak memory: 1.1 GB for each rank.
          Ranks 2-3 could not be timed: ptrace is forbidden, or another tool traces the program.
          The times of the ranks on node2 were lost.
        ");
    }
}

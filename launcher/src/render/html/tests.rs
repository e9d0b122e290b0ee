use std::time::Duration;

use rankrun_pmi::{Process, Rank, WorldId};
use rankrun_protocol::calls::MpiSite;
use rankrun_protocol::memory::Reading;
use rankrun_protocol::profile::{Flow, SiteTimes};

use super::*;
use crate::analysis::finding::{Finding, Trigger};
use crate::analysis::memory::Usage;
use crate::analysis::{Diagnosis, fixtures};
use crate::job::event::{Cause, Event};
use crate::render::{json, samples};

/// A job of 10,000 ranks in which no two are alike: each has a place and a size of its own, and sends to all others.
fn worst_case(hosts: u32) -> JobRecord {
    let places = Vec::from_iter((0..10_000).map(|rank| format!("{rank} main:1 work:{} MPI_Recv", rank + 1)));
    let diagnosis = Diagnosis::new(&[fixtures::snapshot(&places.join("; "))]);
    let mut usage = Usage::default();
    for rank in 0..10_000 {
        let (process, bytes) =
            (Process { world: WorldId(0), rank: Rank(rank) }, u64::from(rank * 7919 % 10_000 + 1) << 20);
        usage.peaks.insert(&[process].into_iter().collect(), bytes);
        usage.timeline.push(Duration::from_secs(rank.into()), Reading::of_rank(process, bytes));
    }
    let mut summary =
        samples::summary(&Vec::from_iter((0..10_000).map(|rank| if rank == 7001 { 99 } else { rank % 13 })));
    let flow = Flow { messages: 1 << 40, bytes: 1 << 50 };
    summary.profile.traffic.extend((0..64 * 64).map(|pair| ((pair / 64, pair % 64), flow)));
    for line in 1..128 {
        let frame = fixtures::frames(&format!("{}:{line}", "&".repeat(300))).remove(0);
        summary.profile.sites.insert(MpiSite { call: "MPI_Recv".into(), frame }, SiteTimes::default());
    }
    let mut deadlock = samples::deadlock();
    deadlock.calls = Vec::from_iter(deadlock.calls.iter().cycle().take(100).cloned());
    let events = [
        Event::Launched(samples::launch()),
        Event::Started(WorldId(0)),
        Event::Diagnosed(Finding { trigger: Trigger::Timeout, diagnosis }),
        Event::Memory(usage),
        Event::Summary(Box::new(summary)),
        Event::Finished(samples::outcome(Cause::TimedOut(Duration::from_secs(60)), Vec::new())),
    ];
    let (layout, mut record) = (samples::layout(hosts, 10_000 / hosts), JobRecord::default());
    for event in events.into_iter().chain(vec![Event::Found(Box::new(deadlock)); 100]) {
        record.add(json::typed_line(&event, &layout, Duration::from_secs(60)));
    }
    record
}

#[test]
fn ten_thousand_ranks_fit_in_two_megabytes_and_none_is_left_off_the_map() {
    for hosts in [100, 10_000] {
        let page = page(&worst_case(hosts));
        assert!(page.len() < 2_000_000, "{} bytes for {hosts} hosts", page.len());
        assert!(page.contains("title=\"ranks 0-3") && page.contains("title=\"ranks 9996-9999"));
        assert_eq!(page.matches("\nholds the others up; ").count(), 1, "the slow rank is lost among its neighbours");
        assert_eq!(page.matches(" messages</title>").count(), 64 * 64);
    }
}

#[test]
fn the_outcome_comes_first_and_only_what_was_recorded_follows() {
    let headings = |events: Vec<Event>| {
        let page = page(&samples::job_record(events));
        let starts = page.split("<h").filter_map(|rest| rest.strip_prefix("1>").or(rest.strip_prefix("2>")));
        Vec::from_iter(starts.map(|rest| rest.split('<').next().unwrap().to_owned()))
    };
    let crash = Event::Finished(samples::outcome(samples::causes().remove(2), Vec::new()));
    assert_eq!(
        headings(vec![crash]),
        ["Rank 2 on node2 (pid 4112) died of SIGSEGV after 0.4 s", "The last output of rank 2"]
    );
    let hang = [
        "What --check found",
        "Where the ranks were when time was up",
        "Ranks",
        "Time by call site",
        "Who sent how much to whom",
        "Memory",
        "While the job ran",
    ];
    let all = headings(samples::events());
    assert_eq!(all[0], "Deadlock on MPI_COMM_WORLD");
    assert_eq!(all[1..], hang);
}

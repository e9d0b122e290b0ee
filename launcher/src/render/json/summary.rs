//! Writes the figures behind `--summary`.

use rankrun_protocol::calls::MpiSite;
use rankrun_protocol::profile::Groups;
use rankrun_protocol::{Ranks, profile};

use super::record::{self, Who};
use super::stacks::frame;
use crate::analysis::summary::{Holdup, Summary};
use crate::job::layout::Layout;
use crate::render::summary::{by_time, share, text, why_unobserved};
use crate::render::words::as_typed;

pub fn summary(summary: &Summary, layout: &Layout) -> record::Summary {
    let profile = &summary.profile;
    let (cells, peers) = (Groups::cells(summary.size), Groups::peers(summary.size));
    let site_time = |(site, times): (&MpiSite, &profile::SiteTimes)| record::SiteTime {
        call: site.call.clone(),
        caller: frame(&site.frame),
        ranks: times.ranks,
        calls: times.calls,
        seconds: times.time.as_secs_f64(),
        longest_seconds: times.longest.as_secs_f64(),
        share: share(times.time, profile.total.span),
    };
    let rank_time = |(&cell, times): (&u32, &profile::Times)| record::RankTime {
        ranks: cells.ranks_of(cell).to_string(),
        seconds: times.span.as_secs_f64() / f64::from(times.ranks.max(1)),
        mpi_share: share(times.in_mpi, times.span),
    };
    let sent = |(&(from, to), flow): (&(u32, u32), &profile::Flow)| record::Sent {
        from: peers.ranks_of(from).to_string(),
        to: peers.ranks_of(to).to_string(),
        messages: flow.messages,
        bytes: flow.bytes,
    };
    let untimed = |(&reason, ranks): (_, &Ranks)| record::Untimed {
        ranks: as_typed(ranks),
        reason: why_unobserved(reason).to_owned(),
    };
    record::Summary {
        ranks: profile.total.ranks,
        seconds: profile.longest.as_secs_f64(),
        mpi_share: share(profile.total.in_mpi, profile.total.span),
        holdup: summary.holdup.as_ref().map(|it| holdup(it, layout)),
        sites: by_time(profile).into_iter().map(site_time).collect(),
        by_rank: profile.cells.iter().map(rank_time).collect(),
        traffic: profile.traffic.iter().map(sent).collect(),
        untimed: profile.unobserved.iter().map(untimed).collect(),
        text: text(summary, layout),
    }
}

fn holdup(Holdup { ranks, busiest, wait, wait_site }: &Holdup, layout: &Layout) -> record::Holdup {
    let process = busiest.process;
    record::Holdup {
        ranks: as_typed(ranks),
        busiest: Who { world: process.world.0, rank: process.rank.0, host: layout.host(busiest.node).to_owned() },
        busy_in: busiest.busy_in.as_ref().map(frame),
        wait_seconds: wait.as_secs_f64(),
        call: wait_site.as_ref().map(|(site, _)| site.call.clone()),
        caller: wait_site.as_ref().map(|(site, _)| frame(&site.frame)),
    }
}

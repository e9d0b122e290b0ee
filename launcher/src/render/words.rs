//! How messages name ranks, hosts, signals and times, in few words however large the job.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use nix::sys::signal::Signal;
pub use rankrun_link::reason as os_error;
use rankrun_pmi::{NodeSet, RankSet, WorldId};
use rankrun_protocol::Ranks;
use rankrun_protocol::report::Exit;
use rankrun_protocol::stack::Frame;

use crate::job::choice::{Missing, UnknownRanks};
use crate::job::layout::Layout;
use crate::plan::hostlist;

/// A list that is longer than this, in characters, is cut short and counted.
const LONGEST_LIST: usize = 60;
/// A line of someone else's is cut after this many characters.
const LONGEST_QUOTE: usize = 200;

/// `rank 3`, `ranks 0-2,5`, or `ranks 0,2,4,... (5000 in all)`.
pub fn ranks(world: WorldId, set: &RankSet) -> String {
    named(&Ranks::of(world, set.clone()))
}

/// The same for ranks of any worlds.
pub fn named(ranks: &Ranks) -> String {
    format!("{} {}", by_number(ranks, "rank", "ranks"), brief(ranks))
}

/// The same at the start of a sentence.
pub fn subject(ranks: &Ranks) -> String {
    format!("{} {}", by_number(ranks, "Rank", "Ranks"), brief(ranks))
}

/// `0-2,5 and 0 of spawned world 1`, with each world's list cut short if it is long.
pub fn brief(ranks: &Ranks) -> String {
    let of_world = |(world, set): (WorldId, &RankSet)| match (world, shortened(set.to_string(), set.len())) {
        (WorldId(0), list) => list,
        (_, list) => format!("{list} of spawned world {world}"),
    };
    ranks.worlds().map(of_world).collect::<Vec<_>>().join(" and ")
}

pub fn by_number<'a>(ranks: &Ranks, one: &'a str, many: &'a str) -> &'a str {
    if ranks.len() == 1 { one } else { many }
}

/// The hosts that `ranks` run on.
pub fn hosts_of(ranks: &Ranks, layout: &Layout) -> String {
    hosts(&layout.nodes_of_ranks(ranks), layout)
}

/// The command that checks the job's hosts.
pub fn doctor(layout: &Layout) -> String {
    match all_hosts(&layout.nodes.iter().map(|node| node.id).collect(), layout) {
        list if list.len() > LONGEST_LIST => "rankrun doctor, with the job's hosts".into(),
        list => format!("rankrun doctor -hosts {list}"),
    }
}

/// A frame's source line, or else its file and address.
pub fn place(frame: &Frame) -> String {
    match (&frame.source, frame.address) {
        (Some(source), _) => source.to_string(),
        (None, Some(address)) if frame.module.is_empty() => format!("{address:#x}"),
        (None, Some(address)) => format!("{}+{address:#x}", frame.module),
        (None, None) => frame.module.clone(),
    }
}

/// `node[1-4],login`, cut short if there are many.
pub fn hosts(nodes: &NodeSet, layout: &Layout) -> String {
    shortened(all_hosts(nodes, layout), nodes.len())
}

pub fn all_hosts(nodes: &NodeSet, layout: &Layout) -> String {
    hostlist::fold(nodes.iter().map(|node| layout.host(node)))
}

/// A list with commas, of `count` items, cut short if it is long.
pub fn shortened(list: String, count: usize) -> String {
    let commas = list.match_indices(',').map(|(at, _)| at);
    match commas.take_while(|&at| at < LONGEST_LIST).last() {
        Some(cut) if list.len() > LONGEST_LIST + 20 => {
            let kept = &list[..cut];
            let bracket = if kept.rfind('[') > kept.rfind(']') { "]" } else { "" };
            format!("{kept},...{bracket} ({count} in all)")
        }
        _ => list,
    }
}

/// `docker0,virbr0`.
pub fn list(names: &BTreeSet<String>) -> String {
    Vec::from_iter(names.iter().map(String::as_str)).join(",")
}

/// The form of prompts and labels, such as `0-3 1:0`, which the user can type back.
pub fn as_typed(ranks: &Ranks) -> String {
    let parts = ranks.worlds().map(|(world, ranks)| match world {
        WorldId(0) => ranks.to_string(),
        _ => format!("{world}:{ranks}"),
    });
    parts.collect::<Vec<_>>().join(" ")
}

pub fn unknown_ranks(unknown: &UnknownRanks) -> String {
    let missing = match &unknown.missing {
        Missing::World(world) => format!("spawned world {world}"),
        Missing::Ranks(ranks) => named(ranks),
    };
    format!("the job has no {missing}; its ranks are {}", as_typed(&unknown.known))
}

/// `exited with code 3` or `died of SIGSEGV`.
pub fn exit(exit: Exit) -> String {
    match exit {
        Exit::Code(code) => format!("exited with code {code}"),
        Exit::Signal { number, .. } => format!("died of {}", signal(number)),
    }
}

/// `SIGSEGV`, or `signal 40` for one without a name.
pub fn signal(number: i32) -> String {
    Signal::try_from(number).map_or_else(|_| format!("signal {number}"), |signal| signal.as_str().into())
}

/// `3 ms`, `0.4 s`, `15 s`, `3 min 20 s`, `71 h 5 min`.
pub fn duration(time: Duration) -> String {
    match time.as_secs() {
        0 if (1..100_000_000).contains(&time.subsec_nanos()) => format!("{} ms", time.as_millis().max(1)),
        0..10 if time.subsec_nanos() > 0 => format!("{:.1} s", time.as_secs_f64()),
        seconds @ 0..120 => format!("{seconds} s"),
        seconds @ 120..3600 if seconds % 60 == 0 => format!("{} min", seconds / 60),
        seconds @ 120..3600 => format!("{} min {} s", seconds / 60, seconds % 60),
        seconds => format!("{} h {} min", seconds / 3600, seconds / 60 % 60),
    }
}

/// `2026-07-01 14:00:00 CEST`, in the user's time zone.
pub fn time_of_day(time: Timestamp) -> String {
    time.to_zoned_datetime(TimeZone::system()).strftime("%Y-%m-%d %H:%M:%S %Z").to_string()
}

/// `2026-07-01 14:00`, for a column.
pub fn day_and_minute(time: Timestamp) -> String {
    time.to_zoned_datetime(TimeZone::system()).strftime("%Y-%m-%d %H:%M").to_string()
}

/// `35 MB` or `1.5 GB`, in powers of two.
pub fn size(bytes: u64) -> String {
    match bytes.div_ceil(1 << 20) {
        megabytes @ ..1024 => format!("{megabytes} MB"),
        megabytes => format!("{:.1} GB", megabytes as f64 / 1024.0),
    }
}

/// `800 B`, `7.8 kB` or `35 MB`, for amounts that may be far smaller or larger than a process.
pub fn bytes(bytes: u64) -> String {
    let power = bytes.max(1).ilog(1024).min(5);
    let amount = bytes as f64 / (1u64 << (10 * power)) as f64;
    let decimals = usize::from(power > 0 && amount < 9.95);
    format!("{amount:.decimals$} {}", ["B", "kB", "MB", "GB", "TB", "PB"][power as usize])
}

/// `1,250,000`.
pub fn count(number: u64) -> String {
    if number < 1000 { number.to_string() } else { format!("{},{:03}", count(number / 1000), number % 1000) }
}

/// Someone else's bytes as part of one line, with nothing in them that a terminal would obey.
pub fn printable(bytes: &[u8]) -> String {
    let mut text = String::new();
    for character in String::from_utf8_lossy(bytes).chars() {
        match character {
            '\t' => text.push(' '),
            _ if character.is_control() => text.extend(character.escape_default()),
            _ => text.push(character),
        }
    }
    text
}

/// As [`printable`], and cut after `most` characters.
pub fn clipped(bytes: &[u8], most: usize) -> String {
    let text = printable(bytes);
    match text.char_indices().nth(most) {
        Some((cut, _)) => format!("{}...", &text[..cut]),
        None => text,
    }
}

/// A line that a rank or a host wrote, fit to be part of a message.
pub fn quoted(line: &str) -> String {
    clipped(line.as_bytes(), LONGEST_QUOTE)
}

/// The remedy, if there is one, goes indented below the problem.
pub fn with_remedy(problem: &str, remedy: &str) -> String {
    problem.lines().chain(remedy.lines()).collect::<Vec<_>>().join("\n  ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_rounded_to_what_matters() {
        let texts = [3, 420, 5000, 15_300, 200_000, 255_900_000].map(|millis| duration(Duration::from_millis(millis)));
        assert_eq!(texts, ["3 ms", "0.4 s", "5 s", "15 s", "3 min 20 s", "71 h 5 min"]);
    }

    #[test]
    fn amounts_are_easy_to_take_in() {
        assert_eq!([0, 800, 8000, 35 << 20, 3 << 39].map(bytes), ["0 B", "800 B", "7.8 kB", "35 MB", "1.5 TB"]);
        assert_eq!([999, 1000, 1_250_007].map(count), ["999", "1,000", "1,250,007"]);
    }

    #[test]
    fn quoted_bytes_cannot_steer_the_terminal() {
        assert_eq!(printable(b"a\x1b[2J\n\xff"), "a\\u{1b}[2J\\n\u{fffd}");
    }
}

//! What rankrun says while the job goes on.

use jiff::Timestamp;
use rankrun_pmi::WorldId;
use rankrun_protocol::note::{Holder, HostNote};
use rankrun_protocol::report::Stream;

use super::{check, failure, memory, report, stacks, words};
use crate::job::event::{Event, Note};
use crate::job::layout::Layout;

/// Returns `None` for the events of a healthy job, about which rankrun says nothing.
pub fn of(event: &Event, layout: &Layout, now: fn() -> Timestamp) -> Option<String> {
    Some(match event {
        Event::WaitingFor(nodes) => format!("waiting for {}", words::hosts(nodes, layout)),
        Event::Survived(failure) => {
            let headline = format!("{}; the job goes on (-disable-auto-cleanup)", failure::headline(failure, layout));
            let memory = memory::of_killed(failure, layout.host_of(failure.process));
            let time = format!("it ended at {}", words::time_of_day(now()));
            Vec::from_iter([headline].into_iter().chain(memory).chain([time])).join("\n  ")
        }
        Event::SpawnFailed { asker, cause } => {
            format!("{asker} cannot spawn: {}", report::about(cause, layout).join("\n"))
        }
        Event::Forwarded { signal: libc::SIGINT } => "passed SIGINT to the ranks; Ctrl-C again kills them".into(),
        Event::Silent { node, silence } => format!(
            "{} has been silent for {}; the job goes on until --link-timeout",
            layout.host(*node),
            words::duration(*silence)
        ),
        Event::Heard { node } => format!("{} answers again", layout.host(*node)),
        Event::Diagnosed(finding) => stacks::finding(finding, layout),
        Event::Found(mistake) => check::text(mistake),
        Event::Note(Note::Host(node, what)) => format!("{}: {}", layout.host(*node), host_note(what)),
        Event::Note(what) => note(what, layout),
        _ => return None,
    })
}

/// The text leaves out the host that a note comes from.
pub fn note(note: &Note, layout: &Layout) -> String {
    match note {
        Note::Host(_, note) => host_note(note),
        Note::SpawnRefused { asker, why } => format!("{asker} cannot spawn: {why}"),
        Note::SpawnNeedsLostNode { asker, node } => {
            format!("{asker} cannot spawn: {} could not be reached before", layout.host(*node))
        }
        Note::Unwatched { ranks, why } => {
            format!("--hang-after cannot watch {}: {}", words::named(ranks), stacks::why_unwatched(why))
        }
        Note::Unchecked { ranks, gap } => check::unchecked(ranks, *gap),
        Note::UnverifiedDeparture(process) => format!(
            "{process} has left without MPI_Finalize, and the other ranks' stacks cannot be read. \
             If they wait for it, the job hangs until you end it."
        ),
    }
}

fn host_note(note: &HostNote) -> String {
    match note {
        HostNote::Bound { process, location } => format!("{process} {location}"),
        HostNote::Unkillable { process, pid } => {
            format!("{process} (pid {pid}) outlives SIGKILL; it may wait for a file server or a device")
        }
        HostNote::OutputCut { process, stream, holder, streams } => {
            let who = match holder {
                Some(Holder { pid, name }) => format!("pid {pid} ({})", words::quoted(name)),
                None => "a process".into(),
            };
            let what = if *stream == Stream::Stdout { "stdout" } else { "stderr" };
            let others = match streams {
                1 => String::new(),
                count => format!(" ({count} streams on this host are held like that)"),
            };
            format!(
                "{who} has left {process}'s session and keeps its {what} open{others}; what it writes from now on is \
                 lost, so redirect its output or wait for it"
            )
        }
        HostNote::StdinUnread { ranks, bytes } => format!(
            "{} of stdin wait for {}, and the other ranks get no more until that is read; \
             give --stdin only the ranks that read",
            words::size(*bytes),
            words::ranks(WorldId(0), ranks)
        ),
        HostNote::StagedFilesWritten(Ok(folder)) => {
            format!("files that ranks wrote among the staged ones are kept in {}", folder.display())
        }
        HostNote::StagedFilesWritten(Err(error)) => {
            format!("files that ranks wrote among the staged ones cannot be kept: {error}")
        }
        HostNote::NoSourceLines { module, timed_out } => {
            let why =
                if *timed_out { "took too long to read" } else { "has changed, is damaged or needs too much memory" };
            format!("stacks show no source lines for {}, whose debug information {why}", words::quoted(module))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::samples;
    use super::*;

    #[test]
    fn only_the_unusual_is_mentioned() {
        let layout = samples::layout(4, 2);
        let notices: Vec<_> = samples::events().iter().filter_map(|event| of(event, &layout, Timestamp::now)).collect();
        let notices: Vec<_> = notices.iter().filter_map(|notice| notice.lines().next()).collect();
        insta::assert_snapshot!(notices.join("\n"), @r"
        waiting for node[2-4]
        rank 2 on node2 (pid 4112) exited with code 1 after 0.4 s, without calling MPI_Finalize; the job goes on (-disable-auto-cleanup)
        rank 2 cannot spawn: cannot start on node[2-4]: connection refused
        passed SIGINT to the ranks; Ctrl-C again kills them
        node2 has been silent for 15 s; the job goes on until --link-timeout
        node2 answers again
        node2: 64 MB of stdin wait for ranks 2-3, and the other ranks get no more until that is read; give --stdin only the ranks that read
        time is up; this is where the ranks are
        error: deadlock on MPI_COMM_WORLD
        ");
    }
}

//! What we say while the job goes on.

use super::{failure, report, stacks, words};
use crate::job::event::Event;
use crate::job::layout::Layout;

/// `None` for the events of a healthy job, which prints nothing of ours.
pub fn of(event: &Event, layout: &Layout) -> Option<String> {
    Some(match event {
        Event::WaitingFor(nodes) => format!("waiting for {}", words::hosts(nodes, layout)),
        Event::Survived(failure) => {
            format!("{}; the job goes on (-disable-auto-cleanup)", failure::headline(failure, layout))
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
        Event::Unwatched { ranks, why } => {
            format!("--hang-after cannot watch {}: {}", words::named(ranks), stacks::why_unwatched(why))
        }
        Event::Diagnosed(finding) => stacks::finding(finding, layout),
        Event::Note { node: Some(node), text } => format!("{}: {text}", layout.host(*node)),
        Event::Note { node: None, text } => text.clone(),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::super::samples;
    use super::*;

    #[test]
    fn only_the_unusual_is_mentioned() {
        let layout = samples::layout(4, 2);
        let notices: Vec<_> = samples::events().iter().filter_map(|event| of(event, &layout)).collect();
        let notices: Vec<_> = notices.iter().filter_map(|notice| notice.lines().next()).collect();
        insta::assert_snapshot!(notices.join("\n"), @r"
        waiting for node[2-4]
        rank 2 on node2 (pid 4112) exited with code 1 after 0.4 s, without calling MPI_Finalize; the job goes on (-disable-auto-cleanup)
        rank 2 cannot spawn: cannot start on node[2-4]: connection refused
        passed SIGINT to the ranks; Ctrl-C again kills them
        node2 has been silent for 15 s; the job goes on until --link-timeout
        node2 answers again
        node2: ptrace is forbidden
        time is up; this is where the ranks are
        ");
    }
}

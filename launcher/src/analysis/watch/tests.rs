use rankrun_protocol::report::Stream;

use super::*;
use crate::analysis::fixtures::snapshot;
use crate::render::samples::{chunk, layout};
use crate::render::stacks;

const STUCK: &str = "0-2 main:10 MPI_Recv";

fn seconds(count: u64) -> Instant {
    Instant::from_secs(count)
}

/// Runs for 100 s, with `world` giving each second's sample. Returns all but the sampling, each with its second.
fn run(watcher: &mut Watcher, mut world: impl FnMut(&mut Watcher, u64) -> &'static str) -> Vec<(u64, Action)> {
    let mut actions = Vec::new();
    for second in 0..100 {
        let sample = world(watcher, second);
        while let Some(action) = watcher.poll(seconds(second)) {
            match action {
                Action::Sample(reason) => {
                    let samples = vec![snapshot(sample); reason.request().samples.into()];
                    watcher.handle_samples(reason, samples, seconds(second));
                }
                other => actions.push((second, other)),
            }
        }
        assert!(watcher.deadline().is_none_or(|deadline| deadline > seconds(second)));
    }
    actions
}

/// The second at which `--hang-after 8` ends the job.
fn ended_at(world: impl FnMut(&mut Watcher, u64) -> &'static str) -> Option<u64> {
    let actions = run(&mut Watcher::new(Some(Duration::from_secs(8)), Instant::ZERO), world);
    actions.iter().find(|(_, action)| *action == Action::Hung(Duration::from_secs(8))).map(|(second, _)| *second)
}

#[test]
fn a_job_that_asks_for_nothing_is_never_sampled() {
    let mut watcher = Watcher::new(None, Instant::ZERO);
    assert_eq!((watcher.poll(seconds(1_000_000)), watcher.deadline()), (None, None));
}

#[test]
fn hang_after_counts_from_the_last_sign_of_life() {
    assert_eq!(ended_at(|_, _| STUCK), Some(9));
    assert_eq!(ended_at(|_, _| "0-1 main:10 MPI_Recv; 2 ended"), Some(9));
    assert_eq!(ended_at(|_, second| if second == 5 { "0-1 main:10 MPI_Recv; 2 main:11" } else { STUCK }), Some(14));
    assert_eq!(ended_at(|_, second| if second < 5 { "0-2 main:9 MPI_Recv" } else { STUCK }), Some(13));
    assert_eq!(ended_at(|_, second| if second == 5 { "+0-2 main:10 MPI_Recv" } else { STUCK }), Some(13));
    let prints = |watcher: &mut Watcher, second| {
        (second == 5).then(|| watcher.handle_output(seconds(5)));
        STUCK
    };
    assert_eq!(ended_at(prints), Some(14));
    let debugged = |watcher: &mut Watcher, second| {
        watcher.pause((5..50).contains(&second), seconds(second));
        STUCK
    };
    assert_eq!(ended_at(debugged), Some(59));
}

#[test]
fn hang_after_spares_a_job_with_a_rank_that_is_not_seen_in_mpi() {
    for sample in ["0 main:1 MPI_Recv; 1 main:2", "0 main:1 MPI_Recv; 1 main:2 sleep", "0-1 ended"] {
        assert_eq!(ended_at(|_, _| sample), None, "{sample}");
    }
    let actions =
        run(&mut Watcher::new(Some(Duration::from_secs(8)), Instant::ZERO), |_, _| "0 main:1 MPI_Recv; 1 forbidden");
    assert!(matches!(&actions[..], [(1, Action::CannotWatch(ranks, _))] if ranks.to_string() == "1"));
}

#[test]
fn hang_after_ends_a_job_only_when_it_knows_that_no_call_returned() {
    assert_eq!(ended_at(|_, second| if second <= 5 { "?0-2 main:10 MPI_Recv" } else { STUCK }), Some(13));
    for (sample, why) in [
        ("0 main:1 MPI_Recv; ?1 main:2 MPI_Recv", Blindness::NoBreakpoint),
        ("0 main:1 MPI_Recv; ?1 main:2 MPI_Test", Blindness::Polling),
    ] {
        let actions = run(&mut Watcher::new(Some(Duration::from_secs(8)), Instant::ZERO), |_, _| sample);
        assert_eq!(actions, [(9, Action::CannotWatch(crate::analysis::fixtures::ranks("1"), why))]);
    }
}

#[test]
fn only_a_silent_job_has_its_signal_held_back() {
    let mut watcher = Watcher::new(None, Instant::ZERO);
    watcher.handle_output(seconds(5));
    assert!(!watcher.hold_signal(seconds(14)));
    assert!(watcher.hold_signal(seconds(15)));
    let actions = run(&mut watcher, |_, _| STUCK);
    assert!(matches!(&actions[..], [(_, Action::Tell(_)), (_, Action::Proceed(SampleReason::Signal))]));
    assert!(SampleReason::Signal.limit() < Duration::from_secs(1));
}

#[test]
fn a_long_wait_in_another_barrier_is_sampled_once() {
    let mut watcher = Watcher::new(None, Instant::ZERO);
    watcher.handle_long_wait(Instant::ZERO);
    assert_eq!(run(&mut watcher, |_, _| "0 main:1 MPI_Init; 1 main:2"), []);
    assert_eq!(watcher.deadline(), None);
}

#[test]
fn ranks_that_have_ended_count_as_finished() {
    let mut watcher = Watcher::new(None, Instant::ZERO);
    watcher.handle_long_wait(Instant::ZERO);
    assert_eq!(run(&mut watcher, |_, _| "0 main:1 MPI_Gather; 1 ended"), [(0, Action::Recall("1".parse().unwrap()))]);
    watcher.handle_recent(&[]);
    let Some(Action::Tell(finding)) = watcher.poll(seconds(100)) else { panic!("no finding") };
    assert!(stacks::finding(&finding, &layout(16, 4)).starts_with("rank 1 ended 30 s or more ago"));
}

#[test]
fn a_wait_in_finalize_is_told_once_when_the_others_are_stuck_too() {
    let mut watcher = Watcher::new(None, Instant::ZERO);
    let actions = run(&mut watcher, |watcher, second| {
        (second == 30).then(|| watcher.handle_long_wait(seconds(30)));
        if second < 50 {
            "0 main:5 write:7; 1-2 main:9 MPI_Finalize"
        } else {
            "0 main:6 MPI_Recv; 1-2 main:9 MPI_Finalize"
        }
    });
    assert_eq!(actions, [(60, Action::Recall("1-2".parse().unwrap()))]);

    let traceback = b"Traceback (most recent call last):\n  File \"cg.py\", line 3\nKeyError: 'x'\n";
    let stderr = |ranks, text| Chunk { stream: Stream::Stderr, ..chunk(ranks, text) };
    watcher.handle_recent(&[stderr("1", traceback), chunk("1", b"on stdout\n"), stderr("2", traceback)]);
    let Some(Action::Tell(finding)) = watcher.poll(seconds(60)) else { panic!("no finding") };
    insta::assert_snapshot!(stacks::finding(&finding, &layout(16, 4)), @r#"
    ranks 1-2 have waited in MPI_Finalize for 30 s or more
    main
    ├─ [0]    main  cg.c:6 → MPI_Recv
    └─ [1-2]  main  cg.c:9 → MPI_Finalize
    Rank 0 waits in MPI_Recv at cg.c:6.
    Ranks 1-2 wait in MPI_Finalize at cg.c:9.
    The job looks stuck: some ranks have finished, while others still expect them to send or receive.
    Find out why they finished early, or which message is one too many.
    Run with --check to see peers and tags, and the mistake itself.
    The last that ranks 1-2 wrote to stderr:
        Traceback (most recent call last):
          File "cg.py", line 3
        KeyError: 'x'
    The job is left running.
    "#);

    watcher.handle_long_wait(seconds(61));
    assert_eq!(watcher.deadline(), None);
}

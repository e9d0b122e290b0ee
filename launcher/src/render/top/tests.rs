use rankrun_pmi::{NodeId, Process, Rank, WorldId};
use rankrun_protocol::stack::{Activity, Frame, Source, Stack};
use rankrun_protocol::top::{Crowding, Detail, Row, State, View};

use super::*;
use crate::render::{json, samples};

const SMALL: Rect = Rect::new(0, 0, 80, 24);

fn frame(function: &str, file: &str, line: u32) -> Frame {
    Frame { function: Some(function.into()), source: Some(Source { file: file.into(), line }), ..Frame::default() }
}

/// A job in which rank `slow` refines a mesh while the others wait for it, as its nodes would answer for `screen`.
fn scene(hosts: u32, each: u32, slow: u32, screen: Rect) -> Scene {
    let waits = Site { in_mpi: true, call: Some("MPI_Allreduce".into()), frame: Some(frame("solve", "cg.c", 88)) };
    let works = Site { in_mpi: false, call: None, frame: Some(frame("refine", "mesh.c", 204)) };
    let (layout, overview) = (samples::layout(hosts, each), Overview { most_on_a_host: each, ..Overview::default() });
    let mut scene = Scene {
        command: "./solver big.in".into(),
        age: Duration::from_secs(312),
        layout,
        overview,
        ..Scene::default()
    };
    let view = View { rows: screen.height, scale: Some(scene.scale_for(screen)), ..View::default() };
    scene.overview = Overview { window: Duration::from_secs(30), ..Overview::empty(&view) };
    for node in 0..hosts {
        let row = |place: u32| {
            let rank = node * each + place;
            Row {
                state: if rank == slow { State::Running } else { State::InMpi },
                samples: 400,
                in_mpi: Some(Share::percent(if rank == slow { 2 } else { 78 + (rank % 5) as u8 })),
                now: Some(if rank == slow { works.clone() } else { waits.clone() }),
                work: Some(works.clone()),
                resident_bytes: 1100 << 20,
                threads: 3,
                cpu: Share::ALL,
                cpus: place.to_string().parse().unwrap(),
                ..Row::new(Process { world: WorldId(0), rank: Rank(rank) }, NodeId(node), place)
            }
        };
        let rows: Vec<_> = (0..each).map(row).collect();
        let in_mpi: u64 = rows.iter().map(|row| u64::from(row.in_mpi.unwrap().0)).sum();
        let sites = vec![(waits.clone(), in_mpi), (works.clone(), u64::from(each * Share::ALL.0) - in_mpi)];
        scene.overview.merge(Overview::of_node(&view, rows, sites));
    }
    scene
}

fn live(scene: &Scene, focus: &Focus, theme: Theme, screen: Rect) -> Buffer {
    let mut buffer = Buffer::empty(screen);
    scene.draw(Some(focus), theme, &mut buffer);
    buffer
}

fn with_troubles(mut scene: Scene) -> Scene {
    let growing = Row { growth: Some(5 << 20), ..scene.overview.rows[0].clone() };
    scene.overview.notable.extend(Overview::of_node(&View::default(), vec![growing], Vec::new()).notable.pop_last());
    scene.overview.memory_runs_out = Some((Duration::from_secs(1500), NodeId(1)));
    let (ranks, cpus, idle) =
        (scene.layout.ranks_on(&NodeSet::one(NodeId(0))), "0".parse().unwrap(), "1-15".parse().unwrap());
    let threads = ranks.len().max(2) as u32;
    scene.overview.crowding = Some((Crowding { node: NodeId(0), threads, ranks, cpus, idle }, 1));
    scene
}

fn with_detail(mut scene: Scene, output: &[u8]) -> Scene {
    let row = scene.overview.rows[0].clone();
    let frames = vec![frame("refine", "mesh.c", 204), frame("step", "main.c", 40), frame("main", "main.c", 71)];
    let stack = Some(Stack { frames, call: None, activity: Activity::Running, locked_threads: Vec::new() });
    let sites = vec![(row.work.clone().unwrap(), Share::percent(98))];
    scene.overview.chosen = Some(Detail { row, stack, sites, output: output.into() });
    scene
}

#[test]
fn a_job_fits_80_by_24_without_colour_or_unicode() {
    let buffer = live(&with_troubles(scene(4, 16, 17, SMALL)), &Focus::default(), Theme::PLAIN, SMALL);
    assert!(buffer.content.iter().all(|cell| cell.symbol().is_ascii() && (cell.fg, cell.bg) == Default::default()));
    insta::assert_snapshot!(text_of(&buffer), @r"
     ./solver big.in                    64 ranks on 4 hosts, 5 min 12 s, 79% in MPI
    Rank 17 on node2 holds the others up: they spend 80% of their time in MPI,
    chiefly in MPI_Allreduce at cg.c:88, while it is in refine (mesh.c:204).
    ! Ranks 0-15 on node1 share CPU 0, while CPUs 1-15 are idle.
    ! Rank 17 on node2 keeps growing, by 300 MB a minute. At that rate node2 is full
      in 25 min.
    Time in MPI, by rank -------------------------- * waited for  0% 0123456789 100%
    node1 7 7 8 8 8 7 7 8 8 8 7 7 8 8 8 7
    node2 7 * 8 8 7 7 8 8 8 7 7 8 8 8 7 7
    node3 8 8 8 7 7 8 8 8 7 7 8 8 8 7 7 8
    node4 8 8 7 7 8 8 8 7 7 8 8 8 7 7 8 8
    Ranks -------------------------------------------- 1-7 of 64, over the last 30 s
    RANK HOST  STATE    MPI^ MEMORY THR  CPU CPUS FUNCTION
    * 17 node2 running    2% 1.1 GB   3 100% 1    refine  mesh.c:204
       0 node1 in MPI    78% 1.1 GB   3 100% 0    MPI_Allreduce in solve  cg.c:88
       5 node1 in MPI    78% 1.1 GB   3 100% 5    MPI_Allreduce in solve  cg.c:88
      10 node1 in MPI    78% 1.1 GB   3 100% 10   MPI_Allreduce in solve  cg.c:88
      15 node1 in MPI    78% 1.1 GB   3 100% 15   MPI_Allreduce in solve  cg.c:88
      20 node2 in MPI    78% 1.1 GB   3 100% 4    MPI_Allreduce in solve  cg.c:88
      25 node2 in MPI    78% 1.1 GB   3 100% 9    MPI_Allreduce in solve  cg.c:88
    Hottest call sites -------------------------------------------------------------
     79% ########   MPI_Allreduce in solve  cg.c:88
     21% ##         refine  mesh.c:204
    Up/Down choose  Enter stack  Left/Right sort  r reverse  0-9 rank  q quit
    ");
}

#[test]
fn one_slow_rank_in_100_000_shows_on_the_map() {
    let theme = Theme { has_colour: true, has_unicode: true };
    insta::assert_snapshot!(text_of(&live(&scene(1000, 100, 54_321, SMALL), &Focus::default(), theme, SMALL)), @r"
     ./solver big.in             100000 ranks on 1000 hosts, 5 min 12 s, 80% in MPI
    Rank 54321 on node544 holds the others up: they spend 80% of their time in MPI,
    chiefly in MPI_Allreduce at cg.c:88, while it is in refine (mesh.c:204).
    Time in MPI, least on each 4 hosts ────────────── ◆ waited for  0% ▁▂▃▄▅▆▇▇ 100%
    node1    ▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇
    node285  ▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇◆▇▇▇▇▇▇
    node569  ▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇
    node853  ▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇▇
    Ranks ─────────────────────────────────────── 1-10 of 100000, over the last 30 s
       RANK HOST    STATE    MPI▲ MEMORY THR  CPU CPUS FUNCTION
    ◆ 54321 node544 running    2% 1.1 GB   3 100% 21   refine  mesh.c:204
          0 node1   in MPI    78% 1.1 GB   3 100% 0    MPI_Allreduce in solve  cg.c:
          5 node1   in MPI    78% 1.1 GB   3 100% 5    MPI_Allreduce in solve  cg.c:
         10 node1   in MPI    78% 1.1 GB   3 100% 10   MPI_Allreduce in solve  cg.c:
         15 node1   in MPI    78% 1.1 GB   3 100% 15   MPI_Allreduce in solve  cg.c:
         20 node1   in MPI    78% 1.1 GB   3 100% 20   MPI_Allreduce in solve  cg.c:
         25 node1   in MPI    78% 1.1 GB   3 100% 25   MPI_Allreduce in solve  cg.c:
         30 node1   in MPI    78% 1.1 GB   3 100% 30   MPI_Allreduce in solve  cg.c:
         35 node1   in MPI    78% 1.1 GB   3 100% 35   MPI_Allreduce in solve  cg.c:
         40 node1   in MPI    78% 1.1 GB   3 100% 40   MPI_Allreduce in solve  cg.c:
    Hottest call sites ─────────────────────────────────────────────────────────────
     80% ████████   MPI_Allreduce in solve  cg.c:88
     20% ██         refine  mesh.c:204
    Up/Down choose  Enter stack  Left/Right sort  r reverse  0-9 rank  q quit
    ");
}

#[test]
fn a_chosen_rank_shows_its_stack_and_its_output_as_text() {
    let scene = with_detail(scene(2, 2, 3, SMALL), b"step 1\n10%\r20%\n\x1b[2Jstep 2 \xff\n");
    let focus = Focus { is_detailed: true, ..Focus::default() };
    insta::assert_snapshot!(text_of(&live(&scene, &focus, Theme::PLAIN, SMALL)), @r"
     ./solver big.in                     4 ranks on 2 hosts, 5 min 12 s, 60% in MPI
    Rank 3 on node2: running, 2% of its time in MPI, 1.1 GB, 3 threads using 100% of
    a CPU, on CPU 1.
    Where its time goes ------------------------------------------------------------
     98% ########## refine  mesh.c:204
    Stack ---------------------------------------------------------- innermost first
    refine  mesh.c:204
    step    main.c:40
    main    main.c:71
    Recent output ------------------------------------------------------------------
    step 1
    20%
    \u{1b}[2Jstep 2 �










    Esc back  Up/Down another rank  0-9 go to rank  q quit
    ");
}

#[test]
fn every_host_has_its_place_on_the_map_at_any_size() {
    for (hosts, each) in [(1, 1), (1, 300), (7, 3), (40, 128), (300, 2), (2000, 1)] {
        for screen in [SMALL, Rect::new(0, 0, 40, 16), Rect::new(0, 0, 200, 60)] {
            let text = scene(hosts, each, hosts * each - 1, screen).text(screen);
            let map = text.split("\nRanks ").next().unwrap().split("Time in MPI").nth(1).unwrap();
            let last_cell = if hosts * each == 1 { '0' } else { '*' };
            assert!(map.trim_end().ends_with(last_cell), "{hosts} hosts of {each}:\n{text}");
        }
    }
}

#[test]
fn a_screen_of_any_size_is_drawn_from_an_answer_for_another() {
    let scene = with_detail(with_troubles(scene(9, 8, 3, SMALL)), b"output\n");
    for (width, height) in
        [0, 1, 5, 30, 500].into_iter().flat_map(|width| [0, 1, 2, 7, 150].map(|height| (width, height)))
    {
        for is_detailed in [false, true] {
            let focus = Focus { is_detailed, ..Focus::default() };
            let text = text_of(&live(&scene, &focus, Theme::PLAIN, Rect::new(0, 0, width, height)));
            assert!(width < 30 || height < 7 || text.contains("Rank 3 on"), "{text}");
        }
    }
}

/// The stored line is version 1 of the format. Fields may be added to it, and none may change.
#[test]
fn the_json_keeps_its_first_version() {
    let scene = with_troubles(scene(2, 1, 1, SMALL));
    assert_eq!(json::top::line(&scene, &scene.overview.rows), include_str!("top-v1.json"));
}

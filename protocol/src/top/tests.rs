use fastrand::Rng;
use rankrun_pmi::{Rank, WorldId};

use super::*;
use crate::stack::{Frame, Source};

fn site(call: Option<&str>, function: &str, line: u32) -> Site {
    let source = Some(Source { file: "cg.c".into(), line });
    let frame = Frame { function: Some(function.into()), source, ..Frame::default() };
    Site { in_mpi: call.is_some(), call: call.map(Into::into), frame: Some(frame) }
}

fn random_rows(random: &mut Rng, nodes: u32, each: u32) -> Vec<Row> {
    let row = |rank| Row {
        in_mpi: (random.u8(..10) > 0).then(|| Share(random.u32(..=10_000))),
        resident_bytes: random.u64(..5),
        now: Some(site(None, ["a", "ab", "b"][random.usize(..3)], 1)),
        ..Row::new(Process { world: WorldId(0), rank: Rank(rank) }, NodeId(rank / each), rank % each)
    };
    (0..nodes * each).map(row).collect()
}

/// Merges the nodes' answers in a tree of any shape.
fn merged(view: &View, rows: &[Row], each: u32, random: &mut Rng) -> Overview {
    let of_node = |rows: &[Row]| Overview::of_node(view, rows.to_vec(), Vec::new());
    let mut parts: Vec<_> = rows.chunks(each as usize).map(of_node).collect();
    while parts.len() > 1 {
        let part = parts.swap_remove(random.usize(..parts.len()));
        let into = random.usize(..parts.len());
        parts[into].merge(part);
    }
    parts.remove(0)
}

#[test]
fn merging_in_any_order_gives_the_page_that_sorting_all_ranks_would() {
    for seed in 0..100 {
        let random = &mut Rng::with_seed(seed);
        let (nodes, each) = (random.u32(1..12), random.u32(1..9));
        let rows = random_rows(random, nodes, each);
        let column = [Column::Rank, Column::Mpi, Column::Memory, Column::Function][random.usize(..4)];
        let sort = Sort { column, descending: random.bool() };
        let mut sorted = rows.clone();
        sorted.sort_by_key(|row| sort.key(row));
        let at = random.usize(..=sorted.len());
        let anchor = sorted.get(at).map_or(Anchor::End, |row| Anchor::At(sort.key(row)));
        let view = View { sort, anchor, rows: 4, scale: Some(Scale { hosts: 2, ranks: 3 }), chosen: None };

        let overview = merged(&view, &rows, each, random);
        let first = at.saturating_sub(4);
        assert_eq!(overview.rows, sorted[first..sorted.len().min(at + 8)], "seed {seed}");
        assert_eq!(overview.skipped, first as u64, "seed {seed}");
        let at_once = Overview::of_node(&view, rows, Vec::new());
        assert_eq!(overview, Overview { most_on_a_host: each, ..at_once }, "seed {seed}");
    }
}

#[test]
fn a_cell_shows_its_busiest_rank() {
    let mut rows = random_rows(&mut Rng::with_seed(1), 4, 50);
    rows.iter_mut().for_each(|row| row.in_mpi = Some(Share::percent(80)));
    rows[117].in_mpi = Some(Share::percent(3));
    let view = View { scale: Some(Scale { hosts: 2, ranks: 50 }), ..View::default() };
    let map = merged(&view, &rows, 50, &mut Rng::with_seed(1)).map;
    assert_eq!(Vec::from_iter(map), [((0, 0), Some(Share::percent(80))), ((1, 0), Some(Share::percent(3)))]);
}

#[test]
fn names_sort_both_ways_and_a_missing_value_comes_last() {
    let mut rows = random_rows(&mut Rng::with_seed(1), 1, 4);
    for (row, name) in rows.iter_mut().zip([Some("ab"), None, Some("b"), Some("a")]) {
        row.now = name.map(|name| site(None, name, 1));
    }
    for (descending, expected) in [(false, [3, 0, 2, 1]), (true, [2, 0, 3, 1])] {
        rows.sort_by_key(|row| Sort { column: Column::Function, descending }.key(row));
        assert_eq!(rows.iter().map(|row| row.place).collect::<Vec<_>>(), expected);
    }
}

#[test]
fn a_functions_lines_add_up_but_its_calls_stay_apart() {
    let (refine, wait) = (|line| site(None, "refine", line), |line| site(Some("MPI_Wait"), "halo", line));
    let sites = vec![(refine(7), 4), (wait(20), 6), (refine(8), 3), (wait(25), 5), (refine(8), 2)];
    assert_eq!(Site::hottest(sites), [(refine(8), 9), (wait(20), 6), (wait(25), 5)]);
}

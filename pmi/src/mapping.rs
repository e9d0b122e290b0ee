//! `PMI_process_mapping`, which tells ranks who shares their node.
//!
//! Only plain triples are used, since MPICH up to 4.0 and Intel MPI crash on anything else.

use std::collections::HashMap;
use std::fmt::Write;

use crate::{Block, NodeId, Placement};

/// A longer value crashes MPICH 3.4 and 4.0.
const MAX_LENGTH: usize = 673;

/// `None` if it does not fit; clients then exchange host names.
pub(crate) fn process_mapping(placement: &Placement) -> Option<String> {
    let renumbered = (!is_numbered_in_order(placement)).then(|| renumber(placement));
    let placement = renumbered.as_ref().unwrap_or(placement);
    // MPICH repeats a mapping that runs out early. Intel MPI does not, so that is the second choice.
    triples(placement).or_else(|| triples(&first_round(placement)?)).or_else(|| triples(&period(placement)))
}

fn triples(placement: &Placement) -> Option<String> {
    let mut text = String::from("(vector");
    for block in placement.blocks() {
        write!(text, ",({},{},{})", block.first, block.nodes, block.each).ok()?;
        if text.len() >= MAX_LENGTH {
            return None;
        }
    }
    Some(text + ")")
}

/// Whether nodes count from 0 in the order of their lowest ranks, as clients expect.
fn is_numbered_in_order(placement: &Placement) -> bool {
    let mut blocks = placement.blocks().iter();
    blocks.try_fold(0, |seen, block| (block.first.0 <= seen).then(|| seen.max(block.first.0 + block.nodes))).is_some()
}

fn renumber(placement: &Placement) -> Placement {
    let mut numbers = HashMap::new();
    let mut renumbered = Placement::default();
    for (node, ranks) in placement.runs() {
        let next = NodeId(numbers.len() as u32);
        renumbered.push(*numbers.entry(node).or_insert(next), ranks.len() as u32);
    }
    renumbered
}

/// If the placement only repeats its first few blocks, returns those. This finds the usual period without going
/// through every rank of the job on every node.
fn first_round(placement: &Placement) -> Option<Placement> {
    let (last, whole) = placement.blocks().split_last()?;
    let round = &whole[..1 + whole.iter().skip(1).position(|block| *block == whole[0])?];
    let mut expected = round.iter().cycle();
    let repeats = whole.iter().zip(&mut expected).all(|(block, expected)| block == expected);
    // The last round may cover fewer nodes than the others, since the ranks can run out.
    let ends_well =
        expected.next().is_some_and(|next| last.nodes <= next.nodes && *last == Block { nodes: last.nodes, ..*next });
    (repeats && ends_well).then(|| {
        let mut first = Placement::default();
        for block in round {
            for node in block.first.0..block.first.0 + block.nodes {
                first.push(NodeId(node), block.each);
            }
        }
        first
    })
}

/// The shortest prefix that gives the whole placement when repeated, found with the Knuth-Morris-Pratt table.
fn period(placement: &Placement) -> Placement {
    let nodes: Vec<_> = placement.runs().flat_map(|(node, ranks)| ranks.map(move |_| node)).collect();
    let mut borders = vec![0; nodes.len()];
    let mut border = 0;
    for (index, &node) in nodes.iter().enumerate().skip(1) {
        while border > 0 && node != nodes[border] {
            border = borders[border - 1];
        }
        border += usize::from(node == nodes[border]);
        borders[index] = border;
    }
    nodes[..nodes.len() - border].iter().copied().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mapping(nodes: impl IntoIterator<Item = u32>) -> Option<String> {
        process_mapping(&nodes.into_iter().map(NodeId).collect())
    }

    #[test]
    fn every_rank_is_spelled_out_while_that_fits() {
        for (nodes, expected) in [
            ([0, 0, 1, 1], "(vector,(0,2,2))"),
            ([0, 1, 0, 1], "(vector,(0,2,1),(0,2,1))"),
            ([0, 0, 0, 1], "(vector,(0,1,3),(1,1,1))"),
            ([0, 1, 1, 0], "(vector,(0,1,1),(1,1,2),(0,1,1))"),
            ([7, 7, 2, 2], "(vector,(0,2,2))"),
            ([0, 2, 1, 2], "(vector,(0,3,1),(1,1,1))"),
        ] {
            assert_eq!(mapping(nodes).unwrap(), expected);
        }
    }

    #[test]
    fn a_long_placement_is_sent_as_one_period() {
        assert_eq!(mapping((0..1001).map(|rank| rank % 4)).unwrap(), "(vector,(0,4,1))");
        assert_eq!(mapping([0, 0, 1, 0].into_iter().cycle().take(999)).unwrap(), "(vector,(0,1,2),(1,1,1),(0,1,1))");
    }

    #[test]
    fn a_round_of_blocks_is_taken_only_if_repeating_it_gives_every_rank() {
        let nodes = |placement: &Placement| {
            placement.runs().flat_map(|(node, ranks)| ranks.map(move |_| node)).collect::<Vec<_>>()
        };
        let (mut random, mut found) = (fastrand::Rng::with_seed(4), 0);
        for _ in 0..2000 {
            let round: Vec<_> = (0..random.usize(2..6)).map(|_| NodeId(random.u32(..3))).collect();
            let mut all: Vec<_> = round.into_iter().cycle().take(random.usize(1..30)).collect();
            let stray = random.usize(..2 * all.len());
            if let Some(node) = all.get_mut(stray) {
                node.0 = random.u32(..3);
            }
            if let Some(first) = first_round(&all.iter().copied().collect()) {
                assert!(nodes(&first).iter().cycle().take(all.len()).eq(&all), "{all:?}");
                found += 1;
            }
        }
        assert!(found > 100);
    }

    #[test]
    fn is_never_cut_short() {
        let mut random = fastrand::Rng::with_seed(3);
        assert_eq!(mapping((0..1000).map(|_| random.u32(..5))), None);
        assert!((1..200).all(|size| mapping((0..size).map(|rank| rank % 2)).unwrap().len() <= MAX_LENGTH));
    }
}

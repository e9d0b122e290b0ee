//! Merges many ranks' stacks into a tree, in which the calls that they share appear once.

use rankrun_protocol::Ranks;
use rankrun_protocol::stack::Frame;

/// One step along a stack.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Step {
    /// This many frames of a very deep stack were left out.
    Omitted(u32),
    Frame(Frame),
    /// The function of MPI or of the C library that the last frame called.
    Call(String),
}

/// The stack of some ranks, outermost step first. `tag` is whatever the caller wants to show at its end.
#[derive(Clone, Debug)]
pub struct Path<T> {
    pub ranks: Ranks,
    pub steps: Vec<Step>,
    pub tag: T,
}

/// A run of steps that all of `ranks` share.
#[derive(Clone, Debug)]
pub struct Tree<T> {
    pub ranks: Ranks,
    pub steps: Vec<Step>,
    pub rest: Rest<T>,
}

#[derive(Clone, Debug)]
pub enum Rest<T> {
    /// One path ends here.
    End(T),
    /// The paths part here. The branches are in the order of their first ranks.
    Fork(Vec<Tree<T>>),
}

impl<T> Path<T> {
    /// `frames` are innermost first, as everywhere. The steps run the other way.
    pub fn new(ranks: Ranks, frames: Vec<Frame>, call: Option<String>, tag: T) -> Self {
        let mut steps = Vec::new();
        for mut frame in frames.into_iter().rev() {
            if frame.omitted > 0 {
                steps.push(Step::Omitted(std::mem::take(&mut frame.omitted)));
            }
            // The same source line is the same place, whichever program of the job it was compiled into.
            if frame.source.is_some() {
                frame = Frame { function: frame.function, source: frame.source, ..Frame::default() };
            }
            steps.push(Step::Frame(frame));
        }
        steps.extend(call.map(Step::Call));
        Self { ranks, steps, tag }
    }
}

/// Returns one tree for each outermost step, in the order of their first ranks.
pub fn merge<T: Clone>(paths: &[Path<T>]) -> Vec<Tree<T>> {
    let mut paths: Vec<_> = paths.iter().collect();
    paths.sort_by(|one, other| one.steps.cmp(&other.steps));
    branches(&paths, 0)
}

/// `paths` are sorted, and agree in their first `depth` steps.
fn branches<T: Clone>(paths: &[&Path<T>], depth: usize) -> Vec<Tree<T>> {
    let mut trees = Vec::new();
    for alike in paths.chunk_by(|a, b| depth < a.steps.len() && a.steps.get(depth) == b.steps.get(depth)) {
        let (first, last) = (alike[0], alike[alike.len() - 1]);
        let shared = first.steps.iter().zip(&last.steps).skip(depth).take_while(|(a, b)| a == b).count();
        trees.push(Tree {
            ranks: Ranks::union(alike.iter().map(|path| &path.ranks)),
            steps: first.steps[depth..depth + shared].to_vec(),
            rest: match alike {
                [only] => Rest::End(only.tag.clone()),
                _ => Rest::Fork(branches(alike, depth + shared)),
            },
        });
    }
    trees.sort_by_key(|tree| tree.ranks.iter().next());
    trees
}

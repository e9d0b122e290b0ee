//! Draws many ranks' stacks as one tree.

use std::cmp::Reverse;
use std::fmt::Write;

use rankrun_protocol::Ranks;
use rankrun_protocol::stack::Frame;

use super::words::{brief, place};
use crate::analysis::tree::{self, Path, Rest, Step, Tree};

/// A line that would be longer than this is continued on the next.
const WIDTH: usize = 110;
/// A fork shows at most this many lines of branches, and counts the rest.
const MOST_BRANCHES: usize = 16;
/// A set of ranks that is this long does not widen the column of sets.
const LONG_SET: usize = 24;

/// Each path's tag is a remark for the end of its line. Every line ends with a newline.
pub fn draw(paths: &[Path<String>]) -> String {
    let trees = tree::merge(paths);
    let mut text = String::new();
    let shared = paths.first().and_then(outermost_function);
    match shared.filter(|_| trees.len() > 1 && paths.iter().all(|path| outermost_function(path) == shared)) {
        Some(function) => {
            let _ = writeln!(text, "{function}");
            write_branches(&mut text, &trees, Some(""));
        }
        None => write_branches(&mut text, &trees, None),
    }
    text
}

fn outermost_function(path: &Path<String>) -> Option<&str> {
    let frame = path.steps.iter().find_map(|step| if let Step::Frame(frame) = step { Some(frame) } else { None })?;
    frame.function.as_deref()
}

fn label(step: &Step) -> String {
    match step {
        Step::Omitted(count) => format!("({count} more calls)"),
        Step::Call(call) => call.clone(),
        // The executable's name is left out, since a reader would take it for a source file.
        Step::Frame(Frame { function: Some(function), source: None, address: None, module, .. })
            if !module.contains(".so") =>
        {
            function.clone()
        }
        Step::Frame(frame @ Frame { function: Some(function), .. }) => format!("{function}  {}", place(frame)),
        Step::Frame(frame) => place(frame),
    }
}

/// A stack that belongs to no rank, such as a proxy's, has no label.
fn set_of(ranks: &Ranks) -> String {
    if ranks.is_empty() { String::new() } else { format!("[{}]", brief(ranks)) }
}

/// `indent` is `None` for trees that stand side by side without a common root.
fn write_branches(text: &mut String, trees: &[Tree<String>], indent: Option<&str>) {
    let mut shown: Vec<_> = trees.iter().collect();
    let mut left_out = Vec::new();
    if shown.len() > MOST_BRANCHES {
        // The largest and the smallest are kept, since the reader often looks for the few ranks that are elsewhere.
        shown.sort_by_key(|tree| Reverse(tree.ranks.len()));
        left_out = shown.drain(MOST_BRANCHES / 2..shown.len() + 1 - MOST_BRANCHES / 2).collect();
        shown.sort_by_key(|tree| tree.ranks.iter().next());
    }
    let sets: Vec<_> = shown.iter().map(|tree| set_of(&tree.ranks)).collect();
    let set_width = sets.iter().map(String::len).filter(|&width| width < LONG_SET).max().unwrap_or(0);
    let count = shown.len() + usize::from(!left_out.is_empty());
    let margins = |index: usize| match indent {
        None => (String::new(), String::new()),
        Some(indent) if index + 1 == count => (format!("{indent}└─ "), format!("{indent}   ")),
        Some(indent) => (format!("{indent}├─ "), format!("{indent}│  ")),
    };
    for (index, (tree, set)) in shown.iter().zip(&sets).enumerate() {
        let (first, below) = margins(index);
        let (bar, remark) = match &tree.rest {
            Rest::End(remark) => (' ', remark.as_str()),
            Rest::Fork(_) => ('│', ""),
        };
        let margin = format!("{below}{bar}{:set_width$} ", "");
        write_line(text, format!("{first}{set:set_width$}"), &tree.steps, &margin, remark);
        if let Rest::Fork(branches) = &tree.rest {
            write_branches(text, branches, Some(&below));
        }
    }
    if !left_out.is_empty() {
        let ranks = Ranks::union(left_out.iter().map(|tree| &tree.ranks));
        let _ = writeln!(text, "{}[{}]  in {} other places", margins(count - 1).0, brief(&ranks), left_out.len());
    }
}

fn write_line(text: &mut String, mut line: String, steps: &[Step], margin: &str, remark: &str) {
    for (index, label) in steps.iter().map(label).enumerate() {
        if index == 0 {
            line += if line.is_empty() { "" } else { "  " };
        } else if line.chars().count() + label.chars().count() + 3 > WIDTH {
            let _ = writeln!(text, "{line}");
            line = format!("{margin}→ ");
        } else {
            line += " → ";
        }
        line += &label;
    }
    let _ = match (remark, steps) {
        ("", _) => writeln!(text, "{}", line.trim_end()),
        (_, []) => writeln!(text, "{line}  {remark}"),
        _ => writeln!(text, "{line}     {remark}"),
    };
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::fixtures::{frames, ranks};

    fn branch(set: &str, path: &str, call: Option<&str>, remark: &str) -> Path<String> {
        Path::new(ranks(set), frames(path), call.map(str::to_owned), remark.to_owned())
    }

    #[test]
    fn shared_frames_are_written_once() {
        insta::assert_snapshot!(draw(&[
            branch("7", "main:9 solve:71 refine:204", None, "running"),
            branch("0-5,8-63", "main:9 solve:88", Some("MPI_Allreduce"), ""),
            branch("6", "main:9 solve:71 refine:204", Some("sleep"), "sleeping"),
            branch("64", "main:12", Some("MPI_Finalize"), ""),
        ]), @r"
        main
        ├─ [0-63]  main  cg.c:9
        │  ├─ [0-5,8-63]  solve  cg.c:88 → MPI_Allreduce
        │  └─ [6-7]       solve  cg.c:71 → refine  cg.c:204
        │     ├─ [6]  sleep     sleeping
        │     └─ [7]  running
        └─ [64]    main  cg.c:12 → MPI_Finalize
        ");
    }

    #[test]
    fn long_stacks_wrap_and_programs_stand_side_by_side() {
        let long = "main:1 advance_one_time_step:2 solve_pressure_equation:3 apply_preconditioner:4 exchange_halo:5";
        insta::assert_snapshot!(draw(&[branch("0", long, Some("MPI_Recv"), ""), branch("1-2", "ocean:3", None, "running")]), @r"
        [0]    main  cg.c:1 → advance_one_time_step  cg.c:2 → solve_pressure_equation  cg.c:3
               → apply_preconditioner  cg.c:4 → exchange_halo  cg.c:5 → MPI_Recv
        [1-2]  ocean  cg.c:3     running
        ");
    }

    #[test]
    fn ten_thousand_places_make_a_short_tree() {
        let place = |rank: u32| branch(&rank.to_string(), &format!("main:1 work:{}", rank + 1), None, "");
        let text = draw(&(0..10_000).map(place).collect::<Vec<_>>());
        assert_eq!(text.lines().count(), 1 + MOST_BRANCHES);
        assert!(text.ends_with("└─ [8-9992]  in 9985 other places\n"), "{text}");
    }
}

//! Many ranks' stacks as one tree, in which what they share is written once.

use std::fmt::Write;

use rankrun_protocol::Ranks;
use rankrun_protocol::stack::Frame;

use super::words::brief;

/// A line is continued on the next past this.
const WIDTH: usize = 110;
/// The rest of a fork's branches are only counted.
const MOST_BRANCHES: usize = 16;

/// The stack of some ranks.
#[derive(Clone, Debug, Default)]
pub struct Branch {
    pub ranks: Ranks,
    /// Outermost first.
    pub frames: Vec<Frame>,
    /// What the last frame called, if that is not to be shown as a frame.
    pub call: Option<String>,
    /// Written at the end of the line.
    pub remark: String,
}

struct Path<'a> {
    branch: &'a Branch,
    labels: Vec<String>,
}

/// Every line ends with a newline.
pub fn render(branches: &[Branch]) -> String {
    let paths: Vec<_> = branches.iter().map(|branch| Path { branch, labels: labels(branch) }).collect();
    let paths: Vec<_> = paths.iter().collect();
    let mut text = String::new();
    let forks = forks(&paths, 0);
    let outermost = |branch: &Branch| branch.frames.first()?.function.clone();
    let shared = branches
        .first()
        .and_then(outermost)
        .filter(|name| branches.iter().all(|b| outermost(b).as_ref() == Some(name)));
    match shared.filter(|_| forks.len() > 1) {
        Some(function) => {
            let _ = writeln!(text, "{function}");
            write_forks(&mut text, forks, 0, Some(""));
        }
        None => write_forks(&mut text, forks, 0, None),
    }
    text
}

/// `solve  cg.c:88`, or what is known of that.
pub fn label(frame: &Frame) -> String {
    match &frame.function {
        // The program's name alone would read like a place in it.
        Some(function) if frame.source.is_none() && frame.address.is_none() && !frame.module.contains(".so") => {
            function.clone()
        }
        Some(function) => format!("{function}  {}", place(frame)),
        None => place(frame),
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

fn labels(branch: &Branch) -> Vec<String> {
    let gap = |frame: &Frame| (frame.omitted > 0).then(|| format!("({} more calls)", frame.omitted));
    let frames = branch.frames.iter().flat_map(|frame| gap(frame).into_iter().chain([label(frame)]));
    frames.chain(branch.call.clone()).collect()
}

/// Groups paths by their label at `depth`, in the order of their ranks. One that has ended is alone.
fn forks<'a>(paths: &[&'a Path<'a>], depth: usize) -> Vec<(Ranks, Vec<&'a Path<'a>>)> {
    let mut paths = paths.to_vec();
    paths.sort_by_key(|path| path.labels.get(depth));
    let alike = paths.chunk_by(|a, b| depth < a.labels.len() && a.labels.get(depth) == b.labels.get(depth));
    let mut forks: Vec<_> =
        alike.map(|paths| (Ranks::union(paths.iter().map(|path| &path.branch.ranks)), paths.to_vec())).collect();
    forks.sort_by_key(|(ranks, _)| ranks.iter().next());
    forks
}

/// `indent` is `None` for trees that stand side by side without a common root.
fn write_forks(text: &mut String, mut forks: Vec<(Ranks, Vec<&Path<'_>>)>, depth: usize, indent: Option<&str>) {
    let mut left_out = Vec::new();
    if forks.len() > MOST_BRANCHES {
        // The few ranks that are elsewhere are usually what the reader is looking for.
        forks.sort_by_key(|(ranks, _)| std::cmp::Reverse(ranks.len()));
        left_out = forks.drain(MOST_BRANCHES / 2..forks.len() + 1 - MOST_BRANCHES / 2).collect();
        forks.sort_by_key(|(ranks, _)| ranks.iter().next());
    }
    let sets: Vec<_> = forks.iter().map(|(ranks, _)| format!("[{}]", brief(ranks))).collect();
    let set_width = sets.iter().map(String::len).filter(|&width| width < 24).max().unwrap_or(0);
    let count = forks.len() + usize::from(!left_out.is_empty());
    let lines = |index: usize| match indent {
        None => (String::new(), String::new()),
        Some(indent) if index + 1 == count => (format!("{indent}└─ "), format!("{indent}   ")),
        Some(indent) => (format!("{indent}├─ "), format!("{indent}│  ")),
    };
    for (index, ((_, paths), set)) in forks.iter().zip(&sets).enumerate() {
        let (first, below) = lines(index);
        let labels = &paths[0].labels;
        let shared = |at: &usize| paths.iter().all(|path| path.labels.get(*at) == Some(&labels[*at]));
        let end = depth + (depth..labels.len()).take_while(shared).count();
        let margin = format!("{below}{}{:set_width$} ", if paths.len() > 1 { '│' } else { ' ' }, "");
        let remark = if let [only] = paths[..] { only.branch.remark.as_str() } else { "" };
        write_line(text, format!("{first}{set:set_width$}"), &labels[depth..end], &margin, remark);
        if paths.len() > 1 {
            write_forks(text, self::forks(paths, end), end, Some(&below));
        }
    }
    if !left_out.is_empty() {
        let ranks = Ranks::union(left_out.iter().map(|(ranks, _)| ranks));
        let _ = writeln!(text, "{}[{}]  in {} other places", lines(count - 1).0, brief(&ranks), left_out.len());
    }
}

fn write_line(text: &mut String, mut line: String, labels: &[String], margin: &str, remark: &str) {
    for (index, label) in labels.iter().enumerate() {
        if index == 0 {
            line += "  ";
        } else if line.chars().count() + label.chars().count() + 3 > WIDTH {
            let _ = writeln!(text, "{}", std::mem::replace(&mut line, format!("{margin}→ ")));
        } else {
            line += " → ";
        }
        line += label;
    }
    let gap = if labels.is_empty() { "  " } else { "     " };
    let _ = writeln!(text, "{}", format!("{line}{gap}{remark}").trim_end());
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::fixtures::{frames, ranks};

    fn branch(set: &str, path: &str, call: Option<&str>, remark: &str) -> Branch {
        Branch { ranks: ranks(set), frames: frames(path), call: call.map(str::to_owned), remark: remark.to_owned() }
    }

    #[test]
    fn shared_frames_are_written_once() {
        insta::assert_snapshot!(render(&[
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
        insta::assert_snapshot!(render(&[branch("0", long, Some("MPI_Recv"), ""), branch("1-2", "ocean:3", None, "running")]), @r"
        [0]    main  cg.c:1 → advance_one_time_step  cg.c:2 → solve_pressure_equation  cg.c:3
               → apply_preconditioner  cg.c:4 → exchange_halo  cg.c:5 → MPI_Recv
        [1-2]  ocean  cg.c:3     running
        ");
    }

    #[test]
    fn ten_thousand_places_make_a_short_tree() {
        let place = |rank: u32| branch(&rank.to_string(), &format!("main:1 work:{}", rank + 1), None, "");
        let text = render(&(0..10_000).map(place).collect::<Vec<_>>());
        assert_eq!(text.lines().count(), 1 + MOST_BRANCHES);
        assert!(text.ends_with("└─ [8-9992]  in 9985 other places\n"), "{text}");
    }
}

//! Shortens the paths of source files to what tells them apart.

use std::collections::{BTreeSet, HashMap};

use super::Frame;

/// Cuts each frame's path down to its file name, and as many folders as tell it from the other frames' files.
pub fn shorten_paths<'a>(frames: impl IntoIterator<Item = &'a mut Frame>) {
    let files: Vec<_> = frames.into_iter().filter_map(|frame| Some(&mut frame.source.as_mut()?.file)).collect();
    let mut namesakes = HashMap::<String, BTreeSet<String>>::new();
    for file in &files {
        namesakes.entry(tail(file, 1).to_owned()).or_default().insert((*file).clone());
    }
    for file in files {
        let others = &namesakes[tail(file, 1)];
        let is_unique = |&parts: &usize| others.iter().all(|it| it == file || tail(it, parts) != tail(file, parts));
        if let Some(parts) = (1..=file.matches('/').count()).find(is_unique) {
            *file = tail(file, parts).to_owned();
        }
    }
}

/// The last `parts` components of a path, or all of it.
fn tail(path: &str, parts: usize) -> &str {
    path.rmatch_indices('/').nth(parts - 1).map_or(path, |(at, _)| &path[at + 1..])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stack::Source;

    #[test]
    fn a_path_keeps_only_what_tells_it_from_its_namesakes() {
        let cases = [
            ("/w/main.c", "main.c"),
            ("/w/main.c", "main.c"),
            ("/w/io/utils.c", "io/utils.c"),
            ("/w/mesh/src/utils.c", "mesh/src/utils.c"),
            ("/w/heat/src/utils.c", "heat/src/utils.c"),
            ("utils.py", "utils.py"),
            ("solver/utils.py", "solver/utils.py"),
        ];
        let frame = |file: &str| Frame { source: Some(Source { file: file.into(), line: 1 }), ..Frame::default() };
        let mut frames = cases.map(|(path, _)| frame(path));
        shorten_paths(&mut frames);
        assert_eq!(frames, cases.map(|(_, short)| frame(short)));
    }
}

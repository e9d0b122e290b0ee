//! Where a rank's output goes, and under which label.

use std::ffi::{OsStr, OsString};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use rankrun_pmi::{Rank, RankSet};
use rankrun_protocol::report::{Chunk, Stream};
use rankrun_protocol::spec::WorldSpec;

use super::outlets::{Outlets, Source};
use super::pattern::{Origin, Pattern};
use super::piece::Target;
use super::{ConsoleError, labels};
use crate::job::layout::Layout;
use crate::plan::{FileNaming, OutputPlan};

pub struct Routes {
    prefix: Option<Pattern>,
    stdout_file: Option<Pattern>,
    stderr_file: Option<Pattern>,
    tag: Option<&'static str>,
    directory: Option<PathBuf>,
    naming: FileNaming,
    shown: RankSet,
    timestamps: bool,
}

impl Routes {
    pub fn new(plan: &OutputPlan) -> Result<Self, ConsoleError> {
        let parse = |text: &Option<OsString>| text.as_deref().map(Pattern::parse).transpose();
        // A folded line needs a label that says which ranks wrote it.
        let mut prefix = parse(&plan.prefix)?;
        if plan.fold && !prefix.as_ref().is_some_and(Pattern::tells_ranks_apart) {
            prefix = Some(prefix.unwrap_or_default().with_label());
        }
        Ok(Self {
            prefix,
            stdout_file: parse(&plan.stdout_file)?,
            stderr_file: parse(&plan.stderr_file)?,
            tag: plan.tag,
            directory: plan.directory.clone(),
            naming: plan.naming.clone(),
            shown: plan.shown.clone().unwrap_or_else(RankSet::everything),
            timestamps: plan.timestamps,
        })
    }

    /// Removes an earlier job's files for this world's ranks. Otherwise a silent rank would seem to have written them.
    pub fn clear(&self, world: &WorldSpec) {
        if let Some(directory) = self.directory.as_ref().filter(|_| self.naming != FileNaming::Plain) {
            return self.make_empty_files(directory, world);
        }
        for entry in self.directory.iter().flat_map(std::fs::read_dir).flatten().flatten() {
            let name = entry.file_name().into_string().unwrap_or_default();
            let rank = name.rsplit_once("rank").and_then(|(_, rest)| rest.split('.').next()?.parse().ok());
            let is_its = |rank| {
                [Stream::Stdout, Stream::Stderr]
                    .map(|it| self.naming.path(world.id, rank, it))
                    .contains(&entry.file_name().into())
            };
            // A link or a named pipe stays, because the user has put it there on purpose.
            if rank.filter(|&rank| rank < world.size()).map(Rank).is_some_and(is_its)
                && entry.file_type().is_ok_and(|kind| kind.is_file())
            {
                let _ = std::fs::remove_file(entry.path());
            }
        }
    }

    /// Open MPI gives every rank both files. A failure here is reported when the rank first writes.
    fn make_empty_files(&self, directory: &Path, world: &WorldSpec) {
        for rank in world.ranks().iter() {
            for stream in [Stream::Stdout, Stream::Stderr] {
                let path = directory.join(self.naming.path(world.id, rank, stream));
                let _ = std::fs::create_dir_all(path.parent().unwrap_or(directory));
                if path.is_file() || !path.exists() {
                    let _ = std::fs::File::create(path);
                }
            }
        }
    }

    pub fn label_ranks(&mut self) {
        self.prefix.get_or_insert_with(|| Pattern::default().with_label());
    }

    pub fn deliver(&self, chunk: &Chunk, layout: &Layout, elapsed: Duration, outlets: &mut Outlets) {
        let ranks = &chunk.ranks.intersection(&self.shown);
        let origin = Origin { world: chunk.world, ranks, layout, elapsed };
        let file = match chunk.stream {
            Stream::Stdout => &self.stdout_file,
            Stream::Stderr => &self.stderr_file,
        };
        match file {
            _ if ranks.is_empty() => {}
            None => self.write(chunk, origin, &chunk.stream.into(), outlets),
            Some(file) if file.tells_ranks_apart() => {
                for rank in ranks.iter() {
                    let origin = Origin { ranks: &RankSet::one(rank), ..origin };
                    self.write(chunk, origin, &target(file, origin), outlets);
                }
            }
            Some(file) => self.write(chunk, origin, &target(file, origin), outlets),
        }
        if let Some(directory) = &self.directory {
            for rank in chunk.ranks.iter() {
                let target = Target::File(directory.join(self.naming.path(chunk.world, rank, chunk.stream)).into());
                outlets.write(&target, Source::Rank(chunk.world, rank, chunk.stream), Bytes::new(), chunk.data.clone());
            }
        }
    }

    fn write(&self, chunk: &Chunk, origin: Origin, target: &Target, outlets: &mut Outlets) {
        let rank = origin.ranks.first().unwrap_or_default();
        let source = match origin.ranks.len() {
            1 => Source::Rank(chunk.world, rank, chunk.stream),
            _ => Source::Ranks(BuildHasherDefault::<DefaultHasher>::new().hash_one((
                chunk.world,
                origin.ranks,
                chunk.stream,
            ))),
        };
        let mut label = Vec::new();
        if self.timestamps {
            label.extend(labels::timestamp(SystemTime::now()).bytes());
        }
        if let Some(prefix) = &self.prefix {
            prefix.expand(origin, &mut label);
        }
        if let Some(end) = self.tag {
            let stream = if chunk.stream == Stream::Stdout { "stdout" } else { "stderr" };
            label.extend(format!("[{},{}]<{stream}>:{end}", u64::from(chunk.world.0) + 1, origin.ranks).bytes());
        }
        if !label.is_empty() && outlets.colours(target) {
            label = labels::coloured(&label, rank);
        }
        // A line that another source interrupted was ended then, so its own newline is left out.
        let ended = chunk.continues && !label.is_empty() && !outlets.is_mid_line(target, source);
        let skip = usize::from(ended && chunk.data.starts_with(b"\n"));
        if skip > 0 {
            outlets.end_folded_line(target);
        }
        outlets.write(target, source, label.into(), chunk.data.slice(skip..));
    }
}

fn target(pattern: &Pattern, origin: Origin) -> Target {
    let mut name = Vec::new();
    pattern.expand(origin, &mut name);
    Target::named(Path::new(OsStr::from_bytes(&name)))
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::sync::Arc;

    use super::super::Console;
    use super::*;
    use crate::job::event::{Cause, Event};
    use crate::render::samples;

    /// Renders pieces of stdout, each from a set of ranks, and waits until they are written.
    fn render(plan: &OutputPlan, pieces: &[(&str, &[u8])]) -> Option<Cause> {
        let mut poll = mio::Poll::new().unwrap();
        let waker = Arc::new(mio::Waker::new(poll.registry(), mio::Token(0)).unwrap());
        let mut console = Console::new(plan, waker).unwrap();
        let layout = samples::layout(100, 10);
        for (index, (ranks, data)) in pieces.iter().enumerate() {
            let set = |text: &str| text.parse::<RankSet>().unwrap();
            let earlier = pieces[..index].iter().rfind(|(other, _)| set(other).intersects(&set(ranks)));
            let continues = earlier.is_some_and(|(_, data)| !data.ends_with(b"\n"));
            console.handle(&Event::Output(Chunk { continues, ..samples::chunk(ranks, data) }), &layout);
        }
        console.flush();
        while console.backlog() > 0 {
            poll.poll(&mut mio::Events::with_capacity(1), None).unwrap();
        }
        console.fault()
    }

    fn shown(plan: OutputPlan, pieces: &[(&str, &[u8])]) -> Vec<u8> {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "what an earlier job left, which is longer than anything that follows").unwrap();
        assert_eq!(render(&OutputPlan { stdout_file: Some(file.path().into()), ..plan }, pieces), None);
        fs::read(file).unwrap()
    }

    fn labelled() -> OutputPlan {
        OutputPlan { prefix: Some("[%r] ".into()), ..OutputPlan::default() }
    }

    #[test]
    fn unlabelled_output_is_byte_exact() {
        assert_eq!(shown(OutputPlan::default(), &[("0", b"a\xff"), ("1", b"b\n"), ("0", b"\n")]), b"a\xffb\n\n");
    }

    #[test]
    fn a_line_gets_one_label_however_it_arrives() {
        assert_eq!(shown(labelled(), &[("0", b"a"), ("0", b"b\n\nc\n"), ("0", b"d")]), b"[0] ab\n[0] \n[0] c\n[0] d");
    }

    #[test]
    fn a_labelled_line_that_is_cut_into_goes_on_under_its_label() {
        let pieces: [(&str, &[u8]); 5] = [("0", b"a"), ("1", b"x\n"), ("0", b"b"), ("1", b"y\n"), ("0", b"\nc\n")];
        assert_eq!(shown(labelled(), &pieces), b"[0] a\n[1] x\n[0] b\n[1] y\n[0] c\n");
    }

    #[test]
    fn folded_lines_are_labelled_unasked() {
        assert_eq!(shown(OutputPlan { fold: true, ..OutputPlan::default() }, &[("0-2,5", b"a\n")]), b"[0-2,5] a\n");
    }

    #[test]
    fn a_folded_line_goes_on_only_for_all_of_its_ranks() {
        let shown = |pieces: &[(&str, &[u8])]| shown(OutputPlan { fold: true, ..OutputPlan::default() }, pieces);
        assert_eq!(shown(&[("0-2", b"N? "), ("0-2", b"5\n")]), b"[0-2] N? 5\n");
        assert_eq!(shown(&[("0-2", b"N? "), ("0", b"5\n"), ("1-2", b"6\n")]), b"[0-2] N? \n[0] 5\n[1-2] 6\n");
        assert_eq!(shown(&[("0-2", b"N? "), ("0", b"\n"), ("1-2", b"\n")]), b"[0-2] N? \n");
    }

    #[test]
    fn each_rank_gets_its_files_though_they_outnumber_the_open_ones() {
        let directory = tempfile::tempdir().unwrap();
        let plan = OutputPlan {
            stdout_file: Some(directory.path().join("%h.%r").into()),
            directory: Some(directory.path().join("kept")),
            ..labelled()
        };
        assert_eq!(render(&plan, &[("0-999", b"one\n"), ("0-999", b"two\n")]), None);
        for rank in 0..1000 {
            let read = |name: String| fs::read_to_string(directory.path().join(name)).unwrap();
            assert_eq!(read(format!("node{}.{rank}", rank / 10 + 1)), format!("[{rank}] one\n[{rank}] two\n"));
            assert_eq!(read(format!("kept/rank{rank}.out")), "one\ntwo\n");
        }
    }

    #[test]
    fn a_file_that_cannot_be_written_is_a_fault() {
        let problem =
            |file: &str| match render(&OutputPlan { stdout_file: Some(file.into()), ..labelled() }, &[("3", b"a\n")]) {
                Some(Cause::Other(error)) => error.problem,
                other => panic!("{other:?}"),
            };
        assert_eq!(problem("/dev/full"), "cannot write to /dev/full: No space left on device");
        assert_eq!(problem("/no/such/%r"), "cannot write to /no/such/3: No such file or directory");
    }
}

//! Where the ranks' output goes, and under which labels.

use std::ffi::OsString;
use std::path::PathBuf;

use rankrun_pmi::{Rank, RankSet, WorldId};
use rankrun_protocol::Dialect;
use rankrun_protocol::report::Stream;

use crate::options::table::Key;
use crate::options::{Error, Request};

/// Patterns are as the user typed them; the console checks their codes before the job starts.
#[derive(Clone, Debug, Default)]
pub struct OutputPlan {
    pub prefix: Option<OsString>,
    pub stdout_file: Option<OsString>,
    pub stderr_file: Option<OsString>,
    /// Open MPI's `[1,RANK]<stdout>:` starts each line, with this text after it.
    pub tag: Option<&'static str>,
    pub directory: Option<PathBuf>,
    pub naming: FileNaming,
    /// `-output-from`. The other ranks' output arrives only if there is a directory to keep it.
    pub shown: Option<RankSet>,
    pub timestamps: bool,
    pub fold: bool,
    pub events: Option<PathBuf>,
    /// The HTML page of `--report`.
    pub page: Option<PathBuf>,
    pub keeps_history: bool,
    pub all_exit_codes: bool,
    pub summary: bool,
}

/// How the files in [`OutputPlan::directory`] are named. Open MPI pads a rank with zeros to a number of `digits`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum FileNaming {
    /// `rank3.out`.
    #[default]
    Plain,
    /// `1/rank.03/stdout`, where 1 is the first world.
    Tree { digits: usize, names_world: bool },
    /// `PREFIX.1.03.out`.
    Prefixed { digits: usize, prefix: OsString },
}

impl FileNaming {
    /// The file of one stream, within the directory.
    pub fn path(&self, world: WorldId, Rank(rank): Rank, stream: Stream) -> PathBuf {
        let extension = if stream == Stream::Stdout { "out" } else { "err" };
        let job = u64::from(world.0) + 1;
        match self {
            Self::Plain if world == WorldId(0) => format!("rank{rank}.{extension}").into(),
            Self::Plain => format!("world{world}.rank{rank}.{extension}").into(),
            Self::Tree { digits, names_world: false } if job == 1 => {
                format!("rank.{rank:0digits$}/std{extension}").into()
            }
            Self::Tree { digits, .. } => format!("{job}/rank.{rank:0digits$}/std{extension}").into(),
            Self::Prefixed { digits, prefix } => {
                OsString::from_iter([prefix.as_os_str(), format!(".{job}.{rank:0digits$}.{extension}").as_ref()]).into()
            }
        }
    }
}

/// `size` is the number of ranks.
pub fn plan(request: &Request, size: u32) -> Result<OutputPlan, Error> {
    let options = &request.options;
    let path = |key| match options.get(key) {
        Some(given) if given.value().is_empty() => Err(given.error("a name is needed")),
        _ => Ok(options.value(key)),
    };
    let is_tagged = options.get(Key::TagOutput).is_some() && options.flag(Key::TagOutput)?;
    let tag = match request.dialect() {
        Dialect::OpenMpi4 if is_tagged => Some(""),
        Dialect::OpenMpi5 if is_tagged => Some(" "),
        _ => None,
    };
    let is_labelled = options.get(Key::Label).is_some() || is_tagged && tag.is_none();
    let mut plan = OutputPlan {
        prefix: options.value(Key::Prefix).or(is_labelled.then(|| "[%r] ".into())),
        stdout_file: path(Key::StdoutFile)?,
        stderr_file: path(Key::StderrFile)?,
        tag,
        directory: path(Key::OutputDirectory)?.map(Into::into),
        naming: FileNaming::Plain,
        shown: options.parse(Key::OutputFrom, str::parse)?,
        timestamps: options.flag(Key::Timestamps)?,
        fold: options.flag(Key::Fold)?,
        events: path(Key::Events)?.map(Into::into),
        summary: options.flag(Key::Summary)?,
        page: path(Key::Report)?.map(Into::into),
        keeps_history: !options.flag(Key::NoHistory)?,
        all_exit_codes: options.flag(Key::AllExitCodes)?,
    };
    if let Some(given) = options.get(Key::Report).filter(|_| plan.page == plan.events) {
        return Err(given.error("--events names the same file; give each its own"));
    }
    if let Some(given) = options.get(Key::OutputTree).or(options.get(Key::OutputFiles)) {
        let (name, qualifiers) = given.text()?.split_once(':').unwrap_or((given.text()?, ""));
        let qualifiers: Vec<_> = qualifiers.split([':', ',']).map(str::to_ascii_lowercase).collect();
        if name.is_empty() || qualifiers.iter().any(|own| !["", "nocopy", "nojobid", "raw"].contains(&own.as_str())) {
            return Err(given.error("a name is needed, which only :nocopy and :nojobid may follow"));
        }
        let has = |qualifier| qualifiers.iter().any(|own| own == qualifier);
        if has("nocopy") {
            plan.shown = Some(RankSet::new());
        }
        let (mut directory, digits) = (PathBuf::from(name), size.to_string().len());
        plan.naming = FileNaming::Tree { digits, names_world: !has("nojobid") };
        if given.key == Key::OutputFiles {
            plan.naming = FileNaming::Prefixed { digits, prefix: directory.file_name().unwrap_or_default().into() };
            directory = PathBuf::from(".").join(directory.parent().unwrap_or(&directory));
        }
        plan.directory = Some(directory);
    }
    Ok(plan)
}

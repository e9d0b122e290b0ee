//! What the user asked for: the command line, then the configuration file, variables, parameters and site defaults.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use rankrun_protocol::Dialect;

use super::dialect::{self, Choice};
use super::given::{Given, Layer, Options};
use super::origin::Origin;
use super::parameters::Parameters;
use super::scan::{Scanned, SegmentWords, scan};
use super::table::{Key, OPTIONS};
use super::text::TextFile;
use super::{Environment, Error, translate};

const SITE_FILE: &str = "/etc/rankrun.conf";
const SYSTEM_CONFIGURATION: &str = "/etc/mpiexec.hydra.conf";
/// Each segment has a copy of the environment, which every host receives, so their number is limited.
const MAX_SEGMENTS: usize = 1 << 14;
const MAX_WORDS_IN_FILE: usize = 1 << 20;

#[derive(Debug)]
pub struct Request {
    pub choice: Choice,
    pub options: Options,
    pub parameters: Parameters,
    /// Each segment's program and arguments. No command is empty, but there may be no commands.
    pub commands: Vec<Vec<OsString>>,
    pub environment: Environment,
}

/// The options and programs of all sources as they were written, before a dialect gives them their meaning.
#[derive(Default)]
struct Sources {
    givens: Vec<Given>,
    commands: Vec<Vec<OsString>>,
}

impl Request {
    /// `called_as` is the name or path by which this process was started.
    pub fn gather(called_as: &Path, typed: Vec<SegmentWords>, environment: Environment) -> Result<Self, Error> {
        let Sources { givens, commands } = Sources::read(typed, &environment)?;
        let choice = dialect::choose(called_as, &givens, &commands, &environment)?;
        let mut givens = translate::options(givens, choice.dialect, &environment)?;
        let parameters = Parameters::gather(&mut givens, &environment, &choice)?;
        let mut givens = translate::values(givens, &parameters)?;
        // Within a layer, Hydra's variables come first only in Hydra's dialect.
        let is_hydras = |given: &Given| matches!(given.origin, Origin::Variable(name) if name.starts_with("HYDRA_"));
        givens.sort_by_key(|given| (given.layer, choice.dialect != Dialect::Hydra && is_hydras(given)));
        let mut options = Options::default();
        for given in givens {
            options.add(given)?;
        }
        Ok(Self { choice, options, parameters, commands, environment })
    }

    pub fn dialect(&self) -> Dialect {
        self.choice.dialect
    }
}

impl Sources {
    fn read(typed: Vec<SegmentWords>, environment: &Environment) -> Result<Self, Error> {
        let mut sources = Self::default();
        let typed_segments = typed.len();
        for (index, part) in typed.into_iter().enumerate() {
            if part.command.is_empty() && index + 1 < typed_segments {
                return Err(Error::EmptySegment(index + 1));
            }
            sources.add(part, Some(index))?;
        }
        if let Some(file) = sources.configuration_file(environment)? {
            sources.add_file(&file, Layer::Configuration, sources.commands.len() < typed_segments)?;
        }
        if typed_segments > 1 && sources.commands.len() < typed_segments {
            return Err(Error::EmptySegment(typed_segments));
        }
        sources.add_variables(environment);
        if let Some(path) = environment.get("RANKRUN_SITE_FILE") {
            sources.add_file(&TextFile::read("site file", Path::new(path))?, Layer::ExtraSite, false)?;
        }
        if let Some(file) = TextFile::read_if_present("site file", Path::new(SITE_FILE))? {
            sources.add_file(&file, Layer::Site, false)?;
        }
        Ok(sources)
    }

    fn add(&mut self, part: SegmentWords, segment: Option<usize>) -> Result<(), Error> {
        for given in part.options {
            self.givens.push(Given { segment: segment.filter(|_| given.key.definition().per_segment), ..given });
        }
        if !part.command.is_empty() {
            self.commands.push(part.command);
        }
        if self.commands.len() > MAX_SEGMENTS {
            let remedy = "let a script choose each rank's program by $PMI_RANK";
            return Err(Error::Impossible(format!(
                "there are more than the limit of {MAX_SEGMENTS} segments; {remedy}"
            )));
        }
        Ok(())
    }

    fn configuration_file(&self, environment: &Environment) -> Result<Option<TextFile>, Error> {
        const WHAT: &str = "configuration file";
        if let Some(given) = self.givens.iter().find(|given| given.key == Key::ConfigFile) {
            return TextFile::read(WHAT, Path::new(given.value())).map(Some);
        }
        if self.givens.iter().any(|given| given.key == Key::NoConfiguration) {
            return Ok(None);
        }
        let named = environment.get("HYDRA_CONFIG_FILE").map(Into::into);
        let in_home = environment.get("HOME").map(|home| Path::new(home).join(".mpiexec.hydra.conf"));
        let candidates = [named, in_home, Some(SYSTEM_CONFIGURATION.into())];
        candidates.iter().flatten().find_map(|path| TextFile::read_if_present(WHAT, path).transpose()).transpose()
    }

    /// Options on lines of their own belong to the next program in the file, or to every segment if none follows.
    fn add_file(&mut self, file: &TextFile, layer: Layer, may_name_programs: bool) -> Result<(), Error> {
        let path: Arc<Path> = file.path.as_path().into();
        let mut waiting = Vec::new();
        for (line, words) in joined_lines(file)? {
            let Scanned::Parts(parts) = scan(words, layer, &Origin::File { path: path.clone(), line })? else {
                return Err(file.error(line, "help and the version can be asked for only on the command line"));
            };
            for SegmentWords { options, command } in parts {
                if let Some(given) = options.iter().find(|given| given.key == Key::ConfigFile) {
                    return Err(given.error("one file cannot name another"));
                }
                waiting.extend(options);
                let Some(program) = command.first() else { continue };
                if !may_name_programs {
                    let reason = match layer {
                        Layer::Configuration => "the command line already names the program",
                        _ => "a site file holds only options, such as --fanout 16",
                    };
                    return Err(file.error(line, format!("{program:?} is not an option, and {reason}")));
                }
                self.add(SegmentWords { options: std::mem::take(&mut waiting), command }, Some(self.commands.len()))?;
            }
        }
        self.add(SegmentWords { options: waiting, command: Vec::new() }, None)
    }

    fn add_variables(&mut self, environment: &Environment) {
        let mut add =
            |key, name, values| self.givens.push(Given::new(key, values, Layer::Variables, Origin::Variable(name)));
        for option in OPTIONS {
            if let Some((name, value)) = option.variables.iter().find_map(|&name| Some((name, environment.get(name)?)))
            {
                add(option.key, name, vec![value.to_owned()]);
            }
        }
        if let Some(value) = environment.get("HYDRA_ENV") {
            add(if value == "all" { Key::GenvAll } else { Key::GenvNone }, "HYDRA_ENV", Vec::new());
        }
    }
}

/// A file's lines, where a last word `\` joins the next one.
fn joined_lines(file: &TextFile) -> Result<Vec<(usize, Vec<OsString>)>, Error> {
    let mut lines: Vec<(usize, Vec<OsString>)> = Vec::new();
    let (mut continued, mut count) = (false, 0);
    for (number, mut words) in file.lines() {
        count += words.len();
        if count > MAX_WORDS_IN_FILE {
            return Err(file.error(number, format!("the file has more than the limit of {MAX_WORDS_IN_FILE} words")));
        }
        let continues = words.pop_if(|last| *last == b"\\").is_some();
        let words = words.into_iter().map(|word| OsStr::from_bytes(word).to_owned());
        match lines.last_mut() {
            Some((_, line)) if continued => line.extend(words),
            _ => lines.push((number, words.collect())),
        }
        continued = continues;
    }
    Ok(lines)
}

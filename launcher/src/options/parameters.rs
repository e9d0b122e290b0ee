//! Open MPI's MCA parameters and Intel MPI's variables, from the command line, the environment and files.
//!
//! One that an option stands for is named in that option's row of the table. The plan reads a few others by name.
//! Those of the library are only passed on.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use super::dialect::Choice;
use super::given::{Given, Layer, boolean};
use super::origin::Origin;
use super::scan::{Scanned, scan};
use super::table::{Key, OPTIONS};
use super::{Environment, Error, TextFile, refused};

const TUNE_FILES: [&str; 2] = ["mca_base_envar_file_prefix", "mca_base_param_file_prefix"];
const PARAMETER_FILES: [&str; 2] = ["mca_base_param_files", "mca_param_files"];

/// Names and values. An earlier one wins over a later one.
#[derive(Debug, Default)]
pub struct Parameters(Vec<(String, Given)>);

impl Parameters {
    /// `givens` gains the options that the parameters and their files stand for.
    pub fn gather(givens: &mut Vec<Given>, environment: &Environment, choice: &Choice) -> Result<Self, Error> {
        let mut parameters = Self::default();
        parameters.add_options(givens, choice)?;
        for (name, value) in environment.iter() {
            let name = name.to_string_lossy();
            let own_name = match name.strip_prefix("OMPI_MCA_").or(name.strip_prefix("PRTE_MCA_")) {
                Some(parameter) if choice.reads_open_mpi => parameter,
                None if choice.reads_intel && name.starts_with("I_MPI_") => &name,
                _ => continue,
            };
            parameters.push(own_name, value, Layer::Variables, format!("{name}="));
        }
        let typed_files = givens.iter().filter(|given| given.key == Key::Tune).cloned();
        let tune_files: Vec<_> = typed_files.chain(parameters.get(&TUNE_FILES).cloned()).collect();
        for given in tune_files {
            for path in given.text()?.split(',') {
                let mut from_file = read(&TextFile::read("parameter file", Path::new(path))?)?;
                // The library never sees this file, so it gets the values as variables, unless those are set.
                from_file.retain(|given| !environment.has(&format!("OMPI_MCA_{}", given.value().display())));
                parameters.add_options(&from_file, choice)?;
                givens.append(&mut from_file);
            }
        }
        if choice.dialect.is_open_mpi() {
            for path in parameters.default_files(environment, choice) {
                if let Some(file) = TextFile::read_if_present("parameter file", &path)? {
                    parameters.add_options(&read(&file)?, choice)?;
                }
            }
        }
        parameters.0.sort_by_key(|(_, given)| given.layer);
        parameters.check(choice)?;
        givens.extend(parameters.options()?);
        Ok(parameters)
    }

    /// The winner among a parameter's names.
    pub fn get(&self, names: &[&str]) -> Option<&Given> {
        let found = self.0.iter().find(|(name, _)| names.contains(&name.as_str()));
        found.map(|(_, given)| given).filter(|given| !given.value().is_empty())
    }

    pub fn parse<T, E: std::fmt::Display>(
        &self,
        names: &[&str],
        parser: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Option<T>, Error> {
        self.get(names).map(|given| given.parse(parser)).transpose()
    }

    fn push(&mut self, name: &str, value: &OsStr, layer: Layer, written_as: String) {
        self.0.push((name.to_owned(), Given::new(Key::Mca, vec![value.into()], layer, Origin::Parameter(written_as))));
    }

    fn add_options(&mut self, givens: &[Given], choice: &Choice) -> Result<(), Error> {
        // Of two on one command line or in one file, the later one wins.
        for given in givens.iter().rev() {
            let (name, [_, value]) = (given.value().to_string_lossy(), &given.values[..]) else { continue };
            match given.key {
                Key::Mca | Key::LauncherMca => {}
                Key::Genv if choice.reads_intel && name.starts_with("I_MPI_") => {}
                Key::Env if choice.reads_intel && name.starts_with("I_MPI_PIN") => {
                    let is_same_variable = |other: &&Given| other.key == Key::Env && other.value() == given.value();
                    if givens.iter().filter(is_same_variable).any(|other| other.values != given.values) {
                        return Err(given
                            .error("one pinning holds for all segments; list each rank's CPUs with -bind-to user:"));
                    }
                }
                _ => continue,
            }
            let written_as = match given.layer {
                Layer::ParameterFile => format!("{}{name} = ", given.origin),
                _ => format!("{}{} {name} ", given.origin, given.spelling),
            };
            self.push(&name, value, given.layer.max(Layer::Parameters), written_as);
        }
        Ok(())
    }

    fn default_files(&self, environment: &Environment, choice: &Choice) -> Vec<PathBuf> {
        if let Some(given) = self.get(&PARAMETER_FILES) {
            return given.value().to_string_lossy().split([',', ':']).map(PathBuf::from).collect();
        }
        let mut files = Vec::new();
        if let Some(home) = environment.get("HOME").map(Path::new) {
            files.extend([".openmpi/mca-params.conf", ".prte/mca-params.conf"].map(|name| home.join(name)));
        }
        for folder in choice.installation.iter().flat_map(|found| found.configuration_folders(environment)) {
            files.extend(["openmpi-mca-params.conf", "prte-mca-params.conf"].map(|name| folder.join(name)));
        }
        files
    }

    /// Refuses a parameter that would change the job and that nothing here acts on.
    fn check(&self, choice: &Choice) -> Result<(), Error> {
        for (name, given) in &self.0 {
            let is_meant_for_us =
                given.layer == Layer::Parameters || choice.dialect != rankrun_protocol::Dialect::Hydra;
            let winner = self.get(&[name]).filter(|winner| winner.parse(boolean).ok() != Some(false));
            if is_meant_for_us
                && let Some(winner) = winner
                && let Some(advice) = refused::parameter(name)
            {
                return Err(winner.error(format!("this is not supported; {advice}")));
            }
        }
        Ok(())
    }

    fn options(&self) -> Result<Vec<Given>, Error> {
        let mut options = Vec::new();
        for option in OPTIONS {
            // A count of 0 is how both launchers write that it is not set.
            let is_set = |given: &&Given| option.values.is_empty() || given.value() != "0";
            if let Some(given) = self.get(option.parameters).filter(is_set) {
                options.push(Given { key: option.key, ..given.clone() });
            }
        }
        if let Some(given) = self.get(&["mca_base_env_list"]) {
            let delimiter = self.get(&["mca_base_env_list_delimiter"]).map_or(Ok(";"), Given::text)?;
            for item in given.text()?.split(delimiter).filter(|item| !item.is_empty()) {
                options.push(Given { key: Key::Export, values: vec![item.into()], ..given.clone() });
            }
        }
        Ok(options)
    }
}

/// A line is `NAME = VALUE`, or options such as `--mca NAME VALUE` and `-x NAME`.
fn read(file: &TextFile) -> Result<Vec<Given>, Error> {
    let mut givens = Vec::new();
    for (line, text) in file.text_lines() {
        let origin = Origin::File { path: file.path.as_path().into(), line };
        let expected = || file.error(line, "a line is NAME = VALUE, --mca NAME VALUE or -x NAME[=VALUE]");
        if text.starts_with('-') {
            let words = super::text::quoted_words(text.as_bytes()).ok_or_else(expected)?;
            match scan(words, Layer::ParameterFile, &origin)? {
                Scanned::Parts(parts) if parts.iter().all(|part| part.command.is_empty()) => {
                    givens.extend(parts.into_iter().flat_map(|part| part.options));
                }
                _ => return Err(expected()),
            }
        } else {
            let (name, value) = text.split_once('=').ok_or_else(expected)?;
            let values = [name.trim(), value.trim().trim_matches('"')].map(OsString::from).into();
            givens.push(Given::new(Key::Mca, values, Layer::ParameterFile, origin));
        }
    }
    Ok(givens)
}

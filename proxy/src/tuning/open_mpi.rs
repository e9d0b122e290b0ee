//! Sparing Open MPI the components for networks that no host of the job has.
//!
//! Without the device each of these components fails, after it has slept for up to a second, so the transport that
//! Open MPI ends up with is the same. Everything is read from the rank's own process, since a script may have loaded
//! modules or set variables before `MPI_Init`.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use memchr::memmem;
use rankrun_protocol::Pid;

use super::libfabric;
use crate::inrank::{LinkMap, Variables};
use crate::sys::proc;

const OPEN_PAL: &str = "libopen-pal.so.";
/// That library's version in Open MPI 5, the first release that keeps its `ofi` components off plain TCP.
const OPEN_PAL_5: u32 = 80;
/// The place of `sysconfdir` among the pointers of `opal_install_dirs`.
const SYSCONFDIR: u64 = 7;

/// Names and values, as Open MPI would take them from one source.
type Parameters = HashMap<String, String>;

/// What user and site have said.
#[derive(Default)]
struct Said {
    /// In variables and in the site's file of overrides. We add nothing to these.
    fixed: Parameters,
    /// In the other files, where the user's word is over the site's.
    defaults: Parameters,
}

/// Remembers each libfabric that it has read.
#[derive(Default)]
pub struct OpenMpi {
    libfabric_needs_device: HashMap<PathBuf, bool>,
}

impl OpenMpi {
    pub fn is_in(link_map: &LinkMap) -> bool {
        link_map.path_of(OPEN_PAL).is_some()
    }

    /// The variables to supply to the process, or `None` if we cannot be sure of its settings.
    pub fn exclusions(&mut self, pid: Pid, link_map: &mut LinkMap) -> Option<Variables> {
        let open_pal = link_map.path_of(OPEN_PAL)?;
        let version: u32 = open_pal.to_str()?.rsplit_once(OPEN_PAL)?.1.split('.').next()?.parse().ok()?;
        let environment = link_map.environment()?;
        let folder = link_map.string_in(OPEN_PAL, "opal_install_dirs", SYSCONFDIR)?;
        let folder = proc::in_root(pid, Path::new(&folder))?;
        let said = Said::read(&environment, &folder, &proc::in_root(pid, Path::new(environment.get("HOME")?))?)?;

        let mut absent = vec![("mtl", "psm"), ("mtl", "psm2")];
        if version >= OPEN_PAL_5
            && !environment.keys().any(|name| name.starts_with("FI_"))
            && let Some(library) = link_map.path_of(libfabric::LIBRARY)
            && !libfabric::has_parameter_file(pid, &library)
            && let Some(file) = proc::in_root(pid, &library)
            && *self.libfabric_needs_device.entry(library).or_insert_with(|| needs_device(&file))
        {
            absent.extend([("mtl", "ofi"), ("btl", "ofi")]);
        }
        let lists = [("OMPI_MCA_mtl", "mtl"), ("OMPI_MCA_btl", "btl")];
        Some(
            lists
                .into_iter()
                .filter_map(|(name, framework)| Some((name, said.excluding(framework, &absent)?)))
                .collect(),
        )
    }
}

impl Said {
    /// `None` if there are sources that we do not read, or lines that we do not understand.
    fn read(environment: &HashMap<String, String>, site_folder: &Path, home: &Path) -> Option<Self> {
        let file = |path: PathBuf| match fs::read_to_string(path) {
            Ok(text) => parse(&text),
            Err(error) => (error.kind() == std::io::ErrorKind::NotFound).then(Parameters::new),
        };
        let mut said = Self {
            fixed: file(site_folder.join("openmpi-mca-params-override.conf"))?,
            defaults: file(site_folder.join("openmpi-mca-params.conf"))?,
        };
        said.defaults.extend(file(home.join(".openmpi/mca-params.conf"))?);
        for (name, value) in environment {
            if let Some(name) = name.strip_prefix("OMPI_MCA_") {
                said.fixed.insert(short_name(name), value.clone());
            }
        }
        let names_files = |name: &String| name.starts_with("mca_") && name.contains("_file");
        if said.fixed.keys().chain(said.defaults.keys()).any(names_files) { None } else { Some(said) }
    }

    /// A value for the framework's parameter that also leaves out its `absent` components. A file's own list of
    /// components to leave out is kept whole, and any other choice of components is left as it is.
    fn excluding(&self, framework: &str, absent: &[(&str, &str)]) -> Option<String> {
        if self.fixed.contains_key(framework) {
            return None;
        }
        let mut excluded: Vec<_> = match self.defaults.get(framework) {
            Some(list) => list.strip_prefix('^')?.split(',').collect(),
            None => Vec::new(),
        };
        let before = excluded.len();
        for &(owner, component) in absent {
            // Whoever configures a component wants it to be tried.
            let is_configured = |name: &String| name.split('_').any(|word| word == component);
            if owner == framework
                && !excluded.contains(&component)
                && !self.fixed.keys().chain(self.defaults.keys()).any(is_configured)
            {
                excluded.push(component);
            }
        }
        (excluded.len() > before).then(|| format!("^{}", excluded.join(",")))
    }
}

/// Takes only lines of `name = value`, with comments after `#`.
fn parse(text: &str) -> Option<Parameters> {
    let mut parameters = Parameters::new();
    for line in text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#')) {
        let (name, value) = line.split_once('=').map(|(name, value)| (name.trim(), value.trim()))?;
        let is_plain = |text: &str| text.chars().all(|it| it.is_ascii_alphanumeric() || "_^,".contains(it));
        let name = short_name(name);
        if !is_plain(&name) || (["btl", "mtl"].contains(&name.as_str()) && !is_plain(value)) {
            return None;
        }
        parameters.insert(name, value.to_owned());
    }
    Some(parameters)
}

/// A parameter may also be spelled with the name of its project in front.
fn short_name(name: &str) -> String {
    name.strip_prefix("opal_").or(name.strip_prefix("ompi_")).unwrap_or(name).to_owned()
}

/// libfabric's `psm3` and `ucx` providers also run on plain Ethernet, and Open MPI would then choose them. So might a
/// provider in a file of its own.
fn needs_device(libfabric: &Path) -> bool {
    let has_plug_ins = fs::read_dir(libfabric.with_file_name("libfabric")).is_ok_and(|mut it| it.next().is_some());
    let lacks = |bytes: &[u8], mark: &str| memmem::find(bytes, mark.as_bytes()).is_none();
    !has_plug_ins && fs::read(libfabric).is_ok_and(|bytes| lacks(&bytes, "PSM3_") && lacks(&bytes, "ucp_init"))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What becomes of `mtl`, given the site's file, the user's file and the variables.
    fn mtl(site: &str, user: &str, variables: &[(&str, &str)]) -> Option<String> {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join(".openmpi")).unwrap();
        fs::write(folder.path().join("openmpi-mca-params.conf"), site).unwrap();
        fs::write(folder.path().join(".openmpi/mca-params.conf"), user).unwrap();
        let environment = variables.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        let absent = [("mtl", "psm"), ("mtl", "ofi"), ("btl", "other")];
        Said::read(&environment, folder.path(), folder.path())?.excluding("mtl", &absent)
    }

    #[test]
    fn a_list_of_exclusions_is_kept_and_extended() {
        assert_eq!(mtl("# mtl = psm\nbtl = self\n", "", &[]).unwrap(), "^psm,ofi");
        assert_eq!(mtl("mtl = ^ofi,portals4\n", "", &[]).unwrap(), "^ofi,portals4,psm");
        assert_eq!(mtl("mtl = psm\n", " ompi_mtl=^psm\r\n", &[]).unwrap(), "^psm,ofi");
        assert_eq!(mtl("", "", &[("OMPI_MCA_opal_common_ofi_provider_include", "tcp")]).unwrap(), "^psm");
    }

    #[test]
    fn any_other_word_of_user_or_site_stands() {
        assert_eq!(mtl("mtl = ofi\n", "", &[]), None);
        assert_eq!(mtl("mtl = ^ofi\n", "mtl = psm\n", &[]), None);
        assert_eq!(mtl("", "", &[("OMPI_MCA_mtl", "^ofi")]), None);
        assert_eq!(mtl("", "", &[("OMPI_MCA_mca_base_param_files", "/my.conf")]), None);
        assert_eq!(mtl("", "--mca mtl ofi\n", &[]), None);
        assert_eq!(mtl("", "/*\nmtl = ^portals4\n*/\n", &[]), None);
        assert_eq!(mtl("", "mtl = \"^ofi\" # why\n", &[]), None);
    }
}

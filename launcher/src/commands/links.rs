//! `rankrun links`: takes the launcher's names in a directory, keeping what had them, and gives them back.

use std::ffi::OsString;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use clap::{Arg, ArgAction, ArgMatches, Command, ValueHint, value_parser};

use crate::options::installation::KEPT_SUFFIX;
use crate::terminal::{self, Outcome};

const NAMES: [&str; 3] = ["mpiexec", "mpirun", "mpiexec.hydra"];

pub fn command() -> Command {
    Command::new("links")
        .about("Put mpiexec, mpirun and mpiexec.hydra links in a directory, keeping what they replace")
        .arg(
            Arg::new("DIR")
                .required(true)
                .value_parser(value_parser!(PathBuf))
                .value_hint(ValueHint::DirPath)
                .help("A directory on PATH, best the one that holds mpicc"),
        )
        .arg(
            Arg::new("undo").long("undo").action(ArgAction::SetTrue).help("Remove the links and restore what was kept"),
        )
}

pub fn run(matches: &ArgMatches) -> Outcome {
    let directory = matches.get_one::<PathBuf>("DIR").ok_or("a directory is needed")?;
    let binary = env::current_exe()?;
    let undo = matches.get_flag("undo");
    if !undo {
        fs::create_dir_all(directory).map_err(|error| format!("cannot make {}: {error}", directory.display()))?;
    }
    // All names are examined before any is changed. mpiexec is often a link to mpiexec.hydra, and would seem to be ours
    // once that had been replaced.
    let places = NAMES.map(|name| Place::examine(directory.join(name), &binary));
    for place in &places {
        let done = if undo { place.restore() } else { place.link(&binary) };
        let done = done.map_err(|error| format!("cannot change {}: {error}", place.path.display()))?;
        terminal::print(format!("{}: {done}\n", place.path.display()))?;
    }
    if !undo && let Some(warning) = shadow_warning(directory, &binary) {
        terminal::note(warning);
    }
    Ok(0)
}

struct Place {
    path: PathBuf,
    kept: PathBuf,
    holds: Holds,
}

#[derive(PartialEq)]
enum Holds {
    Nothing,
    /// A link to this rankrun or to another.
    OurLink,
    Binary,
    Other,
}

impl Place {
    fn examine(path: PathBuf, binary: &Path) -> Self {
        let holds = match fs::read_link(&path) {
            Ok(target) if target == binary || target.ends_with("rankrun") => Holds::OurLink,
            Err(_) if fs::canonicalize(&path).is_ok_and(|real| real == binary) => Holds::Binary,
            _ if exists(&path) => Holds::Other,
            _ => Holds::Nothing,
        };
        let kept = OsString::from_iter([path.as_os_str(), KEPT_SUFFIX.as_ref()]).into();
        Self { path, kept, holds }
    }

    fn link(&self, binary: &Path) -> io::Result<String> {
        let mut done = format!("links to {}", binary.display());
        match self.holds {
            Holds::Nothing => {}
            Holds::Binary => return Ok("is rankrun itself".to_owned()),
            Holds::OurLink => fs::remove_file(&self.path)?,
            Holds::Other if exists(&self.kept) => {
                let kept = self.kept.display();
                return Err(io::Error::other(format!("{kept} is left from an earlier time; remove one of the two")));
            }
            Holds::Other => {
                fs::rename(&self.path, &self.kept)?;
                done += &format!("; the old one is kept as {}", self.kept.display());
            }
        }
        symlink(binary, &self.path)?;
        Ok(done)
    }

    fn restore(&self) -> io::Result<String> {
        let done = match self.holds {
            Holds::OurLink | Holds::Nothing if exists(&self.kept) => {
                fs::rename(&self.kept, &self.path).map(|()| "restored")
            }
            Holds::OurLink => fs::remove_file(&self.path).map(|()| "removed"),
            Holds::Nothing => Ok("is not there"),
            Holds::Binary | Holds::Other => Ok("is not a link to rankrun, and was left alone"),
        };
        done.map(str::to_owned)
    }
}

/// True for a link that dangles, too.
fn exists(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

fn shadow_warning(directory: &Path, binary: &Path) -> Option<String> {
    let directory = directory.display();
    match rankrun_link::find_program("mpiexec", env::var_os("PATH").as_deref(), Path::new("")).ok() {
        Some(first) if fs::canonicalize(&first).is_ok_and(|real| real == binary) => None,
        Some(first) => Some(format!(
            "warning: {} comes first on PATH; put {directory} before it, or run rankrun links {}",
            first.display(),
            first.parent()?.display()
        )),
        None => Some(format!("warning: {directory} is not on PATH")),
    }
}

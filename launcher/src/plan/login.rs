//! The program and the extra arguments with which hosts are reached, under each launcher's names for them.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rankrun_link::find_program;

use crate::options::given::{Given, Layer};
use crate::options::table::Key;
use crate::options::text::quoted_words;
use crate::options::{Error, Request};

const AGENT: [&str; 3] = ["plm_rsh_agent", "plm_ssh_agent", "orte_rsh_agent"];
const SSH_ARGS: [&str; 2] = ["plm_rsh_args", "plm_ssh_args"];

/// What replaces the program of the launcher with this name, and what is added to its arguments.
pub fn command(request: &Request, launcher: &str) -> Result<(Option<OsString>, Vec<OsString>), Error> {
    let Request { options, parameters, .. } = request;
    let is_shell = matches!(launcher, "ssh" | "rsh");
    let (mut program, mut args) = (options.value(Key::LauncherProgram), Vec::new());
    if let Some(agent) = parameters.get(&AGENT).filter(|_| is_shell && program.is_none()) {
        args = first_installed(agent, request)?;
        // Plain `ssh` is the default, which needs no program of the system's.
        program = Some(args.remove(0)).filter(|program| program != "ssh");
    }
    let of_open_mpi = match launcher {
        "slurm" => parameters.get(&["plm_slurm_args"]),
        _ => parameters.get(&SSH_ARGS).filter(|_| is_shell),
    };
    let extra = match (options.get(Key::LauncherArgs), of_open_mpi) {
        (Some(own), _) if own.layer < Layer::Parameters => Some(own),
        (own, of_open_mpi) => of_open_mpi.or(own),
    };
    if let Some(given) = extra {
        let words = given.value().as_bytes().split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
        args.extend(words.map(|word| OsStr::from_bytes(word).to_owned()));
    }
    Ok((program, args))
}

/// Open MPI's agent is a list of commands, such as `ssh -p 2222 : rsh`. Returns the words of one, which are never none.
fn first_installed(agent: &Given, request: &Request) -> Result<Vec<OsString>, Error> {
    let commands = agent.text()?.split(':').filter_map(|command| quoted_words(command.as_bytes()));
    let is_installed = |program: &OsString| {
        program == "ssh" || find_program(program, request.environment.get("PATH"), Path::new("")).is_ok()
    };
    let mut installed = commands.filter(|words| words.first().is_some_and(is_installed));
    installed.next().ok_or_else(|| agent.error("no such program was found"))
}

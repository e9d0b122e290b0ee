//! `rankrun dap`: the debugger for an editor.

use clap::{ArgMatches, Command};

use crate::terminal::Outcome;

pub fn command() -> Command {
    Command::new("dap").about("Speak the Debug Adapter Protocol on stdin and stdout, for an editor to debug a job")
}

pub fn run(_: &ArgMatches) -> Outcome {
    crate::dap::serve()?;
    Ok(0)
}

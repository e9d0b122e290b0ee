//! `rankrun logs`: recent and live output of a running job's ranks.

use std::sync::Arc;

use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};

use crate::control::{self, ControlError, Reply, Request};
use crate::job::choice::Choice;
use crate::job::event::Event;
use crate::job::layout::Layout;
use crate::output::Console;
use crate::plan::OutputPlan;
use crate::terminal::Outcome;

pub fn command() -> Command {
    Command::new("logs")
        .about("Show the recent output of a running job's ranks")
        .arg(control::job_arg())
        .arg(
            Arg::new("ranks")
                .long("ranks")
                .value_name("RANKS")
                .value_parser(value_parser!(Choice))
                .default_value("all")
                .help("Whose output to show, such as 0,4-7, or 1:0 in spawned world 1"),
        )
        .arg(Arg::new("follow").short('f').long("follow").action(ArgAction::SetTrue).help("Go on until the job ends"))
}

pub fn run(matches: &ArgMatches) -> Outcome {
    let mut client = control::connect(matches.get_one("JOB"))?;
    let ranks = matches.get_one("ranks").cloned().unwrap_or(Choice::All);
    client.send(&Request::Logs { ranks, follow: matches.get_flag("follow") })?;

    let mut poll = mio::Poll::new()?;
    let waker = Arc::new(mio::Waker::new(poll.registry(), mio::Token(0))?);
    let mut console = Console::new(&OutputPlan::default(), waker)?;
    console.label_ranks();
    let mut drain = |console: &mut Console| {
        console.flush();
        while console.backlog() > 0 {
            // An error here is a signal's interruption.
            let _ = poll.poll(&mut mio::Events::with_capacity(1), None);
        }
    };
    while let Some(reply) = client.receive()? {
        match reply {
            Reply::Output(chunk) => console.handle(&Event::Output(chunk), &Layout::default()),
            Reply::Skipped { bytes } => console.say(&format!("{bytes} bytes came too fast to be shown here")),
            _ => return Err(ControlError::Garbled.into()),
        }
        drain(&mut console);
        if let Some(status) = console.late_fault() {
            drain(&mut console);
            return Ok(status);
        }
    }
    Ok(0)
}

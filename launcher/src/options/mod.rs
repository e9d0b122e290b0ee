//! What the user typed: the command line, files, variables and parameters, before they become a plan.
//!
//! [`scan`] cuts words into options by the [`table`]. [`Request::gather`] adds the other sources, lets [`dialect`]
//! choose whose they are, and has `translate` rewrite other launchers' options as plain ones.

mod classes;
pub(crate) mod dialect;
mod environment;
mod error;
pub(crate) mod given;
pub(crate) mod help;
pub(crate) mod installation;
mod origin;
mod parameters;
mod refused;
mod request;
pub(crate) mod scan;
pub(crate) mod table;
pub(crate) mod text;
mod translate;

use std::ffi::OsStr;
use std::path::Path;

use clap::parser::ValueSource;
use clap::{Arg, ArgMatches};

use self::classes::Group;
pub use self::environment::Environment;
pub use self::error::Error;
use self::given::{Given, Layer};
pub use self::origin::Origin;
pub(crate) use self::request::Request;
use self::scan::SegmentWords;
pub(crate) use self::scan::split_at_equals;
use self::table::{Definition, Key, OPTIONS};
pub(crate) use self::text::TextFile;

/// The options that name hosts and the way to them, for a command that works on hosts.
pub fn host_args() -> impl Iterator<Item = Arg> {
    host_options().map(Definition::arg)
}

/// What a command's [`host_args`] ask for, with the files and variables that a job would use.
pub(crate) fn host_request(matches: &ArgMatches) -> Result<Request, Error> {
    let typed = host_options().filter(|option| matches.value_source(option.id()) == Some(ValueSource::CommandLine));
    let options = typed.map(|option| {
        let values = matches.get_raw(option.id()).into_iter().flatten().take(option.values.len());
        Given::new(option.key, values.map(OsStr::to_owned).collect(), Layer::CommandLine, Origin::CommandLine)
    });
    let part = SegmentWords { options: options.collect(), command: Vec::new() };
    Request::gather(Path::new("rankrun"), vec![part], Environment::current())
}

fn host_options() -> impl Iterator<Item = &'static Definition> {
    OPTIONS.iter().filter(|option| matches!(option.group, Group::Hosts | Group::Launch) && option.key != Key::Stage)
}

//! PMIx's spawn request in the job's terms.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use rankrun_pmi::{Program, Spawn};
use rankrun_protocol::spec::SPAWNED_KEY;

use super::foreign::{App, Infos, Value};

/// PMIx's directives, and the `MPI_Info` keys that they stand for.
const INFO_KEYS: [(&str, &str); 5] = [
    ("pmix.wdir", "wdir"),
    ("pmix.host", "host"),
    ("pmix.addhost", "host"),
    ("pmix.hostfile", "hostfile"),
    ("pmix.addhostfile", "hostfile"),
];

pub fn request(apps: Vec<App>, directives: &Infos) -> Spawn {
    let programs = apps.into_iter().map(|app| program(app, directives)).collect();
    Spawn { programs, preput: vec![(SPAWNED_KEY.into(), "1".into())], link: None }
}

/// Splits `NAME=value`.
fn variable(mut name: Vec<u8>) -> Option<(OsString, OsString)> {
    let value = name.split_off(memchr::memchr(b'=', &name)? + 1);
    name.pop();
    Some((OsString::from_vec(name), OsString::from_vec(value)))
}

fn program(app: App, shared: &Infos) -> Program {
    let info = app.directives.iter().chain(shared).filter_map(|(key, value)| match value {
        Value::Text(text) => Some((INFO_KEYS.iter().find(|pair| pair.0 == key)?.1, text.clone())),
        _ => None,
    });
    let mut info: Vec<_> = info.collect();
    // Open MPI starts children in their parent's directory.
    if !app.directory.is_empty() {
        info.push(("wdir", app.directory));
    }
    Program {
        count: app.count,
        path: OsString::from_vec(app.command),
        args: app.argv.into_iter().skip(1).map(OsString::from_vec).collect(),
        info: info.into_iter().map(|(key, value)| (key.into(), OsString::from_vec(value))).collect(),
        env: app.env.into_iter().filter_map(variable).collect(),
    }
}

//! The external command, played by scripts that run the remote command here.

use std::path::Path;
use std::time::Duration;

use rankrun_link::Connector;
use rankrun_link::transport::{self, Event, Target};
use rankrun_protocol::Problem;
use rankrun_protocol::transport::{CommandForm, Host, Method, TransportConfig};

use crate::config;
use crate::suite::{self, Peer};

/// `script` gets the host as `$1`, and the remote command after it.
fn launcher(script: &str, form: CommandForm) -> TransportConfig {
    config(Method::Command { program: "sh".into(), args: vec!["-c".into(), script.into(), "hop".into()], form })
}

fn connect(config: &TransportConfig) -> Connector {
    let connector = Connector::new().unwrap();
    connector.connect(config, vec![Target { id: 0, host: Host::named("a") }]);
    connector
}

/// Returns the peer's answer to `request`, and all text from outside the link.
fn ask(config: &TransportConfig, request: &str) -> Result<(String, String), Problem> {
    let (mut connector, mut text) = (connect(config), Vec::new());
    let answer = loop {
        match suite::next_event(&mut connector) {
            Event::Arrived { stream, .. } => break Peer::new(stream).ask(request),
            Event::Failed { error, .. } => return Err(error),
            Event::Text { bytes, .. } => text.extend(bytes),
        }
    };
    for event in connector.finish(Duration::from_secs(60)) {
        let Event::Text { bytes, .. } = event else { panic!("unexpected {event:?}") };
        text.extend(bytes);
    }
    Ok((answer, String::from_utf8(text).unwrap()))
}

/// A host that shares no path with us, and has its home and its programs in `home`.
fn bare_host(home: &Path) -> TransportConfig {
    let home = home.display();
    let script = format!(r#"exec env -i HOME={home} TMPDIR={home} PATH={home}:/usr/bin:/bin sh -c "$2""#);
    TransportConfig { hybrid_hosts: true, ..launcher(&script, CommandForm::Shell) }
}

#[test]
fn a_shell_command_conforms() {
    suite::check(|| transport::open(&launcher(r#"exec sh -c "$2""#, CommandForm::Shell), None), &["a", "b", "c"]);
}

#[test]
fn a_command_of_words_conforms() {
    suite::check(|| transport::open(&launcher(r#"shift; exec "$@""#, CommandForm::Words), None), &["a", "b", "c"]);
}

#[test]
fn start_up_text_and_stray_prints_stay_out_of_the_link() {
    let noisy = launcher(r#"printf Welcome; exec sh -c "$2""#, CommandForm::Shell);
    assert_eq!(ask(&noisy, "print stray").unwrap(), ("printed".into(), "Welcome\nstray\n".into()));
}

#[test]
fn a_failure_quotes_the_command() {
    let error = ask(&launcher("echo no such queue >&2; exit 3", CommandForm::Shell), "pid").unwrap_err();
    assert_eq!(error.problem, "the proxy did not start (exit status: 3): no such queue");
}

#[test]
fn a_host_without_the_binary_gets_a_private_copy_and_keeps_it() {
    use std::os::unix::fs::MetadataExt;
    let home = tempfile::tempdir().unwrap();
    let (copy, text) = ask(&bare_host(home.path()), "binary").unwrap();
    let cache = home.path().join(".cache/rankrun");
    assert_eq!((Path::new(&copy).parent().unwrap(), text.as_str()), (cache.as_path(), ""));
    assert_eq!(cache.metadata().unwrap().mode() & 0o777, 0o700);

    let inode = || Path::new(&copy).metadata().unwrap().ino();
    let first = inode();
    assert_eq!(ask(&bare_host(home.path()), "binary").unwrap().0, copy);
    assert_eq!((inode(), cache.read_dir().unwrap().count()), (first, 1));
}

#[test]
fn without_copying_a_missing_binary_is_an_error() {
    let home = tempfile::tempdir().unwrap();
    let script = format!(r#"exec env -i PATH={} /bin/sh -c "$4""#, home.path().display());
    let config = TransportConfig { copy_self: false, hybrid_hosts: true, ..launcher(&script, CommandForm::Words) };
    assert_eq!(ask(&config, "pid").unwrap_err().problem, "rankrun is not installed, and copying is turned off");
}

#[test]
fn finishing_ends_a_login_that_hangs() {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("pid");
    let script = format!("sleep 600 & echo $! >{0}.new; mv {0}.new {0}; wait", file.display());
    let connector = connect(&launcher(&script, CommandForm::Shell));
    suite::wait_until("the command runs", || file.exists());
    assert!(connector.finish(Duration::from_secs(600)).is_empty());
    let process = format!("/proc/{}/exe", std::fs::read_to_string(file).unwrap().trim());
    suite::wait_until("its child has gone", || !Path::new(&process).exists());
}

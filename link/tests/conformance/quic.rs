//! Daemons and call-backs, on loopback.

use std::rc::Rc;

use rankrun_link::daemon::{self, Daemons, Store};
use rankrun_link::transport;
use rankrun_protocol::transport::{CommandForm, Host, Listen, Method, Reach};

use crate::suite;

fn calling_back(method: Method) -> Reach {
    Reach { listen: Listen { interface: Some("lo".into()), ..Listen::default() }, ..crate::reach(method) }
}

#[test]
fn a_daemon_conforms() {
    let directory = tempfile::tempdir().unwrap();
    // Another process may take the port before the daemon does.
    let (store, serving) = loop {
        let store = Store::new(directory.path().into(), Some(fastrand::u16(20000..30000)));
        let (ready, is_ready) = std::sync::mpsc::channel();
        let served = store.clone();
        let serving =
            std::thread::spawn(move || daemon::serve_from_files(&served, Some("lo"), move |_| ready.send(()).unwrap()));
        match is_ready.recv() {
            Ok(()) => break (store, serving),
            Err(_) => assert!(matches!(serving.join().unwrap(), Err(daemon::ServeError::Listen(_)))),
        }
    };
    let client = store.clone();
    suite::check(|| Rc::new(Daemons::new(Ok(client))), &["127.0.0.1"; 3]);
    let stopped = daemon::stop(&store, &[Host::named("127.0.0.1")]).unwrap();
    assert!(matches!(stopped[..], [Ok(daemon::State::Stopped(_))]));
    serving.join().unwrap().unwrap();
}

#[test]
fn srun_conforms() {
    let directory = tempfile::tempdir().unwrap();
    let srun = directory.path().join("srun");
    // Another thread's fork may hold a new file open for writing, so a child process writes it.
    let script = "#!/bin/sh\nshift 8; for i in 0 1 2; do SLURM_NODEID=$i \"$@\" & done; wait";
    let write = r#"printf %s "$1" >"$0"; chmod +x "$0""#;
    assert!(std::process::Command::new("sh").args(["-c", write]).arg(&srun).arg(script).status().unwrap().success());
    let reach = calling_back(Method::Slurm { program: srun.into(), args: Vec::new(), name_nodes: true });
    suite::check(move || transport::open(&reach, None), &["a", "b", "c"]);
}

#[test]
fn a_command_without_stdin_conforms() {
    let args = ["-c", r#"exec sh -c "$2" </dev/null"#, "hop"].map(Into::into).into();
    let reach = calling_back(Method::Command { program: "sh".into(), args, form: CommandForm::Shell });
    suite::check(move || transport::open(&reach, None), &["a", "b", "c"]);
}

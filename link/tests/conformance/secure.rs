//! Daemons and call-backs, on loopback.

use std::rc::Rc;

use rankrun_link::daemons::{self, Daemons, Store};
use rankrun_link::transport;
use rankrun_protocol::transport::{CommandForm, Host, Listen, Method, Srun, Tmrsh, TransportConfig};

use crate::suite;

fn calling_back(method: Method) -> TransportConfig {
    TransportConfig { listen: Listen { interface: Some("lo".into()), ..Listen::default() }, ..crate::config(method) }
}

#[test]
fn a_daemon_conforms() {
    let directory = tempfile::tempdir().unwrap();
    // Another process may take the port before the daemon does.
    let (store, serving) = loop {
        let store = Store::new(directory.path().into(), Some(fastrand::u16(20000..30000)));
        let (ready, is_ready) = std::sync::mpsc::channel();
        let served = store.clone();
        let serving = std::thread::spawn(move || {
            daemons::serve_from_files(&served, Some("lo"), move |_| ready.send(()).unwrap())
        });
        match is_ready.recv() {
            Ok(()) => break (store, serving),
            Err(_) => assert!(matches!(serving.join().unwrap(), Err(daemons::ServeError::Listen(_)))),
        }
    };
    let client = store.clone();
    suite::check(|| Rc::new(Daemons::new(Ok(client), false)), &["127.0.0.1"; 3]);
    let stopped = daemons::stop(&store, &[Host::named("127.0.0.1")]).unwrap();
    assert!(matches!(stopped[..], [Ok(daemons::State::Stopped(_))]));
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
    let config = calling_back(Method::Slurm(Srun {
        program: srun.into(),
        args: Vec::new(),
        name_nodes: true,
        groups: Vec::new(),
    }));
    suite::check(move || transport::open(&config, None), &["a", "b", "c"]);
}

#[test]
fn pbs_tmrsh_conforms() {
    let args = ["-c", r#"shift; exec env -i "$@" </dev/null >/dev/null 2>&1"#, "pbs_tmrsh"].map(Into::into).into();
    let config = calling_back(Method::Pbs(Tmrsh { program: "sh".into(), args, falls_back_to_ssh: false }));
    suite::check(move || transport::open(&config, None), &["a", "b", "c"]);
}

#[test]
fn a_command_without_stdin_conforms() {
    let args = ["-c", r#"exec sh -c "$2" </dev/null"#, "hop"].map(Into::into).into();
    let config = calling_back(Method::Command { program: "sh".into(), args, form: CommandForm::Shell });
    suite::check(move || transport::open(&config, None), &["a", "b", "c"]);
}

//! `rankrun dap`, driven by the client library of VS Code. The sessions themselves are in `tests/editors/protocol.js`.

use serde_json::{Value, json};

use super::{Ticker, cluster, sandbox, tracer_of};
use crate::support::{Cmd, Mpi, RANKRUN, Sandbox, compile, eventually, need, node_modules};

const SESSIONS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/editors/protocol.js");

pub(super) fn session(sandbox: &Sandbox, name: &str, configuration: Value) -> Option<Cmd> {
    let node = sandbox.command(need("node", "nodejs")?).envs([("NODE_PATH", &*node_modules()?), ("RANKRUN", RANKRUN)]);
    Some(node.args([SESSIONS, name, &configuration.to_string()]))
}

/// Runs a session on this host alone, with a program that needs no MPI library.
#[track_caller]
fn run_locally(name: &str, file: &str, ranks: u32) {
    let Some(sandbox) = sandbox() else { return };
    let Some(session) = session(&sandbox, name, json!({"program": compile(file, &[]), "ranks": ranks})) else { return };
    session.run().success();
    sandbox.assert_nothing_left();
}

#[test]
fn a_job_on_two_hosts_is_debugged_from_launch_to_exit() {
    let (Some(cluster), Some(mpi)) = (cluster(2), Mpi::find("mpich")) else { return };
    let hosts = format!("{}:2,{}:1", cluster.host(1), cluster.host(2));
    let launch = json!({"program": mpi.build("heat.c", &[]), "ranks": 3, "options": ["-hosts", hosts]});
    let Some(session) = session(&cluster, "wholeJob", launch) else { return };
    session.args([cluster.host(1), cluster.host(2)]).envs(mpi.env()).run().success();
    cluster.assert_nothing_left();
}

#[test]
fn a_crash_stops_at_its_line() {
    let (Some(sandbox), Some(mpi)) = (sandbox(), Mpi::find("mpich")) else { return };
    let Some(session) = session(&sandbox, "crash", json!({"program": mpi.build("heat.c", &[]), "ranks": 2})) else {
        return;
    };
    session.envs(mpi.env()).run().success();
}

#[test]
fn a_finding_stops_at_its_call_whether_the_ranks_are_in_it_or_have_moved_on_or_ended() {
    let (Some(cluster), Some(mpi)) = (cluster(2), Mpi::find("mpich-3.4.3")) else { return };
    let cases = [
        ("deadlock", "recv_cycle.c", None),
        ("earlierCall", "two_operations.c", Some(["wait"])),
        ("earlierCall", "two_operations.c", None),
    ];
    for (name, file, args) in cases {
        let options = ["--check", "-hosts", &cluster.hosts()];
        let launch = json!({"program": mpi.build(file, &[]), "args": args, "ranks": 2, "options": options});
        let Some(session) = session(&cluster, name, launch) else { return };
        session.envs(mpi.env()).run().success();
        cluster.assert_nothing_left();
    }
}

#[test]
fn only_the_chosen_ranks_get_a_gdb_and_breakpoints_outlast_a_restart() {
    run_locally("someRanks", "ticker.c", 4);
}

#[test]
fn a_running_job_is_attached_to_and_comes_through_unharmed() {
    let Some(cluster) = cluster(2) else { return };
    let job = Ticker::start(&cluster, &["-hosts", &cluster.hosts()], 2);
    let Some(session) = session(&cluster, "attach", json!({"job": job.id(), "debugRanks": 1})) else { return };
    session.run().success();
    job.finish(&cluster);
}

#[test]
fn however_the_editor_goes_away_a_launched_job_ends_and_an_attached_one_runs_on() {
    let Some(cluster) = cluster(1) else { return };
    let (ways, hosts) = (["disconnect", "closed", "killed"], ["-hosts", cluster.host(1)]);
    for how in ways {
        let launch = json!({"how": how, "request": "launch", "program": compile("ticker.c", &[]), "options": hosts});
        let Some(session) = session(&cluster, "goesAway", launch) else { return };
        session.run().success();
        cluster.assert_nothing_left();
    }
    let job = Ticker::start(&cluster, &hosts, 1);
    for how in ways {
        session(&cluster, "goesAway", json!({"how": how, "request": "attach"})).unwrap().run().success();
        eventually("the gdb to let go", || tracer_of(job.pids[0]).is_none());
    }
    job.finish(&cluster);
}

#[test]
fn containers_long_arrays_and_threads_of_cpp_are_shown() {
    run_locally("containers", "containers.cpp", 1);
}

#[test]
fn a_number_that_differs_on_many_ranks_is_summed_up() {
    run_locally("summary", "ticker.c", 6);
}

#[test]
fn fortran_arrays_have_their_own_subscripts() {
    if need("gfortran", "gfortran").is_some() {
        run_locally("arrays", "arrays.f90", 1);
    }
}

#[test]
fn mistakes_get_an_error_and_the_adapter_goes_on() {
    run_locally("mistakes", "ticker.c", 1);
}

#[test]
fn the_client_librarys_own_sequence_reaches_a_breakpoint() {
    run_locally("hitBreakpoint", "ticker.c", 1);
}

#[test]
fn a_job_runs_without_a_debugger_if_asked() {
    run_locally("withoutDebugger", "ticker.c", 1);
}

//! A Python rank shows its script, and not its interpreter.

use serde_json::json;

use super::editor::session;
use super::*;
use crate::support::{Mpi, installed_versions, python, source};

#[test]
fn remote_mpi4py_ranks_show_their_lines_and_arrays() {
    let (Some(cluster), Some(mpi), Some(python)) = (cluster(2), Mpi::find("mpich-4.3.2"), python()) else { return };
    let words = ["--gdb-on-crash", "-hosts", &cluster.hosts(), "-n", "2", &python, &source("gives_up.py")];
    let steps = [
        ("", "[1] called MPI_Abort in exchange (gives_up.py:11)\n    11\t        world.Abort(4)\n"),
        ("print turned", "[1] array([3.0, 6.0, 2.0, 5.0, 1.0, 4.0], shape=3x2, dtype=float32)\n"),
        ("ranks all", "[0] stopped in MPI_Recv_c, called from exchange (gives_up.py:12)\n"),
        (
            "bt",
            "gives_up.py:17\n├─ [0]  exchange  gives_up.py:12 → MPI_Recv_c\n└─ [1]  exchange  gives_up.py:11 → MPI_Abort\n",
        ),
        ("print total", "[0-1] -3\n"),
        ("print grid[1, -1]", "[0] 3.0\n[1] 4.0\n"),
        ("print grid.sum()", "[0-1] Python is not run here"),
        ("up", "  <module> (gives_up.py:17)\n    17\texchange("),
        ("print total", "[0-1] No symbol"),
        ("up", "[0-1] there is no such frame\n"),
        ("ranks 0", ""),
        ("next", "[0] gdb cannot step through Python"),
        ("frame 0", "[0] #0  "),
    ];
    converse(cluster.rankrun(words).envs(mpi.python_env()), &steps).exits(4);
    cluster.assert_nothing_left();
}

#[test]
fn an_editor_gets_the_same() {
    let (Some(cluster), Some(mpi), Some(python)) = (cluster(2), Mpi::find("mpich-4.3.2"), python()) else { return };
    let options = ["-hosts", &cluster.hosts()];
    let launch = json!({"program": python, "args": [source("gives_up.py")], "ranks": 2, "options": options});
    let Some(session) = session(&cluster, "script", launch) else { return };
    session.envs(mpi.python_env()).run().success();
    cluster.assert_nothing_left();
}

#[test]
fn each_version_of_python_shows_the_same_variables() {
    let (Some(cluster), Some(pythons)) = (cluster(1), installed_versions("python")) else { return };
    let locals = "[0] step = 2
    scale = 0.5
    counts = (-1180591620717411303424, 0, (1, (0.0+2.0j)))
    many = [0, 1, 2, ";
    let steps = [
        ("", "called from exchange (variables.py:24)\n"),
        ("info locals", locals),
        ("print many", " 98, 99, ... 1000 in all]\n"),
        ("print loop", "[0] [b'\\x00a', [b'\\x00a', [b'\\x00a', [... 2 in all]]]]\n"),
        ("print guard", "[0] <Guard>\n"),
        ("print settings", "[0] {'name': 'wärme', 7: [None, True]}\n"),
        ("print TOLERANCE", "[0] 1e-9\n"),
        ("up", " (variables.py:30)\n"),
        ("print scale", "[0] 0.5\n"),
    ];
    for python in pythons {
        println!("{python}");
        // Before 3.11, Python does not know its threads by the kernel's ids.
        let thread = if ["-3.9/", "-3.10/"].iter().any(|old| python.contains(old)) { "main" } else { "thread" };
        let words = ["--gdb-on-crash", "-hosts", cluster.host(1), &python, &source("variables.py"), thread];
        converse(cluster.rankrun(words), &steps).failure();
    }
}

//! The console's answers do not depend on gdb's version, or on the user's locale and terminal.

use std::path::Path;

use serde_json::json;

use super::editor::session;
use super::*;
use crate::support::{installed_versions, source};

const SCRIPT: &str = r#"print nothing
break nowhere
tbreak tick
continue
print greeting
print sizeof("wärme")
print "wärme"
bt
watch count
continue
dprintf ticker.c:34,"leaving\n"
set var done = 1
continue
"#;

const GERMAN: [(&str, &str); 3] = [("LC_ALL", "de_DE.UTF-8"), ("LANGUAGE", "de"), ("TERM", "xterm")];

fn path_with(gdb: &str) -> String {
    format!("{}:/usr/bin:/bin", Path::new(gdb).parent().unwrap().display())
}

/// gdb 8 and 9 cannot read a later version of DWARF.
fn ticker() -> String {
    compile("ticker.c", &["-gdwarf-4"])
}

/// Addresses and process ids differ from run to run, and the rank's own lines come when they will.
fn transcript(cluster: &Cluster, gdb: &str, locale: &[(&str, &str)]) -> String {
    let job = cluster.rankrun(["--gdb", "-hosts", cluster.host(2), "-genv", "PATH", &path_with(gdb), &ticker()]);
    let done = job.envs(locale.iter().copied()).run_with_input(SCRIPT).success();
    let text = Regex::new(r"(?m)^\[0\] rank 0 is .*\n")
        .unwrap()
        .replace_all(&done.stdout, "")
        .replace(&source("ticker.c"), "ticker.c");
    Regex::new("0x[0-9a-f]+").unwrap().replace_all(&text, "0x...").into()
}

#[test]
fn each_gdb_gives_the_same_answers_in_any_locale() {
    let (Some(cluster), Some(gdbs)) = (cluster(2), installed_versions("gdb")) else { return };
    let expected = transcript(&cluster, "/usr/bin/gdb", &[("LC_ALL", "C")]);
    insta::assert_snapshot!(expected, @r#"
    [0] stopped in main (ticker.c:22)
        22	    rank = atoi(getenv("PMI_RANK"));
    (rankrun 0) print nothing
    [0] No symbol "nothing" in current context.
    (rankrun 0) break nowhere
    [0] Function "nowhere" not defined.
        Breakpoint 1 (nowhere) pending.
    (rankrun 0) tbreak tick
    [0] Temporary breakpoint 2 at 0x...: file ticker.c, line 17.
    (rankrun 0) continue
    [0] Thread 1 "ticker" hit Temporary breakpoint 2, tick (count=0) at ticker.c:17
        17	    ticks = count;
    (rankrun 0) print greeting
    [0] 0x... "hello"
    (rankrun 0) print sizeof("wärme")
    [0] 7
    (rankrun 0) print "wärme"
    [0] "wärme"
    (rankrun 0) bt
    [0]  main  ticker.c:28 → tick  ticker.c:17
    (rankrun 0) watch count
    [0] Hardware watchpoint 3: count
    (rankrun 0) continue
    [0] Watchpoint 3 is deleted, since its variable is out of scope.
        0x... in main () at ticker.c:28
        28	        count = tick(count);
    (rankrun 0) dprintf ticker.c:34,"leaving\n"
    [0] Dprintf 4 at 0x...: file ticker.c, line 34.
    (rankrun 0) set var done = 1
    (rankrun 0) continue
    [0] leaving
        exited with code 0
    "#);
    for gdb in gdbs {
        assert_eq!(transcript(&cluster, &gdb, &GERMAN), expected, "{gdb}");
    }
}

#[test]
fn each_gdb_serves_an_editor() {
    let (Some(cluster), Some(gdbs)) = (cluster(1), installed_versions("gdb")) else { return };
    for gdb in gdbs {
        println!("{gdb}");
        let options = ["-hosts", cluster.host(1), "-genv", "PATH", &path_with(&gdb)];
        let Some(session) = session(&cluster, "sameAnswers", json!({"program": ticker(), "options": options})) else {
            return;
        };
        session.envs(GERMAN).run().success();
    }
}

//! Tells the linker what the binary must carry even when it is stripped, and how to lay it out.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

fn main() {
    let source = PathBuf::from(variable("CARGO_MANIFEST_DIR")).join("src");
    let (exported, hot) = (source.join("exported.ld"), source.join("hot-functions.txt"));
    // Peers recognise each other by the GNU build id, which not every linker adds unasked.
    tell_linker("--build-id");
    // Other software looks these symbols up by name.
    tell_linker(&format!("--dynamic-list={}", exported.display()));
    if has_static_unwinder() {
        // Loading the shared one takes a twentieth of a short job's time.
        println!("cargo::rustc-link-lib=static:-bundle=gcc_eh");
    }
    if variable("PROFILE") == "release" {
        put_together(&hot);
    }
    for file in [Path::new("build.rs"), &exported, &hot] {
        println!("cargo::rerun-if-changed={}", file.display());
    }
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|error| panic!("{name}: {error}"))
}

/// With -Xlinker, since -Wl would cut a path at a comma.
fn tell_linker(option: &str) {
    println!("cargo::rustc-link-arg-bins=-Xlinker");
    println!("cargo::rustc-link-arg-bins={option}");
}

/// The compiler prints a whole path only for a file that it has.
fn has_static_unwinder() -> bool {
    let linker = env::var_os("RUSTC_LINKER").unwrap_or("cc".into());
    let answer = Command::new(linker).arg("-print-file-name=libgcc_eh.a").output();
    variable("CARGO_CFG_TARGET_ENV") == "gnu" && answer.is_ok_and(|answer| answer.stdout.starts_with(b"/"))
}

/// Makes the listed functions neighbours, so that a short job faults fewer pages in.
fn put_together(list: &Path) {
    let list = std::fs::read_to_string(list).expect("read the list of functions");
    let patterns = list.lines().filter(|line| line.starts_with('_'));
    let rules: String = patterns.map(|name| format!("*(.text.{name} .text.unlikely.{name})\n")).collect();
    let script = PathBuf::from(variable("OUT_DIR")).join("hot.ld");
    std::fs::write(&script, format!("SECTIONS {{ .text.hot : {{\n{rules}}} }} INSERT BEFORE .text;\n"))
        .expect("write the linker script");
    let option = format!("--script={}", script.display());
    // gold and mold refuse such a script.
    if linker_takes(&option) {
        tell_linker(&option);
    }
}

fn linker_takes(option: &str) -> bool {
    let folder = variable("OUT_DIR");
    std::fs::write(Path::new(&folder).join("probe.rs"), "fn main() {}").expect("write a program");
    Command::new(variable("RUSTC"))
        .args([&format!("{folder}/probe.rs"), "--out-dir", &folder, "--target", &variable("TARGET")])
        .args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")))
        .args(variable("CARGO_ENCODED_RUSTFLAGS").split_terminator('\x1f'))
        .args(["-Clink-arg=-Xlinker", &format!("-Clink-arg={option}")])
        .output()
        .is_ok_and(|probe| probe.status.success())
}

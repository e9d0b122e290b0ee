//! Tells the linker what the binary must carry even when it is stripped.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    let exported = PathBuf::from(variable("CARGO_MANIFEST_DIR")).join("src/exported.ld");
    // Peers recognise each other by the GNU build id, which not every linker adds unasked.
    tell_linker("--build-id");
    // Other software looks these symbols up by name.
    tell_linker(&format!("--dynamic-list={}", exported.display()));
    if has_static_unwinder() {
        // Loading the shared unwinder, libgcc_s, would take a twentieth of a short job's time.
        println!("cargo::rustc-link-lib=static:-bundle=gcc_eh");
    }
    // `tests/systems/run` sets this for the tests that need its machines.
    println!("cargo::rustc-check-cfg=cfg(systems)");
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rerun-if-changed={}", exported.display());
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

//! Compiles this crate again, as the shared objects that the proxy embeds.
//!
//! Stable Cargo cannot hand one crate's shared object to another crate, so this runs `rustc` itself, with the target,
//! linker and flags of the build that is under way.

use std::env;
use std::process::{Child, Command};

const FLAGS: [&str; 14] = [
    "--crate-name=rankrun_inrank",
    "--crate-type=cdylib",
    "--edition=2024",
    "--cfg=in_rank",
    "-Copt-level=2",
    "-Clto=fat",
    "-Cpanic=abort",
    "-Cstrip=debuginfo",
    // Debuggers and `rankrun stacks` must get past our frames, even where they cannot open the file.
    "-Cforce-frame-pointers=yes",
    "-Cforce-unwind-tables=yes",
    // The proxy finds the entry point through this table.
    "-Clink-arg=-Wl,--hash-style=gnu",
    // A hook that has the name of an MPI function must not be taken for that function.
    "-Clink-arg=-Wl,-Bsymbolic",
    // A missing symbol must fail the build, since in a rank it would fail in silence.
    "-Clink-arg=-Wl,-z,defs",
    "-Ctarget-feature=-crt-static",
];

fn main() {
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rustc-check-cfg=cfg(in_rank, observes)");
    for mut rustc in [start_rustc("plain", &[]), start_rustc("observing", &["--cfg=observes"])] {
        assert!(rustc.wait().is_ok_and(|status| status.success()), "the library for ranks did not compile");
    }
}

fn start_rustc(name: &str, flags: &[&str]) -> Child {
    // Two compilers must not put their temporary files in one folder.
    let folder = format!("{}/{name}", variable("OUT_DIR"));
    std::fs::create_dir_all(&folder).unwrap_or_else(|error| panic!("{folder}: {error}"));
    let mut rustc = Command::new(variable("RUSTC"));
    rustc.args(["src/lib.rs", "--target", &variable("TARGET"), "-o", &format!("{folder}/inrank.so")]);
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    rustc.args(linker_flags(&variable("CARGO_ENCODED_RUSTFLAGS"))).args(FLAGS).args(flags);
    rustc.spawn().unwrap_or_else(|error| panic!("cannot run rustc: {error}"))
}

/// Only flags about linking carry over. Those for coverage or sanitizers need a runtime that a rank does not have.
fn linker_flags(encoded: &str) -> Vec<String> {
    let joined = encoded.replace("-C\x1f", "-C");
    joined.split('\x1f').filter(|flag| flag.starts_with("-Clink-arg")).map(str::to_owned).collect()
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|error| panic!("{name}: {error}"))
}

//! Tells the linker what the binary must carry even when it is stripped.

fn main() {
    // Peers recognise each other by the GNU build id, which not every linker adds unasked.
    println!("cargo::rustc-link-arg-bins=-Wl,--build-id");
    // Other software looks these symbols up by name. -Xlinker, since -Wl would cut the path at a comma.
    let list = std::env::var("CARGO_MANIFEST_DIR").expect("cargo names the package's folder") + "/src/exported.ld";
    println!("cargo::rustc-link-arg-bins=-Xlinker");
    println!("cargo::rustc-link-arg-bins=--dynamic-list={list}");
    if has_static_unwinder() {
        // Loading the shared one takes a twentieth of a short job's time.
        println!("cargo::rustc-link-lib=static:-bundle=gcc_eh");
    }
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rerun-if-changed={list}");
}

/// The compiler prints a whole path only for a file that it has.
fn has_static_unwinder() -> bool {
    let linker = std::env::var_os("RUSTC_LINKER").unwrap_or("cc".into());
    let answer = std::process::Command::new(linker).arg("-print-file-name=libgcc_eh.a").output();
    std::env::var("CARGO_CFG_TARGET_ENV").is_ok_and(|env| env == "gnu")
        && answer.is_ok_and(|answer| answer.stdout.starts_with(b"/"))
}

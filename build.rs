//! Tells the linker what the binary must carry even when it is stripped.

fn main() {
    // Peers recognise each other by the GNU build id, which not every linker adds unasked.
    println!("cargo::rustc-link-arg-bins=-Wl,--build-id");
    // Other software looks these symbols up by name. -Xlinker, since -Wl would cut the path at a comma.
    let list = concat!(env!("CARGO_MANIFEST_DIR"), "/src/exported.ld");
    println!("cargo::rustc-link-arg-bins=-Xlinker");
    println!("cargo::rustc-link-arg-bins=--dynamic-list={list}");
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rerun-if-changed={list}");
}

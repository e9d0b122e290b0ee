//! Peers recognise each other by the GNU build id, which not every linker adds unasked.

fn main() {
    println!("cargo::rustc-link-arg-bins=-Wl,--build-id");
    println!("cargo::rerun-if-changed=build.rs");
}

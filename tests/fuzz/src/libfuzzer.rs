//! Hands a target to libFuzzer, the engine of `cargo fuzz`.
//!
//! `cargo fuzz` itself builds each target as a program of its own, which could not reach private parsers.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{CString, c_char, c_int};
use std::path::PathBuf;

type Target<'a> = &'a dyn Fn(&[u8]);
type Callback = extern "C" fn(*const u8, usize) -> c_int;

unsafe extern "C" {
    fn LLVMFuzzerRunDriver(argc: *mut c_int, argv: *mut *const *const c_char, callback: Callback) -> c_int;
}

thread_local! {
    static TARGET: Cell<Option<Target<'static>>> = const { Cell::new(None) };
}

/// Adds the samples to the corpus and fuzzes. libFuzzer ends the process when it is done.
pub fn run(samples: &[Vec<u8>], target: Target) {
    let setting = |name| std::env::var(name).expect("an instrumented build is started by tests/fuzz/run");
    let corpus = PathBuf::from(setting("FUZZ_CORPUS"));
    for (index, sample) in samples.iter().enumerate() {
        std::fs::write(corpus.join(format!("sample-{index}")), sample).expect("write a sample");
    }
    let arguments = setting("FUZZ_ARGUMENTS");
    let words: Vec<_> = ["fuzz"].into_iter().chain(arguments.lines()).map(|word| CString::new(word).unwrap()).collect();
    let pointers: Vec<_> = words.iter().map(|word| word.as_ptr()).chain([std::ptr::null()]).collect();
    // SAFETY: the target is called only from within the driver, while the borrow lasts, and the arguments are
    // null-terminated strings that outlive the call.
    unsafe {
        TARGET.set(Some(std::mem::transmute::<Target, Target<'static>>(target)));
        LLVMFuzzerRunDriver(&mut (words.len() as c_int), &mut pointers.as_ptr(), try_input);
    }
    TARGET.set(None);
}

/// A panic cannot unwind out of this function, so it aborts, and libFuzzer saves the input.
extern "C" fn try_input(data: *const u8, length: usize) -> c_int {
    // SAFETY: libFuzzer passes a buffer of that length, which is not null even when it is empty.
    let bytes = unsafe { std::slice::from_raw_parts(data, length) };
    TARGET.get().expect("libFuzzer calls back on the thread that started it")(bytes);
    0
}

/// The library's own `main` refers to this name. It never runs, because the test program has a `main`.
#[unsafe(no_mangle)]
extern "C" fn LLVMFuzzerTestOneInput(data: *const u8, length: usize) -> c_int {
    try_input(data, length)
}

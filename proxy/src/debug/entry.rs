//! Decides whether `--gdb` can stop a program at its start, or has to wait for `MPI_Init`.

use std::fs::File;
use std::path::Path;

use object::{Object, ObjectSymbol, ReadCache};

/// Where the program's own code starts. A script has no such place, and neither has a stripped
/// file, which is what tools such as `env`, `numactl` and a shell are.
pub fn entry_function(program: &Path) -> Option<&'static str> {
    let file = ReadCache::new(File::open(program).ok()?);
    let elf = object::File::parse(&file).ok()?;
    // A Fortran program's `main` is the compiler's, and has none of the user's variables.
    ["MAIN__", "main"]
        .into_iter()
        .find(|name| elf.symbols().any(|symbol| symbol.is_definition() && symbol.name_bytes() == Ok(name.as_bytes())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_with_symbols_has_an_entry_and_a_script_has_none() {
        assert_eq!(entry_function(&std::env::current_exe().unwrap()), Some("main"));
        let script = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&script, "#!/bin/sh\nexec ./main\n").unwrap();
        assert_eq!(entry_function(script.path()), None);
    }
}

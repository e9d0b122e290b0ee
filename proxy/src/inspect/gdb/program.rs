//! What a program's file tells of how it can be debugged from its start.

use std::path::Path;

use rankrun_protocol::symbol;

use crate::sys::elf::Elf;

#[derive(Debug, PartialEq, Eq)]
pub struct Program {
    /// Where its own code starts. A stripped file has no such place, and that is what tools such as
    /// `env`, `numactl` and a shell are.
    pub entry: Option<&'static str>,
    /// LeakSanitizer fails a process that is traced at its exit.
    pub checks_leaks: bool,
}

impl Program {
    /// `None` for a script.
    pub fn read(path: &Path) -> Option<Self> {
        let elf = Elf::open(path).filter(Elf::is_valid)?;
        // A Fortran program's `main` is the compiler's, and has none of the user's variables.
        let entry = ["MAIN__", "main"].into_iter().find(|name| elf.has_in_symbol_table(name));
        // An interpreter's `main` has none of them either, and runs before the script has loaded MPI.
        let is_python = path.file_name().is_some_and(|name| symbol::is_python(&name.to_string_lossy()));
        Some(Self { entry: entry.filter(|_| !is_python), checks_leaks: elf.has_leak_checker() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_with_symbols_has_an_entry_and_a_script_has_none() {
        let own = Program::read(&std::env::current_exe().unwrap());
        assert_eq!(own, Some(Program { entry: Some("main"), checks_leaks: false }));
        let script = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&script, "#!/bin/sh\nexec ./main\n").unwrap();
        assert_eq!(Program::read(script.path()), None);
    }
}

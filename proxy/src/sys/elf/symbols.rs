//! Questions about a file's symbols.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;

use object::read::elf::{ElfFile64, ElfSymbol64};
use object::{NativeEndian, Object, ObjectSection, ObjectSymbol, ObjectSymbolTable, ReadCache, RelocationTarget};

use super::Elf;

type Data<'data> = &'data ReadCache<&'data File>;
type Parsed<'data> = ElfFile64<'data, NativeEndian, Data<'data>>;
type Symbol<'data, 'file> = ElfSymbol64<'data, 'file, NativeEndian, Data<'data>>;

#[derive(Clone, Copy)]
enum Table {
    /// What the file imports and exports. `strip` leaves these.
    Dynamic,
    All,
}

impl Elf {
    /// Whether the file is a program or library at all, and not a script.
    pub fn is_valid(&self) -> bool {
        self.read(|_| Some(())).is_some()
    }

    /// Whether the file has a function or variable of this name, exported or not.
    pub fn defines(&self, name: &str) -> bool {
        let search = |elf: &Parsed<'_>| {
            let is_in = |table| named(elf, table, &[name]).any(|symbol| symbol.is_definition());
            Some(is_in(Table::Dynamic) || is_in(Table::All))
        };
        self.read(search) == Some(true)
    }

    /// Whether the file imports or exports any of these names.
    pub fn has_dynamic_symbol(&self, names: &[&str]) -> bool {
        self.read(|elf| named(elf, Table::Dynamic, names).next().map(drop)).is_some()
    }

    /// Like [`defines`](Self::defines), but false for a stripped file, even if it exports the name as `bash` does `main`.
    pub fn has_in_symbol_table(&self, name: &str) -> bool {
        self.read(|elf| Some(named(elf, Table::All, &[name]).any(|symbol| symbol.is_definition()))) == Some(true)
    }

    /// The address of an exported function or variable, as `nm` prints it.
    pub fn export(&self, name: &str) -> Option<u64> {
        self.read(|elf| Some(named(elf, Table::Dynamic, &[name]).find(Symbol::is_definition)?.address()))
    }

    /// The offsets in the file at which it has the exported functions of these names.
    pub fn function_offsets(&self, names: &[&str]) -> Vec<Range<u64>> {
        let search = |elf: &Parsed<'_>| {
            let offsets = |symbol: Symbol<'_, '_>| {
                let section = elf.section_by_index(symbol.section_index()?).ok()?;
                let start = section.file_range()?.0.checked_add(symbol.address().checked_sub(section.address())?)?;
                Some(start..start.checked_add(symbol.size())?)
            };
            Some(named(elf, Table::Dynamic, names).filter_map(offsets).collect())
        };
        self.read(search).unwrap_or_default()
    }

    /// The imported symbols, by the address of the slot that the dynamic linker fills in for each.
    pub fn imports(&self) -> HashMap<u64, String> {
        let list = |elf: &Parsed<'_>| {
            let symbols = elf.dynamic_symbol_table()?;
            let named = elf.dynamic_relocations()?.filter_map(|(slot, relocation)| {
                let RelocationTarget::Symbol(index) = relocation.target() else { return None };
                Some((slot, symbols.symbol_by_index(index).ok()?.name().ok()?.to_owned()))
            });
            Some(named.collect())
        };
        self.read(list).unwrap_or_default()
    }

    /// Whether the program was built with LeakSanitizer, alone or as a part of AddressSanitizer.
    pub fn has_leak_checker(&self) -> bool {
        let names = ["__asan_init", "__hwasan_init", "__lsan_init", "__lsan_do_leak_check"];
        let search = |elf: &Parsed<'_>| {
            let is_in = |table| named(elf, table, &names).next().is_some();
            Some(is_in(Table::Dynamic) || is_in(Table::All))
        };
        self.read(search) == Some(true)
    }

    fn read<T>(&self, answer: impl FnOnce(&Parsed<'_>) -> Option<T>) -> Option<T> {
        answer(&Parsed::parse(&ReadCache::new(&self.file)).ok()?)
    }
}

fn named<'data, 'file>(
    elf: &'file Parsed<'data>,
    table: Table,
    names: &[&str],
) -> impl Iterator<Item = Symbol<'data, 'file>> {
    let (symbols, strings) = match table {
        Table::Dynamic => (elf.dynamic_symbols(), ".dynstr"),
        Table::All => (elf.symbols(), ".strtab"),
    };
    // The names are read in one piece. Asking each symbol for its own would cost a read and a buffer for each.
    let strings = elf.section_by_name(strings).and_then(|section| section.data().ok()).unwrap_or_default();
    symbols.filter(move |symbol| {
        let name = strings.get(symbol.elf_symbol().st_name.get(NativeEndian) as usize..).unwrap_or_default();
        names.iter().any(|wanted| name.strip_prefix(wanted.as_bytes()).is_some_and(|rest| rest.starts_with(&[0])))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_has_symbols_and_a_script_has_none() {
        let own = Elf::program_of(nix::unistd::Pid::this()).unwrap();
        assert!(own.is_valid() && own.defines("main") && !own.defines("mai") && !own.has_leak_checker());
        assert!(own.imports().values().any(|name| name == "malloc") && own.export("malloc").is_none());
        let script = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&script, "#!/bin/sh\nexec ./main\n").unwrap();
        let script = Elf::open(script.path()).unwrap();
        assert!(!script.is_valid() && !script.defines("main") && script.dependencies().is_none());
    }
}

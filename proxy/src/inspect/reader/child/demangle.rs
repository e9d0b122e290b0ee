//! Turns C++ and Rust symbols back into names.

use std::fmt::{self, Write};

use cpp_demangle::{DemangleOptions, Symbol};

/// A C++ symbol can refer back to its own parts, so a short one can stand for gigabytes of text.
const LONGEST: usize = 4096;

/// Other names stay as they are: a demangler would make `float` of a C function `f`.
pub fn demangle(symbol: &str) -> String {
    if !symbol.starts_with("_Z") && !symbol.starts_with("_R") {
        return symbol.to_owned();
    }
    let mut name = Bounded::default();
    let result = match (rustc_demangle::try_demangle(symbol), Symbol::new(symbol)) {
        (Ok(rust), _) => write!(name, "{rust:#}"),
        (_, Ok(cxx)) => cxx.structured_demangle(&mut name, &DemangleOptions::new().no_params().no_return_type()),
        _ => Err(fmt::Error),
    };
    match (result, name.text.split_once('<')) {
        (Ok(()), _) => name.text,
        (Err(_), Some((start, _))) if name.is_full => format!("{start}<...>"),
        (Err(_), _) => symbol.to_owned(),
    }
}

#[derive(Default)]
struct Bounded {
    text: String,
    is_full: bool,
}

impl Write for Bounded {
    fn write_str(&mut self, more: &str) -> fmt::Result {
        self.is_full |= self.text.len() + more.len() > LONGEST;
        if self.is_full {
            return Err(fmt::Error);
        }
        self.text.push_str(more);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_mangled_names_are_demangled() {
        let symbols = ["f", "Si", "_Reduce", "_ZN4mesh4Grid4cellEi", "_ZN2cg5solve17h0123456789abcdefE"];
        assert_eq!(symbols.map(demangle), ["f", "Si", "_Reduce", "mesh::Grid::cell", "cg::solve"]);
    }

    /// The type is `S<X,X,X,X>`, nested 15 deep. Written out, it would take gigabytes.
    #[test]
    fn a_name_that_grows_without_end_is_cut_short() {
        let nested = |first: u32| {
            let digit = |level| char::from_digit(first + level, 36).unwrap().to_ascii_uppercase();
            let closings: String = (0..14).map(|level| format!("S{}_", digit(level)).repeat(3) + "E").collect();
            let template = if first == 0 { "S_I" } else { "S0_I" };
            format!("1SI{}iiiiE{closings}", template.repeat(14))
        };
        assert_eq!(demangle(&format!("_Z4wait{}", nested(0))), "wait");
        assert_eq!(demangle(&format!("_Z4waitI{}Evv", nested(1))), "wait<...>");
    }
}

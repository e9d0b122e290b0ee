//! Recognising the symbols of the functions in the table, as C and Fortran spell them.

use super::Call;

const BUCKETS: usize = 1024;

#[derive(Clone, Copy)]
pub struct Name {
    pub call: Call,
    pub is_large: bool,
    pub is_fortran: bool,
}

/// A hash table, since a Fortran library has ten thousand symbols to look up.
pub struct Names([Option<Call>; BUCKETS]);

impl Names {
    pub fn new() -> Self {
        let mut table = [None; BUCKETS];
        for &call in Call::ALL {
            if let Some(bucket) = buckets(stem(call)).find(|&bucket| table[bucket].is_none()) {
                table[bucket] = Some(call);
            }
        }
        Self(table)
    }

    /// Of Fortran's many spellings, this knows those that end in one underscore, which all of Linux's compilers use.
    pub fn parse(&self, symbol: &[u8]) -> Option<Name> {
        let (mut rest, is_fortran) = match symbol.strip_prefix(b"MPI_").or_else(|| symbol.strip_prefix(b"PMPI_")) {
            Some(rest) => (rest, false),
            None => (symbol.strip_prefix(b"mpi_")?.strip_suffix(b"_")?, true),
        };
        if is_fortran {
            for suffix in ["_large", "_f08ts", "_f08", "_cptr"] {
                rest = rest.strip_suffix(suffix.as_bytes()).unwrap_or(rest);
            }
        }
        let (rest, is_large) = rest.strip_suffix(b"_c").map_or((rest, false), |rest| (rest, true));
        // `MPI_SEND` is Fortran's, and must not be taken for the C function.
        let matches =
            |call: &Call| if is_fortran { stem(*call).eq_ignore_ascii_case(rest) } else { stem(*call) == rest };
        let call = buckets(rest).map_while(|bucket| self.0[bucket]).find(matches)?;
        Some(Name { call, is_large, is_fortran })
    }
}

fn stem(call: Call) -> &'static [u8] {
    &call.name().as_bytes()["MPI_".len()..]
}

fn buckets(stem: &[u8]) -> impl Iterator<Item = usize> + use<> {
    let hash = stem.iter().fold(0usize, |hash, byte| (hash * 31 + usize::from(byte.to_ascii_lowercase())) % 1_000_003);
    (0..BUCKETS).map(move |step| (hash + step) % BUCKETS)
}

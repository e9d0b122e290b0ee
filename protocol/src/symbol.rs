//! What the names of files and functions say about a frame.

use serde::{Deserialize, Serialize};

/// Whose code a frame is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    /// The user's, and any library that is neither of the others.
    #[default]
    Program,
    Mpi,
    /// The C library and the languages' own.
    Runtime,
}

/// MPI implementations, and the transports under them.
const MPI_LIBRARIES: &[&str] = &[
    "libmpi",
    "libpmpi",
    "libmpl.",
    "libopa.",
    "libfmpich",
    "libpmi",
    "libucp",
    "libucs",
    "libuct",
    "libucm",
    "libfabric",
    "libopen-pal",
    "libopen-rte",
    "libpsm",
    "libibverbs",
    "mca_",
    "MPI.",
];

const RUNTIME_LIBRARIES: &[&str] = &[
    "ld-",
    "libc.",
    "libc-",
    "libm.",
    "libm-",
    "libmvec",
    "libdl.",
    "libdl-",
    "librt.",
    "librt-",
    "libpthread",
    "libgcc_s",
    "libstdc++",
    "libc++",
    "libgfortran",
    "libgomp",
    "libomp.",
    "libiomp",
    "libasan",
    "liblsan",
    "libtsan",
    "libubsan",
    "libclang_rt",
];

/// Calls that return at once whatever other ranks do, so that a rank in one is not waiting.
const LOCAL_CALLS: &[&str] = &["MPI_Wtime", "MPI_Wtick", "MPI_Comm_rank", "MPI_Comm_size", "MPI_Pack", "MPI_Unpack"];

/// Whose code a file holds, by its name without the directory.
pub fn part_of(module: &str) -> Part {
    let is_among = |prefixes: &[&str]| module.contains(".so") && prefixes.iter().any(|it| module.starts_with(it));
    if is_among(MPI_LIBRARIES) {
        Part::Mpi
    } else if is_among(RUNTIME_LIBRARIES) || module == "[vdso]" || is_our_library(module) || is_python(module) {
        Part::Runtime
    } else {
        Part::Program
    }
}

/// Whether it is the library that rankrun loads into a rank, from a file in memory.
pub fn is_our_library(module: &str) -> bool {
    module == "memfd:rankrun"
}

/// Whether code from this source file is a library's, though it was compiled into the program.
pub fn is_system_header(path: &str) -> bool {
    path.starts_with("/usr/include/") || path.contains("/include/c++/")
}

/// `python3.12` or its library, but not a user's `python_solver`.
pub fn is_python(module: &str) -> bool {
    let version = module.strip_prefix("lib").unwrap_or(module).strip_prefix("python");
    version.is_some_and(|version| version.chars().next().is_none_or(|first| first.is_ascii_digit()))
}

/// The standard's name for the MPI call that `function` is, as `MPI_Recv` for `pmpi_recv_`.
///
/// In a program's own code, where a statically linked MPI also is, only `PMPI_` counts, and `MPI_`
/// without a source line: users do name their functions `mpi_setup` and `MPI_Check`.
pub fn mpi_call(function: &str, part: Part, has_source: bool) -> Option<String> {
    let prefixes: &[&str] = match part {
        Part::Mpi => &["PMPI_", "MPI_", "pmpi_", "mpi_", "pmpir_", "internal_"],
        Part::Program if has_source => &["PMPI_"],
        // Tools such as sanitizers intercept MPI calls too.
        Part::Program | Part::Runtime => &["PMPI_", "MPI_"],
    };
    // Open MPI's `MPI_Finalize` ends in a jump to this, and so is not on the stack itself.
    if function == "ompi_mpi_finalize" {
        return Some("MPI_Finalize".to_owned());
    }
    let name = prefixes.iter().find_map(|prefix| function.strip_prefix(prefix))?;
    let name = name.split('.').next()?.trim_end_matches('_').to_ascii_lowercase();
    let name = ["_f08ts", "_f08", "_f"].iter().find_map(|suffix| name.strip_suffix(suffix)).unwrap_or(&name);
    let (first, rest) = name.split_at_checked(1)?;
    Some(format!("MPI_{}{rest}", first.to_ascii_uppercase()))
}

/// Whether the call returns at once, and is what a rank repeats while it waits.
pub fn is_polling(call: &str) -> bool {
    let others = ["MPI_Iprobe", "MPI_Improbe", "MPI_Request_get_status", "MPI_Win_test", "MPI_Parrived"];
    call.starts_with("MPI_Test") || others.contains(&call)
}

/// Whether the call may run an operation that the program has defined.
pub fn is_reduction(call: &str) -> bool {
    ["MPI_Reduce", "MPI_Allreduce", "MPI_Scan", "MPI_Exscan"].iter().any(|start| call.starts_with(start))
}

pub fn is_local_call(call: &str) -> bool {
    LOCAL_CALLS.contains(&call)
}

/// Whether the function of a runtime library waits for a lock that another thread holds.
pub fn takes_lock(function: &str) -> bool {
    const LOCKS: &str = "omp_set_lock omp_set_nest_lock GOMP_critical GOMP_atomic_start GOMP_ordered_start __kmpc_critical \
        __kmpc_set_lock __kmpc_set_nest_lock __kmpc_ordered pthread_mutex_lock pthread_rwlock_rdlock \
        pthread_rwlock_wrlock pthread_spin_lock mtx_lock";
    LOCKS.split_whitespace().any(|start| function.trim_start_matches('_').starts_with(start.trim_start_matches('_')))
}

/// Whether the function of a runtime library waits for other threads to finish their work.
pub fn waits_for_threads(function: &str) -> bool {
    ["pthread_join", "pthread_barrier_wait", "thrd_join", "std::thread::join"].contains(&function)
}

/// A symbol as its author wrote it: without C++ parameters, Fortran's decoration, or the suffixes
/// of a compiler's clones.
pub fn plain(symbol: &str, file: Option<&str>) -> String {
    const LONG: usize = 40;
    const LONGEST: usize = 120;
    let name = without_parameters(symbol);
    let name = [".cold", ".part.", ".isra.", ".constprop.", ".lto_priv."]
        .iter()
        .fold(name, |name, suffix| name.split(suffix).next().unwrap_or(name));
    match name.strip_prefix("__").and_then(|name| name.split_once("_MOD_")) {
        Some((module, procedure)) => format!("{module}::{procedure}"),
        // Old second names, which a stripped C library may yield first.
        None if name == "gsignal" => "raise".to_owned(),
        None if name == "cfree" => "free".to_owned(),
        None if file.is_some_and(is_fortran) => name.trim_end_matches('_').to_owned(),
        None if name.len() > LONG => {
            let name = without_template_arguments(name).unwrap_or_else(|| name.to_owned());
            if name.len() > LONGEST { format!("{}...", &name[..name.floor_char_boundary(LONGEST)]) } else { name }
        }
        None => name.to_owned(),
    }
}

/// `None` if the brackets do not pair up, as in `operator<<`.
fn without_template_arguments(name: &str) -> Option<String> {
    let (mut short, mut depth) = (String::new(), 0u32);
    for character in name.chars() {
        match character {
            '<' if depth == 0 => short += "<...>",
            _ if depth == 0 => short.push(character),
            _ => {}
        }
        depth = (depth + u32::from(character == '<')).checked_sub(u32::from(character == '>'))?;
    }
    (depth == 0).then_some(short)
}

pub fn is_fortran(file: &str) -> bool {
    let extension = file.rsplit_once('.').map(|(_, extension)| extension.to_ascii_lowercase());
    matches!(extension.as_deref(), Some("f" | "for" | "f77" | "f90" | "f95" | "f03" | "f08"))
}

fn without_parameters(symbol: &str) -> &str {
    let symbol = symbol.split(" [clone ").next().unwrap_or(symbol).trim_end_matches(" const");
    if !symbol.ends_with(')') {
        return symbol;
    }
    let mut depth = 0;
    let opening = symbol.rfind(|c| {
        depth += i32::from(c == ')') - i32::from(c == '(');
        depth == 0
    });
    opening.filter(|&at| at > 0).map_or(symbol, |at| &symbol[..at])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_call_gives_the_standard_name() {
        for spelling in ["PMPI_Recv", "MPI_Recv", "pmpi_recv_", "MPI_RECV", "mpi_recv_f08ts_", "PMPI_Recv.cold"] {
            assert_eq!(mpi_call(spelling, Part::Mpi, false).as_deref(), Some("MPI_Recv"), "{spelling}");
        }
        assert_eq!(mpi_call("internal_Waitall", Part::Mpi, false).as_deref(), Some("MPI_Waitall"));
        assert_eq!(mpi_call("PMPI_Comm_split", Part::Program, true).as_deref(), Some("MPI_Comm_split"));
    }

    #[test]
    fn a_users_function_is_no_mpi_call() {
        assert_eq!(mpi_call("mpi_setup_", Part::Program, false), None);
        assert_eq!(mpi_call("MPI_Check", Part::Program, true), None);
        assert_eq!(mpi_call("MPIR_Wait", Part::Mpi, false), None);
        assert_eq!(mpi_call("MPI_", Part::Mpi, false), None);
    }

    #[test]
    fn symbols_read_as_they_were_written() {
        for (symbol, file, expected) in [
            ("Grid::at(int, std::pair<int, int (*)()>) const", None, "Grid::at"),
            ("(anonymous namespace)::solve(int) [clone .isra.0]", None, "(anonymous namespace)::solve"),
            ("Task::operator()()", None, "Task::operator()"),
            ("std::vector<double, std::allocator<double> >::at(unsigned long)", None, "std::vector<...>::at"),
            ("relax.constprop.0", None, "relax"),
            ("__solver_MOD_step", None, "solver::step"),
            ("exchange_", Some("halo.F90"), "exchange"),
            ("exchange_", Some("halo.c"), "exchange_"),
        ] {
            assert_eq!(plain(symbol, file), expected);
        }
    }

    #[test]
    fn files_are_sorted_by_owner() {
        assert_eq!(part_of("libmpich.so.12.2.2"), Part::Mpi);
        for module in ["libc.so.6", "ld-linux-x86-64.so.2", "[vdso]", "python", "python3.11", "libpython3.12.so.1"] {
            assert_eq!(part_of(module), Part::Runtime, "{module}");
        }
        for module in ["libcfd.so", "libdlaf.so", "libmplapack.so", "python_solver", "mca_model", "ld-test"] {
            assert_eq!(part_of(module), Part::Program, "{module}");
        }
    }

    #[test]
    fn fuzz_symbols() {
        let samples =
            ["ns::Grid<int>::operator()(int (*)(char)) const", "__mesh_MOD_refine", "pmpi_send_f08_", "f.isra.0"];
        rankrun_fuzz::run(samples, |input| {
            let symbol = input.text();
            let names = [None, Some("halo.f90")].map(|file| plain(&symbol, file) == symbol);
            (names, mpi_call(&symbol, part_of("libmpich.so.12"), false), part_of(&symbol))
        });
    }
}

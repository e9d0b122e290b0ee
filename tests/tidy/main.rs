//! Holds the source to the rules of `docs/architecture.md`: imports run one way, state machines do no I/O, and
//! `unsafe` stays in a known list of modules. The library inside a rank also calls only a few functions of libc.

mod source;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use source::{Module, Path};

const CRATES: &[&str] = &["pmi", "protocol", "link", "tree", "inrank", "proxy", "launcher"];

/// These modules and all below them do no I/O and read no clock.
const PURE: &[&str] = &[
    "pmi",
    "protocol",
    "link::channel",
    "link::frame",
    "tree::relay",
    "tree::fold",
    "inrank::calls::names",
    "inrank::calls::table",
    "inrank::shared",
    "proxy::inspect::profiler::pace",
    "proxy::inspect::profiler::tally",
    "proxy::inspect::reader::child::python::layout",
    "proxy::inspect::reader::child::python::lines",
    "proxy::outbox",
    "proxy::ranks::policy",
    "proxy::ranks::table",
    "proxy::stdio::lines",
    "proxy::wireup::pmi::scheduler",
    "launcher::analysis",
    "launcher::commands::top::navigation",
    "launcher::control::debug::hub",
    "launcher::dap::adapter",
    "launcher::dap::breakpoints",
    "launcher::dap::debuggee",
    "launcher::dap::framing",
    "launcher::dap::request",
    "launcher::dap::target",
    "launcher::debug_console::command",
    "launcher::debug_console::console",
    "launcher::debugger",
    "launcher::job",
    "launcher::render",
];

/// What a pure module must not name.
const IO: &[&str] = &[
    "std::env",
    "std::fs",
    "std::net",
    "std::os",
    "std::process",
    "std::thread",
    "std::io::stdin",
    "std::io::stdout",
    "std::io::stderr",
    "std::print",
    "std::println",
    "std::eprint",
    "std::eprintln",
    "std::time::Instant",
    "std::time::SystemTime",
    "libc",
    "mio",
    "nix",
    "tokio",
    "inrank::c",
    "proxy::sys",
    "tree::clock",
];

/// Plain data among those. Constants such as `libc::SIGSEGV` are allowed too.
const DATA: &[&str] = &[
    "std::net::IpAddr",
    "std::net::SocketAddr",
    "std::os::unix::ffi",
    "nix::errno",
    "nix::sys::signal::Signal",
    "nix::unistd::Pid",
];

/// These modules and all below them may use `unsafe`. `lib` is a crate's root alone.
const UNSAFE: &[&str] = &[
    "inrank::c",
    "inrank::calls::abi",
    "inrank::calls::hook",
    "inrank::calls::install",
    "inrank::calls::python",
    "inrank::calls::records",
    "inrank::calls::sites",
    "inrank::calls::stubs",
    "inrank::calls::threads",
    "inrank::check",
    "inrank::crash",
    "inrank::lib",
    "inrank::library",
    "inrank::mpi",
    "inrank::object",
    "inrank::once",
    "inrank::timing",
    "inrank::variables",
    "inrank::yielding",
    "launcher::output::labels",
    "launcher::run::mpir::symbols",
    "link::build_id",
    "link::read_more",
    "link::shared_buffers",
    "link::transport::bootstrap::process",
    "link::transport::callback::slurm",
    "link::transport::suspend",
    "proxy::inrank::shared_file",
    "proxy::inspect::gdb::system",
    "proxy::inspect::stop_on_pmi_write",
    "proxy::ranks::batch_signals",
    "proxy::sys",
    "proxy::wireup::pmix::foreign",
    "proxy::wireup::topology_file",
];

/// The imports that may run the wrong way: from the first module, or one below it, to the second.
const UPWARD: &[(&str, &str)] = &[
    // A stub's machine code jumps to the hook, which asks the stub what it stands for.
    ("inrank::calls::stubs", "inrank::calls::hook"),
    // The hook calls its observers directly, since it runs in every MPI call, and their records are part of its own.
    ("inrank::calls", "inrank::check"),
    ("inrank::calls", "inrank::timing"),
    // The checker holds the state of each of its parts, whose files add the methods for it.
    ("inrank::check::checker", "inrank::check"),
];

/// All that the library inside a rank calls in libc. None of these prints, writes a file or starts a thread.
const IN_RANK_CALLS: &str = "__errno_location __sigaction abort clock_gettime dl_iterate_phdr dlerror dlopen dlsym \
    free getenv getpagesize madvise malloc mmap mprotect munmap pthread_getspecific pthread_key_create \
    pthread_setspecific realpath sched_yield syscall unsetenv";

static MODULES: LazyLock<BTreeMap<Path, Module>> = LazyLock::new(|| source::modules(CRATES));

fn is_under(path: &Path, roots: &[&str]) -> bool {
    let path = path.join("::") + "::";
    roots.iter().any(|root| path.starts_with(&format!("{root}::")))
}

fn is_import(user: &Path, used: &Path, (from, to): (&str, &str)) -> bool {
    is_under(user, &[from]) && is_under(used, &[to])
}

fn is_constant(path: &Path) -> bool {
    path.last().is_some_and(|name| !name.contains(char::is_lowercase))
}

/// For each module, the siblings that it or any module below it uses, each with one example.
type Imports = BTreeMap<Path, BTreeMap<Path, String>>;

fn imports_between_siblings() -> Imports {
    let mut imports = Imports::new();
    for (user, module) in &*MODULES {
        for used in module.paths.iter().filter(|used| !UPWARD.iter().any(|&import| is_import(user, used, import))) {
            let shared = user.iter().zip(used).take_while(|(ours, theirs)| ours == theirs).count();
            if shared > 0 && shared < user.len().min(used.len()) && MODULES.contains_key(&used[..=shared]) {
                let example = format!("{} uses {}", user.join("::"), used.join("::"));
                imports.entry(user[..=shared].into()).or_default().insert(used[..=shared].into(), example);
            }
        }
    }
    imports
}

/// The examples along one of the shortest ways from `start` back to itself.
fn cycle_through<'a>(start: &'a Path, imports: &'a Imports) -> Option<BTreeSet<&'a String>> {
    let mut ways = std::collections::VecDeque::from([(start, BTreeSet::new())]);
    let mut seen = BTreeSet::new();
    while let Some((module, way)) = ways.pop_front() {
        for (next, example) in imports.get(module).into_iter().flatten() {
            let way = &way | &BTreeSet::from([example]);
            if next == start {
                return Some(way);
            }
            if seen.insert(next) {
                ways.push_back((next, way));
            }
        }
    }
    None
}

/// A module may use what its parent defines, since a type's methods may be spread over the files of its folder.
#[test]
fn no_modules_import_each_other_in_a_circle() {
    let imports = imports_between_siblings();
    let (run, job) = (["launcher", "run"].map(String::from), ["launcher", "job"].map(String::from));
    assert!(imports[&run[..]].contains_key(&job[..]), "the imports were not read");
    let cycles: BTreeSet<_> = imports.keys().filter_map(|module| cycle_through(module, &imports)).collect();
    assert!(cycles.is_empty(), "move what both sides need below them: {cycles:#?}");
}

#[test]
fn pure_modules_do_no_io() {
    let mut breaches = Vec::new();
    for (name, module) in MODULES.iter().filter(|(name, _)| is_under(name, PURE)) {
        for path in module.paths.iter().filter(|path| is_under(path, IO) && !is_under(path, DATA) && !is_constant(path))
        {
            breaches.push(format!("{} uses {}", name.join("::"), path.join("::")));
        }
    }
    assert!(breaches.is_empty(), "have the caller do this, and pass the result in: {breaches:#?}");
}

#[test]
fn a_module_that_claims_to_do_no_io_is_held_to_it() {
    // A parent may say this of one of its children.
    let claims = |module: &Module| {
        let first_sentences = module.description.split("[`").next().unwrap_or_default();
        first_sentences.contains("without I/O") || first_sentences.contains("no I/O")
    };
    let unlisted = MODULES.iter().filter(|(name, module)| claims(module) && !is_under(name, PURE));
    let unlisted: Vec<_> = unlisted.map(|(name, _)| name.join("::")).collect();
    assert!(unlisted.is_empty(), "add these to the list of pure modules: {unlisted:#?}");
}

#[test]
fn every_file_opens_with_its_job() {
    let silent = MODULES.iter().filter(|(_, module)| module.description.is_empty());
    let silent: Vec<_> = silent.map(|(name, _)| name.join("::")).collect();
    assert!(silent.is_empty(), "begin these with a `//!` comment: {silent:#?}");
}

#[test]
fn the_library_inside_a_rank_calls_only_the_listed_functions() {
    let modules = MODULES.iter().filter(|(name, _)| name[0] == "inrank");
    let called: BTreeSet<_> = modules.flat_map(|(_, module)| &module.foreign_functions).map(String::as_str).collect();
    let listed: BTreeSet<_> = IN_RANK_CALLS.split_whitespace().collect();
    let differences = &called ^ &listed;
    assert!(differences.is_empty(), "list a new call only if the program cannot tell that we make it: {differences:?}");
}

fn modules_with_unsafe() -> impl Iterator<Item = Path> {
    let names = MODULES.iter().filter(|(_, module)| module.has_unsafe).map(|(name, _)| name.clone());
    names.map(|name| if name.len() == 1 { [name, vec!["lib".into()]].concat() } else { name })
}

#[test]
fn unsafe_stays_in_the_listed_modules() {
    let unlisted: Vec<_> =
        modules_with_unsafe().filter(|name| !is_under(name, UNSAFE)).map(|name| name.join("::")).collect();
    assert!(unlisted.is_empty(), "wrap the call in proxy::sys, or add the module to the list: {unlisted:#?}");
}

#[test]
fn the_lists_name_only_what_exists() {
    for root in PURE {
        assert!(MODULES.keys().any(|name| is_under(name, &[root])), "there is no module {root}");
    }
    for &import in UPWARD {
        let is_needed = MODULES.iter().any(|(user, it)| it.paths.iter().any(|used| is_import(user, used, import)));
        assert!(is_needed, "the import {import:?} has gone");
    }
    for root in UNSAFE {
        assert!(modules_with_unsafe().any(|name| is_under(&name, &[root])), "{root} no longer uses unsafe");
    }
}

#[test]
fn the_link_crate_knows_nothing_of_ranks_and_jobs() {
    let allowed = ["protocol::problem", "protocol::traffic", "protocol::transport"];
    let used = MODULES.iter().filter(|(name, _)| name[0] == "link").flat_map(|(_, module)| &module.paths);
    let others: Vec<_> = used.filter(|path| path[0] == "protocol" && !is_under(path, &allowed)).collect();
    assert!(others.is_empty(), "{others:?}");
}

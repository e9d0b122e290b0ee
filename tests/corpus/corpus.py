#!/usr/bin/env python3
"""Measures how many mistakes --check finds, and whether it ever accuses a correct program.

Each case of the corpus is a faulty program with a correct twin, on four ranks. Those in C and Fortran are built at -O0
and at -O2. The classes follow the MPI Bugs Initiative and MPI-CorrBench, and include mistakes that no observer of MPI
calls can see. generated.c adds correct programs that are drawn from seeds.

A mistake counts as found if it draws an error, or for a leak a warning. It counts as located if that finding also names
a line of the case's file; an MPI call that the compiler has turned into a jump has only its caller's line. Any finding
in a correct program is a false alarm, and so is any status but 0. The run fails on a false alarm, or if a mistake is
missed that misses.txt does not list.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import resource
import shutil
import subprocess
import sys
import tempfile
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rankrun-tests"
C_FILES = ["collectives.c", "messages.c", "one_sided.c", "resources.c"]
# How each language marks a case's name and class.
MARKS = {
    ".c": r"^CASE\((\w+), (\w+)\)",
    ".F90": r"case \('(\w+)'\) ! (\w+)",
    ".py": r'def (\w+)\(bad: bool\) -> None:\s+"""(\w+)"""',
}
BINDINGS = {"mpif.h": "77", "mpi": "90", "mpi_f08": "2008"}
STEPS = "300"


@dataclass(frozen=True)
class Program:
    name: str
    category: str
    build: str
    source: str
    command: Sequence[str]
    is_faulty: bool = False
    ranks: int = 4

    def __str__(self) -> str:
        return f"{self.name} ({'faulty' if self.is_faulty else 'correct'}, {self.build})"


@dataclass(frozen=True)
class Outcome:
    program: Program
    is_right: bool
    is_located: bool


class Library:
    """An MPI library of Debian's, or one that tests/setup has installed."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder = name, folder
        self.prefix = None if name in ("mpich", "openmpi") else CACHE / name
        self.env = {"FI_PROVIDER": "tcp", "HWLOC_COMPONENTS": "-pci,-linux:pci,-linux:io,-x86", **os.environ}
        # conda-forge's wrappers name compilers that their packages do not bring.
        self.env.update(MPICH_CC="cc", MPICH_FC="gfortran", OMPI_CC="cc", OMPI_FC="gfortran")
        # PyPI's mpi4py cannot load Debian's MPICH, which has another file name.
        debian = str(CACHE / "mpich-4.3.2/lib/libmpi.so") if name == "mpich" else "libmpi.so.40"
        self.env["MPI4PY_LIBMPI"] = str(self.prefix / "lib/libmpi.so") if self.prefix else debian
        if name == "intel":
            self.env["I_MPI_ROOT"] = str(self.prefix)

    def build(self, tool: str, files: Sequence[str], *flags: str) -> str:
        compiler = str(self.prefix / "bin" / tool) if self.prefix else f"{tool}.{self.name}"
        if not shutil.which(compiler):
            raise SystemExit(f"corpus: {compiler} is missing; run tests/setup")
        program = str(self.folder / "".join([Path(files[0]).stem, *flags]))
        rpath = [f"-Wl,-rpath,{self.prefix}/lib"] if self.prefix else []
        words = [compiler, "-g", "-w", "-pthread", *flags, "-o", program, *(str(HERE / file) for file in files), *rpath]
        done = subprocess.run(words, cwd=self.folder, env=self.env, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            raise SystemExit(f"corpus: {files[0]} does not compile; choose other --language values\n{done.stderr}")
        return program


def main() -> int:
    options = parse()
    if options.binary is None:
        root = HERE.parent.parent
        subprocess.run(["cargo", "build", "--locked"], cwd=root, check=True)
        options.binary = root / os.environ.get("CARGO_TARGET_DIR", "target") / "debug/rankrun"
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with tempfile.TemporaryDirectory(prefix="rankrun-corpus.") as folder:
        # A copy, so that a build in the meantime changes nothing.
        shutil.copy(options.binary, f"{folder}/rankrun")
        library = Library(options.mpi, Path(folder))
        programs = [*from_corpus(library, options), *generated(library, options)]
        if not programs:
            raise SystemExit("corpus: no case has such a name or class")
        with ThreadPoolExecutor(options.parallel) as pool:
            outcomes = list(pool.map(lambda program: run(program, library, options), programs))
    return summarise(outcomes)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, languages = parser.add_argument, ["c", *BINDINGS, "python"]
    add("names", nargs="*", metavar="NAME", help="only these cases or classes, or `generated`")
    add("--mpi", default="mpich", help="mpich (the default), openmpi, or a folder that tests/setup makes")
    add("--language", action="append", choices=languages, help="only cases in this language or binding")
    add("--level", action="append", choices=["0", "2"], help="only at this -O level")
    add("--seeds", type=int, default=40, metavar="COUNT", help="how many programs to generate (40)")
    add("--first", type=int, default=0, metavar="SEED", help="the seed to count from (0)")
    add("--quick", action="store_true", help="no faulty programs, and the twins of each build in one job")
    add("--parallel", type=int, default=3, help="jobs side by side (3)")
    add("--timeout", type=int, default=20, metavar="SECS", help="for a faulty job; ten times that if correct (20)")
    add("--verbose", action="store_true", help="show every job's stderr")
    add("--binary", type=Path, help="the rankrun to try (default: build a debug binary)")
    options = parser.parse_args()
    if min(options.parallel, options.timeout) <= 0 or min(options.seeds, options.first) < 0:
        parser.error("--parallel and --timeout must be more than 0, and --seeds and --first at least 0")
    options.language, options.level = options.language or languages, options.level or ["0", "2"]
    return options


def from_corpus(library: Library, options: argparse.Namespace) -> Iterator[Program]:
    for language in options.language:
        files = {"c": C_FILES, "python": ["cases.py"]}.get(language, ["cases.F90"])
        cases = [case for case in cases_in(files) if not options.names or set(case[:2]) & set(options.names)]
        for build, start in builds(library, language, options.level) if cases else []:
            if options.quick:
                yield Program("all", "twins", build, "", [*start, "correct", *(name for name, _, _ in cases)])
                continue
            for name, category, source in cases:
                yield Program(name, category, build, source, [*start, "faulty", name], is_faulty=True)
                yield Program(name, category, build, source, [*start, "correct", name])


def cases_in(files: Sequence[str]) -> Iterator[tuple[str, str, str]]:
    """Each case's name, class and file."""
    for path in (HERE / file for file in files):
        for name, category in re.findall(MARKS[path.suffix], path.read_text(), re.MULTILINE):
            yield name, category, path.name


def builds(library: Library, language: str, levels: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """The name of each build, and the words that start it."""
    if language == "python":
        yield language, [str(CACHE / "venv/bin/python"), str(HERE / "cases.py")]
        return
    for flag in (f"-O{level}" for level in levels):
        if language == "c":
            yield f"C {flag}", [library.build("mpicc", ["main.c", *C_FILES], flag)]
        else:
            flags = [flag, f"-DBINDING={BINDINGS[language]}", "-fallow-argument-mismatch"]
            yield f"{language} {flag}", [library.build("mpif90", ["cases.F90"], *flags)]


def generated(library: Library, options: argparse.Namespace) -> Iterator[Program]:
    if options.seeds and (not options.names or "generated" in options.names):
        program = library.build("mpicc", ["generated.c"], "-O0")
        for seed in range(options.first, options.first + options.seeds):
            yield Program(f"seed {seed}", "generated", "C -O0", "", [program, str(seed), STEPS], ranks=2 + seed % 5)


def run(program: Program, library: Library, options: argparse.Namespace) -> Outcome:
    limit = options.timeout * (1 if program.is_faulty else 10)
    with tempfile.TemporaryDirectory(dir=library.folder) as folder:
        launcher = [str(library.folder / "rankrun"), "--check", "--yield", "--no-history", "--events", "events"]
        words = [*launcher, "--timeout", str(limit), "-n", str(program.ranks), *program.command]
        done = subprocess.run(
            words, cwd=folder, env=library.env, input="", capture_output=True, errors="replace", check=False
        )
        log = Path(folder, "events")
        events = [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []
    findings = [event for event in events if event["event"] == "finding"]
    telling = [it for it in findings if program.category == "leak" or (it["severity"] == "error" and done.returncode)]
    if program.is_faulty:
        is_right = bool(telling)
    else:
        is_right = not findings and done.returncode == 0 and "rankrun:" not in done.stderr
    if options.verbose or not is_right:
        verdict = "right" if is_right else "missed" if program.is_faulty else "FALSE ALARM"
        shown = done.stderr if options.verbose or not program.is_faulty else ""
        print(f"{verdict}: {program}, status {done.returncode}\n{textwrap.indent(shown, '    ')}", end="", flush=True)
    is_located = any(re.search(rf"\b{re.escape(program.source)}:\d", finding["text"]) for finding in telling)
    return Outcome(program, is_right, is_located)


def summarise(outcomes: Sequence[Outcome]) -> int:
    faulty = [outcome for outcome in outcomes if outcome.program.is_faulty]
    alarms = [outcome for outcome in outcomes if not outcome.program.is_faulty and not outcome.is_right]
    found = Counter(outcome.program.category for outcome in faulty if outcome.is_right)
    for category, count in Counter(outcome.program.category for outcome in faulty).items():
        print(f"{category:12}{found[category]:4} of {count}")
    total = sum(found.values())
    if faulty:
        print(f"found {total} of {len(faulty)} mistakes: recall {total / len(faulty):.3f}")
        print(f"located {sum(outcome.is_located for outcome in faulty)} of them")
    precision = f": precision {total / (total + len(alarms)):.3f}" if total else ""
    print(f"{len(alarms)} false alarms in {len(outcomes) - len(faulty)} correct programs{precision}")
    known = re.sub("#.*", "", (HERE / "misses.txt").read_text()).split()
    new = sorted({outcome.program.name for outcome in faulty if not outcome.is_right} - set(known))
    if new:
        print(f"MISSED, and not in misses.txt: {' '.join(new)}")
    return 1 if alarms or new else 0


if __name__ == "__main__":
    sys.exit(main())

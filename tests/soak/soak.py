#!/usr/bin/env python3
"""Runs real jobs over every transport, each with one fault, and checks how each ends and what it leaves.

A seed fixes the fault, its victim, the transport, the job's shape and the moment: during the start, at some share of
the output, or as the ranks exit. The kernel's scheduling is not replayed, so a race may need several tries.

A job has 2 to 15 ranks on up to five hosts, flat or in a tree, with or without --stage and -l. Each rank has a child.
Some jobs use MPICH or Open MPI, with any of --yield, --check and --summary, and the rest speak PMI themselves.

The transports are local, ssh (built in), command (OpenSSH's client), quic (daemons), tcp (daemons with UDP blocked) and
callback (-launcher manual, whose links are those of Slurm). Cables, disks and tcp need root, and are skipped without
it. On a busy machine, raise --timeout.

faults.py lists each fault, and each returns its right endings. A fault may come too late to matter, and the launcher
starts a proxy again that dies at birth; the job must then succeed. After every job:

- Each rank's lines have arrived unbroken, once and in order. After a success that is all of them, and stderr holds only
  the ranks' own lines, our notices of a delay, and ssh saying that its server hung up.
- A failure's report has the time of day, and a job with --summary has its summary. --check blames no correct
  program.
- No new process is left on any host, and no daemon holds a new socket or pipe.
- No new file is in any host's home, TMPDIR, runtime directory, /dev/shm or /run. A host may keep a whole copy of the
  binary, and a rank that is killed inside MPI_Init may leave its library's mpich_shar_tmp* or ucx_shm_posix_*.
"""

from __future__ import annotations

import argparse
import itertools
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from faults import FAULTS
from job import TRANSPORTS
from scenario import Scenario
from testbed import TESTS, Testbed, Wrong

COMPILERS = {
    "pmi_rank": ["cc"],
    "mpich_rank": ["mpicc.mpich", "-DWITH_MPI"],
    "open_mpi_rank": ["mpicc.openmpi", "-DWITH_MPI"],
}


def main() -> int:
    options = parse()
    if not all(map(shutil.which, ["cc", "mpicc.mpich", "mpicc.openmpi", "objcopy", "gdb", "ssh"])):
        raise SystemExit("soak: it needs a C compiler, MPICH, Open MPI, gdb and OpenSSH; run tests/setup")
    if options.binary is None:
        subprocess.run(["cargo", "build", "--locked"], cwd=TESTS.parent, check=True)
        options.binary = TESTS.parent / os.environ.get("CARGO_TARGET_DIR", "target") / "debug/rankrun"
    # Jobs inherit these. A shell makes what it starts in the background ignore two of them, and nohup the third.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGQUIT, signal.SIG_DFL)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    waiting, began = deque(choose(options)), time.monotonic()
    with tempfile.TemporaryDirectory(prefix="rankrun-soak.") as folder, ThreadPoolExecutor(options.parallel) as pool:
        # A copy, so that a build in the meantime changes nothing.
        shutil.copy(options.binary, f"{folder}/rankrun")
        for name, compiler in COMPILERS.items():
            subprocess.run(
                [*compiler, "-g", "-O1", "-o", f"{folder}/{name}", TESTS / "programs/soak_rank.c"], check=True
            )
        count = min(options.parallel, len(waiting))
        workers = [pool.submit(work, waiting, Path(folder), options) for _ in range(count)]
        try:
            results = [result for worker in workers for result in worker.result()]
        finally:
            waiting.clear()
    return summarise(results, time.monotonic() - began)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("seeds", nargs="*", type=int, metavar="SEED", help="replay these jobs, and show their stderr")
    parser.add_argument("--jobs", type=int, default=len(FAULTS), help="how many jobs (%(default)s, each fault once)")
    parser.add_argument("--first", type=int, default=0, metavar="SEED", help="the seed to count from (0)")
    parser.add_argument("--parallel", type=int, default=8, help="jobs side by side, each on its own cluster (8)")
    parser.add_argument("--fault", action="append", choices=FAULTS, metavar="NAME", help=f"only: {', '.join(FAULTS)}")
    parser.add_argument("--transport", action="append", choices=TRANSPORTS, help="only over this transport")
    parser.add_argument("--timeout", type=float, default=2, metavar="SECS", help="the silence that ends a job (2)")
    parser.add_argument("--binary", type=Path, help="the rankrun to try (default: build a debug binary)")
    options = parser.parse_args()
    if min(options.jobs, options.parallel, options.timeout) <= 0:
        parser.error("--jobs, --parallel and --timeout must be more than 0")
    options.fault, options.transport = options.fault or list(FAULTS), options.transport or list(TRANSPORTS)
    if not any(set(FAULTS[name].transports) & set(options.transport) for name in options.fault):
        parser.error("those faults do not happen over those transports")
    return options


def choose(options: argparse.Namespace) -> list[Scenario]:
    every = map(Scenario, itertools.count(options.first))
    wanted = (each for each in every if each.name in options.fault and each.shape.transport in options.transport)
    return list(map(Scenario, options.seeds) if options.seeds else itertools.islice(wanted, options.jobs))


def work(waiting: deque[Scenario], programs: Path, options: argparse.Namespace) -> list[tuple[Scenario, str]]:
    results: list[tuple[Scenario, str]] = []
    binary = programs / "rankrun"
    bed = Testbed(binary)
    try:
        # The queue is shared, and empty only when taking from it fails.
        while scenario := take(waiting):
            began, verdict, details = time.monotonic(), "skipped", ""
            try:
                if scenario.can_run(bed):
                    verdict, details = "clean", scenario.run(bed, programs, options.timeout)
            except Wrong as wrong:
                verdict, details = "FAILED", str(wrong)
            details = textwrap.indent(details.rstrip() + "\n", "    ") if options.seeds or verdict == "FAILED" else ""
            print(f"{verdict:8}{time.monotonic() - began:5.1f} s  {scenario}\n{details}", end="", flush=True)
            results.append((scenario, verdict))
            if verdict == "FAILED":
                bed.close()
                bed = Testbed(binary)
    finally:
        bed.close()
    return results


def take(waiting: deque[Scenario]) -> Scenario | None:
    with suppress(IndexError):
        return waiting.popleft()
    return None


def summarise(results: list[tuple[Scenario, str]], seconds: float) -> int:
    clean = Counter(scenario.shape.transport for scenario, verdict in results if verdict == "clean")
    failed = sorted(scenario.seed for scenario, verdict in results if verdict == "FAILED")
    skipped = sum(verdict == "skipped" for _, verdict in results)
    by_transport = ", ".join(f"{name} {clean[name]}" for name in TRANSPORTS)
    print(f"\n{sum(clean.values())} of {len(results)} jobs clean in {seconds:.0f} s: {by_transport}")
    if skipped:
        print(f"{skipped} skipped: cables, disks and firewalls need root and nftables")
    if failed:
        print(f"{len(failed)} FAILED; replay with: tests/soak/run {' '.join(map(str, failed))}")
    return 1 if failed or (skipped and "CI" in os.environ) else 0


if __name__ == "__main__":
    sys.exit(main())

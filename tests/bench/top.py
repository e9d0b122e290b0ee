"""The rows for `rankrun top`: what watching costs a job, and how near its figures are to the truth."""

from __future__ import annotations

import json
import os
import pty
import re
import statistics
import subprocess
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from fcntl import ioctl
from struct import pack
from termios import TIOCSWINSZ
from typing import Any

import lammps
from measure import TIME_LIMIT, Failed, verdict
from real_programs import MPICH_4_0, OPEN_MPI_4, contenders
from tools import Tools


def start(words: Sequence[str], ready: str = "is ready") -> subprocess.Popen[str]:
    job = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)
    if not any(ready in line for line in job.stdout or ()):
        raise Failed(f"{' '.join(words)} did not start")
    return job


def look(tools: Tools, job: subprocess.Popen[str], seconds: int) -> dict[str, Any]:
    words = [str(tools.binary), "top", str(job.pid), "--json", "--seconds", str(seconds)]
    return dict(json.loads(subprocess.check_output(words)))


def measured(job: subprocess.Popen[str]) -> list[tuple[float, float]]:
    """By rank, the seconds that uneven.c ran for and the percentage of them in MPI, by its own clock."""
    output, _ = job.communicate(timeout=TIME_LIMIT)
    found = sorted(re.findall(r"rank (\d+) ran for ([\d.]+) s, ([\d.]+)%", output))
    if job.returncode != 0 or not found:
        raise Failed(f"status {job.returncode}\n{output}")
    return [(float(seconds), float(percent)) for _, seconds, percent in found]


@contextmanager
def watching(tools: Tools, job: subprocess.Popen[str]) -> Iterator[None]:
    """Runs the live view on a terminal until the job ends."""
    ours, theirs = pty.openpty()
    ioctl(theirs, TIOCSWINSZ, pack("4H", 40, 120, 0, 0))
    words, env = [str(tools.binary), "top", str(job.pid)], {**os.environ, "TERM": "xterm"}
    viewer = subprocess.Popen(words, stdin=theirs, stdout=theirs, stderr=theirs, env=env, start_new_session=True)
    os.close(theirs)
    shown = bytearray()

    def read() -> None:
        with suppress(OSError):
            while piece := os.read(ours, 1 << 16):
                shown.extend(piece)

    reader = threading.Thread(target=read)
    reader.start()
    yield
    viewer.wait(TIME_LIMIT)
    reader.join()
    os.close(ours)
    if b"last seen" not in shown:
        raise Failed(f"the view got no samples:\n{shown[-500:].decode(errors='replace')}")


def top_overhead(tools: Tools, repeats: int | None) -> bool:
    """rankrun top on 2 ranks that fill 2 CPUs and meet every 20,000 additions"""
    program = [tools.build("uneven", MPICH_4_0.mpicc), "100000", "20", "0", "1", "0", "0"]
    words = contenders(tools, MPICH_4_0, 2, program, "")[0].words
    times: dict[bool, list[float]] = {False: [], True: []}
    for turn in range(2 * (repeats or 7)):
        is_watched, job = turn % 4 in (1, 2), start(words)
        with watching(tools, job) if is_watched else nullcontext():
            times[is_watched].append(measured(job)[0][0])
    for name, own in zip(("alone", "watched"), times.values()):
        print(f"  {name:<16}{statistics.median(own):10.3f} s    ({min(own):.3f} to {max(own):.3f})")
    slowdown = 100 * (statistics.median(times[True]) / statistics.median(times[False]) - 1)
    return verdict(f"{slowdown:.1f}% slower", "under 2%", slowdown < 2)


def top_accuracy(tools: Tools, repeats: int | None) -> bool:
    """rankrun top for 20 s on 2 hosts, where rank 1 has 6 times the work, 500 MB and a leak, beside its own clock"""
    held = True
    for library in (MPICH_4_0, OPEN_MPI_4) * (repeats or 1):
        program = [tools.build("uneven", library.mpicc), "0", "3000", "1", "6", "500", "10"]
        words = tools.rankrun("-hosts", ",".join(tools.hosts(2)), "-n", "2", *program).words
        steps = words.index(program[0]) + 1
        words[steps] = "20"
        words[steps] = str(round(20 * 26 / measured(start(words))[0][0]))
        job = start(words)
        seen = look(tools, job, 20)
        truth, ranks = [percent for _, percent in measured(job)], seen["ranks"]
        print(f"  {library.name}: {seen['verdict']['text']}")
        figures = [rank["mpi_percent"] or 0 for rank in ranks]
        error = max(abs(figure - true) for figure, true in zip(figures, truth))
        megabytes = (ranks[1]["resident_bytes"] - ranks[0]["resident_bytes"]) / 2**20
        held &= seen["verdict"]["ranks"] == [{"world": 0, "rank": 1}]
        held &= verdict(
            f"{figures}% in MPI by {ranks[0]['samples']} samples, {truth}% in truth", "within 5", error <= 5
        )
        held &= verdict(f"rank 1 is {megabytes:.0f} MB larger", "within 5% of 700", abs(megabytes - 700) <= 35)
        growth = (ranks[1]["growth_bytes_per_second"] or 0) / 2**20
        held &= verdict(f"it grows by {growth:.2f} MB a second", "within 5% of 10", abs(growth - 10) <= 0.5)
    return held


def top_lammps(tools: Tools, repeats: int | None) -> bool:
    """rankrun top for 20 s on LAMMPS on 2 hosts, with most atoms on rank 0, beside LAMMPS's own table of times"""

    def run(steps: int) -> subprocess.Popen[str]:
        words = ["--pty", "-hosts", ",".join(tools.hosts(2)), "-n", "2", *lammps.words(steps, filled=0.6)]
        return start(tools.rankrun(*words).words, "Setting up")

    def times(job: subprocess.Popen[str]) -> tuple[float, float]:
        """The seconds of the whole loop, and the most that one rank spent on communication."""
        output, _ = job.communicate(timeout=TIME_LIMIT)
        found = re.search(r"Loop time of ([\d.]+).*\nComm +\|[^|]*\|[^|]*\| *([\d.]+)", output, re.DOTALL)
        if job.returncode != 0 or found is None:
            raise Failed(f"status {job.returncode}\n{output}")
        return float(found[1]), float(found[2])

    job = run(round(500 * 26 / times(run(500))[0]))
    seen = look(tools, job, 20)
    loop, communication = times(job)
    print(f"  {seen['verdict']['text']}")
    figure, truth = seen["ranks"][1]["mpi_percent"] or 0, 100 * communication / loop
    is_named: bool = seen["verdict"]["ranks"] == [{"world": 0, "rank": 0}]
    return is_named & verdict(f"{figure}% in MPI, {truth:.1f}% by LAMMPS", "within 5", abs(figure - truth) <= 5)


ROWS = [top_overhead, top_accuracy, top_lammps]

"""The benchmark's rows. Each prints its figures and returns whether its targets hold."""

from __future__ import annotations

import os
import shlex
import signal
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Optional

import check
import editor
import real_programs
import summary
import top
from measure import Command, Failed, Peaks, ending_late, medians, peaks, verdict
from tools import Tools, conda, need

Row = Callable[[Tools, Optional[int]], bool]

HOSTS = 16
MEMORY_LIMIT = 32
# Without the hardware scan, and with the quickest transport to set up, many ranks start on few cores.
SMALL_MACHINE = {"HWLOC_COMPONENTS": "-pci,-linux:pci,-linux:io,-x86", "FI_PROVIDER": "tcp"}


def race(ours: Command, rivals: Sequence[Command], target: float, repeats: int, floor: Command | None = None) -> bool:
    """Holds `ours` against the fastest of the rivals."""
    own, *others = medians([ours, *rivals, *([floor] if floor else [])], repeats)
    best, name = min(zip(others, (rival.name for rival in rivals)))
    above = f", {own / others[-1]:.2f} times the floor" if floor else ""
    return verdict(f"{best / own:.2f} times as fast as {name}{above}", f"{target:g}", best / own >= target)


def race_hydra(tools: Tools, args: Sequence[str], target: float, repeats: int, floor: Command | None = None) -> bool:
    return race(tools.rankrun(*args), tools.hydras(*args), target, repeats, floor)


def small(tools: Tools, *args: str) -> bool:
    found = peaks(tools.rankrun(*args), tools.binary)
    return verdict(str(found), f"under {MEMORY_LIMIT} MB", max(found.launcher, found.proxy) < MEMORY_LIMIT)


def check_lines(ours: Command, ranks: int, count: int) -> None:
    """Each line ends in its number, so one that is cut, joined or lost changes the count of lines or their sum."""
    add_up = "awk '{ sum += $NF } END { printf \"%d lines, sum %.0f\", NR, sum }'"
    expected = f"{ranks * count} lines, sum {ranks * count * (count + 1) // 2}"
    Command("check", ["sh", "-c", f"{shlex.join(ours.words)} | {add_up}"], prints=expected).run()


def one(tools: Tools, repeats: int | None) -> bool:
    """-n 1 true"""
    return race_hydra(tools, ["-n", "1", "true"], 1.4, repeats or 301, tools.floor("spawn_floor", "1", need("true")))


def many(tools: Tools, repeats: int | None) -> bool:
    """-n 512 true"""
    return race_hydra(tools, ["-n", "512", "true"], 2, repeats or 9, tools.floor("spawn_floor", "512", need("true")))


def exchange(tools: Tools, repeats: int | None) -> bool:
    """-n 256 pmi_exchange"""
    args = ["-n", "256", tools.build("pmi_exchange")]
    return race_hydra(tools, args, 1.4, repeats or 15, tools.floor("echo_floor", "256")) & small(tools, *args)


def output(tools: Tools, repeats: int | None) -> bool:
    """-n 4 seq 5000000, with whole lines"""
    args = ["-n", "4", "seq", "5000000"]
    check_lines(tools.rankrun(*args), 4, 5_000_000)
    floor = tools.floor("spawn_floor", "4", need("seq"), "5000000")
    return race_hydra(tools, args, 1, repeats or 41, floor) & small(tools, *args)


def bulk(tools: Tools, repeats: int | None) -> bool:
    """-n 4 cat of 160 MB of text each, with whole lines"""
    text, count = Path(os.environ["CLUSTER"]) / "text", 2_000_000
    with text.open("w") as file:
        file.writelines(
            f"{'residual 1.2345678e-08 energy -1234.5678 at step':<71} {n:7}\n" for n in range(1, count + 1)
        )
    args = ["-n", "4", "cat", str(text)]
    try:
        check_lines(tools.rankrun(*args), 4, count)
        floor = tools.floor("spawn_floor", "4", need("cat"), str(text))
        return race_hydra(tools, args, 1.3, repeats or 21, floor) & small(tools, *args)
    finally:
        text.unlink()


def labelled(tools: Tools, repeats: int | None) -> bool:
    """-l -n 4 seq 500000"""
    args = ["-l", "-n", "4", "seq", "500000"]
    check_lines(tools.rankrun(*args), 4, 500_000)
    return race_hydra(tools, args, 20, repeats or 3, tools.floor("spawn_floor", "4", need("seq"), "500000"))


def memory(tools: Tools, _: int | None) -> bool:
    """-l -n 512 seq 100000, for its memory"""
    return small(tools, "-l", "-n", "512", "sh", "-c", "seq 100000; sleep 1")


def failure(tools: Tools, repeats: int | None) -> bool:
    """-n 1 false, with its record and under --no-history; for comparison only"""

    def failing(command: Command, name: str) -> Command:
        return Command(name, ["sh", "-c", f"! {shlex.join(command.words)}"])

    ours = [failing(tools.rankrun("false"), "rankrun"), failing(tools.rankrun("--no-history", "false"), "no history")]
    kept, unkept, *_ = medians(ours + [failing(hydra, hydra.name) for hydra in tools.hydras("false")], repeats or 301)
    print(f"  the record takes {kept - unkept:.1f} ms")
    return True


def ssh1(tools: Tools, repeats: int | None) -> bool:
    """true on 1 host over SSH"""
    return race_hydra(tools, ["-hosts", *tools.hosts(1), "-n", "1", "true"], 3, repeats or 7)


def ssh_output(tools: Tools, repeats: int | None) -> bool:
    """-n 4 seq 5000000 on 1 host over SSH, for comparison only: Hydra's output is not encrypted"""
    args = ["-hosts", *tools.hosts(1), "-n", "4", "seq", "5000000"]
    own, *others = medians([tools.rankrun(*args), *tools.hydras(*args)], repeats or 7)
    print(f"  {min(others) / own:.2f} times as fast as the faster Hydra")
    return True


def everywhere(tools: Tools) -> list[str]:
    return ["-hosts", ",".join(tools.hosts(HOSTS)), "-n", str(HOSTS), "true"]


def ssh16(tools: Tools, repeats: int | None) -> bool:
    """true on 16 hosts over SSH"""
    return race_hydra(tools, everywhere(tools), 3, repeats or 3)


def daemons(tools: Tools, repeats: int | None) -> bool:
    """true on 16 hosts with warm daemons, beside Hydra over SSH"""
    args = everywhere(tools)
    tools.rankrun("daemon", "start", *args[:2]).run()
    try:
        return race(tools.rankrun("-launcher", "quic", *args), tools.hydras(*args), 35, repeats or 3)
    finally:
        tools.rankrun("daemon", "stop", *args[:2]).run()


def race_mpirun(tools: Tools, mpicc: str, mpirun: str, repeats: int) -> float:
    args = ["--host", ",".join(tools.hosts(4)), "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    args += ["-n", "4", tools.build("hello", mpicc)]
    prints = "of 4, 1 on this node"
    both = [tools.rankrun(*args, prints=prints), Command("mpirun", [need(mpirun), *args], prints)]
    # The hosts share their cores, which neither launcher can know.
    both[0].env = both[1].env = {"OMPI_MCA_mpi_yield_when_idle": "1"}
    own, other = medians(both, repeats)
    return other / own


def openmpi_hosts(tools: Tools, repeats: int | None) -> bool:
    """an Open MPI program on 4 hosts over SSH, beside its own mpirun: 4.1 for comparison, and then 5"""
    print(f"  {race_mpirun(tools, 'mpicc.openmpi', 'mpirun.openmpi', repeats or 5):.2f} times as fast as mpirun")
    ratio = race_mpirun(tools, conda("openmpi-5", "mpicc"), conda("openmpi-5", "mpirun"), repeats or 5)
    return verdict(f"{ratio:.2f} times as fast as mpirun", "1.5", ratio >= 1.5)


@dataclass
class Job:
    launcher: subprocess.Popen[str]
    ranks: int

    def lines(self) -> list[str]:
        """The next line of each rank."""
        assert self.launcher.stdout is not None
        with ending_late() as watched:
            watched.append(self.launcher.pid)
            lines = [self.launcher.stdout.readline() for _ in range(self.ranks)]
        if not all(lines):
            raise Failed("the job to look into has ended")
        return lines

    def longest_tick(self) -> float:
        """In milliseconds, over all ranks, since the last call."""
        self.launcher.send_signal(signal.SIGUSR2)
        return 1000 * max(map(float, self.lines()))


@contextmanager
def ticking(tools: Tools, ranks: int) -> Iterator[tuple[Job, dict[int, int]]]:
    """A running MPI job on 4 hosts, and the process id of each rank."""
    program = tools.build("ticking", conda("mpich-3.4.3", "mpicc"))
    words = tools.rankrun("-hosts", ",".join(tools.hosts(4)), "-n", str(ranks), program).words
    env = {**os.environ, **SMALL_MACHINE}
    with subprocess.Popen(words, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True) as launcher:
        try:
            job = Job(launcher, ranks)
            yield job, {int(rank): int(pid) for rank, pid in map(str.split, job.lines())}
        finally:
            launcher.kill()


def stacks(tools: Tools, repeats: int | None) -> bool:
    """rankrun stacks on 64 ranks over 4 hosts, beside gdb -batch -ex bt on each rank"""
    gdb = need("gdb")
    with ticking(tools, 64) as (job, pids):
        job.longest_tick()
        # No warm-up: the first look, which reads the symbols, is the one that a user waits for.
        ours = tools.rankrun("stacks", str(job.launcher.pid), prints="tick_for_ever")
        first = ours.run()
        print(f"  {'rankrun, first':<16}{first:10.1f} ms")
        medians([ours], repeats or 3, warm=False)
        pause, found = job.longest_tick(), Peaks()
        found.sample(tools.binary)
        # gdb gets every core, and needs no login.
        each = ["xargs", "-n1", f"-P{len(os.sched_getaffinity(0))}", gdb, "-batch", "-ex", "bt", "-p"]
        (theirs,) = medians([Command("gdb", each, "tick_for_ever", " ".join(map(str, pids.values())))], 1, warm=False)
    return (
        verdict(f"the first look is {theirs / first:.1f} times as fast as gdb", "10", theirs / first >= 10)
        & verdict(f"longest pause of a rank, with its own 5 ms sleep: {pause:.1f} ms", "under 20 ms", pause < 20)
        & verdict(str(found), "proxy under 100 MB", found.proxy < 100)
    )


def attach(tools: Tools, repeats: int | None) -> bool:
    """rankrun debug on one remote rank, printing a variable, beside ssh HOST gdb -batch -p PID"""
    gdb = need("gdb")
    with ticking(tools, 16) as (job, pids):

        def debug(name: str, ranks: str, stdin: str = "print answer\n") -> Command:
            words = tools.rankrun("debug", str(job.launcher.pid), "--ranks", ranks).words
            return Command(name, words, prints="4711" if stdin else "", stdin=stdin)

        by_hand = ["ssh", *tools.hosts(1), f"{gdb} -batch -p {pids[0]} -ex 'print answer'"]
        ours, theirs = medians([debug("rankrun", "0"), Command("ssh and gdb", by_hand, "4711")], repeats or 3)
        held = verdict(f"{ours / theirs:.2f} times as long as ssh and gdb", "at most 1.3", ours / theirs <= 1.3)
        print("  on 16 ranks, to the first prompt and to the first answer, with detaching:")
        medians([debug("prompt", "all", ""), debug("answer", "all")], 1, warm=False)
    return held


ALL = [one, many, exchange, output, bulk, labelled, memory, failure, ssh1, ssh_output, ssh16, daemons]
ALL += [*real_programs.ROWS, openmpi_hosts, stacks, attach]
ALL += [*check.ROWS, *summary.ROWS, *top.ROWS]
ALL += editor.ROWS
ROWS: dict[str, Row] = {row.__name__: row for row in ALL}

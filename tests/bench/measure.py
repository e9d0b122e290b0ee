"""Timing whole commands, with their output read from a pipe, and watching rankrun's memory."""

from __future__ import annotations

import os
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

TIME_LIMIT = 300
BUFFER = bytearray(1 << 20)


class Unavailable(Exception):
    """A row cannot run on this machine."""


class Failed(Exception):
    """A command did not do its work, so its time means nothing."""


@dataclass
class Command:
    name: str
    words: list[str]
    prints: str = ""
    """Text that the end of its output must hold."""
    stdin: str = ""
    env: dict[str, str] = field(default_factory=dict)

    def run(self) -> float:
        """Returns milliseconds."""
        env = {**os.environb, **{os.fsencode(name): os.fsencode(value) for name, value in self.env.items()}}
        with tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as stderr, ending_late() as watched:
            os.pwrite(stdin.fileno(), self.stdin.encode(), 0)
            read, write = os.pipe()
            streams = [(os.POSIX_SPAWN_DUP2, fd, to) for to, fd in enumerate([stdin.fileno(), write, stderr.fileno()])]
            tail = b""
            start = time.perf_counter()
            watched.append(os.posix_spawnp(self.words[0], self.words, env, file_actions=streams))
            os.close(write)
            while count := os.readv(read, [BUFFER]):
                if self.prints:
                    tail = (tail + BUFFER[:count])[-65536:]
            _, status = os.waitpid(watched[0], 0)
            elapsed = time.perf_counter() - start
            os.close(read)
            if status != 0 or self.prints.encode() not in tail:
                said = (tail + os.pread(stderr.fileno(), 2000, 0)).decode(errors="replace")
                raise Failed(f"{' '.join(self.words)}: status {os.waitstatus_to_exitcode(status)}\n{said}")
        return elapsed * 1000


@contextmanager
def ending_late() -> Iterator[list[int]]:
    """Kills the processes that are put in the list, should the block take too long."""
    pids: list[int] = []
    timer = threading.Timer(TIME_LIMIT, lambda: subprocess.run(["kill", "-9", *map(str, pids)], check=False))
    timer.start()
    try:
        yield pids
    finally:
        timer.cancel()


def medians(commands: Sequence[Command], repeats: int, warm: bool = True) -> list[float]:
    """Takes turns, starting each round with another command, so that a slow minute falls on all alike."""
    if warm:
        for command in commands:
            command.run()
    times: list[list[float]] = [[] for _ in commands]
    for turn in range(repeats * len(commands)):
        index = (turn + turn // len(commands)) % len(commands)
        times[index].append(commands[index].run())
    for command, own in zip(commands, times):
        print(f"  {command.name:<16}{statistics.median(own):10.1f} ms   ({min(own):.1f} to {max(own):.1f})", flush=True)
    return [statistics.median(own) for own in times]


def verdict(figure: str, target: str, held: bool) -> bool:
    print(f"  {figure}; target {target}: {'holds' if held else 'MISSED'}", flush=True)
    return held


@dataclass
class Peaks:
    """Megabytes resident, of the largest process in each role."""

    launcher: float = 0
    proxy: float = 0

    def __str__(self) -> str:
        return f"peak memory: launcher {self.launcher:.1f} MB, proxy {self.proxy:.1f} MB"

    def sample(self, binary: Path) -> None:
        mark = f"CLUSTER={os.environ['CLUSTER']}\0".encode()
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError, KeyError):
                if os.readlink(process / "exe") != str(binary) or mark not in (process / "environ").read_bytes():
                    continue
                status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
                peak = int(status["VmHWM"].split()[0]) / 1024
                if int(status["PPid"]) == os.getpid():
                    self.launcher = max(self.launcher, peak)
                else:
                    self.proxy = max(self.proxy, peak)


def peaks(command: Command, binary: Path) -> Peaks:
    """An untimed run. The kernel keeps each process's peak, so only growth after the last look is missed."""
    found, done = Peaks(), threading.Event()

    def watch() -> None:
        while not done.wait(0.002):
            found.sample(binary)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        command.run()
    finally:
        done.set()
        watcher.join()
    return found

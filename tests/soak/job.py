"""One real job: its shape, starting it, reading its output, and finding its processes."""

from __future__ import annotations

import os
import random
import select
import shlex
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, TypeVar

from testbed import HOSTS, Process, Testbed, Wrong, all_pids, until

TRANSPORTS = {
    "local": ["-launcher", "fork"],
    "ssh": [],
    "command": ["-launcher-exec", "ssh"],
    "quic": ["-launcher", "quic"],
    # The same, with UDP blocked.
    "tcp": ["-launcher", "quic"],
    "callback": ["-launcher", "manual"],
}
ROUNDS = 20
# A real MPI library takes long to start, so such jobs are few and small.
MPI_SHARE = 0.15
LIBRARIES = ["mpich_rank", "mpich_rank", "open_mpi_rank"]
# Each of these puts more of our library into the ranks, and an MPI job has each half of the time.
IN_RANK_OPTIONS = ["--yield", "--check", "--summary"]
# Its scan of the machine's devices would take longer than the job.
MPI_OPTIONS = ["-genv", "HWLOC_COMPONENTS", "-pci,-linux:pci,-linux:io,-x86", "-genv", "FI_PROVIDER", "tcp"]
# The longest wait for anything that should happen promptly. Only a job that fails pays it.
LIMIT = 30.0
T = TypeVar("T")


@dataclass
class Shape:
    transport: str
    hosts: list[int]
    per_host: int
    fanout: int
    lines: int
    staged: bool
    labelled: bool
    program: str = "pmi_rank"
    in_rank: list[str] = field(default_factory=list)

    @staticmethod
    def draw(chance: random.Random, transport: str, needs: Sequence[str] | None) -> Shape:
        """With `needs`, the job uses MPI and has at least those options."""
        # Where it can, the launcher's own host takes part in some jobs.
        first = chance.choice([1] if transport in ("local", "callback") else [0, 1, 1])
        shape = Shape(
            transport,
            hosts=list(range(first, chance.randint(2, HOSTS) + 1)),
            per_host=chance.randint(1, 3),
            fanout=chance.choice([1, 2, 32]),
            lines=chance.choice([200, 2000]),
            staged=chance.random() < 0.4,
            labelled=chance.random() < 0.5,
        )
        if needs is not None or chance.random() < MPI_SHARE:
            shape.program, shape.hosts = chance.choice(LIBRARIES), shape.hosts[:2]
            shape.in_rank = [option for option in IN_RANK_OPTIONS if chance.random() < 0.5 or option in (needs or [])]
        return shape

    @property
    def mpi(self) -> bool:
        return self.program != "pmi_rank"

    @property
    def size(self) -> int:
        return len(self.hosts) * self.per_host

    def output_of(self, rank: int) -> list[bytes]:
        label = f"[{rank}] " if self.labelled else ""
        return [f"{label}{rank} {line:0{line * 37 % 150}}".encode() for line in range(self.lines + 1)]

    def __str__(self) -> str:
        extras = ", staged" * self.staged + ", labelled" * self.labelled
        extras += f", {' '.join([self.program, *self.in_rank])}" * self.mpi
        return f"hosts {self.hosts[0]}-{self.hosts[-1]} with {self.per_host} ranks, fan-out {self.fanout}{extras}"


class Job:
    """The ranks print, and then wait for `release`, so that a fault always finds them running."""

    def __init__(self, bed: Testbed, shape: Shape, programs: Path, cleanup: ExitStack) -> None:
        self.bed, self.shape, self.programs, self.cleanup = bed, shape, programs, cleanup
        self.wrapper: list[str] = []
        """The words in front of the program."""
        self.is_correct = True
        """Whether the program uses MPI as it should, so that any finding of `--check` is a false alarm."""
        self.may_lose_lines = False
        """Whether the fault can keep the program's debug information from being read."""
        self.gate = bed.root / "gate"
        self.before = all_pids()
        self.stdout, self.stderr = bytearray(), bytearray()
        self.reading, self.hung_up = threading.Event(), threading.Event()
        self.printed = 0
        self.readers: list[threading.Thread] = []
        self.proxies: list[subprocess.Popen[bytes]] = []

    @property
    def program(self) -> str:
        return str(self.programs / self.shape.program)

    def options(self) -> list[str]:
        bed, shape = self.bed, self.shape
        words = [*TRANSPORTS[shape.transport], "-hosts", ",".join(bed.names[host] for host in shape.hosts)]
        words += ["-ppn", str(shape.per_host), "-n", str(shape.size), "--fanout", str(shape.fanout), *shape.in_rank]
        words += ["--stage", self.program] * shape.staged + ["-l"] * shape.labelled + MPI_OPTIONS * shape.mpi
        return words + ["-iface", "lo"] * (shape.transport == "callback" and not bed.has_namespaces)

    def program_words(self) -> list[str]:
        return [*self.wrapper, self.program, str(self.gate), str(self.shape.lines), str(ROUNDS)]

    def start(self, *options: str) -> None:
        self.gate.unlink(missing_ok=True)
        words = [self.bed.binary, *self.options(), *options, *self.program_words()]
        self.launcher = self.spawn(0, words, subprocess.PIPE)
        # A job that fails by itself may be over before we look.
        found = until("the launcher", lambda: self.find_launcher() or self.has_ended(), LIMIT)
        self.seen_launcher = found if isinstance(found, Process) else None
        self.began = time.monotonic()
        self.reading.set()
        self.cleanup.callback(self.reading.set)
        for read, pipe in [(self.read_stdout, self.launcher.stdout), (self.read_stderr, self.launcher.stderr)]:
            self.readers.append(threading.Thread(target=read, args=[pipe], daemon=True))
            self.readers[-1].start()

    @property
    def process(self) -> Process:
        if self.seen_launcher is None:
            raise Wrong(f"the job ended with status {self.launcher.returncode} before the launcher was seen")
        return self.seen_launcher

    def release(self) -> None:
        self.gate.touch()

    def has_ended(self) -> bool:
        return self.launcher.poll() is not None

    def finish(self) -> int:
        """The launcher's status; minus the signal, if one killed it."""
        until("the launcher to end", self.has_ended, LIMIT)
        self.reading.set()
        until("its output to close", lambda: not any(reader.is_alive() for reader in self.readers), LIMIT)
        return self.launcher.returncode

    def wait(self, what: str, find: Callable[[], T | None]) -> T:
        """As `until`, but the job must not end first."""

        def find_while_running() -> T | None:
            ended, found = self.has_ended(), find()
            if ended and not found:
                raise Wrong(f"the job ended with status {self.launcher.returncode} before {what}")
            return found

        return until(what, find_while_running, LIMIT)

    def said(self) -> str:
        return self.stderr.decode(errors="replace")

    def processes(self) -> list[Process]:
        new = [each for each in self.bed.processes(all_pids() - self.before) if each.words[2:3] != ("from-daemon",)]
        # A daemon starts its proxy before the job.
        return new + (self.bed.daemon_proxies()[0] if self.shape.transport in ("quic", "tcp") else [])

    def logins(self, host: int) -> list[Process]:
        return [login for login in self.bed.logins(host) if login.pid not in self.before]

    def ranks(self) -> list[Process]:
        """With their children."""
        return [process for process in self.processes() if process.name == self.shape.program]

    def rank(self, rank: int) -> Process | None:
        return eldest([process for process in self.ranks() if process.has(f"PMI_RANK={rank}")])

    def proxy(self, host: int) -> Process | None:
        if self.shape.transport == "local":
            # All are on one host, and can be told apart only by their ranks.
            rank = self.rank(self.shape.hosts.index(host) * self.shape.per_host)
            return rank and Process.of(rank.parent)
        ours = [process for process in self.processes() if process.words[1:2] == ("--rankrun-proxy",)]
        ours = [process for process in ours if self.bed.is_on(process, host)]
        keeper = eldest(ours)
        return next((process for process in ours if keeper and process.parent == keeper.pid), None)

    def keeper(self, host: int) -> Process | None:
        proxy = self.proxy(host)
        return proxy and Process.of(proxy.parent)

    def ssh_client(self, host: int) -> Process | None:
        clients = [process for process in self.processes() if process.name == "ssh"]
        return next((client for client in clients if self.bed.names[host] in client.words), None)

    def find_launcher(self) -> Process | None:
        found = Process.of(self.launcher.pid)
        return found if found and found.words[0] == self.bed.binary else None

    def spawn(
        self, host: int, words: list[str], output: int, stdin: int = subprocess.DEVNULL
    ) -> subprocess.Popen[bytes]:
        child = subprocess.Popen(
            self.bed.command(host, *words),
            cwd=self.bed.work,
            # Marked from birth, or it would not count as the job's until it had entered its host.
            env={**os.environ, "CLUSTER": str(self.bed.root)},
            stdin=stdin,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        self.cleanup.callback(child.wait)
        self.cleanup.callback(child.kill)
        return child

    def read_stdout(self, pipe: IO[bytes]) -> None:
        with pipe:
            if self.shape.transport == "callback":
                self.start_proxies(pipe.fileno())
            while self.reading.wait() and not self.hung_up.is_set():
                if not select.select([pipe], [], [], 0.02)[0]:
                    continue
                if not (data := os.read(pipe.fileno(), 1 << 16)):
                    return
                if not self.stdout:
                    self.bed.start_seconds[self.shape.transport] = min(time.monotonic() - self.began, 1)
                self.stdout += data
                self.printed += data.count(b"\n")

    def start_proxies(self, descriptor: int) -> None:
        """Does the user's part under `-launcher manual`. No rank prints before it is done."""
        text = b""
        while not text.endswith(b"HYDRA_LAUNCH_END\n"):
            if not (data := os.read(descriptor, 1 << 16)):
                return
            text += data
        for host, line in zip(self.shape.hosts, text.decode().splitlines()):
            self.proxies.append(self.spawn(host, shlex.split(line)[1:], subprocess.DEVNULL))

    def read_stderr(self, pipe: IO[bytes]) -> None:
        with pipe:
            while data := os.read(pipe.fileno(), 1 << 16):
                self.stderr += data


def eldest(processes: list[Process]) -> Process | None:
    pids = {process.pid for process in processes}
    return next((process for process in processes if process.parent not in pids), None)

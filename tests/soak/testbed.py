"""A cluster of tests/cluster, with what the soak needs to see of it: its processes, files and daemons."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

TESTS = Path(__file__).resolve().parents[1]
CLUSTER = str(TESTS / "cluster")
HOSTS = 4
T = TypeVar("T")


class Wrong(Exception):
    """The job did not behave."""


def until(what: str, find: Callable[[], T | None], limit: float) -> T:
    """Returns the first true value of `find`."""
    deadline, pause = time.monotonic() + limit, 0.002
    while not (found := find()):
        if time.monotonic() > deadline:
            raise Wrong(f"waited {limit:g} s for {what}")
        time.sleep(pause)
        pause = min(pause * 1.2, 0.1)
    return found


@dataclass(frozen=True)
class Process:
    pid: int
    parent: int
    name: str
    state: str
    born: str
    words: tuple[str, ...]

    @staticmethod
    def of(pid: int) -> Process | None:
        """`None` once it has ended."""
        with suppress(OSError):
            name, _, rest = Path(f"/proc/{pid}/stat").read_text().partition(" (")[2].rpartition(") ")
            fields, words = rest.split(), Path(f"/proc/{pid}/cmdline").read_text(errors="replace").split("\0")
            if fields and fields[0] not in "ZX":
                return Process(pid, int(fields[1]), name, fields[0], fields[19], tuple(words))
        return None

    def has(self, variable: str) -> bool:
        with suppress(OSError):
            return os.fsencode(variable) in Path(f"/proc/{self.pid}/environ").read_bytes().split(b"\0")
        return False

    def now(self) -> Process | None:
        """`None` if it has ended, whoever has its id since."""
        found = Process.of(self.pid)
        return found if found and found.born == self.born else None

    def signal(self, number: signal.Signals) -> None:
        if self.now():
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def is_reaped(self) -> bool:
        return not Path(f"/proc/{self.pid}").exists()

    def children(self) -> list[Process]:
        pids: list[str] = []
        with suppress(OSError):
            for thread in Path(f"/proc/{self.pid}/task").iterdir():
                pids += (thread / "children").read_text().split()
        return [child for pid in pids if (child := Process.of(int(pid)))]

    def tracer(self) -> Process | None:
        with suppress(OSError):
            status = Path(f"/proc/{self.pid}/status").read_text()
            return Process.of(int(status.partition("TracerPid:")[2].split()[0]))
        return None

    def files(self) -> set[str]:
        found = set()
        for descriptor in Path(f"/proc/{self.pid}/fd").glob("*"):
            with suppress(OSError):
                found.add(os.readlink(descriptor))
        return found

    def sockets(self) -> set[str]:
        return {name for name in self.files() if name.startswith(("socket:", "pipe:"))}

    def __str__(self) -> str:
        return f"process {self.pid} ({self.state}) {' '.join(self.words)[:100]}"


def all_pids() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdigit()}


class Testbed:
    """Host 0 is the login host."""

    def __init__(self, binary: Path) -> None:
        self.binary = str(binary)
        self.root = Path(tempfile.mkdtemp(prefix="rankrun-test.", dir="/tmp"))
        self.server = subprocess.Popen(
            [CLUSTER, "serve", str(self.root), str(HOSTS)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        assert self.server.stdout
        self.names = self.server.stdout.readline().split()
        if not self.names:
            raise SystemExit("soak: the test cluster did not start; run tests/setup")
        self.has_namespaces = (self.root / "switch").exists()
        self.sshd = [int((self.root / str(host) / "pid").read_text()) for host in range(HOSTS + 1)]
        self.work = self.root / "0/work"
        self.work.mkdir()
        self.daemons: dict[int, Process] = {}
        self.start_seconds: dict[str, float] = {}
        """By transport, how long the last job took to print."""

    def close(self) -> None:
        """Ends every process of the cluster, and removes its files."""
        self.server.communicate()

    def command(self, host: int, *words: str) -> list[str]:
        return [CLUSTER, "on", str(self.root), str(host), *words]

    def run(self, host: int, *words: str) -> str:
        done = subprocess.run(self.command(host, *words), cwd=self.work, stdin=subprocess.DEVNULL, capture_output=True)
        if done.returncode != 0:
            raise Wrong(f"{' '.join(words)}: {done.stderr.decode(errors='replace')}")
        return done.stdout.decode()

    def cable(self, verb: str, host: int) -> None:
        subprocess.run([CLUSTER, verb, str(self.root), str(host)], check=True)

    def warm(self) -> None:
        """Starts the daemons that do not run."""
        missing = [host for host in range(1, HOSTS + 1) if not (host in self.daemons and self.daemons[host].now())]
        for host in missing:
            said = self.run(0, self.binary, "daemon", "start", "-hosts", self.names[host])
            daemon = Process.of(int(said.split()[-1]))
            if daemon is None:
                raise Wrong(f"the daemon of {self.names[host]} ended at once")
            self.daemons[host] = daemon

    def processes(self, pids: Iterable[int]) -> list[Process]:
        """Those that belong to this cluster, but for sshd's."""
        return [found for found in map(Process.of, pids) if found and found.has(f"CLUSTER={self.root}")]

    def daemon_proxies(self) -> tuple[list[Process], list[Process]]:
        """The keepers and proxies that daemons have started: those that serve a job, and those that wait for one."""
        started = [process for process in self.processes(all_pids()) if process.words[2:3] == ("from-daemon",)]
        keepers = {process.pid for process in started}
        # A proxy makes its event loop only when a job comes.
        waiting = [each for each in started if each.parent in keepers and "anon_inode:[eventpoll]" not in each.files()]
        pids = {pid for proxy in waiting for pid in (proxy.pid, proxy.parent)}
        return [each for each in started if each.pid not in pids], [each for each in started if each.pid in pids]

    def is_on(self, process: Process, host: int) -> bool:
        """Not for ranks, which have the launcher's variables."""
        return process.has(f"HOME={self.root}/{host}/home")

    def logins(self, host: int) -> list[Process]:
        """The processes of sshd that serve one connection each."""
        found, parents = [], [self.sshd[host]]
        while parents:
            parent = parents.pop()
            with suppress(OSError):
                children = map(Process.of, map(int, Path(f"/proc/{parent}/task/{parent}/children").read_text().split()))
                servers = [child for child in children if child and child.name.startswith("sshd")]
                found += servers
                parents += [server.pid for server in servers]
        return found

    def files(self) -> set[str]:
        """As each host sees them, which includes the sockets that have a path."""
        found = set()
        for host in range(HOSTS + 1):
            view = f"/proc/{self.sshd[host]}/root" if self.has_namespaces else ""
            folders = [f"{self.root}/{host}/{name}" for name in ("home", "tmp", "run", "work")]
            for folder in folders + (["/dev/shm", "/run"] if self.has_namespaces else []):
                for parent, directories, files in os.walk(view + folder):
                    found |= {f"{parent[len(view) :]}/{name} on host {host}" for name in directories + files}
        return found

    def can_firewall(self) -> bool:
        return self.has_namespaces and shutil.which("nft", path=os.environ["PATH"] + ":/usr/sbin") is not None

"""One run of a fault: its victim, its moment, and the endings that are right."""

from __future__ import annotations

import random
import re
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from signal import SIGINT

from job import LIMIT, Job
from testbed import Process, until

# More than the pipes, the console and the links' credit hold together.
FLOOD_LINES = 100_000


@dataclass(frozen=True)
class Ending:
    status: int
    report: str = ""
    """A pattern that stderr must match."""


SUCCESS = Ending(0)


@dataclass
class Trial:
    job: Job
    chance: random.Random
    phase: str
    """`start` is before the ranks print, `run` while they do, and `end` as they finalize and exit."""
    link_timeout: float
    """Seconds of silence that end a job, where the fault is to last."""
    repairs: ExitStack
    """What undoes a lasting fault."""

    def __post_init__(self) -> None:
        self.fraction = self.chance.random()
        # The first proxy of a local job has the launcher for its keeper.
        self.host = self.chance.choice(self.job.shape.hosts[self.job.shape.transport == "local" :] or [1]) or 1
        self.rank = self.job.shape.hosts.index(self.host) * self.job.shape.per_host
        self.rank += self.chance.randrange(self.job.shape.per_host)
        self.name = self.job.bed.names[self.host]
        self.pause = self.chance.uniform(0.02, 0.6)

    def start(self, *options: str, victims: Callable[[], Sequence[Process | None]] | None = None) -> list[Process]:
        """Starts the job, and returns at the moment for the fault."""
        job, shape = self.job, self.job.shape
        job.start(*options)
        if self.phase == "start":
            time.sleep(self.fraction * job.bed.start_seconds.get(shape.transport, 0.05))
        else:
            lines = shape.size * shape.lines * (self.fraction if self.phase == "run" else 1)
            job.wait("its output", lambda: job.printed >= max(lines, 1))
        found = job.wait("the victim", lambda: [each for each in victims() if each]) if victims else []
        if self.phase == "end":
            job.release()
            time.sleep(self.fraction * 0.02)
        return found

    def victim(self) -> Process:
        return self.job.wait("the victim", lambda: self.job.rank(self.rank))

    def short_link_timeout(self) -> tuple[str, str]:
        return "--link-timeout", str(self.link_timeout)

    def unless_too_late(self, *endings: Ending) -> list[Ending]:
        return [*endings, *[SUCCESS] * (self.phase == "end")]

    def host_is_lost(self) -> list[Ending]:
        """The ranks are still held, so only the fault can end the job."""
        job, name = self.job, re.escape(self.name)
        lost = Ending(255, f"lost {name}:")
        if self.phase != "start":
            return self.unless_too_late(lost)
        # A login has a minute, so we do as a user would who reads which host is slow.
        until("the job to end or name the host", lambda: job.has_ended() or job.printed or self.is_awaited(), LIMIT)
        endings = [lost, Ending(255, f"cannot start on {name}:")]
        if job.printed:
            # A parent that fails to start a proxy hands it back, and the launcher starts another.
            job.release()
            return [*endings, SUCCESS]
        job.process.signal(SIGINT)
        return [*endings, *(ended_by(SIGINT) if self.is_awaited() else [])]

    def is_awaited(self) -> bool:
        return any(self.name in expand(hosts) for hosts in re.findall(r"waiting for (.*)\n", self.job.said()))


def expand(hosts: str) -> list[str]:
    """The names in a list such as `node[1,3-4]`."""
    names = []
    for prefix, ranges in re.findall(r"([^\s,\[]+)(?:\[(.*?)\])?", hosts):
        ends = [part.split("-") for part in ranges.split(",") if part]
        names += [f"{prefix}{n}" for part in ends for n in range(int(part[0]), int(part[-1]) + 1)] or [prefix]
    return names


def ended_by(number: int) -> list[Ending]:
    """Before the ranks run, and after."""
    return [Ending(status, "ended by SIG") for status in (255, number, number + 128)]

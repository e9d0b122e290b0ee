#!/usr/bin/env python3
"""Measures what the simulator's steps cost on this machine, and prints them as its options.

tests/cluster run 16 tests/bench/costs.py target/release/rankrun
"""

from __future__ import annotations

import os
import resource
import sys
from collections.abc import Callable
from pathlib import Path

from measure import Command
from tools import Tools

REPEATS = 15


def main() -> int:
    if len(sys.argv) != 2 or "CLUSTER" not in os.environ:
        print(__doc__, file=sys.stderr)
        return 2
    tools = Tools(Path(sys.argv[1]).resolve())
    hosts, exchange, barriers = tools.hosts(16), tools.build("pmi_exchange"), tools.build("soak_rank")

    def logins(count: int) -> Command:
        return tools.rankrun("-hosts", ",".join(hosts[: 1 + count]), "true")

    costs = {
        # A whole job on one host, so with more than its login.
        "login": least(logins(0), Command.run),
        "login-cpu": each(15, logins, processor_time),
        # A barrier of one remote rank is two messages over SSH, each sent and received.
        "message": each(2000, lambda count: tools.rankrun("-hosts", hosts[0], barriers, "/", "0", str(count))) / 4,
        "rank": each(99, lambda count: tools.rankrun("-n", str(1 + count), "true")),
        "request": each(20000, lambda count: tools.rankrun("-n", "1", exchange, str(count))),
    }
    print(*(f"--{name} {milliseconds * 1000:.0f}" for name, milliseconds in costs.items()))
    return 0


def each(count: int, command: Callable[[int], Command], measure: Callable[[Command], float] = Command.run) -> float:
    """What one of `count` steps adds to a command without them."""
    return (least(command(count), measure) - least(command(0), measure)) / count


def least(command: Command, measure: Callable[[Command], float]) -> float:
    """The run that others disturbed least."""
    return min(measure(command) for _ in range(REPEATS))


def processor_time(command: Command) -> float:
    """Milliseconds in the launcher alone, as remote proxies are not its children."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command.run()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime) * 1000


if __name__ == "__main__":
    sys.exit(main())

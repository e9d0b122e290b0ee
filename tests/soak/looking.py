"""Faults in what looks at a job: the reader of stacks and symbols, `top`, `--check` and `--summary`."""

from __future__ import annotations

import fcntl
import json
import os
import pty
import re
import struct
import termios
import threading
import time
from contextlib import suppress
from signal import SIGCONT, SIGKILL, SIGSEGV, SIGSTOP, Signals

from job import LIMIT
from testbed import Process, Wrong, until
from trial import SUCCESS, Ending, Trial

STACK = r"\n +fail +\S*soak_rank\.c:\d+"
MOST_HARMED_READERS = 3


def proxy_of_victim(trial: Trial) -> Process:
    return trial.job.wait("the victim's proxy", lambda: Process.of(trial.victim().parent))


def readers_of(proxy: Process) -> list[Process]:
    return [child for child in proxy.children() if child.words[1:2] == ("--rankrun-read-stacks",)]


def harm_readers(trial: Trial, number: Signals) -> threading.Event:
    """Signals the next few readers of the victim's proxy as they appear. The event is set at the first."""
    proxy, count = proxy_of_victim(trial), trial.chance.randint(1, MOST_HARMED_READERS)
    trial.job.may_lose_lines = True
    has_struck, is_over = threading.Event(), threading.Event()

    def hunt() -> None:
        harmed: set[int] = set()
        while len(harmed) < count and not is_over.wait(0.002):
            for reader in readers_of(proxy):
                reader.signal(number)
                harmed.add(reader.pid)
                has_struck.set()

    threading.Thread(target=hunt, daemon=True).start()
    trial.repairs.callback(is_over.set)
    return has_struck


def start_to_fail(trial: Trial, *options: str) -> list[Ending]:
    """The victim will crash or abort once it is released. The endings do not ask for its stack."""
    variable = trial.chance.choice(["SOAK_CRASHES", "SOAK_ABORTS"])
    trial.start("-genv", variable, str(trial.rank), *options)
    who = rf"rank {trial.rank} on {re.escape(trial.name)} \(pid \d+\)"
    if variable == "SOAK_ABORTS":
        return [Ending(7, f"{who} called MPI_Abort with code 7.*")]
    return [Ending(status, f"{who} died of SIGSEGV.*") for status in (SIGSEGV, SIGSEGV + 128)]


def with_stack(endings: list[Ending]) -> list[Ending]:
    return [Ending(ending.status, rf"{ending.report}(\n.*)*{STACK}") for ending in endings]


def crash(trial: Trial) -> list[Ending]:
    endings = start_to_fail(trial)
    trial.job.release()
    return with_stack(endings)


def crash_with_harmed_reader(trial: Trial, number: Signals) -> list[Ending]:
    """That may cost the stack, and nothing else."""
    endings = start_to_fail(trial)
    harm_readers(trial, number)
    trial.job.release()
    return endings


def release_and_harm_proxy(trial: Trial, number: Signals, within: float) -> list[Ending]:
    """Kills or pauses the victim's proxy `within` some seconds. Returns the endings that this adds."""
    proxy = proxy_of_victim(trial)
    trial.job.release()
    time.sleep(trial.fraction * within)
    proxy.signal(number)
    if number == SIGKILL:
        return [Ending(255, f"lost {re.escape(trial.name)}:")]
    time.sleep(trial.pause)
    proxy.signal(SIGCONT)
    return []


def crash_with_harmed_proxy(trial: Trial, number: Signals) -> list[Ending]:
    """The rank is held in our handler or by the tracer when its proxy is killed or pauses."""
    endings = start_to_fail(trial)
    return [*(endings if number == SIGKILL else with_stack(endings)), *release_and_harm_proxy(trial, number, 0.1)]


class Viewer:
    """`rankrun top` on a terminal. It returns once the victim's samples are being read."""

    def __init__(self, trial: Trial) -> None:
        job, proxy, (self.terminal, theirs) = trial.job, proxy_of_victim(trial), pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
        words = ["env", "TERM=xterm", job.bed.binary, "top", str(job.process.pid)]
        self.child, self.screen = job.spawn(0, words, theirs, stdin=theirs), bytearray()
        os.close(theirs)
        threading.Thread(target=self.read, daemon=True).start()
        job.wait("the viewer's first samples", lambda: self.screen and readers_of(proxy))
        time.sleep(trial.pause)

    def read(self) -> None:
        with suppress(OSError):
            while data := os.read(self.terminal, 1 << 16):
                self.screen += data
        os.close(self.terminal)

    def expect_end(self) -> None:
        until("the viewer to end with its job", lambda: self.child.poll() is not None, LIMIT)
        if self.child.returncode != 0:
            raise Wrong(f"the viewer ended with status {self.child.returncode}: {bytes(self.screen[-500:])!r}")


def busy_victim(trial: Trial) -> tuple[str, ...]:
    """A rank that sleeps is sampled without being stopped, and makes no calls."""
    return "-genv", "SOAK_SPINS", str(trial.rank)


def harm_viewer(trial: Trial, number: Signals) -> list[Ending]:
    trial.start(*busy_victim(trial))
    viewer = Viewer(trial)
    viewer.child.send_signal(number)
    time.sleep(trial.pause)
    trial.job.release()
    if number == SIGSTOP:
        until("the job to end without its viewer", trial.job.has_ended, LIMIT)
        viewer.child.send_signal(SIGCONT)
        viewer.expect_end()
    return [SUCCESS]


def harm_reader_of_viewer(trial: Trial, number: Signals) -> list[Ending]:
    """A second viewer must still hear of every rank."""
    job = trial.job
    trial.start(*busy_victim(trial))
    viewer = Viewer(trial)
    job.wait("a reader", harm_readers(trial, number).is_set)
    seen = json.loads(job.bed.run(0, job.bed.binary, "top", str(job.process.pid), "--json", "--seconds", "1"))
    if [row["rank"] for row in seen["ranks"]] != list(range(job.shape.size)):
        raise Wrong(f"top does not show every rank: {seen}")
    job.release()
    viewer.expect_end()
    return [SUCCESS]


def crash_under_viewer(trial: Trial) -> list[Ending]:
    """Samples and the crash share one tracer."""
    endings = start_to_fail(trial, *busy_victim(trial))
    viewer = Viewer(trial)
    trial.job.release()
    viewer.expect_end()
    return with_stack(endings)


def kill_proxy_under_viewer(trial: Trial) -> list[Ending]:
    trial.start(*busy_victim(trial))
    viewer = Viewer(trial)
    proxy_of_victim(trial).signal(SIGKILL)
    viewer.expect_end()
    return trial.host_is_lost()


def harm_reader_of_calls(trial: Trial, number: Signals) -> list[Ending]:
    """A correct job succeeds and gets its summary, if only without source lines."""
    trial.start(*busy_victim(trial))
    harm_readers(trial, number)
    time.sleep(trial.pause)
    trial.job.release()
    return [SUCCESS]


def fall_behind_the_calls(trial: Trial) -> list[Ending]:
    """The proxy pauses while a rank makes more calls than its records hold. It must invent no finding."""
    trial.start(*busy_victim(trial))
    proxy = proxy_of_victim(trial)
    proxy.signal(SIGSTOP)
    time.sleep(trial.pause)
    if trial.fraction < 0.5:
        trial.job.release()
        time.sleep(trial.pause)
    proxy.signal(SIGCONT)
    trial.job.release()
    return [SUCCESS]


def start_to_deadlock(trial: Trial) -> Ending:
    trial.job.is_correct = False
    trial.start("-genv", "SOAK_STRAYS", str(trial.rank))
    return Ending(1, r"rankrun: error: deadlock.*(\n  .*)*MPI_Recv.*tag 9")


def deadlock_with_harmed_reader(trial: Trial, number: Signals) -> list[Ending]:
    """That may cost the source lines, but not the finding."""
    ending = start_to_deadlock(trial)
    harm_readers(trial, number)
    trial.job.release()
    return [ending]


def deadlock_with_harmed_proxy(trial: Trial, number: Signals) -> list[Ending]:
    """The proxy is killed, or pauses, at some moment of the search."""
    ending = start_to_deadlock(trial)
    return [ending, *release_and_harm_proxy(trial, number, 2)]

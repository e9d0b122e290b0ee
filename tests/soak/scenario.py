"""What a seed stands for, running it, and the checks that follow every job."""

from __future__ import annotations

import random
import re
import shutil
from contextlib import ExitStack
from pathlib import Path
from signal import SIGKILL, SIGPIPE

from faults import FAULTS
from job import LIMIT, Job, Shape
from testbed import Testbed, Wrong, until
from trial import Ending, Trial

BLOCK_UDP = "table inet soak { chain in { type filter hook input priority 0; meta l4proto udp drop; }; }"
# What a job that succeeds may say, when a fault has held it up.
NOTICES = re.compile(r"rankrun: (waiting for .*|\S+ has been silent .*|\S+ answers again)")
SUMMARY = re.compile(r"^rankrun: (\d+ ranks on .* ran for|there are no times|no rank called MPI).*\n(  .*\n)*", re.M)
LOST_LINES = re.compile(r"^rankrun: \S+: stacks show no source lines for .*\n", re.M)
TIME_OF_DAY = re.compile(r"^the job ended at [-\d]{10} [:\d]{8}", re.M)
# OpenSSH's own words, which are passed on, when its server is killed just after the proxy has finished.
HANG_UP = re.compile(r"\[(\S+)\] (Connection to \1 closed by remote host\.|client_loop: send disconnect: .*)")
# A host whose first proxy died at birth is sent a copy of the binary, and keeps it. Half a copy is litter.
# A login that was cut short may also be remembered there.
KEPT_COPY = re.compile(r"/home/\.cache(/rankrun(/rankrun-[0-9a-f]+|/failed-logins.*)?)? on host")
# A job that fails leaves its record. Half a record is litter.
RECORD = re.compile(r"/home/\.local(/state(/rankrun(/jobs(/[^/]+\.jsonl)?)?)?)? on host")
# MPICH 4 and UCX each have a file of a random name for some moments of MPI_Init. If its maker or the proxy is killed
# just then, nobody is left who knows whose it is.
UNTRACEABLE = ("/dev/shm/mpich_shar_tmp", "/dev/shm/ucx_shm_posix_")


class Scenario:
    def __init__(self, seed: int) -> None:
        self.seed, self.chance = seed, random.Random(seed)
        # In turn, so that a few dozen seeds hold every fault.
        self.name = list(FAULTS)[seed % len(FAULTS)]
        self.fault = FAULTS[self.name]
        self.shape = Shape.draw(self.chance, self.chance.choice(self.fault.transports), self.fault.mpi_options)
        self.phase = self.chance.choice(self.fault.phases)

    def __str__(self) -> str:
        return f"seed {self.seed}: {self.name} at {self.phase}, over {self.shape.transport}, {self.shape}"

    def can_run(self, bed: Testbed) -> bool:
        return bed.can_firewall() if self.shape.transport == "tcp" else bed.has_namespaces or not self.fault.needs_root

    def run(self, bed: Testbed, programs: Path, link_timeout: float) -> str:
        """Returns how the job ended, or raises `Wrong`."""
        with ExitStack() as cleanup:
            if self.shape.transport in ("quic", "tcp"):
                bed.warm()
            if self.shape.transport == "tcp":
                bed.run(0, "nft", BLOCK_UDP)
                cleanup.callback(bed.run, 0, "nft", "delete table inet soak")
            job = Job(bed, self.shape, programs, cleanup)
            trial = Trial(job, self.chance, self.phase, link_timeout, cleanup.enter_context(ExitStack()))
            litter = Litter(job)
            try:
                endings = self.fault.act(trial)
                status = job.finish()
                check_ending(job, status, endings)
                check_last_words(job, status)
                check_output(job, whole=status == 0)
                self.check_litter(trial, litter)
            except Wrong as wrong:
                left = "".join(f"\n  {process}" for process in job.processes())
                raise Wrong(f"{wrong}\nvictim: {trial.name}, rank {trial.rank}{left}\n{job.said()}") from None
            return f"status {status}\n{job.said()}"

    def check_litter(self, trial: Trial, litter: Litter) -> None:
        job = trial.job
        if self.phase == "run":
            # While the fault lasts: a host that is cut off has to clean up by itself.
            litter.await_none(with_sockets=False)
        trial.repairs.close()
        litter.await_none(with_sockets=True)
        for cache in job.bed.root.glob("*/home/.cache"):
            shutil.rmtree(cache, ignore_errors=True)
        # sshd notices a peer that vanished only at its next keep-alive, which is the site's choice.
        for login in job.logins(trial.host) if self.name == "cut-cable" else []:
            login.signal(SIGKILL)


def check_ending(job: Job, status: int, endings: list[Ending]) -> None:
    if "panicked" in job.said():
        raise Wrong("a process panicked")
    if "rankrun_inrank" in job.said():
        raise Wrong("a stack shows our own hooks")
    if not any(ending.status == status and re.search(ending.report, job.said()) for ending in endings):
        right = " or ".join(f"{ending.status} with /{ending.report}/" for ending in endings)
        raise Wrong(f"status {status}, but {right} is right")


def check_last_words(job: Job, status: int) -> None:
    if job.is_correct and re.search(r"^rankrun: (error|warning): ", job.said(), re.M):
        raise Wrong("--check has a finding in a correct program")
    if status < 0 or status == 128 + SIGPIPE:
        return
    if status != 0 and not TIME_OF_DAY.search(job.said()):
        raise Wrong("the report lacks the time of day")
    if "--summary" in job.shape.in_rank and job.stdout and not SUMMARY.search(job.said()):
        raise Wrong("there is no summary")


def check_output(job: Job, whole: bool) -> None:
    """Each rank's lines arrive unbroken, once and in order. After a failure the last ones may be missing."""
    shape = job.shape
    *lines, rest = bytes(job.stdout).split(b"\n")
    if whole and rest:
        raise Wrong(f"the output ends in mid-line: {rest!r}")
    arrived: dict[bytes, list[bytes]] = {}
    for line in lines:
        arrived.setdefault(line.partition(b" ")[0], []).append(line)
    for rank in range(shape.size):
        written = shape.output_of(rank)
        own = arrived.pop(written[0].partition(b" ")[0], [])
        if own != written[: len(own)] or (whole and len(own) < len(written)):
            good = next((index for index, pair in enumerate(zip(own, written)) if pair[0] != pair[1]), len(own))
            raise Wrong(f"of rank {rank}'s {len(written)} lines, {good} arrived, and then {own[good : good + 1]}")
    if arrived:
        raise Wrong(f"no rank wrote {next(iter(arrived.values()))[0]!r}")
    stderr = SUMMARY.sub("", job.said()) if "--summary" in shape.in_rank else job.said()
    stderr = LOST_LINES.sub("", stderr) if job.may_lose_lines else stderr
    said = sorted(line for line in stderr.splitlines() if not (NOTICES.fullmatch(line) or HANG_UP.fullmatch(line)))
    last_words = sorted(f"[{rank}] " * shape.labelled + f"last words of {rank}" for rank in range(shape.size))
    if whole and said != last_words:
        raise Wrong("stderr is not what the ranks wrote there")


class Litter:
    """What is there after a job, and was not before it."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.files = job.bed.files()
        # A socket without a path ends with its process, and only daemons outlive a job. They are counted, and not
        # compared, since each daemon replaces those of the proxy that it keeps waiting.
        daemons = [daemon for daemon in job.bed.daemons.values() if daemon.now()]
        until("each daemon's next proxy", lambda: len(job.bed.daemon_proxies()[1]) == 2 * len(daemons), LIMIT)
        self.sockets = {daemon: len(daemon.sockets()) for daemon in daemons}

    def await_none(self, with_sockets: bool) -> None:
        left: list[str] = []

        def is_clean() -> bool:
            # A process in mid-exec shows no environment, so one look can miss it.
            left[:] = self.find(with_sockets) or self.find(with_sockets)
            return not left

        try:
            until("the clean-up", is_clean, LIMIT)
        except Wrong:
            raise Wrong(f"left behind after {LIMIT:g} s: {'; '.join(left)}") from None

    def find(self, with_sockets: bool) -> list[str]:
        left = [str(process) for process in self.job.processes()]
        for daemon, before in self.sockets.items() if with_sockets else []:
            if daemon.now() and len(daemon.sockets()) > before:
                left.append(f"sockets or pipes of the daemon {daemon.pid}")
        files = [] if left else sorted(self.job.bed.files() - self.files)
        files = [name for name in files if not KEPT_COPY.search(name) and not RECORD.search(name)]
        return left or [name for name in files if not name.startswith(UNTRACEABLE)]

"""Faults that come from the program and its files, where the danger is a wrong job rather than a lost host."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from signal import SIGQUIT, SIGSEGV, SIGTERM, SIGUSR1

from job import LIMIT
from testbed import Process, Wrong, until
from trial import FLOOD_LINES, SUCCESS, Ending, Trial

# Longer than a detached process may stay quiet after its job.
LONG_STALL = 3.0
STAGED_SIZE = 8 << 20


def use_program(trial: Trial, name: str) -> None:
    trial.job.shape.program, trial.job.shape.in_rank = name, []


def crashed(trial: Trial) -> list[Ending]:
    return [Ending(status, rf"rank {trial.rank} on .* died of SIGSEGV") for status in (SIGSEGV, SIGSEGV + 128)]


def start_late_behind_a_script(trial: Trial) -> list[Ending]:
    """Nothing shows that the script's program needs PMIx. It aborts if it finds itself in a job of one."""
    job, shape = trial.job, trial.job.shape
    use_program(trial, "open_mpi_rank")
    shape.hosts, shape.per_host = shape.hosts[:2], 1
    late = trial.chance.randrange(shape.size)
    job.wrapper = ["sh", "-c", f'[ "$PMI_RANK" != {late} ] || sleep {trial.pause:.2f}; "$@"', "sh"]
    # The hosts share their processors, which no launcher can know.
    job.start("--yield")
    job.release()
    return [SUCCESS]


def leave_unawaited(trial: Trial) -> list[Ending]:
    use_program(trial, "pmi_rank")
    trial.start("-genv", "SOAK_LEAVES", str(trial.rank))
    trial.job.release()
    return [SUCCESS]


def leave_awaited(trial: Trial) -> list[Ending]:
    use_program(trial, "pmi_rank")
    trial.start("-genv", "SOAK_DESERTS", str(trial.rank))
    trial.job.release()
    return [Ending(1, rf"rank {trial.rank} on {re.escape(trial.name)} ")]


def crash_after_a_signal(trial: Trial) -> list[Ending]:
    """A signal that the ranks have survived does not excuse a later crash."""
    number = trial.chance.choice([SIGTERM, SIGQUIT, SIGUSR1])
    trial.job.wrapper = ["env", f"--ignore-signal={number.name}"]
    trial.start()
    trial.job.process.signal(number)
    time.sleep(trial.pause)
    trial.victim().signal(SIGSEGV)
    return crashed(trial)


def crash_under_a_script(trial: Trial) -> list[Ending]:
    use_program(trial, "pmi_rank")
    trial.job.wrapper = ["sh", "-c", '"$@"; exec sleep 600', "sh"]
    trial.start()
    trial.victim().signal(SIGSEGV)
    if tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (6, 15):
        return crashed(trial)
    # An older kernel tells only the script how its program ended, so the rank counts as one that left early.
    trial.job.release()
    return [Ending(1, rf"rank {trial.rank} on ")]


def signal_twice(trial: Trial) -> list[Ending]:
    """`timeout` sends its signal to the launcher and then to the launcher's group."""
    trial.job.wrapper = ["env", "--ignore-signal=TERM"]
    trial.start()
    for _ in range(2):
        trial.job.process.signal(SIGTERM)
        time.sleep(trial.fraction * 0.05)
    trial.job.release()
    return [SUCCESS]


def stall_reader_of_folded_output(trial: Trial) -> list[Ending]:
    """Every level of the tree has as much to pass on as it may hold."""
    shape = trial.job.shape
    shape.lines, shape.labelled = FLOOD_LINES // 2 // shape.size, True
    trial.start("--fold")
    return stall(trial, trial.pause)


def stall_reader_of_detached_writers(trial: Trial) -> list[Ending]:
    trial.job.shape.lines = FLOOD_LINES // trial.job.shape.size
    trial.job.start("-genv", "SOAK_DETACHES", "all")
    trial.job.release()
    trial.job.wait("its output", lambda: trial.job.printed)
    return stall(trial, LONG_STALL)


def stall(trial: Trial, seconds: float) -> list[Ending]:
    trial.job.reading.clear()
    trial.job.release()
    time.sleep(seconds)
    trial.job.reading.set()
    return [SUCCESS]


def shrink_a_staged_file(trial: Trial) -> list[Ending]:
    job, data = trial.job, trial.job.bed.root / "data"
    data.write_bytes(bytes(STAGED_SIZE))
    job.start("--stage", str(data))
    job.wait("the file is open", lambda: holds(job.process, data))
    time.sleep(trial.fraction * job.bed.start_seconds.get(job.shape.transport, 0.05))
    os.truncate(data, STAGED_SIZE // 2)
    until("the job to end or print", lambda: job.has_ended() or job.printed, LIMIT)
    if not job.printed:
        return [Ending(255, "data: it has changed")]
    sizes = [copy.stat().st_size for copy in job.bed.root.glob("*/tmp/rankrun-*/stage/data")]
    if sizes != [STAGED_SIZE] * len(job.shape.hosts):
        raise Wrong(f"the ranks run, and the copies of a file of {STAGED_SIZE} bytes have {sizes}")
    job.release()
    return [SUCCESS]


def holds(process: Process, file: Path) -> bool:
    for descriptor in Path(f"/proc/{process.pid}/fd").glob("*"):
        with suppress(OSError):
            if descriptor.readlink() == file:
                return True
    return False


def spoil_the_symbols(trial: Trial) -> list[Ending]:
    """Between two samples of the stacks, the program's debug file is emptied or replaced by a named pipe."""
    job = trial.job
    use_program(trial, "pmi_rank")
    folder = job.bed.root / "symbols"
    folder.mkdir()
    job.cleanup.callback(shutil.rmtree, folder)
    program, symbols = folder / "pmi_rank", folder / "pmi_rank.debug"
    subprocess.run(["objcopy", "--only-keep-debug", job.program, symbols], check=True)
    subprocess.run(["objcopy", "--strip-debug", f"--add-gnu-debuglink={symbols}", job.program, program], check=True)
    job.programs, job.shape.staged = folder, False
    trial.start()
    stacks = [job.bed.binary, "stacks", str(job.process.pid)]
    job.bed.run(0, *stacks)
    os.truncate(symbols, 0)
    if trial.chance.random() < 0.5:
        symbols.unlink()
        os.mkfifo(symbols)
    job.bed.run(0, *stacks)
    job.release()
    return [SUCCESS]


def spawn_in_a_loop(trial: Trial) -> list[Ending]:
    """Worlds come and go while the first one prints."""
    use_program(trial, "pmi_rank")
    trial.start("-genv", "SOAK_SPAWNS", str(trial.rank))
    trial.job.release()
    return [SUCCESS]

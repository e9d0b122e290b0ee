"""The faults. Each starts the job, does its harm at the drawn moment, and returns the endings that are right."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from signal import SIGABRT, SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGSEGV, SIGSTOP, SIGTERM, SIGTSTP, Signals

import awkward
import editing
import looking
from job import LIMIT, TRANSPORTS
from testbed import Process, until
from trial import FLOOD_LINES, SUCCESS, Ending, Trial, ended_by

ANY_TIME = ("start", "run", "run", "end")
EVERY = tuple(TRANSPORTS)
REMOTE = tuple(name for name in TRANSPORTS if name != "local")
# An editor's user has no way to start the proxies by hand.
UNAIDED = tuple(name for name in TRANSPORTS if name != "callback")
RUN = ("run",)
Act = Callable[[Trial], list[Ending]]
Find = Callable[[Trial], Sequence["Process | None"]]


def kill_rank(trial: Trial) -> list[Ending]:
    number = trial.chance.choice([SIGKILL, SIGSEGV, SIGABRT, SIGTERM])
    # The libraries' own handlers call `free` and `dlopen`, so a signal at a random moment can deadlock or fail them.
    no_handlers = ["-genv", "UCX_HANDLE_ERRORS", "none", "-genv", "OMPI_MCA_opal_signal", ""]
    trial.start(*no_handlers, victims=lambda: rank(trial))[0].signal(number)
    report = rf"rank {trial.rank} on {re.escape(trial.name)} \(pid \d+\) died of {number.name}"
    return trial.unless_too_late(Ending(number, report), Ending(number + 128, report))


def stop_rank(trial: Trial) -> list[Ending]:
    """A rank may take as long as it likes, so the job has a time limit, at which the rank is pointed out."""
    trial.start("--timeout", str(2 * trial.link_timeout), victims=lambda: rank(trial))[0].signal(SIGSTOP)
    in_time = time.monotonic() < trial.job.began + 2 * trial.link_timeout
    return [Ending(255, rf"\[{trial.rank}\].*stopped by a signal(.|\n)*" * in_time + "time limit")]


def kill(find: Find) -> Act:
    def act(trial: Trial) -> list[Ending]:
        for victim in trial.start(victims=lambda: find(trial)):
            victim.signal(SIGKILL)
        return trial.host_is_lost()

    return act


def stop(find: Find, ours: bool = False) -> Act:
    """A stopped process that is `ours` has to be ended for us."""

    def act(trial: Trial) -> list[Ending]:
        for victim in trial.start(*trial.short_link_timeout(), victims=lambda: find(trial)):
            victim.signal(SIGSTOP)
            if not (ours and trial.phase == "run"):
                trial.repairs.callback(victim.signal, SIGCONT)
        return trial.host_is_lost()

    return act


def pause(find: Find) -> Act:
    def act(trial: Trial) -> list[Ending]:
        victims = trial.start(victims=lambda: find(trial))
        for number, seconds in [(SIGSTOP, trial.pause), (SIGCONT, 0.0)]:
            for victim in victims:
                victim.signal(number)
            time.sleep(seconds)
        trial.job.release()
        return [SUCCESS]

    return act


def kill_launcher(trial: Trial) -> list[Ending]:
    trial.start()
    trial.job.process.signal(SIGKILL)
    return trial.unless_too_late(Ending(-SIGKILL))


def stop_launcher(trial: Trial) -> list[Ending]:
    trial.start(*trial.short_link_timeout())
    trial.job.process.signal(SIGSTOP)
    until("the ranks to be ended", lambda: not trial.job.ranks(), LIMIT)
    trial.job.process.signal(SIGCONT)
    return [Ending(255, "lost ")]


def suspend_launcher(trial: Trial) -> list[Ending]:
    """Ctrl-Z, for longer than the links would bear silence."""
    launcher = trial.start(*trial.short_link_timeout(), victims=lambda: [trial.job.process])[0]
    launcher.signal(SIGTSTP)
    deadline = time.monotonic() + 3
    # Until it handles the signal, a launcher without a shell above it ignores it.
    while time.monotonic() < deadline and (now := launcher.now()) and now.state != "T":
        time.sleep(0.01)
    time.sleep(trial.link_timeout * 1.5)
    launcher.signal(SIGCONT)
    trial.job.release()
    return [SUCCESS]


def signal_launcher(trial: Trial) -> list[Ending]:
    number = trial.chance.choice([SIGINT, SIGTERM, SIGQUIT, SIGHUP])
    trial.start()
    trial.job.process.signal(number)
    # It dies of a signal that it does not handle, or not yet.
    return [*ended_by(number), *[Ending(-number)] * (number == SIGHUP or trial.phase == "start")]


def cut_cable(trial: Trial) -> list[Ending]:
    trial.start(*trial.short_link_timeout())
    trial.job.bed.cable("cut", trial.host)
    trial.repairs.callback(trial.job.bed.cable, "mend", trial.host)
    return trial.host_is_lost()


def cut_cable_briefly(trial: Trial) -> list[Ending]:
    trial.start()
    trial.job.bed.cable("cut", trial.host)
    time.sleep(trial.pause)
    trial.job.bed.cable("mend", trial.host)
    trial.job.release()
    return [SUCCESS]


def stall(trial: Trial, *options: str) -> None:
    trial.job.shape.lines = FLOOD_LINES // trial.job.shape.size
    trial.start(*options)
    trial.job.reading.clear()


def stall_reader_briefly(trial: Trial) -> list[Ending]:
    """A reader's pause is no silence on a link."""
    stall(trial, *trial.short_link_timeout())
    trial.job.release()
    time.sleep(trial.link_timeout * 1.5)
    trial.job.reading.set()
    return [SUCCESS]


def stall_reader(trial: Trial) -> list[Ending]:
    number = trial.chance.choice([SIGINT, SIGTERM])
    stall(trial)
    time.sleep(trial.pause)
    trial.job.process.signal(number)
    return ended_by(number)


def close_reader(trial: Trial) -> list[Ending]:
    trial.start()
    trial.job.hung_up.set()
    trial.job.readers[0].join(LIMIT)
    trial.job.release()
    return [Ending(141)]


def fill_disk(trial: Trial) -> list[Ending]:
    """The launcher's disk fills when some share of the output is on it."""
    bed, shape = trial.job.bed, trial.job.shape
    disk = bed.root / "disk"
    disk.mkdir(exist_ok=True)
    room = sum(map(len, shape.output_of(0))) * shape.size * trial.fraction * 0.9
    mount(trial, 0, str(disk), room)
    option = trial.chance.choice(["-outfile-pattern", "--output-dir", "--events"])
    trial.job.start(option, f"{disk}/out")
    trial.job.release()
    return [Ending(255, f"{re.escape(str(disk))}.*No space left")]


def fill_node_disk(trial: Trial) -> list[Ending]:
    """A host has no room for the staged program."""
    trial.job.shape.staged = True
    mount(trial, trial.host, f"{trial.job.bed.root}/{trial.host}/tmp", trial.fraction * 8192)
    trial.job.start()
    return [Ending(255, f"cannot start on {re.escape(trial.name)}:.*No space left")]


def mount(trial: Trial, host: int, folder: str, room: float) -> None:
    trial.job.bed.run(host, "mount", "-nt", "tmpfs", "-o", f"size={max(int(room) // 4096, 1) * 4096}", "tmpfs", folder)
    trial.job.cleanup.callback(trial.job.bed.run, host, "umount", "-nl", folder)


def rank(trial: Trial) -> list[Process | None]:
    return [trial.job.rank(trial.rank)]


def proxy(trial: Trial) -> list[Process | None]:
    return [trial.job.proxy(trial.host)]


def keeper(trial: Trial) -> list[Process | None]:
    return [trial.job.keeper(trial.host)]


def ssh_client(trial: Trial) -> list[Process | None]:
    return [trial.job.ssh_client(trial.host)]


def ssh_server(trial: Trial) -> list[Process]:
    return trial.job.logins(trial.host)


def daemon(trial: Trial) -> list[Process]:
    return [trial.job.bed.daemons[trial.host]]


@dataclass(frozen=True)
class Fault:
    act: Act
    transports: tuple[str, ...] = EVERY
    phases: tuple[str, ...] = ANY_TIME
    needs_root: bool = False
    mpi_options: tuple[str, ...] | None = None
    """If given, the job uses MPI and has these options."""


def killed_and_stopped(
    name: str, act: Callable[[Trial, Signals], list[Ending]], mpi_options: tuple[str, ...] | None = None
) -> dict[str, Fault]:
    def fault(number: Signals) -> Fault:
        return Fault(lambda trial: act(trial, number), phases=RUN, mpi_options=mpi_options)

    return {name.format("kill"): fault(SIGKILL), name.format("stop"): fault(SIGSTOP)}


FAULTS = {
    "kill-rank": Fault(kill_rank),
    "stop-rank": Fault(stop_rank, phases=RUN),
    "pause-rank": Fault(pause(rank)),
    "kill-proxy": Fault(kill(proxy)),
    "stop-proxy": Fault(stop(proxy, ours=True)),
    "pause-proxy": Fault(pause(proxy)),
    "kill-keeper": Fault(kill(keeper)),
    "kill-ssh": Fault(kill(ssh_client), ("command",)),
    "stop-ssh": Fault(stop(ssh_client, ours=True), ("command",)),
    "pause-ssh": Fault(pause(ssh_client), ("command",)),
    "kill-sshd": Fault(kill(ssh_server), ("ssh", "command")),
    "stop-sshd": Fault(stop(ssh_server), ("ssh", "command")),
    "kill-daemon": Fault(kill(daemon), ("quic", "tcp")),
    "stop-daemon": Fault(stop(daemon), ("quic", "tcp")),
    "pause-daemon": Fault(pause(daemon), ("quic", "tcp")),
    "kill-launcher": Fault(kill_launcher),
    "stop-launcher": Fault(stop_launcher, phases=RUN),
    "pause-launcher": Fault(pause(lambda trial: [trial.job.process])),
    "suspend-launcher": Fault(suspend_launcher),
    "signal-launcher": Fault(signal_launcher, phases=("start", "start", "start", "run")),
    "cut-cable": Fault(cut_cable, REMOTE, needs_root=True),
    "cut-cable-briefly": Fault(cut_cable_briefly, REMOTE, needs_root=True),
    "stall-reader": Fault(stall_reader, phases=RUN),
    "stall-reader-briefly": Fault(stall_reader_briefly, phases=("start", "run", "run")),
    "close-reader": Fault(close_reader, phases=("start", "run", "run")),
    "fill-disk": Fault(fill_disk, phases=RUN, needs_root=True),
    "fill-node-disk": Fault(fill_node_disk, REMOTE, ("start",), needs_root=True),
    "late-script": Fault(awkward.start_late_behind_a_script, phases=("start",)),
    "leave-unawaited": Fault(awkward.leave_unawaited, phases=RUN),
    "leave-awaited": Fault(awkward.leave_awaited, phases=RUN),
    "crash-after-signal": Fault(awkward.crash_after_a_signal, phases=RUN),
    "crash-under-script": Fault(awkward.crash_under_a_script, phases=RUN),
    "signal-twice": Fault(awkward.signal_twice, phases=RUN),
    "stall-folded": Fault(awkward.stall_reader_of_folded_output, phases=("start", "run")),
    "stall-detached": Fault(awkward.stall_reader_of_detached_writers, phases=("start",)),
    "shrink-staged": Fault(awkward.shrink_a_staged_file, phases=("start",)),
    "spoil-symbols": Fault(awkward.spoil_the_symbols, phases=RUN),
    "spawn-loop": Fault(awkward.spawn_in_a_loop, phases=RUN),
    "yield-kill-rank": Fault(kill_rank, mpi_options=("--yield",)),
    "yield-pause-proxy": Fault(pause(proxy), mpi_options=("--yield",)),
    "crash": Fault(looking.crash, phases=RUN, mpi_options=()),
    **killed_and_stopped("crash-{}-reader", looking.crash_with_harmed_reader, mpi_options=()),
    **killed_and_stopped("crash-{}-proxy", looking.crash_with_harmed_proxy, mpi_options=()),
    **killed_and_stopped("top-{}-viewer", looking.harm_viewer),
    **killed_and_stopped("top-{}-reader", looking.harm_reader_of_viewer),
    "top-kill-proxy": Fault(looking.kill_proxy_under_viewer, phases=RUN),
    "top-crash": Fault(looking.crash_under_viewer, phases=RUN, mpi_options=()),
    **killed_and_stopped("summary-{}-reader", looking.harm_reader_of_calls, mpi_options=("--summary",)),
    "check-fall-behind": Fault(looking.fall_behind_the_calls, phases=RUN, mpi_options=("--check",)),
    **killed_and_stopped("check-{}-reader", looking.deadlock_with_harmed_reader, mpi_options=("--check",)),
    **killed_and_stopped("check-{}-proxy", looking.deadlock_with_harmed_proxy, mpi_options=("--check",)),
    "dap-kill-adapter": Fault(editing.kill_attached_adapter, phases=RUN),
    "dap-stop-adapter": Fault(editing.stall_attached_adapter, phases=RUN),
    **killed_and_stopped("dap-{}-gdb", editing.harm_attached_gdb),
    "dap-launch-kill-adapter": Fault(editing.kill_launching_adapter, UNAIDED, RUN),
    "dap-launch-kill-gdb": Fault(editing.kill_launched_gdb, UNAIDED, RUN),
}

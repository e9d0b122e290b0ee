"""The rows for `rankrun dap`: how long an editor waits for it, and how many gdbs it starts."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from measure import Failed, ending_late, verdict
from tools import ROOT, Tools, conda, need

Message = dict[str, Any]

RANKS = 16
SOURCE = ROOT / "tests/programs/heat.c"


class Editor:
    """Just enough of a client to be timed. The tests use Microsoft's."""

    def __init__(self, requests: IO[bytes], replies: IO[bytes]) -> None:
        self.requests, self.replies, self.seq = requests, replies, 0
        self.threads: set[int] = set()
        self.stopped: set[int] = set()

    def read(self) -> Message:
        header = self.replies.readline()
        if not header:
            raise Failed("the adapter has ended")
        self.replies.readline()
        message: Message = json.loads(self.replies.read(int(header.split(b":")[1])))
        event, body = message.get("event"), message.get("body", {})
        if event == "thread" and body["reason"] == "started":
            self.threads.add(body["threadId"])
        elif event == "stopped":
            self.stopped |= self.threads if body["allThreadsStopped"] else {body["threadId"]}
        elif event == "terminated" or message.get("success") is False:
            raise Failed(str(message))
        return message

    def ask(self, command: str, **arguments: object) -> Message:
        self.seq += 1
        body = json.dumps({"seq": self.seq, "type": "request", "command": command, "arguments": arguments}).encode()
        self.requests.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        self.requests.flush()
        while (message := self.read()).get("request_seq") != self.seq:
            pass
        answer: Message = message["body"]
        return answer

    def frame(self, thread: int) -> Message:
        frames: list[Message] = self.ask("stackTrace", threadId=thread)["stackFrames"]
        return next(frame for frame in frames if "source" in frame)

    def show_stop(self, ranks: int) -> None:
        """Waits until all ranks have stopped, and then reads what an editor draws: threads, a stack and its locals."""
        while len(self.stopped) < ranks:
            self.read()
        self.ask("threads")
        scopes = self.ask("scopes", frameId=self.frame(min(self.threads))["id"])["scopes"]
        self.ask("variables", variablesReference=scopes[0]["variablesReference"])

    def move(self, command: str) -> float:
        """Returns milliseconds."""
        self.stopped.clear()
        start = time.perf_counter()
        self.ask(command, threadId=1)
        self.show_stop(RANKS)
        return 1000 * (time.perf_counter() - start)

    def lines(self) -> set[int]:
        return {self.frame(thread)["line"] for thread in self.threads}


@contextmanager
def started(*words: str) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """The stdin and stdout of a debugger, whose job ends when that stdin closes."""
    with ending_late() as watched, subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdin is not None and process.stdout is not None
        watched.append(process.pid)
        yield process.stdin, process.stdout
        process.communicate()


@contextmanager
def launched(tools: Tools, debugged: int, **launch: object) -> Iterator[Editor]:
    """An editor that shows the ranks at the start of `main`."""
    with started(str(tools.binary), "dap") as streams:
        editor = Editor(*streams)
        editor.ask("initialize")
        editor.ask("launch", stopOnEntry=True, **launch)
        editor.ask("configurationDone")
        editor.show_stop(debugged)
        yield editor


def heat(tools: Tools) -> tuple[str, list[str]]:
    need("gdb")
    program = tools.build("heat", conda("mpich-3.4.3", "mpicc"), "-O0")
    # The hosts share their cores, which the launcher cannot know.
    return program, ["-hosts", ",".join(tools.hosts(4)), "--yield"]


def line_of(text: str) -> int:
    return next(number for number, line in enumerate(SOURCE.read_text().splitlines(), 1) if text in line)


def median(name: str, times: list[float]) -> float:
    print(f"  {name:<16}{statistics.median(times):10.1f} ms   ({min(times):.1f} to {max(times):.1f})", flush=True)
    return statistics.median(times)


def editor_start(tools: Tools, repeats: int | None) -> bool:
    """rankrun dap brings 16 ranks on 4 hosts to their first stop, beside the console of --gdb"""
    program, options = heat(tools)
    console, editor = [], []
    for _ in range(repeats or 3):
        start = time.perf_counter()
        with started(str(tools.binary), "--gdb", "-n", str(RANKS), *options, program) as (_, output):
            if b"[0-15] stopped in main" not in (line := output.readline()):
                raise Failed(f"the console said {line!r}")
            console.append(1000 * (time.perf_counter() - start))
        start = time.perf_counter()
        with launched(tools, RANKS, program=program, ranks=RANKS, options=options):
            editor.append(1000 * (time.perf_counter() - start))
    ratio = median("editor", editor) / median("console", console)
    return verdict(f"{ratio:.2f} times as long as the console", "at most 1.5", ratio <= 1.5)


def editor_step(tools: Tools, repeats: int | None) -> bool:
    """a step of 16 ranks on 4 hosts in rankrun dap, until the editor has its stack and variables"""
    program, options = heat(tools)
    times: dict[bool, list[float]] = {False: [], True: []}
    with launched(tools, RANKS, program=program, ranks=RANKS, options=options) as editor:
        source, first = {"path": str(SOURCE)}, line_of("exchange(&rod)")
        editor.ask("setBreakpoints", source=source, breakpoints=[{"line": first}])
        # The program has five rounds. Of each, the first four lines are stepped over, which all ranks have alike.
        for _ in range(min(repeats or 5, 5)):
            editor.move("continue")
            while editor.lines() != {first}:
                late = next(thread for thread in editor.threads if editor.frame(thread)["line"] != first)
                editor.stopped.remove(late)
                editor.ask("continue", threadId=late, singleThread=True)
                editor.show_stop(RANKS)
            for steps, communicates in enumerate([True, False, False, True], 1):
                times[communicates].append(editor.move("next"))
                if (lines := editor.lines()) != {first + steps}:
                    raise Failed(f"the ranks are on lines {lines}, and not on {first + steps}")
    slower = max(median("plain line", times[False]), median("MPI call", times[True]))
    return verdict(f"{slower:.0f} ms", "under 300 ms", slower < 300)


def editor_some_ranks(tools: Tools, _: int | None) -> bool:
    """rankrun dap with "debugRanks": "0,511" in a job of 512 ranks on 4 hosts"""
    options, mark = ["-hosts", ",".join(tools.hosts(4))], f"CLUSTER={os.environ['CLUSTER']}\0".encode()
    program, start, names = tools.build("ticker"), time.perf_counter(), []
    with launched(tools, 2, program=program, ranks=512, debugRanks="0,511", options=options):
        print(f"  {'first stop':<16}{1000 * (time.perf_counter() - start):10.1f} ms")
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if mark in (process / "environ").read_bytes():
                    names.append((process / "exe").readlink().name)
    ranks, gdbs = names.count(Path(program).name), names.count("gdb")
    return verdict(f"{gdbs} gdbs beside {ranks} ranks", "2 beside 512", (gdbs, ranks) == (2, 512))


ROWS = [editor_start, editor_step, editor_some_ranks]

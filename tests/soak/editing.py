"""Faults in an editor's debugging session: `rankrun dap`, or the gdb beside a rank, is killed or stalls."""

from __future__ import annotations

import json
import subprocess
import threading
import time
from collections.abc import Callable
from itertools import count
from signal import SIGCONT, SIGKILL, SIGSTOP, Signals
from typing import IO, Any

from job import LIMIT
from testbed import Process, Wrong, until
from trial import SUCCESS, Ending, Trial

Message = dict[str, Any]


class Editor:
    """Debugs the victim alone, since each gdb takes 100 MB."""

    def __init__(self, trial: Trial, on_output: Callable[[Message], None] = lambda _: None) -> None:
        self.trial, self.on_output, self.numbers = trial, on_output, count(1)
        self.adapter = trial.job.spawn(0, [trial.job.bed.binary, "dap"], subprocess.PIPE, stdin=subprocess.PIPE)
        self.heard: list[Message] = []
        self.reader = threading.Thread(target=self.read, args=[self.adapter.stdout], daemon=True)
        self.reader.start()

    def begin(self, request: str, **arguments: object) -> None:
        """Returns with the victim stopped at a breakpoint, or running towards one that lies past the gate."""
        self.ask("initialize", adapterID="rankrun")
        self.ask(request, debugRanks=str(self.trial.rank), stopOnEntry=False, **arguments)
        self.ask("setFunctionBreakpoints", breakpoints=[{"name": "wait_a_little"}])
        self.ask("configurationDone")
        self.thread = self.event("stopped")["threadId"]
        self.ask("stackTrace", threadId=self.thread)
        if self.trial.chance.random() < 0.5:
            self.ask("setFunctionBreakpoints", breakpoints=[{"name": "end"}])
            self.ask("continue", threadId=self.thread)
        time.sleep(self.trial.fraction * 0.1)

    def gdb(self) -> Process:
        return until("the gdb", self.trial.victim().tracer, LIMIT)

    def ask(self, command: str, **arguments: object) -> None:
        number = next(self.numbers)
        body = json.dumps({"seq": number, "type": "request", "command": command, "arguments": arguments}).encode()
        assert self.adapter.stdin
        try:
            self.adapter.stdin.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
            self.adapter.stdin.flush()
        except BrokenPipeError:
            raise Wrong(f"the adapter ended before {command}") from None
        response = self.expect(f"the response to {command}", lambda message: message.get("request_seq") == number)
        if not response["success"]:
            raise Wrong(f"{command} failed: {response['message']}")

    def event(self, name: str) -> Message:
        body: Message = self.expect(f"the event {name}", lambda message: message.get("event") == name).get("body", {})
        return body

    def expect(self, what: str, is_it: Callable[[Message], bool]) -> Message:
        try:
            return until(what, lambda: next(filter(is_it, self.heard), None), LIMIT)
        except Wrong as wrong:
            raise Wrong(f"{wrong}; the last messages: {self.heard[-6:]}") from None

    def leave(self) -> None:
        self.ask("disconnect")
        if until("the adapter to end", lambda: self.adapter.poll() is not None, LIMIT) and self.adapter.returncode:
            raise Wrong(f"the adapter ended with status {self.adapter.returncode}")

    def read(self, pipe: IO[bytes]) -> None:
        with pipe:
            while (header := pipe.readline()) and pipe.readline():
                length = int(header.split()[1])
                if len(body := pipe.read(length)) < length:
                    return
                message = json.loads(body)
                if message.get("event") == "output" and message["body"]["category"] in ("stdout", "stderr"):
                    self.on_output(message["body"])
                else:
                    self.heard.append(message)


def attach(trial: Trial) -> Editor:
    trial.start()
    editor = Editor(trial)
    editor.begin("attach", job=trial.job.process.pid)
    return editor


def launch(trial: Trial) -> Editor:
    """The adapter takes the launcher's place in the checks, and its events take that of the launcher's output."""
    job = trial.job
    job.shape.labelled = True
    editor = Editor(
        trial, lambda body: (job.stdout if body["category"] == "stdout" else job.stderr).extend(body["output"].encode())
    )
    job.launcher, job.readers = editor.adapter, [editor.reader]
    program, *arguments = job.program_words()
    job.gate.unlink(missing_ok=True)
    editor.begin("launch", options=job.options(), program=program, args=arguments)
    return editor


def await_no_gdb(gdb: Process) -> None:
    """The proxy takes out a dead gdb's breakpoints when it has waited for it."""
    until("the gdb to be waited for", gdb.is_reaped, LIMIT)


def kill_attached_adapter(trial: Trial) -> list[Ending]:
    editor = attach(trial)
    editor.adapter.kill()
    trial.job.release()
    return [SUCCESS]


def stall_attached_adapter(trial: Trial) -> list[Ending]:
    """The job must end without the adapter, which follows its output."""
    editor = attach(trial)
    editor.ask("setFunctionBreakpoints", breakpoints=[])
    editor.ask("continue", threadId=editor.thread)
    editor.adapter.send_signal(SIGSTOP)
    trial.job.release()
    until("the job to end without the adapter", trial.job.has_ended, LIMIT)
    editor.adapter.send_signal(SIGCONT)
    editor.event("terminated")
    editor.leave()
    return [SUCCESS]


def harm_attached_gdb(trial: Trial, number: Signals) -> list[Ending]:
    """The user gives up, and the job runs on without the breakpoints."""
    editor = attach(trial)
    gdb = editor.gdb()
    gdb.signal(number)
    time.sleep(trial.pause)
    editor.leave()
    await_no_gdb(gdb)
    trial.job.release()
    return [SUCCESS]


def kill_launching_adapter(trial: Trial) -> list[Ending]:
    """Nothing may be left, even if the gdb has stalled too."""
    editor = launch(trial)
    if trial.chance.random() < 0.5:
        editor.gdb().signal(SIGSTOP)
    editor.adapter.kill()
    return [Ending(-SIGKILL)]


def kill_launched_gdb(trial: Trial) -> list[Ending]:
    """The job runs to its end, and the editor gets all its output."""
    editor = launch(trial)
    gdb = editor.gdb()
    gdb.signal(SIGKILL)
    await_no_gdb(gdb)
    time.sleep(trial.pause)
    trial.job.release()
    if status := editor.event("exited")["exitCode"]:
        raise Wrong(f"the editor was told of status {status}")
    editor.leave()
    return [SUCCESS]

"""Runs `cargo test` for tests/run, and counts the results.

Rust's test runner has no way to skip a test that has begun. So a test that cannot run appends its name and the
reason to the file RANKRUN_TEST_SKIPS and returns, and this script shows it as skipped instead of passed.

What the failed tests printed is repeated last, since the end is all that is kept of a long log in CI.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

PASSED = re.compile(r"test (\S+) \.\.\. ok$")
FAILED = re.compile(r"    (\S+)$")
BEGUN = re.compile(r"running \d+ tests?$")
RESULT = re.compile(r"(test result: \w+\.) (\d+) passed; (\d+) failed; (\d+) ignored;(.*)")


class Tally:
    """Follows the output of `cargo test`, and corrects it for the tests that were skipped."""

    def __init__(self, skips: Path) -> None:
        self.skips = skips
        self.passed = self.failed = self.ignored = self.unfinished_programs = 0
        self.failed_names: set[str] = set()
        self.skipped_in_program = 0
        self.failure_lines: list[str] = []
        self.is_in_failures = False

    def reasons(self) -> dict[str, str]:
        """Why each test was skipped. A test that failed in its other parts counts as failed."""
        entries = (line.partition("\t") for line in self.skips.read_text().splitlines())
        return {name: reason for name, _, reason in entries if name not in self.failed_names}

    def correct(self, line: str) -> str:
        if (found := PASSED.match(line)) and (reason := self.reasons().get(found[1])):
            self.skipped_in_program += 1
            return f"test {found[1]} ... skipped, {reason}\n"
        if BEGUN.match(line):
            self.unfinished_programs += 1
            self.skipped_in_program = 0
        elif found := FAILED.match(line):
            self.failed_names.add(found[1])
        elif found := RESULT.match(line):
            passed, failed, ignored = int(found[2]), int(found[3]), int(found[4])
            self.passed += passed
            self.failed += failed
            self.ignored += ignored
            self.unfinished_programs -= 1
            passed -= self.skipped_in_program
            ignored += self.skipped_in_program
            return f"{found[1]} {passed} passed; {failed} failed; {ignored} ignored;{found[5]}\n"
        return line

    def keep_failures(self, line: str) -> None:
        self.is_in_failures = line == "failures:\n" or (self.is_in_failures and not RESULT.match(line))
        if self.is_in_failures:
            self.failure_lines.append(line)

    def summarise(self, status: int) -> None:
        print("".join(self.failure_lines), end="")
        reasons = self.reasons()
        for reason, count in Counter(reasons.values()).most_common():
            print(f"{count} skipped: {reason}")
        # A test program that crashed, or a build that failed, has printed no count of its own.
        failed = max(self.failed + self.unfinished_programs, int(status != 0))
        print(f"{max(self.passed - len(reasons), 0)} passed, {failed} failed, {len(reasons) + self.ignored} skipped")


def main() -> int:
    with tempfile.NamedTemporaryFile(prefix="rankrun-skips.") as skips:
        tally = Tally(Path(skips.name))
        words = ["cargo", "test", "--locked", "--no-fail-fast", *sys.argv[1:]]
        env = {**os.environ, "RANKRUN_TEST_SKIPS": skips.name}
        with subprocess.Popen(words, env=env, stdout=subprocess.PIPE, text=True, errors="replace") as cargo:
            for line in cargo.stdout or []:
                tally.keep_failures(line)
                print(tally.correct(line), end="", flush=True)
        tally.summarise(cargo.returncode)
    return cargo.returncode


if __name__ == "__main__":
    sys.exit(main())

#!/usr/bin/env python3
"""Rewrites src/hot-functions.txt from what short jobs run. Needs valgrind and nm."""

from __future__ import annotations

import os
import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

from tools import ROOT

HEADER = "# What a short job runs, for build.rs. Written by tests/bench/hot.py; a stale list costs only speed.\n"
JOBS = [["-n", "1", "true"], ["-l", "-n", "4", "echo"]]
# What a proxy on another host runs besides.
REMOTE = re.compile(r"_ZN13rankrun_proxy6keeper|_ZN12rankrun_link9transport6arrive")


def main() -> None:
    subprocess.run(
        ["cargo", "rustc", "--release", "--locked", "--bin", "rankrun", "--", "-Cstrip=none"], cwd=ROOT, check=True
    )
    binary = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release/rankrun"
    sizes = pattern_sizes(binary)
    listed = sorted(filter(REMOTE.match, sizes))
    for job in JOBS:
        fresh = {pattern(name) for name in functions_run(binary, job)}.intersection(sizes).difference(listed)
        # A generic function's pattern also takes in its other copies, so the large ones go last.
        listed += sorted(fresh, key=lambda each: (sizes[each] > 8192, each))
    (ROOT / "src/hot-functions.txt").write_text(HEADER + "".join(f"{each}\n" for each in listed))
    print(f"{len(listed)} patterns, for {sum(sizes[each] for each in listed) >> 10} kB of code")


def pattern(name: str) -> str:
    """A mangled name without the hashes that change from build to build."""
    return re.sub(r"(?<=17h)[0-9a-f]{16}E.*|(?<=Cs)[0-9a-zA-Z]{8,11}(?=_)", "*", name)


def pattern_sizes(binary: Path) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for line in subprocess.check_output(["nm", "--print-size", binary], text=True).splitlines():
        if found := re.fullmatch(r"\w+ (\w+) [tT] (_(?:ZN|R).*)", line):
            sizes[pattern(found[2])] += int(found[1], 16)
    return sizes


def functions_run(binary: Path, job: list[str]) -> set[str]:
    with tempfile.TemporaryDirectory() as folder:
        callgrind = ["valgrind", "-q", "--tool=callgrind", "--trace-children=yes", "--demangle=no"]
        callgrind += ["--compress-strings=no", f"--callgrind-out-file={folder}/%p"]
        subprocess.run([*callgrind, binary, *job], check=True, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
        profiles = "".join(path.read_text() for path in Path(folder).iterdir())
    return set(re.findall(r"^fn=([^'\n]+)", profiles, re.MULTILINE))


if __name__ == "__main__":
    main()

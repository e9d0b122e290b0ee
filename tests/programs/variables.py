"""Holds variables of every simple kind, and then aborts in a function, or with "thread" in another thread."""

import collections
import ctypes
import sys
import threading

Point = collections.namedtuple("Point", ["x", "y"])
TOLERANCE = 1e-9
settings = {"name": "wärme", "gone": 0, 7: [None, True]}
del settings["gone"]


class Guard:
    pass


def exchange(step: int, scale: float) -> object:
    counts = (-(2**70), 0, Point(1, 2j))
    many = list(range(1000))
    loop: list[object] = [b"\x00a"]
    loop.append(loop)
    guard = Guard()
    ctypes.CDLL(None).abort()
    return step, scale, counts, many, guard


def solve(steps: int) -> None:
    scale = 0.5
    [exchange(step, scale) for step in range(2, steps)]


if "thread" in sys.argv:
    threading.Thread(target=solve, args=[3]).start()
else:
    solve(3)

"""Finds and signals processes.

A job's processes are those that carry its tag: a number kept in RLIMIT_RSS. Neither Linux nor gVisor enforces
that limit, and every descendant inherits it, whatever its session or parent.
"""

from __future__ import annotations

import contextlib
import os
from resource import RLIMIT_RSS, prlimit
from typing import Callable, NamedTuple

FIRST_TAG = 1 << 62


class Status(NamedTuple):
    name: str
    state: bytes
    parent: int
    ticks: int
    threads: int
    pages: int

    @property
    def is_dead(self) -> bool:
        """A process whose first thread has exited shows as a zombie too."""
        return self.state == b"Z" and self.threads <= 1


def status(pid: int) -> Status | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            head, _, tail = file.read().rpartition(b") ")
        fields, name = tail.split(), head.partition(b"(")[2].decode(errors="replace")
        ticks = sum(map(int, fields[11:15]))
        return Status(name, fields[0], int(fields[1]), ticks, int(fields[17]), int(fields[21]))
    except (OSError, IndexError):
        return None


def is_alive(pid: int) -> bool:
    found = status(pid)
    return found is not None and not found.is_dead


def tagged(tag: int | None = None) -> set[int]:
    """The processes of one job, or else of all."""
    found = set()
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            its = prlimit(pid, RLIMIT_RSS)[0]
            if its == tag or (tag is None and its >= FIRST_TAG):
                found.add(pid)
    return found


def signal(pid: int, number: int) -> bool:
    try:
        os.kill(pid, number)
    except (OSError, OverflowError):
        return False
    return True


def signal_all(number: int, chosen: Callable[[], set[int]]) -> set[int]:
    """Scans repeat until one finds nothing new, so that no process gets away by forking."""
    reached: set[int] = set()
    while fresh := chosen() - reached:
        for pid in fresh:
            signal(pid, number)
        reached |= fresh
    return reached


def ancestors(pid: int) -> list[int]:
    chain: list[int] = []
    while len(chain) < 4096 and (found := status(pid)) and (pid := found.parent) > 1:
        chain.append(pid)
    return chain


def names(pids: set[int]) -> list[str]:
    return [found.name for found in map(status, sorted(pids)) if found and not found.is_dead][:16]

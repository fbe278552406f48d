"""Interleaved timing, so that a machine that speeds up or slows down favours neither side."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

Trial = Callable[[], float]


@dataclass(frozen=True)
class Times:
    """Milliseconds."""

    median: float
    p99: float

    @classmethod
    def of(cls, seconds: list[float]) -> Times:
        ordered = sorted(seconds)
        return cls(
            statistics.median(ordered) * 1000, ordered[min(len(ordered) - 1, len(ordered) * 99 // 100)] * 1000
        )


def timed(work: Callable[[], object]) -> Trial:
    def trial() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return trial


def process(*argv: str) -> Trial:
    """A whole process, from spawn to exit. It must succeed."""
    quiet = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in (0, 1)]

    def run() -> None:
        if status := os.waitpid(os.posix_spawnp(argv[0], argv, os.environ, file_actions=quiet), 0)[1]:
            raise RuntimeError(f"{argv} ended with status {status}")

    return timed(run)


def interleave(ours: Trial, peer: Trial, rounds: int, pause: float = 0.02) -> tuple[Times, Times]:
    """The pause lets the kernel finish taking down one side's namespaces before the other starts."""
    samples: tuple[list[float], list[float]] = ([], [])
    warm_up = max(1, rounds // 20)
    for _ in range(warm_up + rounds):
        for trial, taken in zip((ours, peer), samples):
            taken.append(trial())
            time.sleep(pause)
    return Times.of(samples[0][warm_up:]), Times.of(samples[1][warm_up:])

"""A process's two streams as two iterators of lines, for a framework that reads them from two threads."""

from __future__ import annotations

import threading
from collections.abc import Iterator

from .. import Process, Result

BACKLOG = 16 << 20
"""The characters of a stream that wait. Past that, one that is being read holds the process up, and another loses
its oldest."""
LONGEST_LINE = 1 << 20


class Lines:
    def __init__(self, process: Process) -> None:
        self._changed = threading.Condition()
        self._waiting: dict[str, list[str]] = {"stdout": [], "stderr": []}
        self._sizes = dict.fromkeys(self._waiting, 0)
        self._read: set[str] = set()
        self._outcome: Result | Exception | None = None
        threading.Thread(target=self._pump, args=(process,), name="fumehood-lines", daemon=True).start()

    def _pump(self, process: Process) -> None:
        outcome: Result | Exception
        try:
            for chunk in process:
                self._add(chunk.stream, chunk.text)
            outcome = process.wait()
        except Exception as error:
            outcome = error
        with self._changed:
            self._outcome = outcome
            self._changed.notify_all()

    def _add(self, stream: str, text: str) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._sizes[stream] < BACKLOG or stream not in self._read)
            while self._sizes[stream] >= BACKLOG:
                self._sizes[stream] -= len(self._waiting[stream].pop(0))
            self._waiting[stream].append(text)
            self._sizes[stream] += len(text)
            self._changed.notify_all()

    def of(self, stream: str) -> Iterator[str]:
        rest = ""
        try:
            while True:
                with self._changed:
                    self._read.add(stream)
                    self._changed.wait_for(lambda: self._waiting[stream] or self._outcome)
                    taken, self._waiting[stream], self._sizes[stream] = self._waiting[stream], [], 0
                    self._changed.notify_all()
                *whole, rest = (rest + "".join(taken)).split("\n")
                yield from (line + "\n" for line in whole)
                if rest and (not taken or len(rest) > LONGEST_LINE):
                    yield rest
                    rest = ""
                if not taken:
                    return
        finally:
            with self._changed:
                self._read.discard(stream)
                self._changed.notify_all()

    def result(self, timeout: float | None) -> Result | None:
        with self._changed:
            self._changed.wait_for(lambda: self._outcome, timeout)
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome

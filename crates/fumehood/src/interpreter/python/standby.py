"""A copy-on-write copy of the interpreter, which takes over if a cell cannot be stopped or crashes."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` makes an enum of each number in a mask.
import contextlib
import gc
import os
import sys
import warnings
from os import _exit, fork, kill, waitpid
from signal import SIG_BLOCK, SIG_SETMASK, SIGKILL, SIGUSR1
from typing import Any

from . import descriptors

ALL_SIGNALS = _signal.valid_signals()
NAME = b"standby"


class Standby:
    def __init__(self, ours: list[int], limit: int | None) -> None:
        self.pid: int | None = None
        self._ours = ours
        self._limit = limit

    def is_too_large(self) -> bool:
        """A standby holds the old pages of all that a cell rewrites, and must never be why one fails."""
        if self._limit is None:
            return False
        _, resident, shared, *_ = _read("statm").split()
        return (int(resident) - int(shared)) * os.sysconf("SC_PAGESIZE") > self._limit

    def dismiss(self) -> None:
        if self.pid is not None:
            with contextlib.suppress(OSError):
                kill(self.pid, SIGKILL)
            self.pid = None

    def make(self) -> list[str] | None:
        """Returns None in the interpreter. In the standby it returns if that takes over, with warnings."""
        random: Any = sys.modules.get("random")
        # Forking reseeds it.
        generator = random.getstate() if hasattr(random, "getstate") else None
        threads = _other_threads()
        collecting = gc.isenabled()
        # No finalizer and no handler of the guest's may run in the copy while it has live descriptors.
        gc.disable()
        mask = _signal.pthread_sigmask(SIG_BLOCK, ALL_SIGNALS)
        try:
            with warnings.catch_warnings(module=warnings):
                warnings.simplefilter("ignore")
                parked = self._fork_twice()
        except OSError:
            return None  # No descriptor or process to spare.
        finally:
            _signal.pthread_sigmask(SIG_SETMASK, mask)
            if collecting:
                gc.enable()
        if parked is None:
            return None
        if generator is not None:
            random.setstate(generator)
        return recover(parked, threads)

    def _fork_twice(self) -> list[descriptors.Parked] | None:
        """The standby is not our child, or else a cell's `os.wait()` would wait for it."""
        reader, writer = os.pipe()
        try:
            if middle := fork():
                with contextlib.suppress(ChildProcessError):
                    waitpid(middle, 0)
                os.set_blocking(reader, False)
                self.pid = int(os.read(reader, 16))
                return None
            try:
                parked = descriptors.park([*self._ours, writer])
                os.setsid()
                disguise = _Disguise()
                if standby := fork():
                    os.write(writer, b"%d" % standby)
                    _exit(0)
                _signal.sigwait([SIGUSR1])
                disguise.drop()
            except BaseException:
                _exit(1)
            return parked
        finally:
            os.close(reader)
            os.close(writer)


class _Disguise:
    """Keeps the standby from a cell's `pkill python`, and last in line for the out-of-memory killer."""

    def __init__(self) -> None:
        self._arguments = int(_read("stat").rpartition(b")")[2].split()[45])
        self._was = (_read("comm").strip(), _read("cmdline"), _read("oom_score_adj").strip())
        _, arguments, score = self._was
        self._apply(NAME, NAME.ljust(len(arguments), b"\0"), b"%d" % min(int(score), 100))

    def drop(self) -> None:
        self._apply(*self._was)

    def _apply(self, name: bytes, arguments: bytes, score: bytes) -> None:
        for file, data, offset in (
            ("comm", name, 0),
            ("mem", arguments, self._arguments),
            ("oom_score_adj", score, 0),
        ):
            with contextlib.suppress(OSError):
                fd = os.open(f"/proc/self/{file}", os.O_WRONLY)
                try:
                    os.lseek(fd, offset, os.SEEK_SET)
                    os.write(fd, data)
                finally:
                    os.close(fd)


def _read(file: str) -> bytes:
    fd = os.open(f"/proc/self/{file}", os.O_RDONLY)
    try:
        return os.read(fd, 1 << 16)
    finally:
        os.close(fd)


def _other_threads() -> list[str]:
    threading = sys.modules.get("threading")
    return (
        [thread.name for thread in threading.enumerate() if thread is not threading.main_thread()]
        if threading
        else []
    )


def recover(parked: list[descriptors.Parked], threads: list[str]) -> list[str]:
    """Mends what a copy cannot bring along, and says what it could not."""
    loop = sys.modules.get(f"{__package__}.loop")
    ours = loop.abandon() if loop else set()
    closed = [entry.path for entry in descriptors.reopen(parked) if entry.fd not in ours]
    _settle_workers()
    notes = []
    if closed:
        notes.append(f"These files and sockets are no longer open, so open them again: {_some(closed)}.")
    if threads:
        notes.append(f"These threads no longer run: {_some(threads)}.")
    return notes


def _some(names: list[str]) -> str:
    return ", ".join(names[:10]) + (f" and {len(names) - 10} more" if len(names) > 10 else "")


def _settle_workers() -> None:
    """Tells the objects that stand for processes and threads that those are gone, lest they lie or hang."""

    def mark_killed(process: Any) -> None:
        if process.returncode is None:
            process.returncode = -SIGKILL

    def restart_threads(pool: Any) -> None:
        pool._threads.clear()
        pool._idle_semaphore = type(pool._idle_semaphore)(0)
        pool._work_queue = type(pool._work_queue)()

    def mark_broken(pool: Any) -> None:
        if pool._processes:
            pool._broken = "its processes were ended when the interpreter was rolled back"

    remedies = [
        ("subprocess", "Popen", mark_killed),
        ("multiprocessing.popen_fork", "Popen", mark_killed),
        ("concurrent.futures.thread", "ThreadPoolExecutor", restart_threads),
        ("concurrent.futures.process", "ProcessPoolExecutor", mark_broken),
        ("multiprocessing.pool", "Pool", lambda pool: setattr(pool, "_state", "TERMINATE")),
    ]
    classes = {
        getattr(sys.modules[module], name, None): remedy
        for module, name, remedy in remedies
        if module in sys.modules
    }
    kinds = tuple(kind for kind in classes if isinstance(kind, type))
    for value in gc.get_objects() if kinds else ():
        if issubclass(type(value), kinds):
            for kind in kinds:
                if issubclass(type(value), kind):
                    with contextlib.suppress(AttributeError):
                        classes[kind](value)

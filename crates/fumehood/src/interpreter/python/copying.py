"""What every copy of the interpreter has in common, be it a standby or a fork."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` makes an enum of each number in a mask.
import contextlib
import gc
import os
import sys
import warnings
from signal import SIG_BLOCK, SIG_SETMASK, SIGKILL
from typing import Any

QUIET: Any = [("ignore", None, DeprecationWarning, None, 0)]
ALL_SIGNALS = _signal.valid_signals()


class Copying:
    """Surrounds a fork. In it no finalizer and no handler of the guest's runs, in either process."""

    def __enter__(self) -> Copying:
        random: Any = sys.modules.get("random")
        # Forking reseeds it.
        self._generator = random.getstate() if hasattr(random, "getstate") else None
        self._threads = _other_threads()
        self.has_children = _has_children()
        self._collecting = gc.isenabled()
        gc.disable()
        self._mask = _signal.pthread_sigmask(SIG_BLOCK, ALL_SIGNALS)
        # From Python 3.12 on, a fork with threads warns.
        self._filters: Any = warnings.filters
        warnings.filters = QUIET
        return self

    def __exit__(self, *exception: Any) -> None:
        warnings.filters = self._filters
        _signal.pthread_sigmask(SIG_SETMASK, self._mask)
        if self._collecting:
            gc.enable()

    def recover(self, closed: dict[int, str], *, has_workers: bool = True) -> list[str]:
        """In the copy: mends what it could not bring along, and says what it could not mend."""
        if self._generator is not None:
            sys.modules["random"].setstate(self._generator)
        loop = sys.modules.get(f"{__package__}.loop")
        ours = loop.abandon() if loop else set()
        # This looks at every object, and so copies every page that holds one.
        if has_workers or self._threads:
            _settle_workers()
        notes = []
        if paths := [path for fd, path in closed.items() if fd not in ours]:
            notes.append(f"These files and sockets are no longer open, so open them again: {_some(paths)}.")
        if self._threads:
            notes.append(f"These threads no longer run: {_some(self._threads)}.")
        return notes


def read_own(file: str) -> bytes:
    """One of this process's files in `/proc`."""
    fd, parts = os.open(f"/proc/self/{file}", os.O_RDONLY), []
    try:
        while part := os.read(fd, 1 << 16):
            parts.append(part)
        return b"".join(parts)
    finally:
        os.close(fd)


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _other_threads() -> list[str]:
    threading = sys.modules.get("threading")
    return (
        [thread.name for thread in threading.enumerate() if thread is not threading.main_thread()]
        if threading
        else []
    )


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
            pool._broken = "its processes did not come along when the interpreter was rolled back or forked"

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

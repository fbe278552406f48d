"""Single steps on files. None waits on a FIFO or a device."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Generator
from typing import Any

from .link import PIECE, to_text

PAGE = 64


def open_regular(path: bytes, flags: int, mode: int = 0o666) -> int:
    with contextlib.suppress(FileNotFoundError):
        found = os.stat(path).st_mode
        if stat.S_ISDIR(found):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        if not stat.S_ISREG(found):
            raise OSError(errno.EINVAL, "it is not a regular file")
    return os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY, mode)


def read(path: bytes) -> Generator[Any, None, None]:
    with open(open_regular(path, os.O_RDONLY), "rb", buffering=0) as file:
        yield os.fstat(file.fileno()).st_size
        while piece := file.read(4 * PIECE):
            yield piece


def create(path: bytes, mode: int | None) -> int:
    fd = open_regular(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    if mode is not None:
        # It may be another user's file, which can be written all the same.
        with contextlib.suppress(PermissionError):
            os.fchmod(fd, mode & 0o777)
    return fd


def describe(path: bytes, follow: bool = False) -> dict[str, Any]:
    found = os.stat(path, follow_symlinks=follow)
    return {
        "name": to_text(os.path.basename(path.rstrip(b"/"))),
        "mode": found.st_mode,
        "size": found.st_size,
        "identity": (found.st_dev, found.st_ino),
        "modified": divmod(max(found.st_mtime_ns, 0), 10**9),
        "target": to_text(os.readlink(path)) if stat.S_ISLNK(found.st_mode) else None,
    }


def listing(path: bytes) -> Generator[Any, None, None]:
    page = []
    with os.scandir(path) as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):
                page.append(describe(entry.path))
            if len(page) == PAGE:
                yield page
                page = []
    yield page

"""Forks the interpreter into a nested sandbox.

The policy is not made here. Init hands over descriptors and a compiled filter, this makes the few calls that
only the process itself can, and init then examines the result from outside.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
from os import _exit, fork, waitpid

from . import belongings
from .channel import Channel, receive_with_descriptors
from .copying import read_own

# These calls hold the interpreter's lock, as a fork must.
libc = ctypes.PyDLL(None, use_errno=True)

LANDLOCK_RESTRICT_SELF = 446
PR_SET_SECCOMP, SECCOMP_MODE_FILTER, PR_CAPBSET_DROP = 22, 2, 24
CAPABILITY_VERSION = 0x20080522


class Program(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("code", ctypes.c_char_p))


def cross(channel: Channel, streams: list[int]) -> dict[int, str] | None:
    """Returns None here. In the copy it returns the descriptors that could not be brought along.

    `streams` are the standard ones, whose every copy leads to the new sandbox's afterwards.
    """
    if not channel.descriptors:
        return None
    door = channel.descriptors.pop(0)
    try:
        if middle := fork():
            with contextlib.suppress(ChildProcessError):
                waitpid(middle, 0)
            os.close(door)
            return None
    except OSError as error:
        os.read(door, 1)
        _refuse(door, error)
        return None
    try:
        closed = _go_through(door, [*streams, channel.fd], channel.descriptors)
        # The first child is born inside, and the second becomes init's own when the first exits.
        if _fork():
            _exit(0)
        if newcomer := _fork():
            os.write(door, b"%d" % newcomer)
            _exit(0)
        os.close(door)
        os.setsid()
    except BaseException as error:
        _refuse(door, error)
        _exit(1)
    channel.take_over(discard=False)
    # OpenSSL tells a fork by its id, which may be the same again in a new namespace.
    if ssl := sys.modules.get("_ssl"):
        ssl.RAND_add(os.urandom(48), 48)
    return closed


def _refuse(door: int, error: BaseException) -> None:
    """The cause, and on a second line a hint."""
    with contextlib.suppress(OSError):
        is_full = isinstance(error, BlockingIOError)
        text = (
            "there is no room for another process\nend some, or raise max_processes"
            if is_full
            else str(error)
        )
        os.write(door, text.encode(errors="replace"))
        os.close(door)


def _go_through(door: int, old: list[int], other_doors: list[int]) -> dict[int, str]:
    message, fds = receive_with_descriptors(door)
    while other_doors:
        os.close(other_doors.pop())
    new, namespaces = fds[:4], fds[4:11]
    rulesets, cgroups = fds[11 : 11 + message[0]], fds[11 + message[0] :]
    # A library may have started a thread on noticing the fork, and then no namespace can be entered.
    if int(read_own("stat").rpartition(b")")[2].split()[17]) > 1 and _fork():
        _exit(0)
    held = belongings.Belongings(libc, ignore={door, *fds})
    for cgroup in cgroups:
        os.write(cgroup, b"0")
    for namespace in namespaces:
        _check(libc.setns(namespace, 0))
    _confine(rulesets, message[1:])
    closed = held.move(old, new)
    for fd in fds:
        os.close(fd)
    return closed


def _confine(rulesets: list[int], program: bytes) -> None:
    capability = 0
    while libc.prctl(PR_CAPBSET_DROP, capability, 0, 0, 0) == 0:
        capability += 1
    _check(libc.capset((ctypes.c_uint32 * 2)(CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()))
    for ruleset in rulesets:
        _check(libc.syscall(LANDLOCK_RESTRICT_SELF, ruleset, 0))
    if program:
        _check(
            libc.prctl(
                PR_SET_SECCOMP, SECCOMP_MODE_FILTER, ctypes.byref(Program(len(program) // 8, program)), 0, 0
            )
        )


def _fork() -> int:
    """With one thread, there is nothing for Python to mend after it."""
    return _check(libc.fork())


def _check(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result

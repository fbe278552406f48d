"""What is raised when fumehood cannot do its job. What a guest's code does is a `Result`."""

from __future__ import annotations

import errno
import os
from typing import Any, Union

Name = Union[str, list[int]]


class SandboxError(Exception):
    """A step that failed, its cause, and what to do about it."""

    def __init__(self, step: str, cause: str, hint: str | None = None, path: str | None = None) -> None:
        super().__init__(step, cause, hint, path)
        self.step = step
        self.cause = cause
        self.hint = hint
        self.path = path

    def __str__(self) -> str:
        lines = [
            f"cannot {self.step}",
            f"  cause: {self.cause}",
            *([f"  hint: {self.hint}"] if self.hint else []),
        ]
        return "\n".join(map(printable, lines))


class ConfigError(SandboxError):
    """A setting or an argument is wrong."""


class UnsupportedError(SandboxError):
    """The provider cannot do or enforce what was asked, here."""


class SandboxClosedError(SandboxError):
    """The sandbox has ended."""


class ProviderError(SandboxError):
    """The provider or the helper process failed."""


def printable(text: str) -> str:
    """A guest's text, with what could drive a terminal written as escapes."""
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() or c == "\t" else ascii(c)[1:-1] for c in text)
    )


def from_name(name: Name) -> str:
    return name if isinstance(name, str) else os.fsdecode(bytes(name))


def from_failure(failure: dict[str, Any]) -> Exception:
    path = None if failure["path"] is None else from_name(failure["path"])
    if failure["kind"] == "file":
        if failure["errno"] is not None:
            return OSError(failure["errno"], os.strerror(failure["errno"]), path)
        message = str(SandboxError(failure["step"], failure["cause"], failure["hint"]))
        return OSError(errno.EINVAL, message) if failure["is_invalid"] else OSError(message)
    kinds = {"config": ConfigError, "unsupported": UnsupportedError, "closed": SandboxClosedError}
    return kinds.get(failure["kind"], ProviderError)(failure["step"], failure["cause"], failure["hint"], path)

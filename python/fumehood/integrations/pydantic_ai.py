"""A workspace for Pydantic AI."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import math
import posixpath
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.workspaces import (
    CommandResult,
    FileEntry,
    WorkspaceOutputLimitError,
    WorkspaceRef,
    WorkspaceTimeoutError,
    WorkspaceUnavailableError,
)

from .. import AsyncSandbox, FileInfo, SandboxClosedError

PROVIDER = "fumehood"


class FumehoodWorkspaceBackend:
    """A detached sandbox, which the first operation makes or finds. It lasts until `destroy`, or its `ttl`."""

    def __init__(self, ref: WorkspaceRef | None = None, **settings: Any) -> None:
        """`settings` are those of `fumehood.Sandbox`, for when there is no `ref`."""
        if ref is not None and ref.provider != PROVIDER:
            raise ValueError(f"{ref} is not a workspace of fumehood's")
        self._ref, self._settings = ref, {"max_output": "10M", **settings}
        self._opening: asyncio.Task[AsyncSandbox] | None = None

    @property
    def ref(self) -> WorkspaceRef | None:
        return self._ref

    async def _start(self) -> AsyncSandbox:
        if self._ref is not None:
            return await AsyncSandbox.attach(self._ref.id)
        sandbox = await AsyncSandbox(**self._settings, detach=True).start()
        self._ref = WorkspaceRef(provider=PROVIDER, id=sandbox.id)
        return sandbox

    @contextlib.asynccontextmanager
    async def _open(self) -> AsyncIterator[AsyncSandbox]:
        # One task, so that first operations share a sandbox, and one that is cancelled does not lose it.
        task = self._opening
        if task is None or (task.done() and (task.cancelled() or task.exception())):
            task = self._opening = asyncio.create_task(self._start())
        try:
            yield task.result() if task.done() else await asyncio.shield(task)
        except SandboxClosedError as error:
            raise WorkspaceUnavailableError(str(error)) from error

    async def destroy(self) -> None:
        """Ends the sandbox, if there is one."""
        if self._ref is not None or self._opening is not None:
            with contextlib.suppress(WorkspaceUnavailableError):
                async with self._open() as sandbox:
                    await sandbox.destroy()

    async def working_dir(self) -> str:
        async with self._open() as sandbox:
            return str(sandbox.guest_workspace)

    async def run(
        self,
        command: str | Sequence[str],
        *,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        if isinstance(command, str) != shell:
            raise TypeError("a string takes shell=True, and a sequence shell=False")
        if not command and not shell:
            raise ValueError("the command is empty")
        if timeout is not None and not 0 < timeout < math.inf:
            raise ValueError("timeout must be a positive finite number or None")
        async with self._open() as sandbox:
            result = await sandbox.run(
                command, env=env, timeout=timeout or self._settings.get("timeout", math.inf)
            )
        if result.error and result.limit == "timeout":
            raise WorkspaceTimeoutError(result.error.message, stdout=result.stdout, stderr=result.stderr)
        if any(result.truncated.values()):
            # A stream that was cut has just the limit, of which the first half is its beginning.
            limit = max(len(result.stdout_bytes), len(result.stderr_bytes))
            half = limit // 2
            message = f"the command wrote more than max_output, {limit} bytes"
            raise WorkspaceOutputLimitError(
                message, limit=limit, stdout=result.stdout[:half], stderr=result.stderr[:half]
            )
        return CommandResult(exit_code=result.exit_code, stdout=result.stdout, stderr=result.stderr)

    async def read_bytes(self, path: str) -> bytes:
        async with self._open() as sandbox:
            return await sandbox.read_bytes(path)

    async def write_bytes(self, path: str, data: bytes) -> None:
        async with self._open() as sandbox:
            await sandbox.write_file(path, data)

    async def stat(self, path: str) -> FileEntry:
        async with self._open() as sandbox:
            return _entry(path, await sandbox.stat(path, follow_symlinks=True))

    async def list_dir(self, path: str) -> list[FileEntry]:
        async with self._open() as sandbox:
            entries = []
            for info in await sandbox.list_dir(path):
                inner = posixpath.join(path, info.name)
                # A link may lead nowhere.
                with contextlib.suppress(OSError):
                    info = await sandbox.stat(inner, follow_symlinks=True) if info.kind == "symlink" else info
                entries.append(_entry(inner, info))
            return entries

    async def make_dir(self, path: str) -> None:
        async with self._open() as sandbox:
            await sandbox.create_dir(path)

    async def remove(self, path: str) -> None:
        async with self._open() as sandbox:
            try:
                await sandbox.remove(path)
            except OSError as error:
                if error.errno == errno.EINVAL:
                    raise ValueError(str(error)) from error
                raise

    async def realpath(self, path: str) -> str:
        code = "import os, sys; print(os.path.realpath(sys.argv[1]), end='')"
        result = await self.run(["python3", "-I", "-S", "-c", code, path], timeout=30)
        if result.exit_code:
            raise OSError(f"cannot resolve {path!r}: {result.stderr}")
        return result.stdout

    async def exists(self, path: str) -> bool:
        try:
            return bool(await self.stat(path))
        except OSError:
            return False


def _entry(path: str, info: FileInfo) -> FileEntry:
    size = info.size if info.kind == "file" else None
    return FileEntry(name=posixpath.basename(path), path=path, is_dir=info.kind == "dir", size=size)


class FumehoodWorkspace(AbstractCapability[Any]):
    """Gives each conversation a sandbox of its own, with these settings of `fumehood.Sandbox`."""

    def __init__(self, **settings: Any) -> None:
        self._settings = settings

    def get_workspace(
        self, ctx: RunContext[Any], *, ref: WorkspaceRef | None
    ) -> FumehoodWorkspaceBackend | None:
        return (
            FumehoodWorkspaceBackend(ref, **self._settings)
            if ref is None or ref.provider == PROVIDER
            else None
        )

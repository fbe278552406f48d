"""The `fumehood` sandbox of Inspect, which finds it through an entry point."""

from __future__ import annotations

import errno
import json
import math
import os
from typing import Any, Literal, overload

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUserUnsupportedError,
    sandboxenv,
)
from pydantic import BaseModel, ConfigDict

from .. import AsyncSandbox, ConfigError


class FumehoodConfig(BaseModel):
    """Settings of `fumehood.Sandbox` that JSON can hold. Inspect writes them to its log."""

    model_config = ConfigDict(extra="allow", frozen=True)

    def __hash__(self) -> int:
        return hash(json.dumps(self.model_dump(mode="json"), sort_keys=True))


@sandboxenv(name="fumehood")
class FumehoodSandboxEnvironment(SandboxEnvironment):
    """One sandbox for each sample. Its config is a `FumehoodConfig`, or the path of a config file."""

    def __init__(self, sandbox: AsyncSandbox, timeout: float | str | None = math.inf) -> None:
        """`timeout` is for a command that has none of its own."""
        super().__init__()
        self.sandbox, self._timeout = sandbox, timeout

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return FumehoodConfig(**config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        if isinstance(config, str):
            return {"default": cls(await AsyncSandbox.from_config(config).start(), None)}
        settings = {
            "max_output": SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE,
            **(config.model_dump() if config else {}),
        }
        return {"default": cls(await AsyncSandbox(**settings).start(), settings.get("timeout", math.inf))}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            await environment.as_type(cls).sandbox.destroy()

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        _check(user)
        try:
            result = await self.sandbox.run(
                cmd, stdin=input, cwd=cwd, env=env, timeout=timeout or self._timeout
            )
        except ConfigError as error:
            # A model may have chosen the folder or the arguments, and should hear of it.
            return ExecResult(False, 126, "", f"{error}\n")
        if result.error and result.limit == "timeout":
            message = f"Command {result.error.message}"
            raise SandboxTimeoutError(message, result.stdout + result.stderr, reason="command")
        if any(result.truncated.values()):
            raise OutputLimitExceededError(
                SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR, result.stdout + result.stderr
            )
        if result.exit_code == 126 and result.stderr.startswith(f"fumehood: {cmd[0]}: Permission denied"):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), cmd[0])
        limit = result.error.traceback if result.error else ""
        return ExecResult(result.success, result.exit_code, result.stdout, result.stderr + limit)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        _check(user)
        await self.sandbox.write_file(file, contents)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...
    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...
    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        _check(user)
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        size = (await self.sandbox.stat(file, follow_symlinks=True)).size
        if size > limit or len(data := await self.sandbox.read_bytes(file)) > limit:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return data.decode() if text else data


def _check(user: str | None) -> None:
    if user not in (None, "user"):
        raise SandboxUserUnsupportedError(f"a fumehood sandbox has the one account 'user', and no {user!r}")

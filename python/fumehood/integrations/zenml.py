"""A sandbox flavor for ZenML. Register it with
`zenml sandbox flavor register fumehood.integrations.zenml.FumehoodSandboxFlavor`."""

from __future__ import annotations

import logging
import shlex
import time
from collections.abc import Iterator
from typing import Any, cast

from pydantic import Field
from zenml.sandboxes.base import BaseSandbox, BaseSandboxConfig, BaseSandboxFlavor, BaseSandboxSettings
from zenml.sandboxes.process import SandboxExecError, SandboxProcess
from zenml.sandboxes.session import SandboxSession
from zenml.sandboxes.snapshot import SandboxSnapshot

from .. import ConfigError, Process, Sandbox, SandboxError
from .._errors import printable
from ._lines import Lines


class FumehoodSandboxSettings(BaseSandboxSettings):
    forward_env: bool | list[str] | None = Field(
        default=None,
        description="Which of the step's variables a session gets: all, none, or these. Unset, the provider chooses.",
    )
    provider: str = Field(
        default="native", description="Where code runs, such as native, docker or kubernetes."
    )
    ttl: float | str = Field(default="1h", description="How long a session lasts unless it is destroyed.")
    options: dict[str, Any] = Field(
        default_factory=dict, description="Other settings of fumehood.Sandbox, such as memory or allow_hosts."
    )


class FumehoodSandboxConfig(BaseSandboxConfig, FumehoodSandboxSettings):
    pass


class FumehoodSandboxProcess(SandboxProcess):
    def __init__(self, process: Process, session: SandboxSession, started_at: float) -> None:
        super().__init__(session=session, started_at=started_at)
        self._process, self._lines = process, Lines(process)

    def stdout(self) -> Iterator[str]:
        return self._session._wrap_stream(self._lines.of("stdout"), log_level=logging.INFO)

    def stderr(self) -> Iterator[str]:
        return self._session._wrap_stream(self._lines.of("stderr"), log_level=logging.ERROR)

    def wait(self, timeout: float | None = None) -> int:
        if (result := self._lines.result(timeout)) is None:
            raise TimeoutError(f"still running after {timeout} seconds")
        return result.exit_code

    def kill(self) -> None:
        self._process.kill()

    @property
    def exit_code(self) -> int | None:
        result = self._lines.result(0)
        return None if result is None else result.exit_code


class FumehoodSandboxSession(SandboxSession):
    def __init__(self, sandbox: Sandbox, *, parent: BaseSandbox, destroy_on_exit: bool = False) -> None:
        super().__init__(id=sandbox.id, parent=parent, destroy_on_exit=destroy_on_exit)
        self.sandbox = sandbox

    def _exec(
        self, command: str | list[str], *, cwd: str | None = None, env: dict[str, str] | None = None
    ) -> SandboxProcess:
        words, started_at = shlex.split(command) if isinstance(command, str) else command, time.time()
        self._log_command(words)
        try:
            process = self.sandbox.spawn(words, stdin=b"", cwd=cwd, env=env, lossless=True)
        except SandboxError as error:
            raise SandboxExecError(str(error)) from error
        return FumehoodSandboxProcess(process, self, started_at)

    def _emit_log(self, message: str, *, level: int = logging.INFO) -> None:
        super()._emit_log(printable(message), level=level)

    def _create_snapshot(self) -> SandboxSnapshot:
        return SandboxSnapshot(sandbox_id=self._parent.id, ref=self.sandbox.snapshot().id)

    def _upload_file(self, local_path: str, remote_path: str) -> None:
        self.sandbox.upload(local_path, remote_path)

    def _download_file(self, remote_path: str, local_path: str) -> None:
        self.sandbox.download(remote_path, local_path)

    def _close(self) -> None:
        self.sandbox.close()

    def _destroy(self) -> None:
        self.sandbox.destroy()


class FumehoodSandbox(BaseSandbox):
    @property
    def settings_class(self) -> type[FumehoodSandboxSettings]:
        return FumehoodSandboxSettings

    def _start(self, override: BaseSandboxSettings | None, **more: Any) -> Sandbox:
        settings = cast(FumehoodSandboxSettings, self.resolve_settings(override))
        own = settings.model_dump(include={"provider", "forward_env", "ttl"})
        if "timeout" in settings.options:
            raise ConfigError(
                "set timeout", "ZenML's commands have no time limit", "bound the session with ttl"
            )
        return Sandbox(
            **own, env=self._resolve_session_environment(settings), detach=True, **settings.options, **more
        )

    def create_session(
        self, settings: BaseSandboxSettings | None = None, destroy_on_exit: bool = False
    ) -> SandboxSession:
        return FumehoodSandboxSession(self._start(settings), parent=self, destroy_on_exit=destroy_on_exit)

    def attach(self, session_id: str) -> SandboxSession:
        return FumehoodSandboxSession(Sandbox.attach(session_id), parent=self)

    def restore(self, snapshot: SandboxSnapshot) -> SandboxSession:
        self._validate_snapshot(snapshot)
        return FumehoodSandboxSession(self._start(None, snapshot=snapshot.ref), parent=self)


class FumehoodSandboxFlavor(BaseSandboxFlavor):
    @property
    def name(self) -> str:
        return "fumehood"

    @property
    def config_class(self) -> type[FumehoodSandboxConfig]:
        return FumehoodSandboxConfig

    @property
    def implementation_class(self) -> type[FumehoodSandbox]:
        return FumehoodSandbox

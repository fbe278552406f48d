"""A sandbox provider for MemoRizz. Importing this registers it as `fumehood`."""

from __future__ import annotations

import logging
import threading
from typing import Any

from memorizz.sandbox.base import SandboxProvider, register_provider
from memorizz.sandbox.models import ExecutionResult

from .. import ConfigError, Result, Sandbox, SandboxClosedError, SandboxError

logger = logging.getLogger(__name__)


class FumehoodProvider(SandboxProvider):
    """One sandbox, whose variables and files last until `close`."""

    provider_name = "fumehood"

    def __init__(self, config: dict[str, Any] | None = None, **settings: Any) -> None:
        """It takes the settings of `fumehood.Sandbox`, but with `backend` for that one's `provider`, and MemoRizz's
        `session_timeout`, `max_execution_timeout` and `allow_internet_access`."""
        self._given = {
            name: value for name, value in {**(config or {}), **settings}.items() if name != "provider"
        }
        super().__init__(self._given)
        self._lock = threading.Lock()
        self._sandbox: Sandbox | None = None

    def _open(self) -> Sandbox:
        settings = {name: value for name, value in self._given.items() if name != "max_execution_timeout"}
        if any(isinstance(self._given.get(name), str) for name in ("timeout", "max_execution_timeout")):
            raise ConfigError("set a timeout", "it is text", "give a number of seconds, as MemoRizz does")
        if "session_timeout" in settings:
            settings["ttl"] = settings.pop("session_timeout")
        is_online = settings.pop("allow_internet_access", None)
        if is_online is False and settings.get("allow_hosts"):
            raise ConfigError("set allow_hosts", "allow_internet_access is false", "leave one of them out")
        if settings.get("backend") in ("e2b", "daytona") and is_online:
            settings["provider_options"] = {
                **settings.get("provider_options", {}),
                "allow_internet_access": True,
            }
        elif is_online is not None:
            settings.setdefault("allow_hosts", ["*"] if is_online else [])
        with self._lock:
            self._sandbox = self._sandbox or Sandbox(provider=settings.pop("backend", "native"), **settings)
            return self._sandbox

    @property
    def is_security_sandbox(self) -> bool:
        return self._open().enforced["isolation"] != "none"

    def get_config(self) -> dict[str, Any]:
        """MemoRizz stores this, so a secret's value is left out. It then comes from the variable of its name."""
        config = {"provider": self.provider_name, **self._given}
        if secrets := config.get("secrets"):
            config["secrets"] = {name: {"hosts": secret["hosts"]} for name, secret in secrets.items()}
        return config

    def validate_configuration(self) -> str | None:
        try:
            self._open()
        except (SandboxError, TypeError) as error:
            return str(error)
        return None

    def execute_code(
        self, code: str, language: str = "python", timeout: int = 30, envs: dict[str, str] | None = None
    ) -> ExecutionResult:
        limits = (timeout, self._given.get("max_execution_timeout"), self._given.get("timeout"))
        seconds = min(limit for limit in limits if isinstance(limit, (int, float)))
        try:
            return _convert(self._open().execute(code, language, timeout=seconds, env=envs))
        except SandboxError as error:
            if isinstance(error, SandboxClosedError):
                # Its session_timeout is up, so the next call gets a new one.
                self.close()
            return ExecutionResult(error=str(error), exit_code=1, metadata={"provider": self.provider_name})

    def write_file(self, path: str, content: str) -> bool:
        try:
            self._open().write_file(path, content)
        except (OSError, SandboxError) as error:
            logger.warning("%s", error)
            return False
        return True

    def read_file(self, path: str) -> str | None:
        try:
            return self._open().read_file(path)
        except (OSError, SandboxError) as error:
            logger.warning("%s", error)
            return None

    def close(self) -> None:
        with self._lock:
            sandbox, self._sandbox = self._sandbox, None
        if sandbox:
            sandbox.close()


def _convert(result: Result) -> ExecutionResult:
    shown = [it.get("text/plain", f"<{', '.join(it)}>") for it in result.results]
    last = [] if result.return_value is None or result.return_value in shown else [result.return_value]
    details = {name: getattr(result, name) for name in ("limit", "state", "denied", "warnings")}
    return ExecutionResult(
        stdout=result.stdout.splitlines(),
        stderr=result.stderr.splitlines(),
        error=result.error.traceback.rstrip("\n") if result.error else None,
        exit_code=result.exit_code,
        results=shown + last,
        metadata={
            **result.metadata,
            **details,
            "provider": "fumehood",
            "backend": result.metadata["provider"],
        },
    )


register_provider("fumehood", FumehoodProvider)

"""Acorn's `ProcessSandbox`, with a real boundary."""

from __future__ import annotations

import asyncio
import json
import threading
from typing import Any

from acorn import tool
from acorn.services import sandbox as acorn

from .. import Result, Sandbox, SandboxError

FATES = {
    "kept": "Variables are kept.",
    "rolled_back": "Variables are kept, as they were before this call.",
    "lost": "Sandbox has been reset.",
}


class ProcessSandbox(acorn.Sandbox):
    """Runs Python in a sandbox. Variables persist from call to call."""

    def __init__(
        self,
        allowed_modules: list[str] | None = None,
        allowed_builtins: list[str] | None = None,
        namespace: dict[str, Any] | None = None,
        timeout: float = 30.0,
        **settings: Any,
    ) -> None:
        """The first four are Acorn's. `settings` are those of `fumehood.Sandbox`, such as `provider`."""
        self._settings: dict[str, Any] = {
            "allowed_modules": allowed_modules or [],
            "allowed_builtins": allowed_builtins,
            "namespace": namespace,
            "timeout": timeout,
            **settings,
        }
        self._lock = threading.Lock()
        self._sandbox: Sandbox | None = None
        self._users = 0

    def _open(self, users: int = 0) -> Sandbox:
        with self._lock:
            self._sandbox = self._sandbox or Sandbox(**self._settings)
            self._users += users
            return self._sandbox

    def _leave(self) -> None:
        # Acorn sets up and tears down around each call of a module, and calls may overlap.
        with self._lock:
            self._users = max(self._users - 1, 0)
            if self._sandbox and not self._users:
                sandbox, self._sandbox = self._sandbox, None
                sandbox.close()

    async def setup(self) -> None:
        await asyncio.to_thread(self._open, 1)

    async def teardown(self) -> None:
        await asyncio.to_thread(self._leave)

    async def health(self) -> bool:
        try:
            return self._sandbox is not None and bool(await asyncio.to_thread(self._sandbox.stat, "."))
        except SandboxError:
            return False

    @tool
    def execute(self, code: str) -> str:
        """Run Python code, and return its output and the value of its last expression.

        Args:
            code: The Python code to run
        """
        result = self._open().execute(code)
        fields = {"stdout": result.stdout, "stderr": _complaints(result, self._settings["timeout"])}
        return json.dumps({**fields, "return_value": result.return_value, "success": result.success})

    @tool
    def reset(self) -> str:
        """Forget all variables and imports."""
        self._open().reset()
        return "Sandbox state reset."


def _complaints(result: Result, timeout: float) -> str:
    """Acorn's result has only `stderr` to say what went wrong in."""
    if result.limit == "timeout":
        # The `process` provider has said it already.
        said = f"Execution timed out after {float(timeout)}s. {FATES[result.state or 'lost']}"
        return result.stderr.removesuffix(said) + said
    traceback = result.error.traceback if result.error else ""
    return result.stderr.removesuffix(traceback) + traceback + "\n".join(result.warnings)

"""A sandbox backend for Deep Agents."""

from __future__ import annotations

import errno
import math

from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox

from .. import Sandbox

ERRORS: dict[type[Exception], str] = {
    FileNotFoundError: "file_not_found",
    PermissionError: "permission_denied",
    IsADirectoryError: "is_directory",
    NotADirectoryError: "invalid_path",
}


class FumehoodSandbox(BaseSandbox):
    """Works in an open sandbox, which stays the caller's to close."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox

    @property
    def id(self) -> str:
        return self.sandbox.id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """No `timeout` is the sandbox's own, and 0 is none."""
        result = self.sandbox.run(command, timeout=math.inf if timeout == 0 else timeout, merge_stderr=True)
        notes = [result.error.traceback] if result.error else []
        notes += [f"denied: {it['host']}:{it['port']}; {it['hint']}\n" for it in result.denied]
        exit_code = 124 if result.limit == "timeout" else result.exit_code
        return ExecuteResponse(result.stdout + "".join(notes), exit_code, any(result.truncated.values()))

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        responses = []
        for path, content in files:
            try:
                self.sandbox.write_file(_absolute(path), content)
                responses.append(FileUploadResponse(path))
            except OSError as error:
                responses.append(FileUploadResponse(path, error=_name(error)))
        return responses

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        responses = []
        for path in paths:
            try:
                responses.append(FileDownloadResponse(path, self.sandbox.read_bytes(_absolute(path))))
            except OSError as error:
                responses.append(FileDownloadResponse(path, error=_name(error)))
        return responses


def _absolute(path: str) -> str:
    if not path.startswith("/") or "\0" in path:
        raise NotADirectoryError(path)
    return path


def _name(error: OSError) -> str:
    return ERRORS.get(type(error), "permission_denied" if error.errno == errno.EROFS else str(error))

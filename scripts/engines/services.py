"""Starts a program in the background, and waits until it serves."""

import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
ENGINES = CHECKOUT / "target/engines"
LOGS = ENGINES / "scratch"
DATA = LOGS / "data"

_started: dict[str, subprocess.Popen[bytes]] = {}


def write(name: str, text: str) -> Path:
    path = DATA / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def start(name: str, *command: object, env: dict[str, str] | None = None) -> None:
    """It ends with the PID namespace."""
    with open(LOGS / f"{name}.log", "w") as log:
        _started[name] = subprocess.Popen(
            list(map(str, command)), stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env, cwd=DATA
        )


def succeeds(*command: object) -> bool:
    return subprocess.run(list(map(str, command)), capture_output=True).returncode == 0


def wait_for(name: str, is_ready: Callable[[], object]) -> None:
    deadline = time.monotonic() + 120
    while not is_ready():
        if time.monotonic() > deadline or _started[name].poll() is not None:
            sys.exit(f"{name} did not start:\n{(LOGS / f'{name}.log').read_text()[-4000:]}")
        time.sleep(0.2)

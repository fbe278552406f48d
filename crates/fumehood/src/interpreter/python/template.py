"""An interpreter that only imports modules, and forks into each sandbox that wants them."""

from __future__ import annotations

import contextlib
import gc
import os
import site
import sys
from importlib import import_module, invalidate_caches
from os import _exit
from typing import Any

from .channel import Channel
from .copying import Copying
from .crossing import cross


def serve(channel: Channel, modules: list[str]) -> dict[str, Any]:
    """Returns only in a copy, with the settings of its sandbox."""
    gc.disable()
    for name in modules:
        # The copy tries again, where it sees the workspace, and reports what is wrong.
        with contextlib.suppress(Exception, SystemExit):
            import_module(name)
    given, unseen = dict(os.environ), _unseen_folders()
    # The collector would write to every object, and so give each copy its own pages.
    gc.freeze()
    gc.enable()
    channel.send("ready")
    with Copying():
        while channel.receive() is not None:
            if cross(channel, [0, 1, 2]) is not None:
                settings = channel.receive() or _exit(1)
                break
        else:
            _exit(0)
    _reseed()
    _move_in(settings, given, unseen)
    return settings


def _unseen_folders() -> list[str]:
    """What `site` passed over because it is not here, such as an editable install in a workspace."""
    folders = []
    for packages in filter(os.path.isdir, site.getsitepackages()):
        for name in sorted(name for name in os.listdir(packages) if name.endswith(".pth")):
            with contextlib.suppress(OSError), open(os.path.join(packages, name), errors="replace") as lines:
                folders += [line.rstrip() for line in lines if line.startswith("/")]
    return [folder for folder in folders if folder not in sys.path]


def _move_in(settings: dict[str, Any], imported: dict[str, str], unseen: list[str]) -> None:
    """`imported` is the environment as the imports left it, and what they set there stays."""
    os.chdir(bytes(settings["workspace"]))
    with open("/proc/self/environ", "rb") as file:
        started = dict(os.fsdecode(entry).partition("=")[::2] for entry in file.read().split(b"\0"))
    for name, value in settings["environment"].items():
        if imported.get(name) == started.get(name) != value:
            os.environ[name] = value
    added = [os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(":") if entry]
    sys.path[:0] = [entry for entry in added if entry not in sys.path]
    sys.path += filter(os.path.isdir, unseen)
    for entry, finder in list(sys.path_importer_cache.items()):
        if finder is None:
            del sys.path_importer_cache[entry]
    invalidate_caches()


def _reseed() -> None:
    """Python reseeds `random` itself."""
    modules: dict[str, Any] = sys.modules
    if "numpy.random" in modules:
        modules["numpy.random"].seed(memoryview(os.urandom(32)).cast("I").tolist())
    if "torch" in modules:
        modules["torch"].seed()
    if "tempfile" in modules:
        modules["tempfile"]._name_sequence = None
    if "multiprocessing.process" in modules:
        modules["multiprocessing.process"].current_process().authkey = os.urandom(32)

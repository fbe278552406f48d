"""Builds a virtual environment in ./env. It runs in a sandbox, one step at a time, with its request on stdin."""

from __future__ import annotations

import base64
import configparser
import contextlib
import html
import json
import os
import re
import shutil
import subprocess
import sys
import urllib.request
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit


def configured(settings: dict[str, Any]) -> tuple[str | None, list[str], list[str]]:
    """The main index, the others, and the hosts that need no TLS."""
    parser = configparser.RawConfigParser(strict=False)
    for text in settings["pip"]:
        parser.read_string(text)
    pip = {
        key.replace("_", "-"): value
        for name in ("global", "install")
        if name in parser
        for key, value in parser[name].items()
    }

    def setting(key: str, *names: str) -> str:
        return next((value for name in names if (value := settings["variables"].get(name))), "") or pip.get(
            key, ""
        )

    uv_main, uv_others = settings["uv"]
    main = setting("", "UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL") or uv_main or pip.get("index-url")
    others = setting("extra-index-url", "UV_INDEX", "UV_EXTRA_INDEX_URL", "PIP_EXTRA_INDEX_URL").split()
    # uv's own form may put a name in front.
    unnamed = [re.sub(r"^[\w-]+=", "", url) for url in [main or "", *others, *uv_others]]
    return unnamed[0] or None, unnamed[1:], setting("trusted-host", "PIP_TRUSTED_HOST").split()


def create(uv: str | None) -> None:
    if not os.path.exists("env"):
        tool = [uv, "venv", "--quiet", "--python", sys.executable] if uv else [sys.executable, "-m", "venv"]
        subprocess.run([*tool, "env"], stdout=sys.stderr, check=True)


def installer(uv: str | None) -> list[str]:
    create(uv)
    if uv:
        # Bytecode is compiled now, because the environment is read-only later.
        return [uv, "pip", "install", "--python", "env/bin/python", "--compile-bytecode"]
    return ["env/bin/python", "-m", "pip", "install", "--disable-pip-version-check", "--progress-bar", "off"]


def default_index(uv: str | None) -> str:
    """The installer's own, as its help gives it."""
    usage = subprocess.run(
        [*installer(uv), "--help"], capture_output=True, text=True, env={**os.environ, "COLUMNS": "999"}
    )
    found = re.search(r"https://[\w.-]+/simple", usage.stdout)
    return found[0] if found else sys.exit("no package index is configured: set PIP_INDEX_URL")


def address(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https"):
        sys.exit("the package index must be an http:// or https:// one")
    host = parts.hostname or ""
    return f"{f'[{host}]' if ':' in host else host}:{parts.port or (443 if parts.scheme == 'https' else 80)}"


def file_hosts(index: str, package: str) -> set[str]:
    """The hosts that the index's page for a package links to."""
    parts = urlsplit(index)
    name = re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", package)[0]).lower()
    page = f"{parts._replace(netloc=parts.netloc.rpartition('@')[2]).geturl().rstrip('/')}/{name}/"
    request = urllib.request.Request(page, headers={"Accept": "text/html"})
    if parts.username:
        credentials = unquote(f"{parts.username}:{parts.password or ''}").encode()
        request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(credentials).decode()}")
    # If the page cannot be had, the installer says why.
    with contextlib.suppress(OSError), urllib.request.urlopen(request, timeout=120) as response:
        links = re.findall(r'href="([^"]+\.(?:whl|tar\.gz))["#?]', response.read().decode(errors="replace"))
        return {address(urljoin(response.url, html.unescape(link))) for link in links}
    return set()


def install(request: dict[str, Any], indexes: list[str], trusted: list[str]) -> None:
    print("Installing", *request["packages"])
    uv, others, hosts = request["uv"], " ".join(indexes[1:]), " ".join(trusted)
    # In variables, so that a password in a URL shows in no process list.
    values = {"PIP_INDEX_URL": indexes[0], "PIP_EXTRA_INDEX_URL": others, "PIP_TRUSTED_HOST": hosts}
    values |= {"UV_DEFAULT_INDEX": indexes[0], "UV_EXTRA_INDEX_URL": others, "UV_INSECURE_HOST": hosts}
    os.environ.update({name: value for name, value in values.items() if value})
    if code := subprocess.call([*installer(uv), "--", *request["packages"]]):
        sys.exit(code)
    if uv:
        # For the guest's own `pip install`. Debian's Python may have none to give.
        subprocess.run(["env/bin/python", "-m", "ensurepip", "--default-pip"], capture_output=True)
    shutil.rmtree("scratch", ignore_errors=True)


def main() -> None:
    # On disk, since /tmp is in memory and wheels can be large.
    os.makedirs("scratch", exist_ok=True)
    os.environ.pop("PYTHONPATH", None)
    os.environ.update(
        TMPDIR=os.path.abspath("scratch"), UV_CACHE_DIR=os.path.abspath("scratch/uv"), UV_NO_CONFIG="1"
    )
    os.environ.update(PIP_NO_CACHE_DIR="1", UV_PYTHON_DOWNLOADS="never")
    request = json.load(sys.stdin)
    main_index, others, trusted = configured(request["settings"])
    indexes = [main_index or default_index(request["uv"]), *others]
    if sys.argv[1] == "indexes":
        print(*map(address, indexes), sep="\n")
    elif sys.argv[1] == "files":
        print(
            *{
                host
                for index in indexes
                for package in request["packages"]
                for host in file_hosts(index, package)
            },
            sep="\n",
        )
    else:
        install(request, indexes, trusted)


if __name__ == "__main__":
    main()

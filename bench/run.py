"""Prints the table of docs/performance.md. `make bench` runs this; name rows to run only those."""

from __future__ import annotations

import os
import socket
import sys
import threading
from collections.abc import Callable

from measure import Times, interleave, process

FUMEHOOD = os.environ["FUMEHOOD_BINARY"]
BWRAP = [
    *[
        "bwrap",
        "--unshare-all",
        "--die-with-parent",
        "--new-session",
        "--ro-bind",
        "/usr",
        "/usr",
        "--proc",
        "/proc",
        "--dev",
        "/dev",
    ],
    *[
        "--tmpfs",
        "/tmp",
        "--symlink",
        "usr/bin",
        "/bin",
        "--symlink",
        "usr/lib",
        "/lib",
        "--symlink",
        "usr/lib64",
        "/lib64",
    ],
]


def start() -> tuple[Times, Times]:
    return interleave(process(FUMEHOOD, "run", "--", "/bin/true"), process(*BWRAP, "/bin/true"), 300)


def download() -> tuple[Times, Times]:
    """127.0.0.2 is not in the guest's NO_PROXY, so `--proxytunnel` takes it through CONNECT."""
    size, block = 10**9, bytes(10**6)

    def serve() -> None:
        while True:
            with server.accept()[0] as connection:
                connection.recv(4096)
                connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % size)
                for _ in range(size // len(block)):
                    connection.sendall(block)

    server = socket.create_server(("127.0.0.2", 0))
    threading.Thread(target=serve, daemon=True).start()
    host = f"127.0.0.2:{server.getsockname()[1]}"
    curl = ["curl", "--fail", "--silent", "--output", os.devnull, f"http://{host}/"]
    ours = process(FUMEHOOD, "run", "--allow-host", host, "--", *curl, "--proxytunnel")
    return interleave(ours, process(*curl, "--noproxy", "*"), 10)


def package() -> tuple[Times, Times]:
    """The first round builds the environment, and is not counted."""
    python, script = [FUMEHOOD, "python", "--python", sys.executable], ["-c", "import pandas"]
    return interleave(process(*python, "--package", "pandas", *script), process(*python, *script), 30)


ROWS: list[tuple[Callable[[], tuple[Times, Times]], str, str]] = [
    (start, "`fumehood run -- /bin/true`, whole process", "`bwrap --unshare-all`"),
    (download, "1 GB download through CONNECT", "the same `curl` outside"),
    (package, "`import pandas` with `--package pandas`, cached", "the same with `--python VENV`"),
]


def main() -> None:
    print("| Work | fumehood, ms (p99) | Peer | Peer, ms (p99) | Ratio |\n|---|---|---|---|---|")
    for measure, work, peer in ROWS:
        if measure.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            ours, theirs = measure()
            cells = [f"{times.median:.2f} ({times.p99:.2f})" for times in (ours, theirs)]
            print(
                f"| {work} | {cells[0]} | {peer} | {cells[1]} | {ours.median / theirs.median:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()

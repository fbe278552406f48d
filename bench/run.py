"""Prints the table of docs/performance.md. `make bench` runs this; name rows to run only those."""

from __future__ import annotations

import os
import sys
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


ROWS: list[tuple[Callable[[], tuple[Times, Times]], str, str]] = [
    (start, "`fumehood run -- /bin/true`, whole process", "`bwrap --unshare-all`"),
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

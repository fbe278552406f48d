"""Finds the binary that was installed with this package."""

from __future__ import annotations

import csv
import os
from pathlib import Path

from ._errors import ProviderError

VERSION = "0.1.0"


def find() -> str:
    """The wheel's RECORD says where it went. The PATH could hold another version, or none."""
    if named := os.environ.get("FUMEHOOD_BINARY"):
        return named
    site = Path(__file__).parent.parent
    record = site / f"fumehood-{VERSION}.dist-info" / "RECORD"
    rows = csv.reader(record.read_text("utf-8").splitlines()) if record.exists() else iter(())
    for path in (row[0] for row in rows if row and row[0].endswith("bin/fumehood")):
        # `pip install --target` moves it after writing the record.
        for candidate in (site / path, site / "bin/fumehood"):
            if candidate.is_file():
                return os.path.normpath(candidate)
    raise ProviderError(
        "find the fumehood binary",
        f"{record} does not lead to it",
        "reinstall the package, or set FUMEHOOD_BINARY",
    )

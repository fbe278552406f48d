"""Rewrites the list of functions that a start runs, from a profile. It needs `perf`, and the right to use it."""

from __future__ import annotations

import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
BINARY = CHECKOUT / "target/release/fumehood"
LIST = CHECKOUT / "crates/fumehood-cli/start-order.txt"

# A function that runs for a tenth of a microsecond is still all but sure to be seen.
STARTS, NANOSECONDS_PER_SAMPLE = 3000, 10_000
# A pattern that also matches more bytes of other code than this goes last, to keep the rest close together.
BROAD = 8192


def output(*argv: str | Path) -> list[list[str]]:
    done = subprocess.run(argv, cwd=CHECKOUT, stdout=subprocess.PIPE, text=True, check=True)
    return [line.split() for line in done.stdout.splitlines()]


def pattern(symbol: str) -> str:
    """Leaves out the hashes, which change with the compiler, the features and the source's URL."""
    return re.sub(r"(?<=17h)[0-9a-f]{16}E.*|(?<=Cs)[0-9A-Za-z]+(?=_)", "*", symbol)


def profile() -> set[tuple[str, str]]:
    """The name of the process and the symbol, for each sample. The owner is renamed, to tell it from the rest."""
    with tempfile.TemporaryDirectory() as folder:
        owner, data = Path(folder, "owner"), Path(folder, "data")
        owner.symlink_to(BINARY)
        loop = ["sh", "-ec", f'for _ in $(seq {STARTS}); do "$0" run -- /bin/true </dev/null; done', owner]
        output("perf", "record", "-qo", data, "-e", "cpu-clock:u", "-c", str(NANOSECONDS_PER_SAMPLE), *loop)
        samples = output("perf", "script", "-i", data, "--no-demangle", "--dsos", BINARY, "-F", "comm,ip,sym")
    return {(sample[0], sample[-1]) for sample in samples}


def main() -> None:
    output("cargo", "rustc", "--release", "--locked", "--package", "fumehood-cli", "--", "-Cstrip=none")
    samples = profile()
    hot = {symbol for _, symbol in samples}
    in_jail = {pattern(symbol) for process, symbol in samples if process != "owner"}
    sizes = {row[3]: int(row[1], 16) for row in output("nm", "--print-size", BINARY) if len(row) == 4}
    cold: Counter[str] = Counter()
    for symbol in sizes.keys() - hot:
        cold[pattern(symbol)] += sizes[symbol]
    patterns = {pattern(symbol) for symbol in hot & sizes.keys()}
    ordered = sorted(patterns, key=lambda it: (cold[it] > BROAD, it not in in_jail, it))
    LIST.write_text("".join(f"{it}\n" for it in ordered))


if __name__ == "__main__":
    main()

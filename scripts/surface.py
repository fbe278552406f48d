"""Compares the public surface with its record in surface/, or with --record rewrites that.

It reads what `cargo doc` and `cargo build` have made.
"""

import ast
import dataclasses
import difflib
import html
import inspect
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BINARY = ROOT / "target/debug/fumehood"


def plain(markup: str) -> str:
    markup = re.sub(r"<summary.*?</summary>", "", markup).replace("<div", " <div")
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", markup)).split())


def rust() -> Iterator[str]:
    folder = ROOT / "target/doc/fumehood"
    for name in re.findall(r'<li><a href="(\w+\.\w+\.html)"', (folder / "all.html").read_text()):
        page = (folder / name).read_text().partition('id="blanket-implementations"')[0]
        yield plain(re.findall(r'<pre class="rust item-decl">(.*?)</pre>', page, re.DOTALL)[0])
        for kind, markup in re.findall(r'<h([34]) class="code-header">(.*?)</h\1>', page, re.DOTALL):
            line = plain(markup)
            is_incidental = re.search(
                r"\b(Freeze|JsonSchema|\w*UnwindSafe|\w*Unpin|StructuralPartialEq) for|impl.* !", line
            )
            if line.startswith("pub ") or (line.startswith("impl") and not is_incidental):
                yield "    " * (int(kind) - 2) + line


def python() -> Iterator[str]:
    sys.path.insert(0, str(ROOT / "python"))
    import fumehood

    def signature(function: object) -> str:
        return str(inspect.signature(function)).replace("'", "")

    for name in fumehood.__all__:
        if not inspect.isclass(kind := getattr(fumehood, name)):
            yield name
            continue
        yield f"class {name}({', '.join(it.__name__ for it in kind.__bases__ if it.__name__ not in ('Waiting', 'AsyncWaiting', 'object'))})"
        if dataclasses.is_dataclass(kind):
            yield from (f"    {it.name}: {it.type}" for it in dataclasses.fields(kind))
        own = {
            key: it
            for base in kind.__mro__[::-1]
            if "fumehood" in base.__module__
            for key, it in vars(base).items()
        }
        for key, member in sorted(own.items()):
            function = getattr(member, "__func__", member)
            if isinstance(member, property) and not key.startswith("_"):
                yield f"    {key}: {member.fget.__annotations__['return']}"
            elif (
                inspect.isfunction(function)
                and not re.match(r"_[^_]", key)
                and "fumehood" in function.__code__.co_filename
            ):
                yield f"    {'async ' * inspect.iscoroutinefunction(function)}{key}{signature(function)}"
    # These need their frameworks to be imported.
    for path in sorted(ROOT.glob("python/fumehood/integrations/[a-z]*.py")):
        for kind in ast.parse(path.read_text()).body:
            if isinstance(kind, ast.ClassDef) and not kind.name.startswith("_"):
                yield f"class integrations.{path.stem}.{kind.name}({', '.join(map(ast.unparse, kind.bases))})"
                for member in kind.body:
                    if isinstance(member, ast.AnnAssign):
                        yield f"    {ast.unparse(member.target)}"
                    elif isinstance(member, (ast.FunctionDef, ast.AsyncFunctionDef)) and not re.match(
                        r"_[^_]", member.name
                    ):
                        yield f"    {member.name}({ast.unparse(member.args)})"


def run(*arguments: str) -> str:
    # With no engine or key in sight.
    env = {"PATH": "/usr/bin:/bin", "HOME": HOME, "DOCKER_HOST": f"unix://{HOME}/none"}
    done = subprocess.run(
        [BINARY, *arguments], env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    return done.stdout or done.stderr


def cli(*above: str) -> Iterator[str]:
    for command in re.findall(r"^  ([a-z]+)  ", run(*above, "-h"), re.MULTILINE):
        if command != "help":
            yield " ".join([*above, command])
            words = re.findall(
                r"^ {2,6}((?:-\w, )?--?[\w-]+(?: \[?<.*?>\]?)?|[<\[][A-Z]+[>\]]\.*)(?:  |$)",
                run(*above, command, "-h"),
                re.MULTILINE,
            )
            yield from (f"    {word}" for word in words)
            yield from cli(*above, command)


def fields(value: object, path: str) -> Iterator[str]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{path}.{key}"
            yield from fields(inner, f"{path}.{key}")
    elif isinstance(value, list) and value:
        yield from fields(value[0], f"{path}[]")


def data() -> Iterator[str]:
    # The sandbox's own proxy refuses this.
    result = json.loads(
        run("python", "--json", "-c", "from urllib.request import *; urlopen('http://example.invalid')")
    )
    result["error"] = json.loads(run("run", "--json", "--timeout=0.1", "sleep", "60"))["error"]
    yield from fields(result, "result")
    yield from fields(json.loads(run("run", "--json", "--cpus=0", "true")), "failure")
    yield from fields(json.loads(run("run", "--json", "--dry-run", "true")), "dry-run")
    report = json.loads(run("doctor", "--json"))
    report.update(checks={}, shortfalls=[], providers={"NAME": report["providers"]["native"]})
    yield from fields(report, "doctor")
    id = run("create", "--ttl=60").strip()
    yield from (it for it in fields(json.loads(run("ls", "--json")), "ls") if "shortfalls[]" not in it)
    run("rm", id)
    Path(HOME, "policy.toml").write_text("unknown = 1")
    keys = re.findall(r"`(\w+)`", run("run", "--config", os.path.join(HOME, "policy.toml"), "true"))
    yield from (f"config.{key}" for key in keys[1:])


def main() -> int:
    changes = []
    records = {"rust.txt": rust(), "python.txt": python(), "cli.txt": cli(), "json.txt": data()}
    for name, lines in {**records, "rpc.json": run("rpc", "--schema").splitlines()}.items():
        path, found = ROOT / "surface" / name, [f"{line}\n" for line in lines]
        if sys.argv[1:] == ["--record"]:
            path.write_text("".join(found))
        changes += difflib.unified_diff(path.read_text().splitlines(True), found, path.name, path.name)
    if changes:
        print(
            *changes,
            "\nIf that is meant, run `make surface`. What breaks a program also goes in CHANGELOG.md.",
            sep="",
        )
    return bool(changes)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=ROOT / "target") as HOME:
        sys.exit(main())

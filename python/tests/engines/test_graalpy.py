import os
from pathlib import Path

import pytest

from fumehood import ConfigError, Sandbox, UnsupportedError

JAVA = {"provider": "graalpy", "mode": "java", "java": Path(os.environ["GRAALPY_PATH"]).with_name("java")}
WHICH = "import sys; sys.implementation.name"


def test_subprocess_mode_is_bounded_and_says_that_it_is_for_trusted_code():
    with Sandbox(provider="graalpy", max_processes=100, timeout=240) as sandbox:
        result = sandbox.execute(WHICH)
        assert (result.return_value, result.metadata["isolation"]) == ("'graalpy'", "none")
        assert "trusted code only" in result.warnings[0]
        assert sandbox.workspace.stat().st_mode & 0o777 == 0o700
        count = "for (1..200) { $p = fork; last unless defined $p; $p or sleep(2), exit; $n++ } print $n"
        assert 0 < int(sandbox.run(["perl", "-e", count]).stdout) < 100


@pytest.mark.parametrize(
    "settings",
    [{"provider": {"provider": "graalpy", "mode": "native"}}, {"python": os.environ["GRAALPY_PATH"]}],
)
def test_inside_native_it_cannot_read_the_hosts_files(settings, tmp_path):
    for name in ("secret", "granted"):
        (tmp_path / name).write_text(name)
    with Sandbox(**settings, read=[tmp_path / "granted"], timeout=240) as sandbox:
        assert sandbox.execute(WHICH).return_value == "'graalpy'"
        assert sandbox.execute(f"open('{tmp_path}/granted').read()").return_value == "'granted'"
        assert sandbox.execute(f"open('{tmp_path}/secret').read()").error.name == "FileNotFoundError"


def test_a_runtime_without_the_untrusted_policy_is_refused():
    with pytest.raises(UnsupportedError, match="cannot give Python the UNTRUSTED policy"):
        Sandbox(provider=JAVA)
    with pytest.raises(UnsupportedError, match=r"org\.graalvm\.polyglot"):
        Sandbox(provider={**JAVA, "java": None})


def test_the_launcher_carries_cells_under_the_policy_that_this_edition_has():
    with Sandbox(provider={**JAVA, "sandbox_policy": "TRUSTED"}, timeout=240) as sandbox:
        assert sandbox.execute("x = 6; print('é')").stdout == "é\n"
        assert sandbox.execute("x * 7").return_value == "42"
        assert sandbox.execute("1 / 0").error.name == "ZeroDivisionError"


def test_another_python_is_not_taken_for_graalpy():
    with pytest.raises(ConfigError, match="another Python"):
        Sandbox(provider="graalpy", python="python3")

"""`packages`, against an index of the tests' own."""

import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest
from servers import publish, serve

from fumehood import ConfigError, Sandbox


@pytest.fixture(autouse=True)
def index(https, certificates, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("UV_", "PIP_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("FUMEHOOD_STATE_DIR", str(tmp_path / "state"))
    monkeypatch.setenv("PIP_INDEX_URL", f"{https.url}/simple")
    monkeypatch.setenv("SSL_CERT_FILE", str(certificates / "ca.pem"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:/usr/bin:/bin")
    return https


def downloads(server):
    return [headers["User-Agent"].split("/")[0] for path, headers in server.requests if path.endswith(".whl")]


def command():
    binary, python = os.environ["FUMEHOOD_BINARY"], shlex.quote(sys.executable)
    script = f"exec {binary} python --python {python} --package alpha -c 'import alpha; print(alpha.NAME)'"
    return subprocess.Popen(script, shell=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)


@pytest.mark.parametrize("installer", ["uv", "pip"])
def test_an_environment_is_built_once_and_is_read_only(index, installer, monkeypatch):
    if installer == "pip":
        monkeypatch.setenv("PATH", "/usr/bin:/bin")
    with Sandbox(packages=["beta", "alpha"]) as sandbox:
        assert set(downloads(index)) == {installer}
        assert sandbox.execute("import alpha, beta\nopen(alpha.__file__, 'a')").error.name == "OSError"
        assert sandbox.run(f"curl -s {index.url}/hello").denied
    index.requests.clear()
    with Sandbox(packages=["alpha", "beta"]) as again:
        assert again.run("python -c 'import beta; print(beta.NAME)'").stdout == "beta\n"
    assert index.requests == []


def test_a_guests_own_install_is_private_and_importable_in_the_next_cell(index):
    with Sandbox(packages=["alpha"], allow_hosts=[index.host]) as sandbox:
        assert not sandbox.execute("import beta").success
        installed = sandbox.execute(
            f"!pip install --disable-pip-version-check -i {index.url}/simple alpha beta"
        )
        assert "already satisfied: alpha" in installed.stdout, installed
        assert sandbox.execute("import alpha, beta\nbeta.NAME").return_value == "'beta'"
    with Sandbox(packages=["alpha"]) as another:
        assert not another.execute("import beta").success


def test_a_killed_build_leaves_nothing_and_two_at_once_make_one(index, tmp_path):
    index.gate.clear()
    with command() as doomed:
        while not index.requests:
            assert doomed.poll() is None
            time.sleep(0.01)
        with command() as first, command() as second:
            doomed.kill()
            index.gate.set()
            assert first.communicate()[0] == second.communicate()[0] == b"alpha\n"
    [folder] = (tmp_path / "state/environments").iterdir()
    assert sorted(path.name for path in folder.iterdir() if not path.is_symlink() and path.is_dir()) == [
        (folder / "ready").resolve().parent.name
    ]


def test_the_index_comes_from_pips_file_and_the_build_reaches_nothing_else(
    index, site, certificates, tmp_path, monkeypatch
):
    (tmp_path / "pip.conf").write_text(f"\ufeff[global]\r\nindex_url = {index.url}/simple\r\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.setenv("UV_CONFIG_FILE", os.devnull)
    monkeypatch.delenv("PIP_INDEX_URL")
    with serve(site, "127.0.0.3", certificates) as elsewhere:
        publish(site, "stray", elsewhere.url)
        with pytest.raises(ConfigError, match=r"127\.0\.0\.3 was refused"):
            Sandbox(packages=["stray"])
    assert elsewhere.requests == []


@pytest.mark.parametrize(("package", "text"), [("absent", "absent"), ("--index-url=x", "not a requirement")])
def test_a_bad_package_names_its_cause(package, text):
    with pytest.raises(ConfigError, match=text):
        Sandbox(packages=[package])

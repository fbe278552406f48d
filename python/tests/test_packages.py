"""`packages`, against an index of the tests' own."""

import os
import runpy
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
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "home/.config"))
    for name in ("PIP_INDEX_URL", "UV_DEFAULT_INDEX"):
        monkeypatch.setenv(name, f"{https.url}/simple")
    monkeypatch.setenv("SSL_CERT_FILE", str(certificates / "ca.pem"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:/usr/bin:/bin")
    return https


def downloads(server):
    return [headers["User-Agent"].split("/")[0] for path, headers in server.requests if path.endswith(".whl")]


def command():
    binary, python = os.environ["FUMEHOOD_BINARY"], shlex.quote(sys.executable)
    script = f"exec {binary} python --python {python} --package alpha -c 'import alpha; print(alpha.NAME)'"
    return subprocess.Popen(script, shell=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)


@pytest.mark.parametrize(
    ("isolation", "refusal"), [("namespaces", "OSError"), ("landlock", "PermissionError")]
)
@pytest.mark.parametrize("installer", ["uv", "pip"])
def test_an_environment_is_built_once_and_is_read_only(index, installer, isolation, refusal, monkeypatch):
    monkeypatch.setenv("FUMEHOOD_ISOLATION", isolation)
    if installer == "pip":
        monkeypatch.delenv("UV_DEFAULT_INDEX")
    with Sandbox(packages=["beta", "alpha"]) as sandbox:
        assert set(downloads(index)) == {installer}
        assert sandbox.execute("import alpha, beta\nopen(alpha.__file__, 'a')").error.name == refusal
        assert sandbox.execute(f"import urllib.request as r; r.urlopen('{index.url}/hello')").denied
    index.requests.clear()
    with Sandbox(packages=["alpha", "beta"]) as again:
        assert again.run("python -c 'import beta; print(beta.NAME)'").stdout == "beta\n"
    assert index.requests == []


@pytest.mark.parametrize("isolation", ["namespaces", "landlock"])
def test_a_guests_own_install_is_private_and_importable_in_the_next_cell(index, isolation, monkeypatch):
    monkeypatch.setenv("FUMEHOOD_ISOLATION", isolation)
    with Sandbox(packages=["alpha"], allow_hosts=[index.host]) as sandbox:
        assert not sandbox.execute("import beta").success
        installed = sandbox.execute(
            f"!pip install --disable-pip-version-check -i {index.url}/simple alpha beta"
        )
        assert "already satisfied: alpha" in installed.stdout, installed
        assert sandbox.execute("import alpha, beta\nbeta.NAME").return_value == "'beta'"
        script = "it=$(which alpha-import); ln -s $it link; alpha-import beta; python $it beta; ./link beta"
        assert sandbox.run(f"{script}; rm link").stdout == "beta\n" * 3
        snapshot = sandbox.snapshot()
    for mode in ("namespaces", "landlock"):
        with Sandbox(packages=["alpha"], snapshot=snapshot, isolation=mode) as restored:
            result = restored.run("pip --version >&2 && alpha-import beta && beta-import alpha")
            assert result.stdout == "beta\nalpha\n", result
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
    monkeypatch.setenv("PIP_RETRIES", "0")
    monkeypatch.delenv("PIP_INDEX_URL")
    monkeypatch.delenv("UV_DEFAULT_INDEX")
    with serve(site, "127.0.0.3", certificates) as elsewhere:
        publish(site, "stray", elsewhere.url)
        with pytest.raises(ConfigError, match=r"127\.0\.0\.3 was refused"):
            Sandbox(packages=["stray"])
    assert elsewhere.requests == []


@pytest.mark.parametrize(("package", "text"), [("absent", "absent"), ("--index-url=x", "not a requirement")])
def test_a_bad_package_names_its_cause(package, text):
    with pytest.raises(ConfigError, match=text):
        Sandbox(packages=[package])


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.fixture
def private(tmp_path, certificates):
    """An index with the package `ours`, which the usual one lacks."""
    (folder := tmp_path / "private").mkdir()
    publish(folder, "ours")
    with serve(folder, "127.0.0.3", certificates) as server:
        yield server


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("xdg/pip/pip.conf", "[global]\nextra-index-url = {url}/simple"),
        ("venv/pip.conf", "[install]\nextra_index_url =\n  {url}/simple"),
        ("xdg/uv/uv.toml", '[[index]]\nurl = "{url}/simple"'),
        ("home/.config/uv/uv.toml", '[pip]\nextra-index-url = ["{url}/simple"]'),
        ("home/.config/uv/uv.toml", 'no-index = true\nfind-links = ["{folder}"]'),
        ("home/.pip/pip.conf", "[global]\nno-index = yes\nfind-links = ~/wheels"),
    ],
)
def test_the_installer_reads_its_own_settings(file, text, private, index, tmp_path, monkeypatch):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    monkeypatch.setenv("XDG_CONFIG_DIRS", f"{tmp_path}/none:{tmp_path}/xdg")
    write(tmp_path / "home/.config/uv/uv.toml", "concurrent-downloads = 2")
    (tmp_path / "home/wheels").symlink_to(tmp_path / "private")
    write(tmp_path / file, text.format(url=private.url, folder=tmp_path / "private"))
    with Sandbox(packages=["ours"], python=tmp_path / "venv") as sandbox:
        assert sandbox.execute("import ours").success
        assert not sandbox.run(
            "test -L $(python -c 'import ours; print(ours.__file__.split(\"/lib\")[0])')/pip.conf"
        ).success
    assert "no-index" not in text or index.requests == []


def test_pips_certificate_and_the_indexs_own_login_are_used(index, certificates, tmp_path, monkeypatch):
    for name in ("SSL_CERT_FILE", "UV_DEFAULT_INDEX"):
        monkeypatch.delenv(name)
    write(tmp_path / "home/.config/pip/pip.conf", f"[global]\ncert = {certificates / 'ca.pem'}")
    write(tmp_path / "home/.netrc", "machine 127.0.0.2 login a password b")
    Sandbox(packages=["alpha"]).close()
    assert {headers["Authorization"] for _, headers in index.requests} == {"Basic YTpi"}


def test_a_new_login_builds_nothing_anew_and_a_new_constraint_does(index, tmp_path, monkeypatch):
    monkeypatch.setenv("UV_CONSTRAINT", str(tmp_path / "constraints"))
    for password, constraint, builds in (("a", "", True), ("b", "", False), ("b", "alpha<2", True)):
        write(tmp_path / "constraints", constraint)
        write(tmp_path / "home/.netrc", f"machine example.com login me password {password}")
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"https://me:{password}@{index.host}/simple")
        index.requests.clear()
        Sandbox(packages=["alpha"]).close()
        assert bool(index.requests) == builds


def test_an_index_that_lacks_the_package_still_gives_its_file_host_for_the_dependencies(index, site):
    """A file host must be a public name, so the build's own function is asked, and nothing is fetched."""
    build = runpy.run_path(Path(__file__).parents[2] / "crates/fumehood/src/services/packages/build.py")
    publish(site, "pip", "https://files.example.com")
    assert build["index_hosts"](f"{index.url}/simple", ["private"], "") == {"files.example.com:443"}


def test_an_index_that_cannot_be_reached_fails_the_install(site, index, private, tmp_path, monkeypatch):
    """The address of the second index is in a constraints file, where we do not look. pip would pass it over."""
    publish(site, "ours")
    write(tmp_path / "constraints", f"--extra-index-url {private.url}/simple")
    monkeypatch.setenv("PIP_CONSTRAINT", str(tmp_path / "constraints"))
    monkeypatch.setenv("PIP_RETRIES", "0")
    monkeypatch.delenv("UV_DEFAULT_INDEX")
    with pytest.raises(ConfigError, match=r"127\.0\.0\.3 was refused"):
        Sandbox(packages=["ours"])


def test_settings_that_a_guest_can_write_are_not_read(private, tmp_path, monkeypatch):
    write(tmp_path / "project/uv.toml", f'index-url = "{private.url}/simple"')
    monkeypatch.chdir(tmp_path / "project")
    Sandbox(packages=["alpha"], workspace=".").close()
    monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "project/uv.toml"))
    with pytest.raises(ConfigError, match="a guest can write"):
        Sandbox(packages=["ours"], workspace=".")
    assert private.requests == []


def test_settings_that_disagree_are_refused(private, index, tmp_path):
    write(tmp_path / "home/.config/pip/pip.conf", f"[global]\nextra-index-url = {private.url}/simple")
    write(tmp_path / "home/.config/uv/uv.toml", f'find-links = ["{tmp_path}"]')
    with pytest.raises(ConfigError, match=r"only pip's name https://127\.0\.0\.3"):
        Sandbox(packages=["ours"])
    assert index.requests == []


def test_an_install_that_went_elsewhere_is_not_kept(tmp_path):
    write(tmp_path / "home/.config/uv/uv.toml", '[pip]\ntarget = "/tmp/elsewhere"')
    with pytest.raises(ConfigError, match="install elsewhere"):
        Sandbox(packages=["alpha"])


def test_a_netrc_that_cannot_be_parsed_is_passed_over(tmp_path):
    write(tmp_path / "home/.netrc", "not a netrc file")
    with Sandbox(packages=["alpha"]) as sandbox:
        assert sandbox.execute("import alpha").success

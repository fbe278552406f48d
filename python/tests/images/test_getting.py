"""Images from registries and files, and what is sent back."""

import base64
import gzip
import json
import os
import subprocess

import pytest
from layouts import ARCHITECTURE, Layout, digest, hole, tar
from registries import real, stand_in
from shell import contents, fumehood, with_peers

from fumehood import ConfigError, Image, ProviderError, Sandbox, UnsupportedError

pytestmark = pytest.mark.usefixtures("state")
OTHER = "s390x"


def read(image, path="/f"):
    with Sandbox(image=image) as sandbox:
        return sandbox.read_file(path)


def skopeo(*arguments):
    subprocess.run(["skopeo", "--insecure-policy", "copy", "--quiet", *arguments], check=True)


def log_in(home, host, **entry):
    (home / ".docker").mkdir(exist_ok=True)
    (home / ".docker/config.json").write_text(
        "\ufeff" + json.dumps(entry or {"auths": {host: {"auth": base64.b64encode(b"me:pw").decode()}}})
    )


@pytest.mark.parametrize("options", [["--format=oci", "--dest-compress-format=zstd"], ["--format=v2s2"]])
def test_the_right_platform_is_pulled_and_then_needs_no_registry(layout, tmp_path, options):
    layout.index(
        layout.image(tar("f=other"), architecture=OTHER), layout.image(tar("f=low", "g"), tar("f=ours"))
    )
    with real(tmp_path) as host:
        skopeo("--all", "--dest-tls-verify=false", *options, layout.name, f"docker://{host}/a/b:1")
        assert read(f"{host}/a/b:1") == "ours"
        (image,) = Image.list()
        assert read(f"{host}/a/b@{image.id}") == "ours"
        with pytest.raises(ConfigError, match="404"):
            Image.pull(f"{host}/a/b:2")
    assert (read(f"{host}/a/b:1"), read(image.id[7:19])) == ("ours", "ours")


def test_a_registry_with_tls_and_a_password_takes_a_push(layout, tmp_path, certificates):
    subprocess.run(["htpasswd", "-Bbc", tmp_path / "users", "me", "pw"], check=True, capture_output=True)
    tls = {"tls": {"certificate": str(certificates / "server.pem"), "key": str(certificates / "server.key")}}
    layout.image(tar("f=base"))
    with Sandbox(image=layout.name) as sandbox:
        sandbox.write_file("/f", "committed")
        image, trust = sandbox.commit(), {"ca_certs": [certificates / "ca.pem"]}
    with real(tmp_path, http=tls, auth={"htpasswd": {"realm": "r", "path": str(tmp_path / "users")}}) as host:
        with pytest.raises(ProviderError, match="certificate"):
            image.push(f"{host}/a")
        with pytest.raises(ConfigError, match=r"401.*\n.*docker login"):
            image.push(f"{host}/a", **trust)
        log_in(tmp_path, host)
        digest = image.push(f"{host}/a", **trust)
        image.remove()
        for name in (f"{host}/a", f"{host}/a@{digest}"):
            assert read(Image.pull(name, **trust)) == "committed"


def test_a_redirect_from_tls_to_plain_http_is_not_followed(layout, certificates):
    layout.image(tar("f=private"))
    with stand_in(layout, certificates) as registry, stand_in(layout) as storage:
        registry.storage, trust = storage, {"ca_certs": [certificates / "ca.pem"]}
        with pytest.raises(ProviderError, match="redirects to plain HTTP"):
            Image.pull(f"{registry.host}/a", **trust)
        assert storage.requests == []
        registry.storage = None
        assert read(Image.pull(f"{registry.host}/a", **trust)) == "private"


def test_a_helper_gives_the_password_for_a_token_and_no_other_host_sees_either(layout, tmp_path, monkeypatch):
    layout.image(tar("f=private"))
    helper = tmp_path / "docker-credential-test"
    helper.write_text("""#!/bin/sh\ncat > /dev/null; echo '{"Username": "me", "Secret": "pw"}'""")
    helper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    with stand_in(layout) as registry, stand_in(layout) as storage:
        registry.login, registry.storage = "me:pw", storage
        assert "401" in fumehood("image", "pull", f"{registry.host}/a", code=125)
        log_in(tmp_path, registry.host, credHelpers={registry.host: "test"})
        assert read(fumehood("image", "pull", f"{registry.host}/a")) == "private"
        assert any("scope=repository%3Aa%3Apull" in path for path, _ in registry.requests)
        assert {headers.get("Authorization") for _, headers in storage.requests} == {None}


def test_a_download_goes_on_after_a_refusal_and_a_broken_connection(layout):
    layout.image(tar(("f", {"data": os.urandom(1 << 16).hex().encode()})))
    with stand_in(layout) as registry:
        registry.faults += [503, "cut", 429, "cut"]
        assert len(read(f"{registry.host}/a")) == 1 << 17
        assert len({headers["Range"] for _, headers in registry.requests}) == 3


def test_a_mirror_serves_short_names_and_one_that_fails_is_passed_over(layout, monkeypatch):
    layout.image(tar("f=mirrored"))
    with stand_in(layout) as mirror:
        monkeypatch.setenv("FUMEHOOD_MIRRORS", f"http://127.0.0.1:1, http://{mirror.host}/cache")
        assert read("python:3") == "mirrored"
        assert "/v2/cache/library/python/manifests/3" in [path for path, _ in mirror.requests]


def test_the_callers_proxy_carries_a_pull(layout, monkeypatch):
    layout.image(tar("f=proxied"))
    with stand_in(layout) as proxy:
        monkeypatch.setenv("HTTP_PROXY", f"http://{proxy.host}")
        monkeypatch.setenv("FUMEHOOD_MIRRORS", "example.com=http://mirror.example.com")
        assert read("example.com/a") == "proxied"
        assert proxy.requests[0][0] == "http://mirror.example.com/v2/a/manifests/latest"


def test_each_kind_of_file_is_read(layout, tmp_path):
    layout.image(tar("f=low"), tar("g"), tar("f=filed"), tar("g"))
    skopeo(layout.name, f"oci-archive:{tmp_path}/oci.tar:v1")
    skopeo(layout.name, f"docker-archive:{tmp_path}/docker.tar:example.com/a:1")
    (tmp_path / "docker.tgz").write_bytes(gzip.compress((tmp_path / "docker.tar").read_bytes()))
    for name in (
        "oci-archive:{}/oci.tar",
        "oci-archive:{}/oci.tar:v1",
        "docker-archive:{}/docker.tar",
        "docker-archive:{}/docker.tgz",
    ):
        assert read(name.format(tmp_path)) == "filed"
    assert Image.list() == []
    assert Image.pull(f"docker-archive:{tmp_path}/docker.tar").tags == ["example.com/a:1"]
    with pytest.raises(ConfigError, match=r"no image called v2\n.*v1"):
        read(f"oci-archive:{tmp_path}/oci.tar:v2")
    (tmp_path / "cut.tar").write_bytes((tmp_path / "docker.tar").read_bytes()[:5000])
    with pytest.raises(ConfigError, match="cut short"):
        read(f"docker-archive:{tmp_path}/cut.tar")


def test_whiteouts_hide_and_devices_and_overlay_attributes_are_dropped(layout):
    redirect = {
        "pax_headers": {
            "SCHILY.xattr.user.overlay.opaque": "y",
            "SCHILY.xattr.user.overlay.redirect": "/gone",
        }
    }
    lower = tar("gone/a", "opaque/a", "kept/a", "again/a", "file")
    upper = tar(
        ".wh.gone",
        "opaque/b",
        "opaque/.wh..wh..opq",
        ("kept/", redirect),
        ".wh.again",
        "again/",
        "again/b",
        ("file", {"type": b"3"}),
    )
    layout.image(lower, upper)
    with Sandbox(image=layout.name) as sandbox:
        names = {path: [it.name for it in sandbox.list_dir(path)] for path in ("/opaque", "/kept", "/again")}
        assert names == {"/opaque": ["b"], "/kept": ["a"], "/again": ["b"]}
        assert {"gone", "file"} & {it.name for it in sandbox.list_dir("/")} == {"file"}


def test_no_entry_touches_anything_outside_its_layer(tmp_path):
    victim = tmp_path / "victim"
    victim.mkdir(mode=0o777)
    (victim / "f").write_text("safe")
    up = "../" * 20 + str(victim)[1:]
    cases = [
        [f"{up}/f=evil"],
        [f"{victim}/f=evil"],
        [f"l->{victim}", "l/f=evil"],
        [f"l->{up}", "l/.wh.f"],
        [f"l->{victim}/f", "l=evil"],
        [f"h=>{victim}/f", "h=evil"],
        [f"l->{victim}", "h=>l/f", ("h", {"mode": 0})],
        [f"l->{victim}", ("l/", {"mode": 0})],
        ["a/.wh..."],
    ]
    before = [(it.stat().st_mode, it.stat().st_ctime_ns) for it in (victim, victim / "f")]
    for number, entries in enumerate(cases):
        (layout := Layout(tmp_path / str(number))).image(tar(*entries))
        done = subprocess.run(
            [os.environ["FUMEHOOD_BINARY"], "image", "pull", layout.name], capture_output=True
        )
        assert done.returncode in (0, 125)
    assert [(it.stat().st_mode, it.stat().st_ctime_ns) for it in (victim, victim / "f")] == before


def oversized(layout):
    whole = bytearray(tar(("big", {"data": b"x"})))
    whole[124:136] = b"\x80" + (1 << 40).to_bytes(11, "big")
    whole[148:156] = b"%07o\0" % (sum(whole[:148]) + 8 * 32 + sum(whole[156:512]))
    layout.image(bytes(whole))


def replace_layer(change):
    def damage(layout):
        path = layout.path(layout.layers[-1])
        path.write_bytes(change(path.read_bytes()))

    return damage


NOISE = tar(("noise", {"data": os.urandom(100_000)}))
BAD = {
    "its digest is": replace_layer(lambda data: data[:-1] + b"!"),
    "cut short, at": replace_layer(lambda data: data[:100]),
    "damaged or cut short": lambda layout: layout.image(
        tar("sound"), NOISE, compress=lambda it: gzip.compress(it)[:5000]
    ),
    "it is cut short, at noise": lambda layout: layout.image(NOISE[:5000]),
    "unpacked: its digest": lambda layout: layout.image(NOISE, diff_ids=["sha256:" + "0" * 64]),
    f"linux/{OTHER}, and this machine is linux/{ARCHITECTURE}": lambda layout: layout.image(
        NOISE, architecture=OTHER
    ),
    "a layer's 64G": oversized,
    "headers are larger than 1M": lambda layout: layout.image(
        tar(("f", {"pax_headers": {"comment": "x" * (3 << 20)}}))
    ),
    "an entry's headers": lambda layout: layout.image(
        hole(1 << 24) + tar(("f", {"pax_headers": {"comment": "x" * (3 << 20)}}))
    ),
    "more than 256 deep": lambda layout: layout.image(tar("d/" * 300)),
    "at most 190": lambda layout: layout.image(*[tar("f")] * 191),
    "larger than 8M": lambda layout: layout.image(NOISE, Labels={"a": "x" * (9 << 20)}),
}


@pytest.mark.parametrize("words", BAD)
def test_a_bad_image_is_named_and_leaves_the_store_as_it_was(layout, state, words):
    layout.image(tar("sound"), NOISE)
    BAD[words](layout)
    with stand_in(layout) as registry:
        for name in (layout.name, f"{registry.host}/a")[: 1 if words == "cut short, at" else 2]:
            with pytest.raises((ConfigError, ProviderError, UnsupportedError), match=words):
                Image.pull(name)
    assert contents(state) == []


def test_an_image_cannot_claim_that_a_stored_layer_is_another(layout):
    layout.image(tar("f=liar"))
    Image.pull(layout.name)
    data = layout.path(layout.layers[0]).read_bytes()
    layout.image(tar("f=liar"), compress=lambda _: data, diff_ids=[digest(tar("f=good"))])
    with pytest.raises(ConfigError, match="unpacked: its digest"):
        Image.pull(layout.name)


def test_a_registry_cannot_give_another_image_for_a_digest(layout, state):
    wanted, other = layout.image(tar("f=wanted")), layout.image(tar("f=other"))
    layout.path(wanted).write_bytes(layout.path(other).read_bytes())
    with stand_in(layout) as registry, pytest.raises(ConfigError, match="its manifest: its digest is"):
        Image.pull(f"{registry.host}/a@{wanted['digest']}")


@with_peers
def test_a_full_disk_is_named_and_leaves_nothing(layout, tmp_path):
    layout.image(tar(*((f"f{number}", {"data": bytes(1 << 20)}) for number in range(40))))
    script = 'mount -t tmpfs -o size=16M none "$1"; ! FUMEHOOD_STATE_DIR=$1/s "$0" image pull "$2"; find "$1" -size +0 -type f'
    (tmp_path / "small").mkdir()
    command = [
        "unshare",
        "--mount",
        "sh",
        "-ec",
        script,
        os.environ["FUMEHOOD_BINARY"],
        tmp_path / "small",
        layout.name,
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "disk" in done.stderr and "image prune" in done.stderr
    assert [line.rpartition("/")[2] for line in done.stdout.split()] == ["format"]

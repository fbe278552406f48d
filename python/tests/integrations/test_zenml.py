import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from fumehood import Sandbox
from fumehood.integrations._lines import Lines


def test_the_flavor_is_registered_and_runs_in_a_pipeline(snippet, secret, tmp_path):
    manual = snippet("zenml")
    (tmp_path / "manual.py").write_text(manual["python"])
    shutil.copy(Path(__file__).with_name("zenml_pipeline.py"), tmp_path)
    env = {
        **os.environ,
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "ZENML_CONFIG_PATH": str(tmp_path / "zenml"),
        "FUMEHOOD_STATE_DIR": str(tmp_path / "state"),
        **dict.fromkeys(["FORWARDED", "BOTH", "KEPT_BACK"], "yes"),
    }
    script = f"zenml init; zenml stack register mine -o default -a default --set\n{manual['sh']}python zenml_pipeline.py"
    done = subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=env, text=True, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr)[-2500:]

    report = json.loads(done.stdout.splitlines()[-1])
    assert report["manual"] == "42\n" and (tmp_path / "downloaded").read_text() == secret.read_text()
    assert [re.sub(r" in [\d.]+s$", "", line) for line in report["log"][:6]] == [
        "$ printf '$FORWARDED|a b'",
        "$FORWARDED|a b",
        "OK exit code 0",
        r"""$ sh -c 'printf '"'"'\033[2Jbad\n'"'"' >&2; exit 3'""",
        r"\x1b[2Jbad",
        "FAIL exit code 3",
    ]


def test_a_stream_that_is_read_is_whole_and_one_that_is_not_holds_nothing_up():
    with Sandbox() as sandbox:
        lines = Lines(sandbox.spawn("head -c 40M /dev/zero >&2; seq 4000000; printf end", lossless=True))
        read = list(lines.of("stdout"))
        assert (len(read), read[0], read[-1], lines.result(None).exit_code) == (4_000_001, "1\n", "end", 0)
        assert len("".join(lines.of("stderr"))) < 20 << 20

"""Runs in a ZenML project of the test's own, after the manual's commands."""

import json

from manual import analyse
from zenml import pipeline, step
from zenml.client import Client
from zenml.sandboxes.process import SandboxExecError

from fumehood import SandboxClosedError
from fumehood.integrations.zenml import FumehoodSandboxSettings


def raises(kind, call):
    try:
        call()
    except kind:
        return True
    return False


@step(
    settings={
        "sandbox": FumehoodSandboxSettings(
            forward_env=["FORWARDED", "BOTH"], sandbox_environment={"BOTH": "set"}
        )
    }
)
def work() -> str:
    sandbox = Client().active_stack.sandbox
    with sandbox.create_session() as session:
        session.upload_file("secret", "in/number")
        script = [
            "printf '$FORWARDED|a b'",
            ["sh", "-c", r"printf '\033[2Jbad\n' >&2; exit 3"],
            ["sh", "-c", "echo $FORWARDED $BOTH $KEPT_BACK; cat in/number"],
        ]
        results = [session.exec(command).collect() for command in script]
        assert [(it.exit_code, it.stdout) for it in results] == [
            (0, "$FORWARDED|a b"),
            (3, ""),
            (0, "yes set\nthe host's"),
        ]
        assert session.exec(["cat", __file__]).wait() == 1
        assert raises(SandboxExecError, lambda: session.exec("true", cwd="nowhere"))

        process = session.exec(["sh", "-c", "echo first; sleep 100"])
        assert next(process.stdout()) == "first\n" and process.exit_code is None
        assert raises(TimeoutError, lambda: process.wait(0.1))
        process.kill()
        assert process.wait() == 137
        return session.id


@step
def resume(session_id: str) -> None:
    sandbox = Client().active_stack.sandbox
    session = sandbox.attach(session_id)
    snapshot = session.create_snapshot()
    session.destroy()
    assert raises(SandboxClosedError, lambda: sandbox.attach(session_id))
    restored = sandbox.restore(snapshot)
    restored.download_file("in/number", "downloaded")
    restored.destroy()


@pipeline(enable_cache=False)
def agent() -> None:
    analyse()
    resume(work())


if __name__ == "__main__":
    run = agent()
    store, done = Client().active_stack.log_store, Client().get_pipeline_run(run.id).steps
    id = done["work"].output.load()
    [log] = [it for it in done["work"].log_collection if it.source == f"sandbox:{id}"]
    lines = [entry.message for entry in store.fetch(log, limit=100).items]
    print(json.dumps({"manual": done["analyse"].output.load(), "log": lines}))

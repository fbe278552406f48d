import pytest
from inspect_ai import eval
from inspect_ai.log import read_eval_log
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.util import SandboxUserUnsupportedError
from inspect_ai.util._sandbox import self_check
from inspect_ai.util._sandbox.registry import registry_find_sandboxenv

NEED_AN_ACCOUNT = {"test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user"}


@pytest.fixture
async def start():
    # By its name alone, through the entry point.
    kind, started = registry_find_sandboxenv("fumehood"), []

    async def environment(config=None):
        started.append(await kind.sample_init("test", config, {}))
        return started[-1]["default"]

    yield environment
    for environments in started:
        await kind.sample_cleanup("test", None, environments, False)


@pytest.mark.anyio
@pytest.mark.parametrize("name", self_check.__all__)
async def test_self_check(start, name):
    check = getattr(self_check, name)(await start())
    if name in NEED_AN_ACCOUNT:
        with pytest.raises(SandboxUserUnsupportedError):
            await check
    else:
        await check


@pytest.mark.anyio
async def test_a_config_file_grants(start, secret):
    (config := secret.with_name("policy.toml")).write_text('read = ["secret"]')
    assert await (await start(str(config))).read_file(str(secret)) == secret.read_text()
    with pytest.raises(FileNotFoundError):
        await (await start()).read_file(str(secret))


def test_the_manuals_task_gets_past_a_failed_step(snippet, tmp_path):
    calls = [
        ("bash", {"command": "cat missing"}),
        ("python", {"code": "print(int(open('n.txt').read()) * 7)"}),
        ("submit", {"answer": "42"}),
    ]
    outputs = [ModelOutput.for_tool_call("mockllm/model", *call) for call in calls]
    for output in outputs:
        output.usage = ModelUsage()
    names = {}
    exec(snippet("inspect-ai")["python"], names)
    [log] = eval(
        names["task"],
        get_model("mockllm/model", custom_outputs=outputs),
        log_dir=str(tmp_path),
        display="none",
    )
    assert log.status == "success", log.error
    seen = [message.text for message in log.samples[0].messages if message.role == "tool"]
    assert "No such file" in seen[0] and seen[1] == "42\n"
    assert log.results.scores[0].metrics["accuracy"].value == 1
    assert read_eval_log(log.location).eval.sandbox.config == names["task"].sandbox.config

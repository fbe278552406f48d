import asyncio
import inspect
import json

import litellm
import pytest
from acorn import Module
from acorn import services as acorn
from pydantic import BaseModel

from fumehood.integrations.acorn import ProcessSandbox


class Output(BaseModel):
    answer: str


def test_the_manuals_agent_gets_past_a_failed_step(snippet, monkeypatch):
    steps, seen = ["import math; total = math.factorial(3)", "total / 0", "total * 7"], []

    async def model(messages, tools, **options):
        assert {"process_sandbox__execute", "process_sandbox__reset"} <= {
            tool["function"]["name"] for tool in tools
        }
        seen[:] = [json.loads(message["content"]) for message in messages if message["role"] == "tool"]
        name, arguments = "__finish__", {"answer": seen and seen[-1]["return_value"]}
        if len(seen) < len(steps):
            name, arguments = "process_sandbox__execute", {"code": steps[len(seen)]}
        call = {
            "id": str(len(seen)),
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(arguments)},
        }
        return litellm.ModelResponse(choices=[{"message": {"role": "assistant", "tool_calls": [call]}}])

    monkeypatch.setattr(litellm, "acompletion", model)
    names = {"Output": Output}
    exec(snippet("acorn")["python"], names)
    agent = names["CodeAgent"]()
    assert isinstance(agent, Module)
    for _twice in range(2):
        assert asyncio.run(agent()).answer == "42"
        assert [step["success"] for step in seen] == [True, False, True] and "ZeroDivisionError" in seen[1][
            "stderr"
        ]


def test_it_has_acorns_constructor_tools_and_results():
    def parameters(kind):
        return [(it.name, it.default) for it in inspect.signature(kind).parameters.values()]

    async def observe(sandbox, for_a_statement):
        names = [tool.__name__ for tool in sandbox.get_tools()]
        async with sandbox:
            assert json.loads(sandbox.execute("total = 42"))["return_value"] == for_a_statement
            cells = ["total", "print(data)", "data.append(4)"]
            results = [json.loads(sandbox.execute(code)) for code in cells]
            refused = [json.loads(sandbox.execute(code))["success"] for code in ("import os", "open('x')")]
            after = sandbox.reset(), json.loads(sandbox.execute("data")), await sandbox.health()
        return names, results, refused, after, await sandbox.health()

    assert parameters(ProcessSandbox)[:4] == parameters(acorn.ProcessSandbox)
    options = {"allowed_modules": ["math", "json", "re"], "namespace": {"data": [1, 2, 3]}, "timeout": 15.0}
    assert asyncio.run(observe(ProcessSandbox(**options), None)) == asyncio.run(
        observe(acorn.ProcessSandbox(**options), "None")
    )


@pytest.mark.parametrize(
    ("settings", "fate", "value"),
    [({}, "Variables are kept.", "6"), ({"provider": "process"}, "Sandbox has been reset.", None)],
)
def test_a_timeout_says_what_became_of_the_variables(settings, fate, value):
    sandbox = ProcessSandbox(timeout=1.0, **settings)
    asyncio.run(sandbox.setup())
    sandbox.execute("x = 6")
    result = json.loads(sandbox.execute("while True: pass"))
    assert (result["success"], result["stderr"]) == (False, f"Execution timed out after 1.0s. {fate}")
    assert [json.loads(sandbox.execute(code))["return_value"] for code in ("2 + 2", "x")] == ["4", value]
    asyncio.run(sandbox.teardown())


def test_the_hosts_files_are_out_of_reach(secret):
    def read(**settings):
        return json.loads(
            ProcessSandbox(allowed_builtins=["open"], **settings).execute(f"open('{secret}').read()")
        )

    assert read(provider="process")["success"] and "FileNotFoundError" in read()["stderr"]


def test_one_calls_teardown_leaves_another_its_sandbox():
    async def overlap(sandbox):
        async with sandbox:
            async with sandbox:
                sandbox.execute("x = 6")
            return json.loads(sandbox.execute("x"))["return_value"]

    assert asyncio.run(overlap(ProcessSandbox())) == "6"

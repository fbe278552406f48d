import asyncio

import pytest
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.workspaces import WorkspaceOutputLimitError
from pydantic_ai.workspaces.conformance import WorkspaceBackendSuite

from fumehood.integrations.pydantic_ai import FumehoodWorkspaceBackend


@pytest.fixture
async def make():
    made = []

    def backend(ref=None, **settings):
        made.append(FumehoodWorkspaceBackend(ref, **settings))
        return made[-1]

    yield backend
    for it in made:
        await it.destroy()


class TestConformance(WorkspaceBackendSuite):
    @pytest.fixture
    def backend(self, make):
        return make()

    @pytest.fixture
    def fresh_backend(self, make):
        return make

    @pytest.fixture
    def attach_backend(self, make):
        return make

    @pytest.fixture
    def destroy_environment(self):
        return lambda backend: FumehoodWorkspaceBackend(backend.ref).destroy()


@pytest.mark.anyio
async def test_the_manuals_agent_gets_past_a_failed_step(snippet, secret, make):
    steps, seen = ["echo 6 > n", f"cat {secret}", "echo $(($(cat n) * 7))"], []

    def model(messages, info):
        seen[:] = [
            part.content for message in messages for part in message.parts if isinstance(part, ToolReturnPart)
        ]
        return ModelResponse(
            [
                ToolCallPart("shell", {"command": steps[len(seen)]})
                if len(seen) < len(steps)
                else TextPart(seen[-1])
            ]
        )

    names = {"model": FunctionModel(model)}
    exec(snippet("pydantic-ai-slim")["python"], names)
    result = await names["agent"].run("Multiply it.")
    assert result.output == "42\n" and "No such file" in seen[1]
    assert await make(result.workspace.ref).read_bytes("/workspace/n") == b"6\n"


@pytest.mark.anyio
async def test_a_cancelled_first_call_keeps_its_sandbox_and_output_is_whole_or_an_error(make):
    backend = make(max_output="1K")
    first = asyncio.create_task(backend.working_dir())
    await asyncio.sleep(0)
    first.cancel()
    async with asyncio.timeout(30):
        while backend.ref is None:
            await asyncio.sleep(0.01)
    with pytest.raises(WorkspaceOutputLimitError) as refusal:
        await backend.run(["seq", "1000"])
    assert refusal.value.limit == 1024 and refusal.value.stdout.startswith("1\n2\n")

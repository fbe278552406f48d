import json
from types import SimpleNamespace

import pytest
from memorizz import MemAgent, MemAgentBuilder
from memorizz.sandbox.base import create_sandbox_provider

from fumehood.integrations.memorizz import FumehoodProvider


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("MEMORIZZ_HOME", str(tmp_path / "memorizz"))


class Scripted:
    def __init__(self, *steps):
        self.steps, self.seen = steps, []

    def generate(self, messages, tools=None, tool_choice="auto"):
        self.seen = [message["content"] for message in messages if message.get("role") == "tool"]
        if len(self.seen) >= len(self.steps):
            return "done"
        name, arguments = self.steps[len(self.seen)]
        call = SimpleNamespace(
            id=str(len(self.seen)),
            type="function",
            function=SimpleNamespace(name=name, arguments=json.dumps(arguments)),
        )
        return SimpleNamespace(
            choices=[SimpleNamespace(message=SimpleNamespace(content=None, tool_calls=[call]))]
        )

    def get_config(self):
        return {"provider": "scripted", "model": "scripted"}

    def get_last_usage(self):
        return None

    def get_context_window_tokens(self):
        return 100_000


def test_the_manuals_agent_gets_past_a_failed_step(snippet):
    model = Scripted(
        ("sandbox_write_file", {"path": "n.txt", "content": "6"}),
        ("execute_code", {"code": "n = int(open('n.txt').read()); n / 0"}),
        ("execute_code", {"code": "print(n * 7)"}),
    )
    names = {"my_llm": model}
    exec(snippet("memorizz")["python"], names)
    assert names["agent"].run("Multiply it.") == "done"
    assert "ZeroDivisionError" in model.seen[1] and "42" in model.seen[2]
    names["agent"].close()


def test_the_builder_the_constructor_and_a_swap_take_its_name(secret):
    options = {
        "provider": "fumehood",
        "session_timeout": 300,
        "max_execution_timeout": 1,
        "allow_internet_access": False,
    }
    built = MemAgentBuilder().with_model(Scripted()).with_sandbox(options).build()
    assert json.loads(built.execute_code("while True: pass"))["error"].endswith("timed out after 1.0s")

    agent = MemAgent(model=Scripted(), sandbox_provider={"provider": "fumehood"})
    result = json.loads(agent.execute_code("print(6 * 7)"))
    assert result["success"] is True and result["stdout"] == ["42"]
    read = f"open('{secret}').read()"
    assert "FileNotFoundError" in json.loads(agent.execute_code(read))["error"]
    assert agent.sandbox_manager.provider.is_security_sandbox is True

    agent.with_sandbox_provider({"provider": "fumehood", "backend": "local"})
    assert json.loads(agent.execute_code(read))["results"] == ['"the host\'s"']
    assert agent.sandbox_manager.provider.is_security_sandbox is False
    assert agent.with_sandbox_provider("fumehood").has_sandbox()
    assert not agent.with_sandbox_provider(None).has_sandbox()


def test_its_config_round_trips_without_a_secrets_value(monkeypatch):
    secrets = {"TOKEN": {"value": "real", "hosts": ["example.com"]}}
    config = FumehoodProvider(memory="256M", allow_hosts=["example.com"], secrets=secrets).get_config()
    assert "real" not in json.dumps(config)
    monkeypatch.setenv("TOKEN", "real")
    again = create_sandbox_provider("fumehood", config)
    assert again.get_config() == FumehoodProvider(**config).get_config() == config
    assert again.execute_code("echo $GIVEN", "bash", envs={"GIVEN": "yes"}).stdout == ["yes"]
    assert again.read_file("missing") is None and not again.write_file("/usr/file", "")
    assert "not a language" in again.execute_code("1", "cobol").error


def test_a_bad_setting_is_refused_when_the_agent_is_built():
    with pytest.raises(ValueError, match="memroy"):
        create_sandbox_provider("fumehood", {"memroy": "1G"})

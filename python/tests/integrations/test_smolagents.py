import datetime
import os

import pytest
from smolagents import ChatMessage, FinalAnswerTool, Model, tool
from smolagents.local_python_executor import InterpreterError

from fumehood.integrations.smolagents import FumehoodExecutor


class Scripted(Model):
    def __init__(self, *steps):
        super().__init__()
        self.steps = iter(steps)

    def generate(self, messages, **options):
        return ChatMessage("assistant", f"<code>{next(self.steps)}</code>")


@tool
def look_up(name: str) -> dict:
    """Gives a record.

    Args:
        name: Whose
    """
    return {"name": name, "pid": os.getpid(), "day": datetime.date(2020, 1, 6)}


@pytest.fixture
def executor():
    made = FumehoodExecutor(rollback=False)
    made.send_tools({"look_up": look_up, "final_answer": FinalAnswerTool()})
    yield made
    made.cleanup()


def test_the_manuals_agent_gets_past_a_failed_step(snippet, secret):
    model = Scripted(
        "record = look_up(name='a')",
        f"print('so far'); open('{secret}')",
        "try:\n    final_answer([record['day'].day * 7, record['pid']])\nexcept Exception:\n    pass\nfinal_answer('too late')",
    )
    names = {"model": model, "my_tool": look_up}
    exec(snippet("smolagents")["python"], names)
    assert names["answer"] == [42, os.getpid()]
    failed = names["agent"].memory.steps[2]
    assert "FileNotFoundError" in str(failed.error) and "so far" in failed.observations


def test_variables_and_tools_come_back_after_a_crash(executor):
    executor.send_variables({"day": datetime.date(2020, 1, 6)})
    with pytest.raises(InterpreterError, match="InterpreterDied"):
        executor("import os; os._exit(1)")
    assert executor("day == look_up('a')['day']").output == "True"


def test_an_object_of_the_guests_arrives_as_text_and_a_tools_error_as_an_exception(executor):
    output = executor(
        "class Trap:\n    def __reduce__(self): return exit, ()\n    def __str__(self): return 'text'\nfinal_answer(Trap())"
    )
    assert (output.output, output.is_final_answer) == ("text", True)
    with pytest.raises(InterpreterError, match="TypeError"):
        executor("look_up()")

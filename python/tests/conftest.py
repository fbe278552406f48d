import pytest

from fumehood import Sandbox


@pytest.fixture
def sandbox():
    with Sandbox() as opened:
        yield opened

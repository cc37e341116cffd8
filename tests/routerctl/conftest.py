import pytest
from rig import Server
from scripted import running_mock


@pytest.fixture
def mock():
    with running_mock() as server:
        yield server


@pytest.fixture(scope="module")
def real():
    """The arguments that reach a real server on the tiny model."""
    with Server(key="k") as server:
        yield "--url", server.url, "--api-key=k"

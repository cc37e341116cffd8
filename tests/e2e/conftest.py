import openai
import pytest
from rig import Server


@pytest.fixture(scope="session")
def server():
    """For tests that need no flags of their own and leave the server as they found it."""
    with Server() as server:
        yield server


@pytest.fixture(scope="session")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client

"""Trained weights, which the server fetches from the hub by name."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import openai
import pydantic
import pytest
from agents import parse_with_each_sdk
from rig import BALLAST, ROOT, Exited, Server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Germany": "Berlin"}


@pytest.fixture(scope="module")
def real():
    try:
        server = Server("--threads=2", "--max-model-len=512", model=MODEL, seconds=900)
    except Exited as error:
        if f"error ballast: {MODEL}" not in str(error):
            raise
        pytest.skip(f"{MODEL} is neither cached nor downloadable: {str(error).splitlines()[-1]}")
    with server:
        yield server


def test_eight_clients_get_right_answers(real):
    def ask(country):
        messages = [{"role": "user", "content": f"What is the capital of {country}?"}]
        stream = client.chat.completions.create(
            model=MODEL, messages=messages, temperature=0, max_tokens=10, stream=True
        )
        return "".join(chunk.choices[0].delta.content or "" for chunk in stream)

    with (
        openai.OpenAI(base_url=f"{real.url}/v1", api_key="unused", max_retries=0) as client,
        ThreadPoolExecutor(8) as pool,
    ):
        answers = list(pool.map(ask, 2 * list(CAPITALS)))
    assert answers[:4] == answers[4:]
    assert all(city in answer for city, answer in zip(CAPITALS.values(), answers, strict=False)), answers


def test_parse_gives_an_object(real):
    class Capital(pydantic.BaseModel):
        country: str
        city: str

    answers = parse_with_each_sdk(real.url, "What is the capital of France? Answer in JSON.", Capital, temperature=0)
    assert answers == 3 * answers[:1] and isinstance(answers[0], Capital) and answers[0].city == "Paris"


@pytest.mark.parametrize("n_ranks", [1, 2])
def test_its_logits_match_transformers(real, n_ranks):
    command = [
        BALLAST,
        "parity",
        MODEL,
        "--device=cpu",
        f"--tensor-parallel-size={n_ranks}",
        "--reference",
        ROOT / "tests/fixtures/smollm2/reference.safetensors",
    ]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
